"""The router's public functions."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from ..losses import causal_lm
from ..prompts import EncodedPrompt, Prompt, PromptFormat, context_length
from .generation import generate_replies, generation_options
from .scoring import prompt_losses
from .shortlist import MARGIN, MAX_CANDIDATES, combine, shortlist
from .sketch import Sketches
from .tasks import Tasks, without_dropout

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoutedOutput:
    """The router's answer to one prompt.

    Attributes:
        task: The task with the least score, or None if that score is above the threshold.
        text: The reply. Empty if nothing was generated.
        scores: Every task's cost in nats for each prompt token; lower is better. With sketches it is counted from
            that of a prompt typical of no task, so a good match is negative. Without, it is the model's loss.
        margin: The gap between the best two scores; infinite if there is one task.
        losses: The model's mean token loss, for the tasks that it was run for. Often empty.
        texts: All returned sequences, of which `text` is the first.
    """

    task: str | None
    text: str
    scores: dict[str, float]
    margin: float
    losses: dict[str, float]
    texts: list[str] = field(default_factory=list)


@torch.no_grad()
def score_tasks(
    model: nn.Module,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_batch_tokens: int | None = None,
    accelerator: Any = None,
    progress: bool = False,
) -> torch.Tensor:
    """Score each prompt under each task: the paper's Eq. 6, divided by the prompt's tokens. Lower is better.

    Args:
        model: A causal LM with a bank, or with named LoRA adapters.
        tokenizer: The base model's tokenizer. Its padding settings play no part.
        prompts: Strings, or conversations as lists of messages.
        max_batch_tokens: The tokens in one forward pass, which bound the memory.
        accelerator: An `Accelerator` whose processes share the work. Each passes the same prompts and gets all results.
        progress: Show a progress bar.

    Returns:
        An fp32 CPU tensor `(prompts, tasks)`, with tasks in the order of `model.task_names` or `model.peft_config`.
    """
    base, tasks = causal_lm(model, "routing"), Tasks.of(model)
    encoded = _fit(_encode(_format_of(base, tokenizer), tokenizer, prompts), base, 0)
    wanted = torch.ones(len(encoded), len(tasks.names), dtype=torch.bool)
    with without_dropout(base):
        return prompt_losses(base, tasks, encoded, wanted, max_batch_tokens, accelerator, progress)


@torch.no_grad()
def route_by_loss(
    model: nn.Module,
    tokenizer: Any,
    prompts: Prompt | Sequence[Prompt],
    *,
    exact: bool = False,
    max_candidates: int = MAX_CANDIDATES,
    shortlist_margin: float = MARGIN,
    threshold: float | None = None,
    batch_size: int = 32,
    max_batch_tokens: int | None = None,
    accelerator: Any = None,
    progress: bool = False,
    **generate_kwargs: Any,
) -> list[RoutedOutput]:
    """Pick a task for each prompt and answer under it. Returns one `RoutedOutput` for each prompt, in order.

    The tasks' sketches decide, and the model is run only for close calls. The other arguments are `score_tasks`'s.

    Args:
        exact: Run the model for every task and take the least loss, as in the paper's Eq. 8.
        max_candidates: The most tasks with a sketch that the model is run for. Tasks without one come on top.
        shortlist_margin: How far behind the best, in nats for the whole prompt, a task's sketch may be.
        threshold: A prompt whose best score is above this gets `task=None` and no reply. See `calibrate_threshold`.
        batch_size: Prompts in one `generate` call.
        **generate_kwargs: Passed to `generate`. Decoding is greedy by default, for at most 64 new tokens;
            `max_new_tokens=0` only routes.
    """
    if min(max_candidates, batch_size) < 1 or not shortlist_margin >= 0:
        raise ValueError(
            "max_candidates and batch_size must be at least 1, and shortlist_margin at least 0; "
            f"got {max_candidates}, {batch_size} and {shortlist_margin}."
        )
    base, tasks = causal_lm(model, "routing"), Tasks.of(model)
    prompt_format = _format_of(base, tokenizer)
    options = generation_options(base, prompt_format, generate_kwargs)
    new_tokens = options["generation_config"].max_new_tokens
    encoded = _fit(_encode(prompt_format, tokenizer, prompts), base, new_tokens)
    if not encoded:
        return []

    sketches = None if exact or tasks.bank is None else Sketches.of(tasks.bank)
    wanted = torch.ones(len(encoded), len(tasks.names), dtype=torch.bool)
    if sketches is not None:
        own = [prompt.own_ids for prompt in encoded]
        costs = torch.full(wanted.shape, torch.nan, dtype=torch.float32)
        costs[:, sketches.tasks] = sketches.costs(tokenizer, own)
        wanted = shortlist(costs, shortlist_margin, max_candidates)

    with without_dropout(base):
        scores = losses = prompt_losses(base, tasks, encoded, wanted, max_batch_tokens, accelerator, progress)
        if sketches is not None:
            scores = combine(costs / torch.tensor([len(ids) for ids in own])[:, None], losses)
        outputs = _decide(tasks.names, scores, losses, wanted, threshold)
        answered = {row: (encoded[row], out.task) for row, out in enumerate(outputs) if out.task and new_tokens}
        replies = generate_replies(
            base, tokenizer, prompt_format, tasks, [*answered.values()], options, batch_size, accelerator, progress
        )
    for row, texts in zip(answered, replies, strict=True):
        outputs[row] = replace(outputs[row], text=texts[0], texts=texts)
    return outputs


def calibrate_threshold(
    model: nn.Module, tokenizer: Any, prompts: Sequence[Prompt], *, keep: float = 0.95, **routing: Any
) -> float:
    """The `threshold` for `route_by_loss` that lets through the share `keep` of these prompts.

    Give validation prompts of all tasks, and the routing options that you will use. Scores move when tasks are
    added or deleted, so calibrate again then.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep is a share of the prompts, above 0 and at most 1; got {keep}.")
    outputs = route_by_loss(model, tokenizer, prompts, **{**routing, "max_new_tokens": 0})
    if not outputs:
        raise ValueError("There are no prompts to calibrate on. Pass validation prompts of the learned tasks.")
    return sorted(min(out.scores.values()) for out in outputs)[math.ceil(keep * len(outputs)) - 1]


