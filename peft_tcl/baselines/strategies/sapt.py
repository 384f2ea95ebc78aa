"""SAPT's training (Zhao et al. 2024): generated prompts of old tasks hold the shared attention in place."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from datasets import Dataset

from ...generation.decoding import left_padded
from ...training import Strategy
from ...training.examples import Batch, Row
from ...training.strategy import Learner
from ...utils.seeds import seeded
from ..attention import SAPTBank, pooled
from .arguments import checked_bank
from .gradients import sampled_gradient
from .pseudo import ExampleWriter, check_has_tokenizer, own_tokens

ATTENTION = "attention"  # a key of a task's info: the mean attention of its prompts when it was learned
POOLED_AT_A_TIME = 64


def _with_prompt_mask(collate: Callable[[Sequence[Row]], Batch], examples: Sequence[Row]) -> Batch:
    batch = collate(examples)
    real = batch["attention_mask"]
    return {**batch, "prompt_mask": real.bool() & (real.cumsum(1) <= batch["prompt_length"][:, None])}


def _prompts(rows: Iterable[Row]) -> list[list[int]]:
    return [row["input_ids"][: row["prompt_length"]] for row in rows]


class SAPT(Strategy):
    """A task trains its LoRA, its key and the shared query. A passing LoRA then learns to write its prompts."""

    options = ("penalty_weight", "generator_steps")

    def attach(self, trainer: Learner) -> None:
        self.bank = checked_bank(self, trainer, SAPTBank, "SAPTConfig")
        check_has_tokenizer(self, trainer)
        trainer.data_collator = partial(_with_prompt_mask, trainer.data_collator)

    def training_data(self, trainer: Learner, name: str, dataset: Dataset) -> Dataset:
        if not self.bank.manifest.tasks:
            self.bank.standardise_by(self._pooled(trainer, _prompts(dataset)))
        return dataset

    def penalty(self, trainer: Learner) -> torch.Tensor | None:
        """How far the attention of the old tasks' generated prompts has moved: a mean Kullback-Leibler divergence."""
        manifest = self.bank.manifest
        count = len(self.bank.task_names)
        old = {
            row: saved + [0.0] * (count - len(saved))
            for row, task in enumerate(manifest.tasks)
            if task != manifest.open_task and (saved := manifest.task_info.get(task, {}).get(ATTENTION))
        }
        if not old:
            return None
        now = self.bank.attention_logits(self.bank.shared.pseudo_rows[list(old)]).log_softmax(-1)
        then = now.new_tensor(list(old.values()))[:, None].expand_as(now)
        divergence = F.kl_div(now, then, reduction="none").sum(-1).mean()
        return trainer.args.penalty_weight * divergence.to(trainer.args.device)

    def end_task(self, trainer: Learner, name: str, dataset: Dataset) -> None:
        bank = self.bank
        rows = dataset.to_list()
        with torch.no_grad():
            real = self._pooled(trainer, _prompts(rows))
            attention = bank.attention_logits(real).softmax(-1).mean(0).tolist()
        # The generator borrows the open task's place, whose own weights wait here.
        learned = [(weight, weight.detach().clone()) for state in bank.states for weight in state.parameters()]
        written = self.written_prompts(trainer, name, rows)
        for weight, value in learned:
            weight.data.copy_(value)
        super().end_task(trainer, name, dataset)
        bank.shared.put_row("pseudo_rows", bank.index_of(name), self._pooled(trainer, written))
        bank.record(name, {ATTENTION: attention})

    def written_prompts(self, trainer: Learner, name: str, rows: Sequence[Row]) -> list[list[int]]:
        """Train a new LoRA in the open task's place to write its prompts, and sample some."""
        args = trainer.args
        writer = ExampleWriter(trainer)
        cue = writer.cue()
        seed = f"{args.seed}/sapt/{name}"
        lessons = [writer.lesson(cue, own_tokens(row)) for row in rows]
        with seeded(zlib.crc32(seed.encode())):
            self.bank.start_weights(None)
        weights = [weight for block in self.bank.blocks for weight in block.parameters()]
        assert args.learning_rate is not None  # while a task is in training
        optimizer = torch.optim.Adam(weights, args.learning_rate)
        trainer.model.eval()
        with self.bank.open_task_alone():
            for step in range(args.generator_steps or trainer.state.global_step):
                gradient = sampled_gradient(trainer, lessons, weights, f"{seed}/{step}")
                for weight, part in zip(weights, gradient, strict=True):
                    weight.grad = part
                if torch.nn.utils.clip_grad_norm_(weights, args.max_grad_norm or torch.inf).isfinite():
                    optimizer.step()
                optimizer.zero_grad()
            longest = max(row["length"] for row in lessons)
            return [prompt.ids for prompt in writer.prompts(cue, self.bank.config.pseudo_prompts, longest, seed)]

    def _pooled(self, trainer: Learner, prompts: Sequence[list[int]]) -> torch.Tensor:
        embed = trainer.model.get_input_embeddings()
        parts = []
        for first in range(0, len(prompts), POOLED_AT_A_TIME):
            batch = left_padded(prompts[first : first + POOLED_AT_A_TIME], embed.weight.device)
            parts.append(pooled(embed(batch["input_ids"]), batch["attention_mask"]))
        return torch.cat(parts)
