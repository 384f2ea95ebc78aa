"""Which tasks take the requests of others. No adapter forgets, so this is the forgetting that users can see."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
import torch.nn.functional as F

from ..bank.manifest import DIALOGUE, STOCK_LORA
from ..bank.prototypes import TaskPrototypes
from ..bank.tasks import Bank
from ..chat.prompts import Prompt
from .clusters import Closeness, whitening
from .evidence import Evidence
from .imitation import imitated_requests
from .prototypes import as_opening, bonus, encoder_of, openings_of, scatter_of, turns_of
from .router import Router

REQUESTS = 200  # that a task writes for an estimate
# The most that one task may take of another's requests, and that all may.
MAX_TAKEN, MAX_LOST = 0.03, 0.1
NEIGHBOURS = 3
# Chosen on CLINC150's validation data.
UNLIKE = 0.03  # A written request is dropped if it is farther from its task than all but this share of real ones.
NEAR_MISS = 0.2  # in scores by meaning


@dataclass(frozen=True)
class Routes:
    """Where a task's requests go. `taken` has the share of each other task that gets any, the largest first."""

    requests: int
    taken: dict[str, float]
    examples: dict[str, Prompt]  # one of the requests that each takes

    @property
    def lost(self) -> float:
        return sum(self.taken.values())

    def faults(self, task: str, max_taken: float = MAX_TAKEN, max_lost: float = MAX_LOST) -> list[str]:
        """A sentence for each limit that is passed."""
        found = [
            f"{other!r} takes {share:.1%} of the requests of {task!r}."
            for other, share in self.taken.items()
            if share > max_taken
        ]
        return found or [f"{task!r} loses {self.lost:.1%} of its requests."] * (self.lost > max_lost)


@dataclass(frozen=True)
class Imitations:
    """Requests that open a conversation with a task, as it writes them itself, and the weight of each."""

    requests: list[str]
    weights: list[float]

    @classmethod
    def of(cls, router: Router, task: str, count: int = REQUESTS, seed: int = 0) -> Imitations:
        """The task's prototypes, which depend on no other task, weed out nonsense and even out the subjects."""
        bank, texts = router.tasks.bank, list(filter(None, imitated_requests(router, task, [[]] * count, seed)))
        own = TaskPrototypes.of(bank.manifest, task) if bank and texts and Evidence.of(bank) else None
        if bank is None or own is None:
            return cls(texts, [1.0] * len(texts))
        points, turns, first = encoder_of(bank).embed(texts), turns_of(own), openings_of(own) or turns_of(own)
        found = Closeness([turns, first], whitening([scatter_of(own)]))(points)
        closeness = as_opening(found[:, 0] + bonus(turns), found[:, 1] + bonus(first))
        is_kept = closeness >= own.held_out[:, 0].quantile(UNLIKE).minimum(closeness.median())
        clusters = torch.cdist(points[is_kept], first.centres).argmin(1)
        wanted = first.counts / first.counts.sum() * len(clusters)
        weights = (wanted + 0.5) / (torch.bincount(clusters, minlength=len(wanted)) + 0.5)
        return cls(list(compress(texts, is_kept.tolist())), weights[clusters].tolist())


def measured(router: Router, task: str, requests: Sequence[Prompt]) -> Routes:
    return _routes(router, task, requests, [1.0] * len(requests), 0.0)


def estimated(router: Router, task: str, written: Imitations) -> Routes:
    """A task is more at home with its own words than with its users', so a near miss counts as a lost request."""
    return _routes(
        router, task, written.requests, written.weights, NEAR_MISS if Evidence.of(router.tasks.bank) else 0.0
    )


def _routes(router: Router, task: str, requests: Sequence[Prompt], weights: Sequence[float], lead: float) -> Routes:
    taken: dict[str, float] = defaultdict(float)
    examples: dict[str, Prompt] = {}
    outputs, total = router.choose(router.encode(requests, quietly=True)), sum(weights)
    for request, weight, out in zip(requests, weights, outputs, strict=True):
        winner = min(out.scores, key=lambda other: out.scores[other] + lead * (other == task))
        if winner != task:
            taken[winner] += weight
            examples.setdefault(winner, request)
    return Routes(
        len(requests),
        {other: taken[other] / total for other in sorted(taken, key=lambda other: -taken[other])},
        examples,
    )


def can_imitate(bank: Bank, task: str) -> bool:
    """Whether its adapter has learned its requests as well as its replies."""
    info = bank.manifest.task_info.get(task, {})
    return "examples" in info and DIALOGUE not in info and STOCK_LORA not in info


def neighbours(bank: Bank, new: Iterable[str]) -> list[str]:
    """For each of the `new` tasks, the few older ones whose words are most like its own, or else the latest."""
    tasks, found = bank.manifest.tasks, set()
    words = F.normalize(bank.shared.sketch.cpu().float().sqrt())
    for row in map(bank.index_of, new):
        alike = (words[:row] @ words[row]).tolist()
        older = [other for other in range(row) if can_imitate(bank, tasks[other])]
        found.update(sorted(older, key=alike.__getitem__)[-NEIGHBOURS:])
    return [tasks[row] for row in sorted(found)]
