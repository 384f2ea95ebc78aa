"""What a dialogue task records in its bank: the intents, slots and values that it saw in training."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from ...bank.manifest import DIALOGUE
from ...bank.tasks import Bank
from ...privacy.grounding import unsaid_identifiers
from ...privacy.sharing import LEAST_FOR_TEXT, is_plain
from .calls import check_name
from .state import Exchange, State

OPEN_SHARE = 0.1  # of a slot's values being unsaid and rare, above which more such are to be expected


@dataclass(frozen=True)
class Schema:
    """The calls that a stateful task can make. A value must be words of the conversation, or one of `values`.

    Attributes:
        slots: For each intent, the slots that held a value, and all of an intent whose slots it always took over.
        requested: For each intent, the slots that a user asked about.
        values: For each slot, the values that it often took though nobody had said them, as `2` for "two". None if
            these are an open set, as dates in a standard form are.
        max_length: The tokens in the task's longest possible training sequence.
        replies: Whether the task learned to word replies.
        shared: The unsaid values and identifiers that so many dialogues had that they are no customer's own.

    Example:
        >>> schema = Schema({"Ride": ["seats"]}, {"Ride": ["fare"]}, {"seats": ["2"]}, max_length=512, replies=True)
        >>> schema.fits(State("taxi", "Ride", {"seats": "2"}))
        True
    """

    slots: dict[str, list[str]]
    requested: dict[str, list[str]]
    values: dict[str, list[str] | None]
    max_length: int
    replies: bool
    shared: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, bank: Bank | None, task: str) -> Schema | None:
        """None for a task of plain prompts and completions."""
        saved = bank.task_info(task).get(DIALOGUE) if bank is not None else None
        return None if saved is None else cls(**saved)

    @classmethod
    def seen_in(
        cls, dialogues: Iterable[Sequence[Exchange]], max_length: int, replies: bool, are_few: bool = False
    ) -> Schema:
        """A rare value is not stored. Corrections `are_few`, and a slot that one of them gives such a value is open."""
        slots: dict[str, set[str]] = defaultdict(set)
        requested: dict[str, set[str]] = defaultdict(set)
        unsaid: dict[str, Counter[str]] = defaultdict(Counter)
        unsaid_in: dict[str, set[str]] = defaultdict(set)  # for each value, the dialogues up to its first use
        changes: Counter[str] = Counter()
        follows: dict[tuple[str, str], bool] = {}  # for each change of intent, whether the slots always outlived it
        has_reply = False
        for exchanges in dialogues:
            said = ""
            before = dict[str, str]()
            intent = None
            used: set[str] = set()
            for exchange in exchanges:
                state = exchange.state
                said += _marked(f"{exchange.user} ")
                if state.intent is not None:
                    slots[state.intent].update(state.slots)
                    requested[state.intent].update(state.requested)
                    if intent not in (None, state.intent) and before:
                        step = str(intent), state.intent
                        follows[step] = follows.get(step, True) and before.keys() <= state.slots.keys()
                    intent = state.intent
                for slot, value in state.slots.items() - before.items():
                    changes[slot] += 1
                    unsaid[slot][value] += _marked(value) not in said
                    if _marked(value) not in said and value not in used:
                        unsaid_in[value].add(said)
                    used.add(value)
                said = said + _marked(f"{exchange.reply} ")
                before = state.slots
                has_reply |= bool(exchange.reply)
        for earlier, later in sorted(step for step, is_kept in follows.items() if is_kept):
            slots[later] |= slots[earlier]
        for name in set(slots).union(*slots.values(), *requested.values()):
            check_name(name)
        shared = {value for value, starts in unsaid_in.items() if len(starts) >= LEAST_FOR_TEXT}
        values: dict[str, list[str] | None] = {}
        for slot, counts in sorted(unsaid.items()):
            kept = [value for value in sorted(+counts) if value in shared or is_plain(value)]
            rare = counts.total() - sum(counts[value] for value in kept)
            values[slot] = None if rare > (0 if are_few else OPEN_SHARE * changes[slot]) else kept
        held = {value for kept in values.values() for value in kept or ()}
        shared = {value for value in shared if value in held or unsaid_identifiers(value, ())}
        return cls(_sorted(slots), _sorted(requested), values, max_length, replies and has_reply, sorted(shared))

    def merged(self, other: Schema) -> Schema:
        """All that either has seen."""
        values = self.values | other.values
        for slot in self.values.keys() & other.values.keys():
            ours = self.values[slot]
            theirs = other.values[slot]
            values[slot] = None if ours is None or theirs is None else sorted({*ours, *theirs})
        slots, requested = (
            _sorted({intent: {*ours.get(intent, ()), *theirs.get(intent, ())} for intent in ours | theirs})
            for ours, theirs in ((self.slots, other.slots), (self.requested, other.requested))
        )
        max_length = max(self.max_length, other.max_length)
        replies = self.replies or other.replies
        return Schema(slots, requested, values, max_length, replies, sorted({*self.shared, *other.shared}))

    def fits(self, state: State) -> bool:
        """Whether a state names only an intent, and slots of that intent, that training had."""
        if state.intent is None:
            return True
        return (
            state.intent in self.slots
            and set(state.slots) <= set(self.slots[state.intent])
            and set(state.requested) <= set(self.requested[state.intent])
        )

    def narrowed(self, state: State) -> State:
        """A state without the slots that an earlier intent left, and that its own does not take."""
        if state.intent is None:
            return state
        taken = self.slots[state.intent]
        return replace(state, slots={slot: value for slot, value in state.slots.items() if slot in taken})


def pieces(text: str) -> list[str]:
    """Words and single other characters. A copied value is a run of these."""
    return re.findall(r"\w+|\W", text)


def _marked(text: str) -> str:
    return "".join(f"\n{piece}\n" for piece in pieces(text))


def _sorted(names: dict[str, set[str]]) -> dict[str, list[str]]:
    return {intent: sorted(names[intent]) for intent in sorted(names)}
