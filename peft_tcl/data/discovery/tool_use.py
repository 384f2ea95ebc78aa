"""How a log uses its tools: the requests that lead to each, and which are called together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.preprocessing import normalize

from peft_tcl.data.discovery.log import Log
from peft_tcl.data.discovery.words import Embed, Floats, incidence, word_counts, word_weights
from peft_tcl.utils.seeds import sampled

LOOK_BACK = 8  # turns before a call, among which its request is looked for
MAX_LEADS = 200  # of one tool, whose words are counted
MAX_REQUESTS = 2400  # that are embedded, for all tools together
MOST_A_TOOL, FEWEST_A_TOOL = 32, 2
DOUBT = 3  # imagined uses, which keep a coincidence from looking like a habit


@dataclass(frozen=True)
class Together:
    """`counts[a, b]` is how many of a `total` of conversations, or of requests, have calls of both tools."""

    counts: Floats
    total: int
    alone: Floats  # for each tool, how many have no other

    @classmethod
    def of(cls, sets: Sequence[Collection[int]], tools: int) -> Together:
        members = incidence(sets, tools)
        alone = members.T @ (members.getnnz(axis=1) == 1).astype(np.float32)
        return cls((members.T @ members).toarray(), len(sets), alone)

    @property
    def uses(self) -> Floats:
        return self.counts.diagonal()

    @cached_property
    def given(self) -> Floats:
        """`[a, b]`: the share of the uses of `a` that have `b` too."""
        return self.counts / (self.uses[:, None] + 1)

    @property
    def accompanied(self) -> Floats:
        """For each tool, the share of its uses that have another."""
        return (self.uses - self.alone) / (self.uses + 1)

    @property
    def beyond_chance(self) -> Floats:
        """From 0, if two tools meet no more often than chance has it, to 1, if the rarer never comes alone."""
        expected = np.outer(self.uses, self.uses) / max(self.total, 1)
        most = np.minimum.outer(self.uses, self.uses)
        return ((self.counts - expected) / (most - expected + DOUBT)).clip(0, 1)


@dataclass(frozen=True)
class ToolUse:
    """Of the tools of a `ToolIndex`.

    Attributes:
        leads: For the first call of a tool in each conversation, the turns since the last request that led to a call.
        openings: For each tool, the conversations in which it is the first to be called.
    """

    leads: dict[int, list[range]]
    openings: Floats
    in_conversations: Together
    in_requests: Together

    @classmethod
    def of(cls, log: Log, tools: int, ignored: Collection[int]) -> ToolUse:
        leads = defaultdict(list)
        openings = np.zeros(tools, np.float32)
        conversations = []
        requests: list[set[int]] = []
        for span in map(log.span, range(len(log.rows))):
            seen: set[int] = set()
            answering: set[int] = set()
            start = span.start
            for at in span:
                turn = log.turns[at]
                if turn.request and answering:
                    start = at
                    answering = set()
                for tool in (tool for tool in turn.tools if tool not in ignored):
                    if tool not in seen:
                        leads[tool].append(range(max(start, at - LOOK_BACK), at + 1))
                    if not answering:
                        requests.append(answering)
                    openings[tool] += not seen
                    seen.add(tool)
                    answering.add(tool)
            conversations.append(seen)
        return cls(dict(leads), openings, Together.of(conversations, tools), Together.of(requests, tools))


def tool_meanings(log: Log, use: ToolUse, embed: Embed) -> dict[int, Floats]:
    """For each tool, the mean embedding of some requests for it, of length 1.

    The turn before a call is often a mere "yes". So a call's request is the turn of its lead whose words are most
    typical of the tool.
    """
    leads = {tool: sampled(spans, MAX_LEADS, "leads") for tool, spans in use.leads.items()}
    turns = sorted({at for spans in leads.values() for span in spans for at in span if log.turns[at].request})
    if not turns:
        return {}
    row_of = {at: row for row, at in enumerate(turns)}
    rows = {tool: [[row_of[at] for at in span if at in row_of] for span in spans] for tool, spans in leads.items()}
    words = word_counts(log.turns[at].request for at in turns)
    weights = word_weights(incidence([set().union(*each) for each in rows.values()], len(turns)) @ words)
    wanted = int(np.clip(MAX_REQUESTS // len(leads), FEWEST_A_TOOL, MOST_A_TOOL))
    texts = {}
    for position, (tool, choices) in enumerate(rows.items()):
        chosen = [_most_typical(each, words, weights[position]) for each in [*filter(None, choices)][:wanted]]
        if chosen:
            texts[tool] = [log.turns[turns[row]].request for row in chosen]
    embeddings = embed([text for each in texts.values() for text in each])
    sums = np.add.reduceat(embeddings, np.cumsum([0, *map(len, texts.values())])[:-1])
    return dict(zip(texts, normalize(sums), strict=True))


def _most_typical(rows: list[int], words: csr_matrix, weights: csr_matrix) -> int:
    return rows[int((normalize(words[rows]) @ weights.T).toarray().argmax())]
