"""Prototypes: each task's clusters of the embeddings of its requests. They score a prompt by what it means."""

from __future__ import annotations

import heapq
import logging
import math
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import torch
from transformers import PreTrainedTokenizerBase

from ..bank.config import DEFAULT_ENCODER, encoder_name
from ..bank.history import Change, changing
from ..bank.prototypes import TaskPrototypes, encoders_of
from ..bank.tasks import Bank
from ..chat.tokens import token_ids
from ..privacy.census import pseudonymised_requests
from ..utils.options import overridden
from .clusters import LEAST_SIZE, Closeness, Clusters, Scatter, clustered, low_rank, whitening
from .encoder import SentenceEncoder, load_encoder
from .turns import is_short

logger = logging.getLogger(__name__)

MAX_TEXTS = 4000  # of a task's openings, and as many of its later turns
FOLDS, HELD_OUT = 5, 250
# Few requests cover less of their task, so new ones lie farther from them. Chosen on CLINC150's validation data.
SMALL_TASK_BONUS, MAX_BONUS = 10.0, 1.5


def bonus(clusters: Clusters) -> float:
    return min(SMALL_TASK_BONUS / math.sqrt(clusters.counts.sum()), MAX_BONUS)


class Prototypes:
    """A scorer over one set of clusters for each of `tasks`, which are positions in the bank."""

    def __init__(self, encoder: SentenceEncoder, sets: Mapping[int, Clusters], whitening: torch.Tensor) -> None:
        self.encoder = encoder
        self.tasks = torch.tensor(list(sets))
        self._closeness = Closeness(list(sets.values()), whitening)
        self._bonus = torch.tensor(list(map(bonus, sets.values())))

    def costs(self, tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]) -> torch.Tensor:
        return -self.closeness(self.encoder.embed(as_texts(tokenizer, prompts)))

    def closeness(self, points: torch.Tensor) -> torch.Tensor:
        return self._closeness(points) + self._bonus


def as_texts(tokenizer: PreTrainedTokenizerBase, prompts: Sequence[Sequence[int]]) -> list[str]:
    return [tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip() for ids in prompts]


def turns_of(task: TaskPrototypes) -> Clusters:
    return Clusters(task.centres, task.counts)


def openings_of(task: TaskPrototypes) -> Clusters | None:
    return Clusters(task.opening_centres, task.opening_counts) if len(task.opening_counts) else None


def scatter_of(task: TaskPrototypes) -> Scatter:
    return Scatter(task.directions, task.variances, float(task.counts.sum()))


def encoder_of(bank: Bank) -> SentenceEncoder:
    return load_encoder(str(bank.config.router_encoder), bank.shared.sketch.device)


def encoder_in_use(bank: Bank) -> SentenceEncoder | None:
    return encoder_of(bank) if bank.config.router_encoder and encoders_of(bank.manifest) else None


def check_made_by(bank: Bank, encoder: SentenceEncoder, tasks: Iterable[str]) -> dict[str, TaskPrototypes]:
    """The prototypes of those `tasks` that have some, once it is clear that `encoder` made them."""
    stored = {task: found for task in tasks if (found := TaskPrototypes.of(bank.manifest, task))}
    other = next((task for task, found in stored.items() if not found.is_from(encoder.probe)), None)
    if other:
        raise ValueError(
            f"The prototypes of task {other!r} come from the encoder {encoders_of(bank.manifest)[other]!r}, and "
            f"{bank.config.router_encoder!r} has other weights. Pass that encoder, or make new prototypes for all "
            "tasks with `peft-tcl prototypes`."
        )
    return stored


def check_encoder(bank: Bank) -> None:
    """Before training. A new bank can do without the default encoder, which its user may never have heard of."""
    try:
        if bank.config.router_encoder is not None:
            check_made_by(bank, encoder_of(bank), bank.manifest.tasks)
    except OSError as error:
        if bank.config.router_encoder != DEFAULT_ENCODER or encoders_of(bank.manifest):
            raise
        bank.config.router_encoder = None
        logger.warning(f"This bank will route by words alone, until `peft-tcl prototypes` adds their meaning. {error}")


@torch.autocast("cpu", enabled=False)
def learn_prototypes(
    bank: Bank, name: str, tokenizer: PreTrainedTokenizerBase, conversations: Iterable[Sequence[str]], keep: bool = True
) -> None:
    """Summarise a task's requests, given as the user's turns of each conversation. `keep` adds to what it has."""
    if bank.config.router_encoder is None:
        return
    encoder = encoder_of(bank)
    earlier = TaskPrototypes.of(bank.manifest, name) if keep else None
    # As tokens and back, which is how the router reads them.
    first, rest = (
        dict(zip(as_texts(tokenizer, ids), map(len, ids), strict=True))
        for ids in (token_ids(tokenizer, texts) for texts in _sample(conversations))
    )
    # An encoder may ignore case and spacing, and would then fill a cluster with copies of one request.
    kept = set({" ".join(text.casefold().split()): text for text in reversed([*first, *rest])}.values())
    rest = {text: length for text, length in rest.items() if text in kept and text not in first}
    first = {text: length for text, length in first.items() if text in kept}
    if len(first) + len(rest) < LEAST_SIZE:
        if earlier is None and first:
            logger.warning(f"Task {name!r} gets no prototypes for routing, which take {LEAST_SIZE} different requests.")
        return
    points = encoder.embed([*first, *rest])
    lengths = torch.tensor([*first.values(), *rest.values()])
    found = _summary(points, lengths, len(first) if len(first) >= LEAST_SIZE else len(points), bool(rest), earlier)
    bank.record(name, TaskPrototypes(*found, encoder.probe).as_info(bank.config.router_encoder))


