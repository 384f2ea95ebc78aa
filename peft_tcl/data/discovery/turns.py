"""Give every turn a task, from the few turns whose task is sure.

A naive Bayes model learns each task's words from those. Viterbi's algorithm then finds each conversation's likeliest
tasks, with a price for a change, and the model learns again from the result.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_matrix

from peft_tcl.data.discovery.log import NO_TASK, Integers, Log
from peft_tcl.data.discovery.words import Floats, word_weights

# Chosen on SGD's validation dialogues that change domain.
SWITCH_COST, LEAST_SWITCH_COST = 10.0, 2.0  # in nats, where no request changes the task and where all do
ABSENCE_COST = 6.0  # of each turn under a task whose tools its conversation never calls, if it calls others
ROUNDS = 3
MID_ANSWER_COST = 1e4  # of a change with no new request, which only a call of another task's tool can pay
SURE = 1e6
CELLS_AT_A_TIME = 1 << 22  # turns times tasks


@dataclass(frozen=True)
class TurnModel:
    """`weights` is `(tasks, words)`: what each word of a turn says for a task, in nats."""

    weights: csr_matrix
    switch_cost: float

    @classmethod
    def learned(cls, log: Log, sure: Integers, tasks: int) -> TurnModel:
        """`sure` has the task of some turns, and `NO_TASK` for the others."""
        switch_cost = max(SWITCH_COST * (1 - _switch_rate(log, sure)), LEAST_SWITCH_COST)
        model = cls(_weights(log, _filled(log, sure), tasks), switch_cost)
        for _ in range(ROUNDS - 1):
            model = cls(_weights(log, model.labels(log, sure), tasks), switch_cost)
        return model

    def labels(self, log: Log, sure: Integers) -> Integers:
        """The task of every turn."""
        costs = np.array([self.switch_cost if turn.request else MID_ANSWER_COST for turn in log.turns])
        is_call = np.array([bool(turn.tools) for turn in log.turns])
        batches = log.starts[:-1] * self.weights.shape[0] // CELLS_AT_A_TIME
        labels = []
        for conversations in np.split(np.arange(len(log.rows)), np.flatnonzero(np.diff(batches)) + 1):
            starts = log.starts[conversations[0] : conversations[-1] + 2]
            part = slice(starts[0], starts[-1])
            scores = (log.words[part] @ self.weights.T).toarray().astype(np.float64)
            given = np.flatnonzero(sure[part] != NO_TASK)
            conversation = log.conversation_of[part] - conversations[0]
            calls = given[is_call[part][given]]
            absence = np.zeros((len(conversations), scores.shape[1]))
            absence[conversation[calls]] = ABSENCE_COST
            absence[conversation[calls], sure[part][calls]] = 0.0
            scores -= absence[conversation]
            scores[given] = -SURE
            scores[given, sure[part][given]] = 0.0
            labels.append(_best_paths(scores, costs[part], starts - starts[0]))
        return np.concatenate(labels)


def _weights(log: Log, labels: Integers, tasks: int) -> csr_matrix:
    turns = np.flatnonzero(labels != NO_TASK)
    members = csr_matrix((np.ones(len(turns), np.float32), (labels[turns], turns)), (tasks, len(labels)))
    return word_weights(members @ log.words)


def _switch_rate(log: Log, sure: Integers) -> float:
    """The share of the requests between a conversation's sure turns that change the task."""
    turns = np.flatnonzero(sure != NO_TASK)
    is_within = np.diff(log.conversation_of[turns]) == 0
    requests = np.diff(np.cumsum([bool(turn.request) for turn in log.turns])[turns])
    return np.count_nonzero(np.diff(sure[turns])[is_within]) / max(requests[is_within].sum(), 1)


def _filled(log: Log, sure: Integers) -> Integers:
    """With the turns before a conversation's first sure one, between two that agree, and in the same answer as one."""
    turns = np.flatnonzero(sure != NO_TASK)
    labels = sure.copy()
    for before, at in pairwise([-1, *turns.tolist()]):
        start = log.starts[log.conversation_of[at]]
        if before < start or sure[before] == sure[at]:
            labels[max(before, start) : at] = sure[at]
    for at, turn in enumerate(log.turns):
        if labels[at] == NO_TASK and not turn.request and at != log.starts[log.conversation_of[at]]:
            labels[at] = labels[at - 1]
    return labels


def _best_paths(scores: Floats, costs: Floats, starts: Integers) -> Integers:
    """For all conversations at once, turn by turn. `scores` is `(turns, tasks)`, and is used up."""
    lengths = np.diff(starts)
    steps = [starts[:-1][lengths > step] + step for step in range(1, lengths.max())]
    for at in steps:
        before = scores[at - 1]
        scores[at] += np.maximum(before, (before.max(1) - costs[at])[:, None])
    labels = scores.argmax(1)
    for at in reversed(steps):
        stays = scores[at - 1, labels[at]] >= scores[at - 1].max(1) - costs[at]
        labels[at[stays] - 1] = labels[at[stays]]
    return labels
