"""Which of a task's identifiers are one customer's, and which are shared.

One is shared if the assistant brings it up in five different conversations, if five have it and they are at least 5% of
the task's, or if the tools' schemas have it in five conversations or in all.

An address or a number that a call uses though nobody has said it is likely to be a regular customer's, taken from their
session. So it is shared only if half of the task's conversations have it.
"""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .grounding import as_data, is_said, said_in
from .identifiers import Identifier, identifiers_in_data
from .pseudonyms import Pseudonyms
from .sharing import LEAST_FOR_TEXT, whole_conversations

SHARED_SHARE = 0.05  # of the conversations, for one that the assistant only repeats. A regular customer has fewer.
SHARED_SHARE_IN_CALLS = 0.5
ID = "dialogue_id"  # the role of a part that names the conversation of which a row is a branch
HOW_TO_KEEP = "replace_identifiers=False (--replace-identifiers false)"


class Part(NamedTuple):
    """Text or JSON data of a conversation. Its `role` is a message's, `"tools"` for the schemas, or `ID`."""

    role: str
    value: object


@dataclass(frozen=True)
class _Findings:
    """A conversation's identifiers, and the keys of those that the assistant brought up and that the schemas have."""

    identifiers: list[Identifier]
    brought_up: set[str]
    in_tools: set[str]
    from_session: set[str]  # the addresses and numbers that a call brought up


class Census:
    """Counts the different conversations that have each identifier. Those in `known_shared` are not rare.

    Attributes:
        pseudonyms: By position, for the conversations that have rare identifiers.
        unlearnable: By position, the kind of a rare identifier that the assistant gave though nobody had said it.
    """

    def __init__(self, conversations: Iterable[Sequence[Part]], known_shared: Collection[str] = ()) -> None:
        findings: dict[int, _Findings] = {}
        requests = []
        digests = []
        dialogue_ids = []
        for position, given in enumerate(conversations):
            parts = [part for part in given if part.role != ID]
            dialogue_ids.append("".join(str(part.value) for part in given if part.role == ID))
            requests.append("".join(str(part.value) for part in parts if part.role == "user"))
            found = _findings(parts)
            if found.identifiers:
                findings[position] = found
                digests.append(hashlib.sha256(ascii(parts).encode()).hexdigest())
        whole = whole_conversations(requests, dialogue_ids)
        shared = _shared(findings, whole) | {each.key for each in identifiers_in_data(list(known_shared))}
        # Only someone with all of the logs can tell which pseudonym stands for a guess.
        secret = hashlib.sha256(ascii([sorted(requests), sorted(digests)]).encode()).hexdigest() if findings else ""

        self.pseudonyms: dict[int, Pseudonyms] = {}
        self.unlearnable: dict[int, str] = {}
        self._kinds: dict[str, str] = {}
        for position, found in findings.items():
            staying = " ".join(shared.intersection(each.key for each in found.identifiers))
            rare = [each for each in found.identifiers if each.key not in staying]
            if rare:
                own_secret = hashlib.sha256(ascii([secret, requests[whole[position]]]).encode()).hexdigest()
                self.pseudonyms[position] = Pseudonyms(rare, own_secret)
                self._kinds |= {each.key: each.kind for each in rare}
                unsaid = [each for each in rare if each.key in found.brought_up]
                if unsaid:
                    self.unlearnable[position] = unsaid[0].kind

    def summary(self) -> str:
        kinds = Counter(self._kinds.values())
        listed = ", ".join(f"{kind}: {count:,}" for kind, count in sorted(kinds.items()))
        return (
            f"rare identifiers in {len(self.pseudonyms):,} example(s) are replaced by made-up ones ({listed}). "
            f"To learn them as they are, pass {HOW_TO_KEEP}"
        )


def pseudonymised_requests(conversations: Iterable[Sequence[str]]) -> list[list[str]]:
    """For conversations that are given as the user's turns alone."""
    requests = list(map(list, conversations))
    census = Census([Part("user", text) for text in turns] for turns in requests)
    for position, pseudonyms in census.pseudonyms.items():
        requests[position] = pseudonyms.in_data(requests[position])
    return requests


def _findings(parts: Sequence[Part]) -> _Findings:
    found = _Findings([], set(), set(), set())
    said = ""
    read = 0
    for place, part in enumerate(parts):
        for each in identifiers_in_data(as_data(part.value)):
            found.identifiers.append(each)
            if part.role == "tools":
                found.in_tools.add(each.key)
            elif part.role == "assistant":
                said = f"{said}\n{said_in(earlier.value for earlier in parts[read:place])}"
                read = place
                if not is_said(each, said):
                    found.brought_up.add(each.key)
                    if isinstance(part.value, Mapping) and each.kind != "code":
                        found.from_session.add(each.key)
    return found


def _shared(findings: dict[int, _Findings], whole: Sequence[int]) -> set[str]:
    """The keys that many conversations have, that the assistant brings up in several, or that the schemas always do."""
    having: dict[str, set[int]] = defaultdict(set)
    bringing_up: dict[str, set[int]] = defaultdict(set)
    listing: dict[str, set[int]] = defaultdict(set)
    for position, found in findings.items():
        keys = {each.key for each in found.identifiers}
        for conversations, own in ((having, keys), (bringing_up, found.brought_up), (listing, found.in_tools)):
            for key in own:
                conversations[key].add(whole[position])
    total = len(set(whole))
    from_session = {key for found in findings.values() for key in found.from_session}

    def is_shared(key: str) -> bool:
        if len(listing[key]) >= min(LEAST_FOR_TEXT, total):
            return True
        if key in from_session:
            return len(having[key]) >= max(LEAST_FOR_TEXT, SHARED_SHARE_IN_CALLS * total)
        is_common = len(having[key]) >= max(LEAST_FOR_TEXT, SHARED_SHARE * total)
        return is_common or len(bringing_up[key]) >= LEAST_FOR_TEXT

    return set(filter(is_shared, having))
