"""The learning rate for a run that is given none.

AdamW and orthogonalised steps move a weight by about the rate, whatever its gradient. What that does to the model
depends on the base: on the size of its weights and of its residual stream, and on any multipliers between them. So it
is measured. A blank adapter gets noise in the weights that start at zero, until the base's predictions have moved by
`CHANGE`. Then

    rate = factor * sqrt(noise / width)

An adapter's output is a product of two matrices that both move, so it grows as the square of the rate. And unlike
noise, the steps of its down projection line up with its inputs, so their effect grows with the base's width.

The model reads random tokens, so the measurement depends on no data, and is the same for every task and update.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel

from ..bank.tasks import require_bank
from ..chat.prompts import context_length
from ..chat.tools import Toolset
from ..kernels.losses import causal_lm
from ..routing.tasks import without_dropout
from ..tuners.selection import use_task
from ..tuners.twa.weights import HyperBank
from ..utils.options import overridden
from ..utils.seeds import seeded
from .passes import Runner

logger = logging.getLogger(__name__)

CHANGE = 0.5  # of a log-probability, against how much it varies between positions. Rounding in bf16 stays below it.
# Chosen on validation data with benchmarks/rates.py. A LoRA's is below its best, since twice the best can ruin it.
FACTORS = {"lora": 0.1, "bottleneck": 0.22}
FULL_STEP = 4  # examples. A step of fewer is noisier, and its rate falls as the square root of their number.
SCHEMAS_SHARE = (
    0.5  # of the rate, at most, for a task that reads schemas. More wears away the base's own skill at that.
)
MAX_RATE = 1e-2  # The down projections read normalised inputs, and bear no more than this on any base.
FALLBACK_RATE = 3e-3  # for a tuner with no `default_rate`, or an adapter that has no effect on the predictions

ROWS = 2
TOKENS = 32  # in each row
COMMON_TOKENS = 4096  # A vocabulary starts with its frequent tokens, and may end in untrained ones.
FIRST_NOISE = 0.05
MAX_PASSES = 8
LEVELLED_OFF = 1.0  # a change that no longer tells how far the noise is too high
FALL = 0.2  # what the noise is then multiplied by
CLOSE_ENOUGH = 1.25  # the factor from `CHANGE` within which the change is taken to be linear in the noise


class Optimizing(Runner, Protocol):
    optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None


@contextmanager
def default_rate_in_force(trainer: Optimizing) -> Iterator[None]:
    """Give the arguments a rate for the length of the block, if they have none. All processes have to enter it."""
    rate = trainer.args.learning_rate
    with overridden(trainer.args, learning_rate=_default_rate(trainer) if rate is None else rate):
        yield


def _default_rate(trainer: Optimizing) -> float:
    if trainer.optimizer_cls_and_kwargs is not None and "lr" in trainer.optimizer_cls_and_kwargs[1]:
        return trainer.optimizer_cls_and_kwargs[1]["lr"]
    bank = require_bank(trainer.model)
    if isinstance(bank, HyperBank) and bank.manifest.open_task is not None:
        rate = _measured_rate(trainer, bank)
        logger.info(f"The learning rate is {rate:g}, as measured on this base.")
    else:
        rate = getattr(bank.config, "default_rate", FALLBACK_RATE)
        logger.info(f"The learning rate is {rate:g}, this tuner's default.")
    if trainer.args.optim in ("sgd", "lomo"):
        logger.warning("The default learning rate is for optimisers that normalise their steps. Pass one for SGD.")
    return rate


def random_tokens(base: PreTrainedModel) -> torch.Tensor:
    """`(rows, tokens)` on the CPU, the same at every call."""
    vocabulary = min(COMMON_TOKENS, len(base.get_input_embeddings().weight))
    length = min(TOKENS, context_length(base) or TOKENS)
    with seeded(0):
        return torch.randint(vocabulary, (ROWS, length), device="cpu")


@torch.no_grad()
def _measured_rate(trainer: Runner, bank: HyperBank) -> float:
    base = causal_lm(trainer.model, "finding a learning rate")
    input_ids = random_tokens(base).to(trainer.args.device)

    def predictions(noise: float) -> torch.Tensor:
        """`(positions, tokens)`. Not under autocast, whose rounding alone changes Pythia's by a nat."""
        with _noisy_blank_adapter(bank, noise), use_task(trainer.model, bank.manifest.open_task):
            logits = base(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False).logits
        return logits[:, 1:].flatten(0, 1).float().log_softmax(-1)[:, :COMMON_TOKENS]

    def change_at(noise: float) -> float:
        squares = (predictions(noise) - before).square().mean(0)
        change = (squares / before.var(0)).nanmedian().sqrt().to(trainer.args.device)
        return float(trainer.accelerator.reduce(change, "mean"))  # so that all processes take the same passes

    with without_dropout(trainer.model):
        before = predictions(0.0)
        noise = noise_for_change(change_at)
    if noise is None:
        return FALLBACK_RATE
    rate = min(FACTORS[bank.config.adapter_type] * math.sqrt(noise / bank.base.hidden_size), MAX_RATE)
    toolset = Toolset.of(bank, bank.manifest.open_task or "")
    largest_share = SCHEMAS_SHARE if toolset and toolset.in_prompt else 1.0
    rate *= min(math.sqrt(trainer.args.examples_in_step / FULL_STEP), largest_share)
    return float(f"{rate:.1e}")


def noise_for_change(change_at: Callable[[float], float]) -> float | None:
    """The noise at which `change_at` gives about `CHANGE`, or None if it gives nothing to go by."""
    noise = FIRST_NOISE
    too_little = 0.0
    too_much = math.inf
    for _ in range(MAX_PASSES):
        change = change_at(noise)
        if not 0 < change < math.inf:
            return None
        factor = CHANGE / change
        if 1 / CLOSE_ENOUGH < factor < CLOSE_ENOUGH:
            return noise * factor
        if change < CHANGE:
            too_little = noise
        else:
            too_much = noise
        if too_little and too_much < math.inf:
            noise = math.sqrt(too_little * too_much)
        else:
            noise *= factor if change < LEVELLED_OFF else FALL
    return noise


@contextmanager
def _noisy_blank_adapter(bank: HyperBank, noise: float) -> Iterator[None]:
    """Make the open task a blank adapter whose zeros are normal with this deviation. Every call draws the same."""
    deltas = [block.delta.clone() for block in bank.blocks]
    try:
        with seeded(0):
            for block in bank.blocks:
                blank = block.blank()
                theta = blank + noise * torch.randn_like(blank) * (blank == 0)
                block.delta.add_(theta.to(block.delta.device) - bank.open_weights(block))
        yield
    finally:
        for block, delta in zip(bank.blocks, deltas, strict=True):
            block.delta.copy_(delta)
