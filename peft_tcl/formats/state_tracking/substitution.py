"""Value substitution: a dialogue told again with values that its task's other dialogues gave to the same slots.

A model that reads the same few dialogues many times learns their values by heart. If the values differ each time, it
has to learn where to copy them from.
"""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

from ...chat.template import any_of
from ...privacy.sharing import is_plain
from ...utils.grouping import grouped
from .state import Exchange

TRIES = 8  # to draw a value that the dialogue does not have yet
LABEL_SHARE = 0.1  # of the dialogues with a value, above which it is no copy if they do not say it
HINT_BYTES = 4  # of UTF-8, in the shortest word that can point to a value
NUMBER = re.compile(r"[-\d.,]+")

Inferred = frozenset[tuple[str, str]]  # the slots that a turn gives a value which nobody has said, with those values


@dataclass
class _Value:
    """One value of a slot, for as long as a dialogue keeps it.

    Attributes:
        inferred: What may follow from it, as a country does from a city.
        wordings: In the order that they came up, each with whether the state ever had it.
        is_copied: The state has it only because it was said word for word.
    """

    slot: str
    inferred: Inferred
    wordings: dict[str, bool] = field(default_factory=dict)
    is_copied: bool = True

    @property
    def role(self) -> Hashable:
        """Values of the same role can stand for each other, and leave the rest of the annotation true."""
        return self.slot, self.inferred, tuple(self.wordings.values())


class Substitution:
    """The values that some dialogues say, by their roles."""

    def __init__(self, dialogues: Sequence[Sequence[Exchange]]) -> None:
        self._labels = _labels_in(dialogues)
        values = (value for exchanges in dialogues for value in _values_in(exchanges, self._labels))
        self._by_role = grouped((value.role, value) for value in values if value.is_copied)

    def applied_to(self, exchanges: Sequence[Exchange], generator: random.Random) -> Sequence[Exchange]:
        """The dialogue with other values in its words and its states. The API's results stay as they were."""
        new = self._draw(_values_in(exchanges, self._labels), generator)
        if not any(new.values()):
            return exchanges
        pattern = re.compile(_as_whole_words(set(new)), re.IGNORECASE)

        def value_for(wording: str) -> str:
            return new.get(wording.lower()) or wording

        def text_for(text: str) -> str:
            return pattern.sub(lambda match: value_for(match[0]), text)

        retold = []
        for exchange in exchanges:
            slots = {slot: value_for(value) for slot, value in exchange.state.slots.items()}
            state = replace(exchange.state, slots=slots)
            retold.append(Exchange(text_for(exchange.user), state, exchange.result, text_for(exchange.reply)))
        # Where two values overlap in the words, replacing one breaks the other.
        return retold if _inferred(retold) == _inferred(exchanges) else exchanges

    def _draw(self, values: Sequence[_Value], generator: random.Random) -> dict[str, str | None]:
        """For every wording in lower case, the one that takes its place, or None if it stays."""
        taken = {wording.lower() for value in values for wording in value.wordings}
        new: dict[str, str | None] = dict.fromkeys(sorted(taken))
        settled = {wording.lower() for value in values if not value.is_copied for wording in value.wordings}
        for value in values:
            own = [wording.lower() for wording in value.wordings]
            others = self._by_role.get(value.role, []) if settled.isdisjoint(own) else []
            settled.update(own)
            for other in generator.sample(others, min(len(others), TRIES)):
                theirs = [wording.lower() for wording in other.wordings]
                if taken.isdisjoint(theirs):
                    taken.update(theirs)
                    new.update(zip(own, other.wordings, strict=True))
                    break
        return new


def _as_whole_words(wordings: set[str]) -> str:
    return rf"(?<!\w)(?:{any_of(wordings).pattern})(?!\w)"


def _is_said(wording: str, text: str) -> bool:
    return wording in text and re.search(_as_whole_words({wording}), text) is not None


def _said_so_far(exchanges: Sequence[Exchange]) -> list[str]:
    """For each exchange, all words up to the end of the user's."""
    texts = []
    said = ""
    for exchange in exchanges:
        texts.append(said + exchange.user)
        said = f"{texts[-1]}\n{exchange.reply}\n"
    return texts


def _inferred(exchanges: Sequence[Exchange]) -> list[Inferred]:
    found = []
    before: dict[str, str] = {}
    for exchange, said in zip(exchanges, _said_so_far(exchanges), strict=True):
        changed = exchange.state.slots.items() - before.items()
        found.append(frozenset((slot, value) for slot, value in changed if not _is_said(value, said)))
        before = exchange.state.slots
    return found


def _labels_in(dialogues: Sequence[Sequence[Exchange]]) -> Inferred:
    """The values that a slot often takes unsaid. Where one of them was said, that may be chance."""
    unsaid = Counter(item for exchanges in dialogues for item in frozenset().union(*_inferred(exchanges)))
    held = Counter(
        item for exchanges in dialogues for item in {item for each in exchanges for item in each.state.slots.items()}
    )
    return frozenset(item for item, count in unsaid.items() if count > LABEL_SHARE * held[item])


def _is_hinted_at(wording: str, user: str) -> bool:
    """Whether the user says only a part of it, as in "the curry one", or says it inside a longer word."""
    words = [word for word in re.findall(r"\w+", wording.lower()) if len(word.encode()) >= HINT_BYTES]
    return not _is_said(wording.lower(), user.lower()) and any(word in user.lower() for word in words)


def _can_be_copy(wording: str, said: str) -> bool:
    """A bare number, or a word such as "yes", often means something else nearby."""
    return _is_said(wording, said) and not is_plain(wording) and not NUMBER.fullmatch(wording)


def _values_in(exchanges: Sequence[Exchange], labels: Inferred) -> list[_Value]:
    values = []
    current: dict[str, _Value] = {}
    inferred = _inferred(exchanges)
    for turn, (exchange, said) in enumerate(zip(exchanges, _said_so_far(exchanges), strict=True)):
        for slot, held in exchange.state.slots.items():
            listed = [held, *exchange.listed.get(slot, ())]
            if slot not in current or current[slot].wordings.keys().isdisjoint(listed):
                later = [item for each in inferred[turn:] for item in each if not is_plain(item[1])]
                is_copied = (slot, held) not in labels and not _is_hinted_at(held, exchange.user)
                current[slot] = _Value(slot, inferred[turn].union(later), is_copied=is_copied)
                values.append(current[slot])
            value = current[slot]
            for wording in listed:
                if wording not in value.wordings:
                    value.wordings[wording] = False
                    value.is_copied &= _can_be_copy(wording, said)
            value.wordings[held] = True
    return values
