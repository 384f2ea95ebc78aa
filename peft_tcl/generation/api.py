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
from .decoding import left_padded
from .dispatch import Dispatcher
from .generator import Generator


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
    """Pick a task for each prompt and answer under it.

    The tasks' prototypes and sketches decide, and the model is run only for close calls. A conversation goes to the
    task of the user's last turn, or stays with the one in hand.

    Results do not depend on the other prompts in the batch. So recurrent models, and those that would count padding as
    positions, batch only prompts of equal length, and RWKV none. Several threads may route at once. A prompt that
    leaves no room for the reply loses its oldest text, with a warning.

    Args:
        model: A causal language model with a bank, or a PEFT model with several named LoRAs. Every prompt is run under
            each of those, so their training loss must have covered the prompts. Merged LoRAs and DoRA are refused.
        tokenizer: The base model's tokenizer.
        prompts: Strings, or conversations as lists of OpenAI messages.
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
        max_batch_tokens, accelerator, progress: As in `score_tasks`.
        **generate_kwargs: Passed to `generate`. Decoding is greedy by default, for at most 64 new tokens,
            or 256 in a bank that has learned conversations; `max_new_tokens=0` only routes.

    Returns:
        One `RoutedOutput` for each prompt, in order.

    Example:
        >>> route_by_loss(model, tokenizer, ["Book a taxi for 2 in Paris"], max_new_tokens=8)[0].task
        'rides'
    """
    router = Router(model, tokenizer, max_batch_tokens, accelerator, progress)
    generator = Generator(router)
    options, new_tokens = generator.options(generate_kwargs, has_tools=bool(tools))
    dispatcher = Dispatcher(generator, None if tools is None else checked_tools(tools), new_tokens)
    encoded = router.encode(prompts, new_tokens)
    threshold = router.threshold_for(fallback, threshold, exact)
    for_routing = [dispatcher.for_routing(prompt) for prompt in encoded]
    outputs = router.choose(for_routing, exact, max_candidates, shortlist_margin, threshold)
    jobs = {}
    for row, (prompt, routed) in enumerate(zip(encoded, outputs, strict=True)) if new_tokens else ():
        job = dispatcher.job(prompt, routed)
        if job:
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
    """Find the `threshold` for `route_by_loss` that lets a given share of real requests through.

    Args:
        model: A model with a bank.
        tokenizer: The base model's tokenizer.
        prompts: Validation requests of all tasks. A bank with prototypes needs none: it estimates the threshold from
            the scores of requests that were held out in training, and that for the default share is always 0.
        keep: The share to let through, above 0 and at most 1.
        **routing: The options of `route_by_loss` that you will route with.

    Returns:
        The threshold. Find it again after each change to the bank.

    Example:
        >>> threshold = calibrate_threshold(model, tokenizer, ["Book a taxi for 2 in Paris", "Will it rain in Rome?"])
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
    """Tokenise prompts for `model.generate`, in the format that the model's tasks were trained with.

    Args:
        model: A model with a bank.
        tokenizer: The base model's tokenizer.
        prompts: Strings, or conversations as lists of OpenAI messages.
        task: The task whose tools' schemas a prompt gets: one name, or one for each prompt, as for `use_task`. By
            default it is that of the `use_task` block that this is called in, or else the one that routing picks.

    Returns:
        `input_ids` and `attention_mask`, padded on the left and on the model's device.

    Example:
        >>> with use_task(model, "rides"):
        ...     ids = model.generate(**encode_prompts(model, tokenizer, ["I need a cab at five"]), max_new_tokens=8)
    """
    router = Router(model, tokenizer)
    encoded = router.encode(prompts)
    if router.stateful or any(toolset.in_prompt for toolset in router.toolsets.values()):
        generator = Generator(router)
        tasks = _tasks_for(router, encoded, task)
        encoded = [generator.for_task(prompt, name, 0) for prompt, name in zip(encoded, tasks, strict=True)]
    return left_padded([prompt.ids for prompt in encoded], router.model.device)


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
