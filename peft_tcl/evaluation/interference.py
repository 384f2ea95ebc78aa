"""Which tasks take the requests of others. No adapter forgets, so this is the forgetting that users can see."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from ..bank.manifest import DIALOGUE, STOCK_LORA
from ..bank.prototypes import TaskPrototypes, encoders_of
from ..bank.tasks import Bank
from ..chat.prompts import Prompt
from ..generation.pseudo_queries import pseudo_queries
from ..routing.prototypes import openings_of, turns_of
from ..routing.router import Router
from ..routing.score_fusion import ScoreFusion

DRAWN, WRITTEN = 500, 200  # requests of a task, for an estimate
# The most that one task may take of another's requests, and that all may.
MAX_TAKEN, MAX_LOST = 0.03, 0.1
NEIGHBOURS, WRITING_NEIGHBOURS = 32, 3
# New requests lie farther from a centre than those that made it. Chosen on the validation data of CLINC150 and SGD.
SPREAD = 1.5
NEAR_MISS = 0.2  # in scores by meaning. Chosen on CLINC150's validation data.


@dataclass(frozen=True)
class Routes:
    """Where a task's requests go. `taken` has the share of each other task that gets any, the largest first."""

    requests: int
    taken: dict[str, float]
    examples: dict[str, Prompt]  # one of the requests that each takes, if they have words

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


def measured(router: Router, task: str, requests: Sequence[Prompt]) -> Routes:
    return _routes(router, task, requests, 0.0)


def estimated(router: Router, task: str, count: int | None = None, seed: int = 0) -> Routes:
    """For a task that `can_estimate`: from its prototypes if all tasks have some, and else from requests it writes.

    A task is more at home with its own words than with its users', so a near miss counts as a lost request.
    """
    bank = router.tasks.bank
    if bank and is_all_meaning(bank):
        return drawn_routes(bank, task, count or DRAWN, seed)
    written = list(filter(None, pseudo_queries(router, task, [[]] * (count or WRITTEN), seed)))
    return _routes(router, task, written, NEAR_MISS if ScoreFusion.of(bank) else 0.0)


def drawn_routes(bank: Bank, task: str, count: int, seed: int) -> Routes:
    """Embeddings are drawn around the task's centres. Words would settle a close call, so here it is shared out."""
    evidence = ScoreFusion.of(bank)
    own = TaskPrototypes.of(bank.manifest, task)
    assert evidence is not None and own is not None
    clusters = openings_of(own) or turns_of(own)
    generator = torch.Generator().manual_seed(seed)
    members = torch.searchsorted(clusters.counts.cumsum(0) / clusters.counts.sum(), (torch.arange(count) + 0.5) / count)
    along, across = (torch.randn(count, len(each), generator=generator) for each in (own.directions, own.variances))
    points = clusters.centres[members] + SPREAD * (along @ own.directions + across * own.variances.sqrt())
    shares = dict(zip(bank.task_names, evidence.closeness(points).softmax(1).mean(0).tolist(), strict=True))
    others = [other for other, share in shares.items() if other != task and share * count >= 0.5]
    return Routes(count, {other: shares[other] for other in sorted(others, key=lambda other: -shares[other])}, {})


def _routes(router: Router, task: str, requests: Sequence[Prompt], lead: float) -> Routes:
    taken: Counter[str] = Counter()
    examples: dict[str, Prompt] = {}
    for request, out in zip(requests, router.choose(router.encode(requests, quietly=True)), strict=True):
        winner = min(out.scores, key=lambda other: out.scores[other] + lead * (other == task))
        if winner != task:
            taken[winner] += 1
            examples.setdefault(winner, request)
    return Routes(len(requests), {other: count / len(requests) for other, count in taken.most_common()}, examples)


def is_all_meaning(bank: Bank) -> bool:
    """Whether the bank routes by prototypes, and every task has some."""
    return bank.config.router_encoder is not None and len(encoders_of(bank.manifest)) == len(bank.task_names)


def can_estimate(bank: Bank) -> list[str]:
    """The tasks that need no data. To write its requests, an adapter must have learned them as well as its replies."""
    if is_all_meaning(bank):
        return bank.task_names
    infos = ((task, bank.manifest.task_info.get(task, {})) for task in bank.task_names)
    return [task for task, info in infos if "examples" in info and DIALOGUE not in info and STOCK_LORA not in info]


def neighbours(bank: Bank, new: Iterable[str]) -> list[str]:
    """For each of the `new` tasks, the older ones whose words are most like its own, or else the latest."""
    able = list(map(bank.index_of, can_estimate(bank)))
    found = set()
    words = F.normalize(bank.shared.sketch.cpu().float().sqrt())
    count = NEIGHBOURS if is_all_meaning(bank) else WRITING_NEIGHBOURS
    for row in map(bank.index_of, new):
        alike = (words[:row] @ words[row]).tolist()
        found.update(sorted((other for other in able if other < row), key=alike.__getitem__)[-count:])
    return [bank.task_names[row] for row in sorted(found)]
