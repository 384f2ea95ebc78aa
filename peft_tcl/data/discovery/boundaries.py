"""Check where conversations change their task, by what the turns mean.

Words alone mislead in a small log, which has each of them a few times: "thanks" seems to speak for the task that ends
most conversations. So the encoder compares the turns in doubt with each task's subject.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.preprocessing import normalize

from peft_tcl.chat.messages import Function
from peft_tcl.data.discovery.log import NO_TASK, Integers, Log
from peft_tcl.data.discovery.tool_groups import ToolGroups
from peft_tcl.data.discovery.words import Embed, Floats, described
from peft_tcl.utils.grouping import grouped
from peft_tcl.utils.seeds import sampled

# What speaks for a boundary, in nats. Chosen on samples of 14 to 150 of SGD's validation dialogues.
WORDS, WORDS_ALONE = 0.1, 0.3  # for each nat by which the words after it favour the new task, with meaning and without
MEANING = 7.0  # for each unit of cosine by which those requests and replies are nearer to the new task
OPENING = 10.0  # for the cosine of the first of those requests with it
LENGTH = 3.0  # for the logarithm of that request's length, since "thanks" and "yes" bring no subject up
NEARER = 0.15  # how much nearer to its task one request of a detour must be than to the task that it leaves
MAX_TURNS = 2000  # that are embedded for each check. A log with more has enough words for the rest.
REQUESTS_A_TASK = 32  # that stand for a task without tools


@dataclass(frozen=True)
class _Change:
    """Some `turns`, among which a conversation seems to go from the `old` task to the `new` one."""

    turns: range
    old: int
    new: int


@dataclass(frozen=True)
class Subjects:
    """For each task, what it is about, as `rows` of length 1."""

    rows: Mapping[int, Floats]
    embed: Embed

    @classmethod
    def of(cls, log: Log, sure: Integers, functions: Sequence[Function], tools: ToolGroups, embed: Embed) -> Subjects:
        """A tool's row is halfway between its definition and its requests. A task without tools has only requests."""
        rows = {}
        for label, own in grouped((label, tool) for tool, label in tools.labels.items()).items():
            definitions = embed([described(functions[tool]) for tool in own])
            sums = [row + tools.meanings.get(tool, 0.0) for tool, row in zip(own, definitions, strict=True)]
            rows[label] = normalize(sums)
        turns = np.flatnonzero(~np.isin(sure, [NO_TASK, *rows]))
        for label, requests in grouped((int(sure[at]), log.turns[at].request) for at in turns).items():
            embeddings = embed(sampled(requests, REQUESTS_A_TASK, "subjects"))
            rows[label] = normalize(embeddings.mean(0, keepdims=True))
        return cls(rows, embed)

    def cosines(self, log: Log, changes: Sequence[_Change]) -> dict[_Change, tuple[Floats, Floats]]:
        """For as many changes as may be embedded, the cosines with the old task and with the new one.

        Each is `(turns, 2)`, of the request and of the reply, with 0 for one that has no text.
        """
        changes = [change for change in changes if change.old in self.rows and change.new in self.rows]
        ends = np.cumsum([len(change.turns) for change in changes])
        ends = ends[ends <= MAX_TURNS]
        if not len(ends):
            return {}
        changes = changes[: len(ends)]
        turns = [log.turns[at] for change in changes for at in change.turns]
        texts = [text for turn in turns for text in (turn.request, turn.reply)]
        embeddings = self.embed(texts) * np.array([[bool(text)] for text in texts])
        parts = np.split(embeddings.reshape(len(turns), 2, -1), ends[:-1])
        return {
            change: ((part @ self.rows[change.old].T).max(2), (part @ self.rows[change.new].T).max(2))
            for change, part in zip(changes, parts, strict=True)
        }


def without_false_detours(log: Log, labels: Integers, sure: Integers, subjects: Subjects) -> Integers:
    """A detour is a task's stretch of a conversation with no sure turn. It stays only if it asks for that task."""
    kept = labels.copy()
    for detour, (to_old, to_new) in subjects.cosines(log, list(_detours(log, labels, sure))).items():
        if (to_new - to_old)[:, 0].max() < NEARER:
            kept[detour.turns] = detour.old
    return kept


def with_boundaries_placed(
    log: Log, labels: Integers, sure: Integers, weights: csr_matrix, subjects: Subjects
) -> Integers:
    """With each change of task between two sure turns at its likeliest request. `weights` are a `TurnModel`'s."""
    gaps = list(_gaps(log, labels, sure))
    cosines = subjects.cosines(log, gaps)
    placed = labels.copy()
    for (old, new), alike in grouped(((gap.old, gap.new), gap) for gap in gaps).items():
        words = log.words[np.concatenate([gap.turns for gap in alike])]
        nats = (words @ (weights[new] - weights[old]).T).toarray().ravel()
        ends = np.cumsum([len(gap.turns) for gap in alike])
        for gap, by_words in zip(alike, np.split(nats, ends[:-1]), strict=True):
            lengths = np.array([len(log.turns[at].request) for at in gap.turns])
            boundary = gap.turns[_likeliest_boundary(by_words, lengths, cosines.get(gap))]
            placed[gap.turns.start : boundary] = old
            placed[boundary : gap.turns.stop] = new
    return placed


def _likeliest_boundary(by_words: Floats, lengths: Integers, cosines: tuple[Floats, Floats] | None) -> int:
    """Which of a gap's turns is the new task's first. `lengths` are those of their requests."""
    as_first = np.where(lengths > 0, LENGTH * np.log1p(lengths), -np.inf)
    if cosines is None:
        leanings = WORDS_ALONE * by_words
    else:
        to_old, to_new = cosines
        leanings = WORDS * by_words + MEANING * (to_new - to_old).sum(1)
        as_first += OPENING * to_new[:, 0]
    from_there_on = np.cumsum(leanings[::-1])[::-1]
    return int((as_first + from_there_on).argmax())


def _detours(log: Log, labels: Integers, sure: Integers) -> Iterator[_Change]:
    """Each is compared with the conversation's last sure turn before it, or else with its first."""
    starts = np.union1d(log.starts, np.flatnonzero(np.diff(labels)) + 1)
    for run in np.flatnonzero(np.maximum.reduceat(sure, starts[:-1]) == NO_TASK):
        turns = range(starts[run], starts[run + 1])
        known = [at for at in log.span(log.conversation_of[turns.start]) if sure[at] != NO_TASK]
        if known:
            nearest = max((at for at in known if at < turns.start), default=known[0])
            yield _Change(turns, int(sure[nearest]), int(labels[turns.start]))


def _gaps(log: Log, labels: Integers, sure: Integers) -> Iterator[_Change]:
    """The turns after a sure one, up to and with the next, if they have one change of task and a choice of requests."""
    for before, after in pairwise(np.flatnonzero(sure != NO_TASK).tolist()):
        if sure[before] != sure[after] and log.conversation_of[before] == log.conversation_of[after]:
            turns = range(before + 1, after + 1)
            changes = np.count_nonzero(np.diff(labels[before : after + 1]))
            if changes == 1 and sum(bool(log.turns[at].request) for at in turns) > 1:
                yield _Change(turns, int(sure[before]), int(sure[after]))
