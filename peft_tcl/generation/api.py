"""The public functions that route prompts and answer them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..bank.tasks import require_bank
from ..chat.messages import checked_tools
from ..chat.prompts import Prompt
from ..chat.tokens import EncodedPrompt
from ..routing.router import Fallback, RoutedOutput, Router
from ..routing.score_fusion import NATS_A_SCORE
from ..routing.shortlist import MARGIN, MAX_CANDIDATES
from ..tuners.selection import Selection, chosen_selection
from .confidence import MIN_CONFIDENCE, confidence
from .dispatch import Dispatcher
from .generator import Generator
from .options import left_padded


def route_by_loss(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Prompt | Sequence[Prompt],
    *,
    tools: Sequence[Mapping[str, object]] | None = None,
    min_confidence: float = MIN_CONFIDENCE,
    exact: bool = False,
    max_candidates: int = MAX_CANDIDATES,
    shortlist_margin: float = MARGIN,
    threshold: float | None = None,
    fallback: Fallback = None,
    constrained: bool = True,
    batch_size: int = 32,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = False,
    **generate_kwargs: object,
) -> list[RoutedOutput]:
    """Pick a task for each prompt and answer under it. Returns one `RoutedOutput` for each prompt, in order.

    The tasks' prototypes and sketches decide, and the model is run only for close calls. A conversation goes to the
    task of the user's last turn, or stays with the one in hand. The other arguments are `score_tasks`'s.

    Args:
        tools: The tools as you have them today, in OpenAI's form. A task gets your version of its own, renamed or not,
            and any that no task knows. By default each task has the tools of its logs.
        min_confidence: A call with less confidence is withheld, and `refusal` says so. With 0, none is.
        exact: Run the model for every task and take the least loss, as in the paper's Eq. 8.
        max_candidates: The most tasks that the model is run for. Those with no sketch or prototypes come on top.
        shortlist_margin: How far behind the best, in nats for the whole prompt, one of them may be.
        threshold: A prompt whose best score is above this gets `task=None` and no reply. See `calibrate_threshold`.
        fallback: With `"base"`, the base model answers such a prompt, and the threshold is by default the bank's own.
        constrained: Hold tool calls to their schemas. Either way, only whole and valid calls are returned as calls.
        batch_size: Prompts in one `generate` call.
        **generate_kwargs: Passed to `generate`. Decoding is greedy by default, for at most 64 new tokens,
            or 256 in a bank that has learned conversations; `max_new_tokens=0` only routes.
    """
    router = Router(model, tokenizer, max_batch_tokens, accelerator, progress)
    generator = Generator(router)
    options, new_tokens = generator.options(generate_kwargs, has_tools=bool(tools))
    dispatcher = Dispatcher(generator, None if tools is None else checked_tools(tools), new_tokens)
    encoded, threshold = router.encode(prompts, new_tokens), router.threshold_for(fallback, threshold, exact)
    for_routing = [dispatcher.for_routing(prompt) for prompt in encoded]
    outputs = router.choose(for_routing, exact, max_candidates, shortlist_margin, threshold)
    jobs = {}
    for row, (prompt, routed) in enumerate(zip(encoded, outputs, strict=True)) if new_tokens else ():
        if job := dispatcher.job(prompt, routed):
            jobs[row] = job
        elif fallback:
            jobs[row] = dispatcher.job_for_fallback(prompt, routed)
    ended = dispatcher.run([*jobs.values()], options, batch_size, constrained, min_confidence)
    for row, (job, (first, *others)) in zip(jobs, ended, strict=True):
        outputs[row] = replace(
            job.routed,
            text=first.text,
            texts=[each.text for each in (first, *others)],
            message=first.message,
            finish_reason=first.finish_reason,
            confidence=confidence(job.chance, first.likelihood),
            refusal=first.message.get("refusal"),
        )
    return outputs


def calibrate_threshold(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[Prompt] | None = None,
    *,
    keep: float = 0.95,
    **routing: Any,
) -> float:
    """The `threshold` for `route_by_loss` that lets through the share `keep` of these prompts.

    Give validation prompts of all tasks, and the routing options that you will use. A bank with prototypes needs
    none: it estimates the threshold from what its tasks have kept, and that for the default share is always 0.
    """
    if not 0 < keep <= 1:
        raise ValueError(f"keep is a share of the prompts, above 0 and at most 1; got {keep}.")
    if prompts is None:
        return Router(model, tokenizer).own_evidence(routing.get("exact", False)).cost_keeping(keep) / NATS_A_SCORE
    outputs = route_by_loss(model, tokenizer, prompts, **{**routing, "max_new_tokens": 0})
    if not outputs:
        raise ValueError("There are no prompts to calibrate on. Pass validation prompts of the learned tasks.")
    if not outputs[0].scores:
        raise ValueError("All tasks of this bank share one model, so it does no routing and takes no threshold.")
    return sorted(min(out.scores.values()) for out in outputs)[math.ceil(keep * len(outputs)) - 1]


def encode_prompts(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Prompt | Sequence[Prompt],
    task: str | Sequence[str | None] | None = None,
) -> dict[str, torch.Tensor]:
    """A batch for `model.generate`, in the prompt format that the model's tasks were trained with.

    Args:
        task: The task whose tools' schemas a prompt gets: one name, or one for each prompt, as for `use_task`. By
            default it is that of the `use_task` block that this is called in, or else the one that routing picks.

    Example:
        with use_task(model, "taxi"):
            model.generate(**encode_prompts(model, tokenizer, ["I need a cab at five"]), max_new_tokens=40)
    """
    router = Router(model, tokenizer)
    encoded = router.encode(prompts)
    if router.stateful or any(toolset.in_prompt for toolset in router.toolsets.values()):
        generator = Generator(router)
        tasks = _tasks_for(router, encoded, task)
        encoded = [generator.for_task(prompt, name, 0) for prompt, name in zip(encoded, tasks, strict=True)]
    return left_padded(encoded, router.model.device)


def _tasks_for(
    router: Router, prompts: Sequence[EncodedPrompt], task: str | Sequence[str | None] | None
) -> Sequence[str | None]:
    bank = require_bank(router.model)
    if task is not None:
        selection = Selection(bank, [task] if isinstance(task, str) else task)
    elif (chosen := chosen_selection(bank)) is not None:
        selection = chosen
    else:
        return [out.task or bank.task_names[0] for out in router.choose(prompts)]
    names = [None if row is None else bank.task_names[row] for row in selection.rows()] or [None]
    if len(names) not in (1, len(prompts)):
        raise ValueError(f"There are {len(names)} tasks for {len(prompts)} prompts. Pass one, or one for each.")
    return names * (len(prompts) // len(names))
