"""The chances of replies' tokens under the task in force, their gradients, and the replies that it would write."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from peft import PeftModel
from torch import nn

from ...chat.prompts import PromptFormat, context_length
from ...generation.decoding import IsEnough, Processor, generate, safe_batches
from ...generation.options import generation_options
from ...generation.pseudo_queries import BATCH_ROWS, BATCH_TOKENS
from ...kernels.losses import IGNORE, causal_lm
from ...routing.batching import by_length
from ...routing.scoring import CPU_BATCH_TOKENS, GPU_BATCH_TOKENS
from ...routing.tasks import without_dropout
from ...tuners.blocks import block_stack
from ...tuners.twa.layer import TWALayer
from ..batches import fitting_size
from ..examples import Row, collate
from ..inputs import Encoder
from ..objective import BatchLosses
from .prefix_tree import Place, PrefixTree

LIKELY, CERTAIN = 0.5, 0.998
UPPER_BLOCKS = 8  # that a correction of conversations changes, or a quarter of all if that is more
DRAFT_TOKENS = 24  # that all rows together may guess ahead in one step of writing

Tokens = list[int]


class Score(NamedTuple):
    """The sum of the log-odds of a row's reply tokens, by their `weights`."""

    row: Row
    weights: torch.Tensor


@dataclass(frozen=True)
class Replies:
    """Runs each row whole."""

    encoder: Encoder

    @property
    def is_by_token(self) -> bool:
        """Whether each `Score` must be that of one token. That is too rough where even the lowest blocks change."""
        return bool(self.frozen_blocks)

    @property
    def model(self) -> PeftModel:
        return self.encoder.model

    @property
    def frozen_blocks(self) -> list[nn.Module]:
        """Those whose adapters must stay as they are."""
        return []

    def weights_changed(self) -> None:
        """To be called before the chances count that follow a change of the task."""

    def autocast(self) -> AbstractContextManager[object]:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=bool(self.encoder.args.bf16))

    @contextmanager
    def _running(self) -> Iterator[None]:
        with without_dropout(self.model), self.autocast():
            yield

    @torch.no_grad()
    def chances(self, rows: Sequence[Row]) -> list[torch.Tensor]:
        found = {row: losses for some in self._losses(rows) for row, losses in some.items()}
        return [(-found[row]).exp().cpu() for row in range(len(rows))]

    def scores(self, scores: Sequence[Score]) -> Iterator[tuple[list[int], torch.Tensor]]:
        """For one pass at a time, the indexes of some of the scores, and terms that have their gradients."""
        for some in self._losses([each.row for each in scores]):
            terms = [_odds_along(losses, scores[index].weights).sum() for index, losses in some.items()]
            yield list(some), torch.stack(terms)

    def _losses(self, rows: Sequence[Row]) -> Iterator[dict[int, torch.Tensor]]:
        device = self.model.device
        is_fused = self.encoder.args.fused_loss
        for some in self._batches([row["length"] for row in rows]):
            batch = {key: each.to(device) for key, each in collate([rows[row] for row in some]).items()}
            with self._running():
                found = BatchLosses.of(self.model, batch, is_fused, with_prompt=False)
            parts = found.losses[found.completion].split(found.completion.sum(1).tolist())
            yield dict(zip(some, parts, strict=True))

    def _batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """A CPU's time goes by the token, and a GPU's by the pass."""
        if self.model.device.type == "cpu" or not lengths:
            return by_length(lengths, CPU_BATCH_TOKENS, len(lengths))
        args = self.encoder.args
        tokens = GPU_BATCH_TOKENS // 4 if torch.is_grad_enabled() else GPU_BATCH_TOKENS
        size = max(fitting_size(args, args.train_batch_size, max(lengths)), tokens // max(lengths))
        order = sorted(range(len(lengths)), key=lengths.__getitem__)
        return [order[first : first + size] for first in range(0, len(order), size)]

    @torch.no_grad()
    def are_given(self, rows: Sequence[Row]) -> list[bool]:
        """Whether greedy decoding gives each row's replies."""
        return [
            bool(chances.min() > LIKELY) or (bool(chances.min() > 0.02) and self._is_greedy(row))
            for row, chances in zip(rows, self.chances(rows), strict=True)
        ]

    def _is_greedy(self, row: Row) -> bool:
        with without_dropout(self.model):
            logits = self.model(input_ids=torch.tensor([row["input_ids"]], device=self.model.device)).logits[0]
        return logits[[place - 1 for place in reply_places(row)]].argmax(1).tolist() == reply_tokens(row)

    @torch.no_grad()
    def write(
        self, prompts: Sequence[Tokens], limit: int, is_enough: IsEnough, choose: Processor | None = None
    ) -> list[Tokens]:
        """Up to `limit` tokens after each prompt, the likeliest or those that `choose` gives the highest score."""
        model = causal_lm(self.model, "a correction")
        prompt_format = PromptFormat.saved_in(model, None) or PromptFormat.create(model, self.encoder.tokenizer)
        written: dict[int, Tokens] = {}

        def is_done(batch: list[int], row: int, tokens: Tokens) -> bool:
            if batch[row] not in written and is_enough(batch[row], tokens):
                written[batch[row]] = tokens
            return batch[row] in written

        lengths = [len(prompt) + limit for prompt in prompts]
        for batch in safe_batches(model, by_length(lengths, BATCH_TOKENS, BATCH_ROWS), lengths):
            own = [prompts[index] for index in batch]
            options = generation_options(model, prompt_format, {"max_new_tokens": self._room(max(own, key=len), limit)})
            with self._running():
                rows = generate(model, own, options, [choose] if choose else [], partial(is_done, batch))
            written = dict(zip(batch, rows, strict=True)) | written
        return [written[index] for index in range(len(prompts))]

    def _room(self, prompt: Tokens, limit: int) -> int:
        return max(min(limit, (context_length(self.model) or len(prompt) + limit) - len(prompt)), 1)


@dataclass(frozen=True)
class TreeReplies(Replies):
    """Computes what rows share once. Above frozen blocks, a token's gradient leaves out the tokens before it.

    Until `weights_changed` is called, only the replies' tokens are computed anew, so their chances are approximate.
    """

    tree: PrefixTree

    @property
    def frozen_blocks(self) -> list[nn.Module]:
        return self.tree.frozen_blocks

    def weights_changed(self) -> None:
        self.tree.weights_changed()

    def chances(self, rows: Sequence[Row]) -> list[torch.Tensor]:
        return self._of_tokens(rows, lambda logits, tokens: (-_losses_of(logits, tokens)).exp())

    def _is_greedy(self, row: Row) -> bool:
        return bool(self._of_tokens([row], lambda logits, tokens: logits.argmax(1) == tokens)[0].all())

    def _of_tokens(
        self, rows: Sequence[Row], measure: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
    ) -> list[torch.Tensor]:
        """By row, a value for each token of its replies, from the logits before it."""
        found: dict[int, torch.Tensor] = {}
        for paths in self.tree.batches([row["input_ids"][:-1] for row in rows]):
            own = {row: reply_places(rows[row]) for row in paths}
            places = [Place(paths[row], place - 1) for row in paths for place in own[row]]
            tokens = torch.tensor([rows[row]["labels"][place] for row in paths for place in own[row]])
            values = torch.zeros(len(places))
            with self._running():
                for indexes, logits in self.tree.logits(places):
                    values[indexes] = measure(logits, tokens[indexes].to(logits.device)).float().cpu()
            found.update(zip(paths, values.split([len(own[row]) for row in paths]), strict=True))
        return [found[row] for row in range(len(rows))]

    def scores(self, scores: Sequence[Score]) -> Iterator[tuple[list[int], torch.Tensor]]:
        return self._token_scores(scores) if self.is_by_token else super().scores(scores)

    def _token_scores(self, scores: Sequence[Score]) -> Iterator[tuple[list[int], torch.Tensor]]:
        numbers = [int(each.weights.abs().argmax()) for each in scores]
        ends = [reply_places(each.row)[number] for each, number in zip(scores, numbers, strict=True)]
        before = [each.row["input_ids"][:end] for each, end in zip(scores, ends, strict=True)]
        for paths in self.tree.batches(before):
            order = list(paths)
            passes = self.tree.differentiable_logits([Place(paths[index], ends[index] - 1) for index in order])
            for some, logits in self._each_running(passes):
                indexes = [order[each] for each in some]
                tokens = torch.tensor([scores[index].row["labels"][ends[index]] for index in indexes])
                weights = torch.stack([scores[index].weights[numbers[index]] for index in indexes])
                yield indexes, _odds_along(_losses_of(logits, tokens.to(logits.device)), weights)

    def _each_running(self, passes: Iterator[tuple[range, torch.Tensor]]) -> Iterator[tuple[range, torch.Tensor]]:
        """What the caller does between two passes must not be under autocast."""
        while True:
            with self._running():
                found = next(passes, None)
            if found is None:
                return
            yield found

    def write(
        self, prompts: Sequence[Tokens], limit: int, is_enough: IsEnough, choose: Processor | None = None
    ) -> list[Tokens]:
        written: list[Tokens] = [[] for _ in prompts]
        limits = [self._room(prompt, limit) for prompt in prompts]
        for paths in self.tree.batches(prompts):
            while paths:
                ahead = 0 if choose else DRAFT_TOKENS // len(paths)
                room = {index: min(ahead, limits[index] - len(written[index]) - 1) for index in paths}
                drafts = {index: _draft(prompts[index] + written[index])[: room[index]] for index in paths}
                so_far = [written[index] for index in paths]
                for index, tokens in self._next_tokens(paths, drafts, so_far, choose).items():
                    for token in tokens:
                        written[index].append(token)
                        if len(written[index]) == limits[index] or is_enough(index, written[index]):
                            del paths[index]
                            break
                    else:
                        paths[index] = self.tree.path(tokens, paths[index])
        return written

    def _next_tokens(
        self, paths: dict[int, torch.Tensor], drafts: dict[int, Tokens], so_far: list[Tokens], choose: Processor | None
    ) -> dict[int, Tokens]:
        """By path, the tokens of its draft that the model agrees with, and one more."""
        longer = {index: self.tree.path(drafts[index], path) for index, path in paths.items()}
        places = [Place(path, at) for index, path in longer.items() for at in range(len(paths[index]) - 1, len(path))]
        chosen = torch.zeros(len(places), dtype=torch.long)
        with self._running():
            for indexes, logits in self.tree.logits(places):
                if choose:
                    logits = choose(torch.tensor([so_far[index] for index in indexes], dtype=torch.long), logits)
                chosen[indexes] = logits.argmax(1).cpu()
        found = {}
        rest = iter(chosen.tolist())
        for index, draft in drafts.items():
            own = list(islice(rest, len(draft) + 1))
            agreed = next((count for count, token in enumerate(draft) if token != own[count]), len(draft))
            found[index] = own[: agreed + 1]
        return found


def replies_of(encoder: Encoder, has_conversations: bool, upper_only: bool = False) -> Replies:
    """The quickest way to run a task, which must be in force. With `upper_only`, its lower blocks will not change."""
    replies = Replies(encoder)
    model = causal_lm(encoder.model, "a correction")
    if not has_conversations:
        return replies
    with without_dropout(model), replies.autocast():
        tree = PrefixTree.of(model, _lower_blocks(model) if upper_only else 0)
    return replies if tree is None else TreeReplies(encoder, tree)


def _lower_blocks(model: nn.Module) -> int:
    blocks = block_stack(model)[1]
    adapted = [at for at, block in enumerate(blocks) if any(isinstance(each, TWALayer) for each in block.modules())]
    return min(adapted[-max(UPPER_BLOCKS, len(adapted) // 4) :], default=0)


def _draft(tokens: Tokens) -> Tokens:
    """What followed the last two tokens when they last came, as in prompt lookup decoding."""
    ending = tokens[-2:]
    end = next((end for end in range(len(tokens) - 1, 1, -1) if tokens[end - 2 : end] == ending), len(tokens))
    return tokens[end:]


def _losses_of(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    return logits.logsumexp(1) - logits.gather(1, tokens[:, None])[:, 0]


def _odds_along(losses: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Terms with the gradients of the tokens' weighted log-odds, but for those that are all but certain."""
    chances = (-losses.detach()).exp().clamp(max=CERTAIN)
    return -losses * weights.to(losses.device) / (1 - chances)


def reply_places(row: Row) -> list[int]:
    return [place for place in range(max(row["prompt_length"], 1), row["length"]) if row["labels"][place] >= 0]


def reply_tokens(row: Row) -> Tokens:
    return [row["labels"][place] for place in reply_places(row)]


def decisive_tokens(row: Row) -> torch.Tensor:
    """Of a row's reply tokens, those that make its answer: in a task with tools, not the wording of its text."""
    marks = row.get("decisive")
    return torch.tensor([marks[place] if marks else True for place in reply_places(row)])


def row_of(prompt: Tokens, reply: Tokens) -> Row:
    ids = [*prompt, *reply]
    return Row(input_ids=ids, labels=[IGNORE] * len(prompt) + reply, prompt_length=len(prompt), length=len(ids))


def single_replies(row: Row) -> list[Row]:
    """A row for each of its replies, which ends there."""
    places = reply_places(row)
    starts = [place for place in places if place - 1 not in places]
    ends = [place + 1 for place in places if place + 1 not in places]
    found = []
    for start, end in zip(starts, ends, strict=True):
        found.append(row_of(row["input_ids"][:start], row["labels"][start:end]))
        marks = row.get("decisive")
        if marks:
            found[-1]["decisive"] = marks[:end]
    return found
