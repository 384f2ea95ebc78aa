"""Whether a base bears bf16, for a run that was given no precision.

Rounding to bf16 hardly moves most bases' predictions. Pythia's attention scores are so large that it changes them
outright, and a task would be learned on another model than the one that answers.
"""

from __future__ import annotations

import dataclasses
import logging
from contextlib import ExitStack, suppress

import torch
import torch.nn.functional as F
from torch import nn

from ..kernels.losses import causal_lm
from ..routing.tasks import without_dropout
from ..tuners.selection import use_task
from .arguments import ContinualTrainingArguments
from .rates import random_tokens

logger = logging.getLogger(__name__)

# Nats a token. Granite has 0.0005, SmolLM2 0.003 and GPT-2 0.016. Pythia has 0.07 at 31M, and 2.2 at 70M.
MAX_DIVERGENCE = 0.04


def drop_distorting_bf16(model: nn.Module, args: ContinualTrainingArguments) -> None:
    """Turn bf16 off in the arguments, if only the hardware chose it and it distorts this base."""
    dtype = causal_lm(model, "choosing a precision").dtype
    if not (args.bf16 and args.is_precision_open) or dtype == torch.bfloat16:
        return
    if _divergence_in_bf16(model) <= MAX_DIVERGENCE:
        return
    logger.info("Training does without bf16, which changes this base's predictions.")
    needs_scaling = dtype == torch.float16 and not args.use_cpu  # of the loss, which a CPU cannot do
    # Only new arguments reset Accelerate's precision, which holds for the whole process.
    renewed = dataclasses.replace(args, bf16=False, fp16=needs_scaling)  # type: ignore[call-arg]
    for name, value in vars(renewed).items():
        setattr(args, name, value)


@torch.no_grad()
def _divergence_in_bf16(model: nn.Module) -> float:
    """The KL divergence of the rounded predictions from the base's own."""
    base = causal_lm(model, "choosing a precision")
    input_ids = random_tokens(base).to(base.device)

    def predictions(is_rounded: bool) -> torch.Tensor:
        """With a cache, because SAPT takes only such a call for a prompt."""
        with torch.autocast(base.device.type, torch.bfloat16, enabled=is_rounded):
            logits = base(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=True).logits
        return logits.flatten(0, 1).float().log_softmax(-1)

    with without_dropout(model), ExitStack() as stack:
        with suppress(ValueError):  # A method that trains all weights has no base apart from itself.
            stack.enter_context(use_task(model, None))
        return float(F.kl_div(predictions(True), predictions(False), reduction="batchmean", log_target=True))
