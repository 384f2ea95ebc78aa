"""Group the conversations that call no tool of any task, by the meaning of their opening requests."""

from __future__ import annotations

import heapq
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from sklearn.preprocessing import normalize

from peft_tcl.data.discovery.clustering import clusters
from peft_tcl.data.discovery.log import NO_TASK, Integers, Log
from peft_tcl.data.discovery.words import Embed, Floats
from peft_tcl.routing.turns import is_short
from peft_tcl.utils.grouping import grouped

MAX_OPENINGS, MAX_LATER = 3000, 1500  # requests that are embedded. The others are sorted by their words.
# Chosen on the validation requests of CLINC150 and Snips, and on SGD's validation dialogues without their calls.
NEIGHBOURS, NEIGHBOURLY = 10, 0.4  # A request stands for the mean of so many others, if they are so near.
COHESIVE = 0.2  # the least mean cosine among the requests for one reply, for them to stay together
TOGETHER = 0.45  # the least mean cosine between two groups that are one task
NEAR = 0.2  # the least for a small group to join another
SMALL_SHARE = 0.02
KNOWN, KNOWN_ON_AVERAGE = 0.75, 0.6  # the cosines with a task's nearest centre that give it a request, and a group
AGREEING, LIKE_AN_OPENING = 4, 0.55  # so many openings, with this mean cosine, settle a later request
FEWEST = 3  # requests that can show a subject


@dataclass(frozen=True)
class Topics:
    """The labels of some opening `requests`, of `later` ones that bring a subject up as those do, and of the
    `replies` that are classes, such as the names of intents."""

    requests: dict[str, int] = field(default_factory=dict)
    later: dict[str, int] = field(default_factory=dict)
    replies: dict[str, int] = field(default_factory=dict)

    def labels(self, log: Log, conversation: int) -> dict[int, int]:
        """By turn, from the conversation's opening on."""
        opening, *rest = range(opening_of(log, conversation), log.span(conversation).stop)
        by_request = self.requests.get(log.turns[opening].request, NO_TASK)
        labels = {opening: self.replies.get(_only_reply(log, conversation), by_request)}
        return labels | {at: self.later.get(log.turns[at].request, NO_TASK) for at in rest}


def opening_of(log: Log, conversation: int) -> int:
    """The first turn whose request is more than a greeting, or else the first."""
    span = log.span(conversation)
    return next((at for at in span if not is_short(log.turns[at].request)), span.start)


def find_topics(
    log: Log, conversations: Sequence[int], centres: Mapping[int, Floats], embed: Embed, first: int, least: int
) -> Topics:
    """`centres` has those of the tasks that there are already. New groups get the labels from `first` on."""
    openings = grouped((log.turns[opening_of(log, each)].request, each) for each in conversations)
    texts = heapq.nsmallest(MAX_OPENINGS, openings, key=lambda text: (zlib.crc32(text.encode()), text))
    if not texts:
        return Topics()
    embeddings = embed(texts)
    classes = _classes([_only_reply(log, openings[text][0]) for text in texts], embeddings)
    points = _smoothed(embeddings)
    for rows in classes.values():
        points[rows] = normalize(embeddings[rows].mean(0, keepdims=True))
    sizes = np.array([len(openings[text]) for text in texts]) * len(openings) / len(texts)

    nearest, nearness = _nearest_tasks(points, centres)
    labels = first + clusters(points @ points.T, TOGETHER)
    for rows in grouped((label, row) for row, label in enumerate(labels.tolist())).values():
        is_known = nearness[rows].mean() >= KNOWN_ON_AVERAGE
        labels[rows] = np.where(is_known | (nearness[rows] >= KNOWN), nearest[rows], labels[rows])
    _join_small_groups(labels, points, sizes, first, max(least, SMALL_SHARE * sizes.sum()))
    replies = {reply: int(labels[rows[0]]) for reply, rows in classes.items()}
    later = _later_requests(log, (openings[text][0] for text in texts))
    later_labels = _like_openings(embed(later), embeddings, labels, centres).tolist() if later else []
    return Topics(dict(zip(texts, labels.tolist(), strict=True)), dict(zip(later, later_labels, strict=True)), replies)


