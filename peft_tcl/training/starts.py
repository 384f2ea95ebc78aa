"""Read a new task's start from its data: the shares of the finished tasks in the adapter that it starts from.

The task whose adapter has the least loss on the new examples knows the subject, and the last one has the most
general skill, since each task builds on those before it. Their average also cancels what is peculiar to either.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from itertools import accumulate

from datasets import Dataset

from ..bank.tasks import require_bank
from ..routing.tasks import without_dropout
from ..tuners.twa.weights import HyperBank, Shares
from ..utils.seeds import sampled
from .examples import Row
from .passes import Runner, measure

logger = logging.getLogger(__name__)

LEAST_EXAMPLES, MOST_EXAMPLES, ENOUGH_TOKENS = 4, 16, 1024  # that each candidate is run on
TOLERANCE = 1.25  # a partner may raise the nearest task's loss by this factor. A poor one raises it far more.
PARTNERS = 3  # of the latest tasks are tried


def start_from_data(trainer: Runner, name: str, dataset: Dataset) -> None:
    """Give the open task its start, if it is new and the bank's hypernetwork is the affine one."""
    bank = require_bank(trainer.model)
    if not isinstance(bank, HyperBank) or bank.config.hypernetwork != "affine" or name in bank.manifest.tasks:
        return
    sources = bank.sources()
    if not sources or not len(dataset):
        return
    rows = _sample(dataset, name)
    weight = trainer.args.prompt_loss_weight

    def loss_of(shares: Shares) -> float:
        bank.start_from(shares)
        prompt, _, completion, _ = measure(trainer, name, rows).sum(0).nan_to_num(math.inf).tolist()
        return completion + (weight * prompt if weight else 0.0)

    with without_dropout(trainer.model):
        shares = choose_shares(sources, loss_of)
    bank.start_from(shares)
    parts = [f"{share:.0%} of {bank.task_names[position]!r}" for position, share in shares.items()]
    logger.info(f"Task {name!r} starts from {' and '.join(parts) or 'a blank adapter'}.")


def choose_shares(sources: list[int], loss_of: Callable[[Shares], float]) -> Shares:
    """Half the nearest task and half the latest sound one, unless they know nothing of use.

    A task that is sure of its own answers can have a higher loss than a blank adapter, and still learn faster. At half
    its strength it is less sure, and what it knows shows. The start is the whole, which trains better than the half.
    """
    losses = {source: loss_of({source: 1.0}) for source in sources}
    nearest = min(sources, key=losses.__getitem__)
    shares = {nearest: 1.0}
    loss = losses[nearest]
    for partner in [source for source in reversed(sources) if source != nearest][:PARTNERS]:
        mixed = loss_of(pair := {nearest: 0.5, partner: 0.5})
        if mixed <= TOLERANCE * loss:
            shares = pair
            loss = mixed
            break
    blank_loss = loss_of({})
    halved = {source: share / 2 for source, share in shares.items()}
    is_of_use = loss < blank_loss or loss_of(halved) < blank_loss
    return shares if is_of_use else {}


def _sample(dataset: Dataset, name: str) -> list[Row]:
    rows = dataset.select(sampled(range(len(dataset)), MOST_EXAMPLES, name)).to_list()
    within = sum(total <= ENOUGH_TOKENS for total in accumulate(row["length"] for row in rows))
    return rows[: max(within, LEAST_EXAMPLES)]
