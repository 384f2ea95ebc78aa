"""A task's dataset with made-up identifiers in place of its rare ones."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

from datasets import Dataset, concatenate_datasets

from ..chat.layouts import FIELDS
from ..chat.notes import Notes
from ..chat.records import conversation_of
from ..privacy.census import HOW_TO_KEEP, ID, Census, Part
from ..privacy.sharing import LEAST_FOR_TEXT
from .conversations import ROWS_AT_A_TIME, rows_of


def pseudonymised(dataset: Dataset, what: str, notes: Notes, shared: Collection[str] = ()) -> Dataset:
    """The same rows in the same layout. Values that the task already knows to be `shared` stay."""
    census = _census(dataset, what, shared)
    if census.pseudonyms:
        notes.add(f"{what}: {census.summary()}", "")
    for where, kind in _unlearnable(dataset, what, census):
        notes.add(f"a reply gives a rare {kind} that nobody had said, and is learned with a made-up one", where)
    return _replaced(dataset, census)


def pseudonymised_corrections(dataset: Dataset, what: str, shared: Collection[str]) -> Dataset:
    """Every correction is meant, so one that would be learned with another identifier is refused."""
    census = _census(dataset, what, shared)
    for where, kind in _unlearnable(dataset, what, census):
        raise ValueError(unlearnable_correction(where, kind))
    return _replaced(dataset, census)


def unlearnable_correction(where: str, kind: str) -> str:
    return (
        f"{where}: its reply gives a(n) {kind} that the conversation does not have, and a bank would give that to "
        f"anybody. Put it in a message before the reply. If it is no customer's, give it in {LEAST_FOR_TEXT} different "
        f"corrections or, for a reply in words, pass {HOW_TO_KEEP}."
    )


def _census(dataset: Dataset, what: str, shared: Collection[str]) -> Census:
    return Census((_parts(row) for row, _ in rows_of(dataset, what)), shared)


def _parts(row: Mapping[str, object]) -> list[Part]:
    try:
        conversation = conversation_of(row, Notes(), "")
    except ValueError:  # Encoding reports it, or learns it as a plain pair.
        return [Part("user", row.get("prompt") or ""), Part("assistant", row.get("completion") or "")]
    parts = [Part(ID, conversation.dialogue_id), Part("tools", conversation.tools)]
    for message in conversation.messages:
        parts.append(Part(message["role"], message["content"]))
        others: list[object] = [message.get("name"), message.get("reasoning_content")]
        others += [call["function"]["arguments"] for call in message.get("tool_calls", ())]
        parts += [Part(message["role"], value) for value in others if value]
    return parts


def _unlearnable(dataset: Dataset, what: str, census: Census) -> Iterator[tuple[str, str]]:
    for position, (_, where) in enumerate(rows_of(dataset, what) if census.unlearnable else ()):
        if position in census.unlearnable:
            yield where, census.unlearnable[position]


def _replaced(dataset: Dataset, census: Census) -> Dataset:
    if not census.pseudonyms:
        return dataset
    parts = []
    for first in range(0, len(dataset), ROWS_AT_A_TIME):
        rows = dataset.select(range(first, min(first + ROWS_AT_A_TIME, len(dataset)))).to_list()
        for position, row in enumerate(rows, first):
            pseudonyms = census.pseudonyms.get(position)
            if pseudonyms:
                row |= {name: pseudonyms.in_data(value) for name, value in row.items() if name in FIELDS}
        parts.append(Dataset.from_list(rows, dataset.features))
    return concatenate_datasets(parts)
