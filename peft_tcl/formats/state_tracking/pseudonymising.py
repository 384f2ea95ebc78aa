"""Annotated dialogues with made-up identifiers in place of their rare ones."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ...privacy.census import Census, Part
from ...privacy.pseudonyms import Pseudonyms
from .calls import Call
from .state import Exchange


def parts_of(exchanges: Sequence[Exchange]) -> Iterator[Part]:
    for exchange in exchanges:
        yield Part("user", exchange.user)
        yield Part("assistant", exchange.state.slots)
        yield Part("tool", [{slot: value} for call in exchange.result for slot, value in call.slots])
        yield Part("assistant", exchange.reply)


def pseudonymised(
    dialogues: Sequence[Sequence[Exchange]], shared: Collection[str] = ()
) -> tuple[list[list[Exchange]], Census]:
    """Values that the task already knows to be `shared` stay."""
    census = Census((list(parts_of(exchanges)) for exchanges in dialogues), shared)
    replaced = list(map(list, dialogues))
    for position, pseudonyms in census.pseudonyms.items():
        replaced[position] = [_replaced(exchange, pseudonyms) for exchange in dialogues[position]]
    return replaced, census


def _replaced(exchange: Exchange, pseudonyms: Pseudonyms) -> Exchange:
    state = replace(exchange.state, slots=pseudonyms.in_data(exchange.state.slots))
    result = tuple(Call(call.name, pseudonyms.in_data(call.slots)) for call in exchange.result)
    return Exchange(pseudonyms.in_data(exchange.user), state, result, pseudonyms.in_data(exchange.reply))