def answer_with_tasks(
    model: nn.Module,
    tokenizer: Any,
    prompts: Sequence[Prompt],
    names: Sequence[str],
    *,
    batch_size: int = 32,
    accelerator: Any = None,
    progress: bool = False,
    **generate_kwargs: Any,
) -> list[str]:
    """Reply to each prompt under the task named for it: `route_by_loss` without the routing."""
    base, tasks = causal_lm(model, "generation"), Tasks.of(model)
    prompt_format = _format_of(base, tokenizer)
    options = generation_options(base, prompt_format, generate_kwargs)
    new_tokens = options["generation_config"].max_new_tokens
    requests = list(zip(_fit(_encode(prompt_format, tokenizer, prompts), base, new_tokens), names, strict=True))
    if not new_tokens:
        return [""] * len(requests)
    with without_dropout(base):
        replies = generate_replies(
            base, tokenizer, prompt_format, tasks, requests, options, batch_size, accelerator, progress
        )
    return [texts[0] for texts in replies]


def _decide(
    names: list[str], scores: torch.Tensor, losses: torch.Tensor, wanted: torch.Tensor, threshold: float | None
) -> list[RoutedOutput]:
    if not losses[wanted].isfinite().all():
        raise FloatingPointError("The model's loss on a prompt is not finite. If it is in fp16, use bf16 or fp32.")
    ranked = torch.cat([scores, torch.full_like(scores[:, :1], torch.inf)], dim=1).topk(2, largest=False).values
    run: list[dict[str, float]] = [{} for _ in scores]
    for (row, task), loss in zip(wanted.nonzero().tolist(), losses[wanted].tolist(), strict=True):
        run[row][names[task]] = loss
    rows = zip(scores.argmin(1).tolist(), ranked.tolist(), scores.tolist(), run, strict=True)
    return [
        RoutedOutput(
            task=None if threshold is not None and best > threshold else names[task],
            text="",
            scores=dict(zip(names, row, strict=True)),
            margin=second - best,
            losses=row_losses,
        )
        for task, (best, second), row, row_losses in rows
    ]


def _format_of(model: Any, tokenizer: Any) -> PromptFormat:
    """Adapters that `ContinualTrainer` did not train have no saved format, and get the prompt as it is."""
    return PromptFormat.saved_in(model, tokenizer) or PromptFormat.create(model, tokenizer)


def _encode(prompt_format: PromptFormat, tokenizer: Any, prompts: Any) -> list[EncodedPrompt]:
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if prompts and all(isinstance(message, dict) and "role" in message for message in prompts):
        prompts = [prompts]
    return prompt_format.encode_prompts(tokenizer, prompts, [f"Prompt {row}" for row in range(len(prompts))])


def _fit(prompts: list[EncodedPrompt], model: Any, new_tokens: int) -> list[EncodedPrompt]:
    """Cut the start of each prompt that leaves the model no room for `new_tokens`."""
    context = context_length(model)
    if context is None:
        return prompts
    fitted = [short for prompt in prompts if (short := prompt.shortened(context - new_tokens))]
    if len(fitted) < len(prompts):
        raise ValueError(f"{new_tokens} new tokens leave no room for a prompt in {context}. Lower max_new_tokens.")
    if count := sum(short is not prompt for short, prompt in zip(fitted, prompts, strict=True)):
        logger.warning(f"{count} of {len(prompts)} prompts are too long for {context} tokens, and lost their start.")
    return fitted
