"""The router's public functions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedTokenizerBase

from ..bank.tasks import require_bank
from ..chat.prompts import Prompt, PromptFormat, prompt_messages
from .prototypes import replace_prototypes
from .router import Router
from .turns import user_turns


def score_tasks(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Prompt | Sequence[Prompt],
    *,
    max_batch_tokens: int | None = None,
    accelerator: Accelerator | None = None,
    progress: bool = False,
) -> torch.Tensor:
    """Score each prompt under each task: the paper's Eq. 6, divided by the prompt's tokens. Lower is better.

    Args:
        model: A causal LM with a bank, or with named LoRA adapters.
        tokenizer: The base model's tokenizer. Its padding settings play no part.
        prompts: Strings, or conversations as lists of messages.
        max_batch_tokens: The tokens in one forward pass, which bound the memory. By default, 1,024 on a CPU and 8,192
            on a GPU.
        accelerator: An `Accelerator` whose processes share the work. Each passes the same prompts and gets all results.
        progress: Show a progress bar.

    Returns:
        An fp32 CPU tensor `(prompts, tasks)`, with tasks in the order of `model.task_names` or `model.peft_config`.

    Example:
        >>> score_tasks(model, tokenizer, ["Will it rain in Rome?"]).shape
        torch.Size([1, 2])
    """
    router = Router(model, tokenizer, max_batch_tokens, accelerator, progress)
    return router.losses(router.encode(prompts))


def add_prototypes(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Mapping[str, Iterable[Prompt]],
    *,
    router_encoder: str | Path | None = None,
) -> None:
    """Let learned tasks be routed by meaning, without training. It replaces any prototypes that they have.

    Args:
        model: A model with a bank, which is changed in place.
        tokenizer: The base model's tokenizer.
        prompts: For each task, a sample of its requests, as strings or conversations. Some hundreds are plenty.
        router_encoder: By default the bank's, or else the usual one. To change it, give prompts for all tasks.

    Example:
        >>> add_prototypes(model, tokenizer, {"rides": [f"A cab for {seats} people" for seats in range(2, 20)]})
    """
    bank = require_bank(model)
    PromptFormat.saved_in(model, tokenizer)  # which refuses another tokenizer
    requests = {}
    for task, given in prompts.items():
        if isinstance(given, str | Mapping) or bank.task_names[bank.index_of(task)] not in bank.manifest.tasks:
            raise ValueError(f"Task {task!r} must be finished, and its prompts a list of strings or of conversations.")
        requests[task] = [
            user_turns(prompt_messages(prompt, f"Task {task!r}, prompt {row}")) for row, prompt in enumerate(given)
        ]
    replace_prototypes(bank, tokenizer, requests, router_encoder)