def check_enough(task: str, conversations: Iterable[Sequence[str]]) -> None:
    if len({text for turns in conversations for text in turns}) < LEAST_SIZE:
        raise ValueError(f"Task {task!r} has fewer than {LEAST_SIZE} different requests. Give it more.")


def replace_prototypes(
    bank: Bank,
    tokenizer: PreTrainedTokenizerBase,
    requests: Mapping[str, Sequence[Sequence[str]]],
    encoder: str | Path | None = None,
) -> None:
    """Make these tasks' prototypes anew, from the user's turns of conversations. An error changes nothing."""
    recorded = next(iter(encoders_of(bank.manifest).values()), DEFAULT_ENCODER)
    name = encoder_name(encoder or bank.config.router_encoder or recorded)
    if name is None or getattr(bank.config, "single_model", False):
        raise ValueError("Prototypes take an encoder, and a bank whose tasks do not all share one model.")
    for task, conversations in requests.items():
        check_enough(task, conversations)
    change = changing(bank, requests, Change("prototypes"))
    with change, overridden(bank.config, router_encoder=name), bank.undone_on_error():
        check_made_by(bank, encoder_of(bank), [task for task in bank.task_names if task not in requests])
        for task, conversations in requests.items():
            learn_prototypes(bank, task, tokenizer, pseudonymised_requests(conversations), keep=False)
    bank.config.router_encoder = name


def _sample(conversations: Iterable[Sequence[str]]) -> tuple[list[str], list[str]]:
    """Distinct openings and later turns, in an order that does not depend on theirs.

    The first turn may be a greeting, so all up to the first long one count as openings.
    """

    def some(texts: set[str]) -> list[str]:
        return heapq.nsmallest(MAX_TEXTS, texts, key=lambda text: (zlib.crc32(text.encode()), text))

    parts: list[set[str]] = [set(), set()]
    for turns in conversations:
        end = next((index for index, text in enumerate(turns, 1) if not is_short(text)), len(turns))
        for part, texts in zip(parts, (turns[:end], turns[end:]), strict=True):
            part.update(filter(None, texts))
            if len(part) > 4 * MAX_TEXTS:
                part.intersection_update(some(part))
    return some(parts[0]), some(parts[1])


def _summary(
    points: torch.Tensor, lengths: torch.Tensor, openings: int, has_later_turns: bool, earlier: TaskPrototypes | None
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The fields of `TaskPrototypes` but the probe. The first `openings` points are openings."""
    turns, scatter = _fit(points, earlier)
    opening = Clusters(points[:0], torch.zeros(0))
    if has_later_turns or (earlier and openings_of(earlier)):
        opening = _fit_openings(points[:openings], earlier)

    rows: list[torch.Tensor] = []
    for fold in range(min(FOLDS, openings)):
        left_out = torch.arange(fold, openings, FOLDS)[:HELD_OUT]
        others = points[torch.ones(len(points), dtype=torch.bool).index_fill(0, left_out, False)]
        sets, fold_scatter = _fit(others, earlier)
        first = _fit_openings(others[: openings - len(left_out)], earlier) if len(opening.counts) else sets
        closeness = Closeness([sets, first], whitening([fold_scatter]))(points[left_out])
        rows += torch.stack(
            [as_opening(*(closeness + torch.tensor([bonus(sets), bonus(first)])).T), lengths[left_out]]
        ).T
        if len(rows) >= HELD_OUT:
            break
    held_out = torch.stack(rows[:HELD_OUT])
    if earlier is not None:  # each in proportion to its texts
        size = min(HELD_OUT, len(earlier.held_out) + len(held_out))
        new = min(math.ceil(size * len(points) / turns.counts.sum()), len(held_out))
        held_out = torch.cat([earlier.held_out[: size - new], held_out[:new]])
    return turns.centres, turns.counts, opening.centres, opening.counts, scatter.directions, scatter.variances, held_out


def as_opening(by_turns: torch.Tensor, by_openings: torch.Tensor) -> torch.Tensor:
    """What a task makes of a turn that would bring it up. The shares were chosen on SGD's validation dialogues."""
    return 0.3 * by_turns + 0.7 * by_openings


def _fit(points: torch.Tensor, earlier: TaskPrototypes | None) -> tuple[Clusters, Scatter]:
    clusters, squares = clustered(points, turns_of(earlier) if earlier else None)
    if earlier is not None:
        squares += scatter_of(earlier).texts * scatter_of(earlier).matrix
    return clusters, low_rank(squares, float(clusters.counts.sum()))


def _fit_openings(points: torch.Tensor, earlier: TaskPrototypes | None) -> Clusters:
    return clustered(points, (openings_of(earlier) or turns_of(earlier)) if earlier else None)[0]