def _later_requests(log: Log, conversations: Iterable[int]) -> list[str]:
    turns = (at for each in conversations for at in range(opening_of(log, each) + 1, log.span(each).stop))
    requests = (log.turns[at].request for at in turns if not is_short(log.turns[at].request))
    return list(dict.fromkeys(islice(requests, MAX_LATER)))


def _like_openings(points: Floats, openings: Floats, labels: Integers, centres: Mapping[int, Floats]) -> Integers:
    """The label on which each point's nearest openings agree, if they are near, or else that of a centre as near."""
    cosines = points @ openings.T
    nearest = np.argsort(-cosines, axis=1, kind="stable")[:, :AGREEING]
    is_near = np.take_along_axis(cosines, nearest, axis=1).mean(1) >= LIKE_AN_OPENING
    do_agree = (labels[nearest] == labels[nearest[:, :1]]).all(1)
    tasks, nearness = _nearest_tasks(points, centres)
    return np.where(is_near & do_agree, labels[nearest[:, 0]], np.where(nearness >= KNOWN, tasks, NO_TASK))


def _only_reply(log: Log, conversation: int) -> str:
    span = log.span(conversation)
    return log.turns[span.start].reply if len(span) == 1 else ""


def _classes(replies: Sequence[str], embeddings: Floats) -> dict[str, list[int]]:
    """The rows of each reply that is given to requests of one meaning. "Yes" and "Sorry" are given to all kinds."""
    classes = {}
    for reply, rows in grouped((reply, row) for row, reply in enumerate(replies) if reply).items():
        if len(rows) >= FEWEST:
            cosines = np.square(embeddings[rows].sum(0)).sum() - len(rows)
            if cosines / (len(rows) * (len(rows) - 1)) >= COHESIVE and not _is_split(embeddings[rows]):
                classes[reply] = rows
    return classes


def _is_split(embeddings: Floats) -> bool:
    """Whether these requests are of two unrelated subjects, each with a good part of them."""
    sizes = np.bincount(clusters(embeddings @ embeddings.T, COHESIVE * 0.75))
    return (sizes >= max(FEWEST, 0.25 * len(embeddings))).sum() > 1


def _smoothed(embeddings: Floats) -> Floats:
    """A mean over neighbours keeps the subject, and loses the names and the wording."""
    cosines = embeddings @ embeddings.T
    kth = max(len(cosines) - NEIGHBOURS, 0)
    bar = np.partition(cosines, kth, axis=1)[:, kth].clip(min=NEIGHBOURLY)
    return normalize((cosines >= bar[:, None]).astype(np.float32) @ embeddings)


def _nearest_tasks(points: Floats, centres: Mapping[int, Floats]) -> tuple[Integers, Floats]:
    """For each point, the task with the nearest centre, and their cosine."""
    if not centres:
        return np.full(len(points), NO_TASK), np.zeros(len(points), np.float32)
    cosines = np.stack([(points @ each.T).max(1) for each in centres.values()], axis=1)
    return np.array(list(centres))[cosines.argmax(1)], cosines.max(1)


def _join_small_groups(labels: Integers, points: Floats, sizes: Floats, first: int, enough: float) -> None:
    """Smallest first, each new group joins the nearest other if that is near. A stray joins any new task."""
    groups = np.unique(labels[labels >= first])
    members = (labels == groups[:, None]).astype(np.float32)
    sums = members @ points
    counts = members.sum(1)
    weights = members @ sizes
    is_open = weights < enough
    while is_open.any():
        group = int(np.where(is_open, weights, np.inf).argmin())
        is_open[group] = False
        is_other = (counts > 0) & (np.arange(len(groups)) != group)
        cosines = np.where(is_other, sums @ sums[group] / (counts.clip(min=1) * counts[group]), -np.inf)
        is_near = cosines.max() >= NEAR
        if not is_near and weights[group] < FEWEST and (labels >= first).all():
            cosines[weights < enough] = -np.inf
            is_near = np.isfinite(cosines.max())
        if is_near:
            other = int(cosines.argmax())
            labels[labels == groups[group]] = groups[other]
            for totals in (sums, counts, weights):
                totals[other] += totals[group]
                totals[group] = 0
            is_open[other] = weights[other] < enough
