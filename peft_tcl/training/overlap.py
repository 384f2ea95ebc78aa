"""The warning that one task is evaluated on what it has learned."""

from collections.abc import Iterable

from ..bank.tasks import Bank
from ..overlap import search
from ..overlap.fingerprints import Example


def warn_of_recorded_overlap(bank: Bank, task: str, evaluated: Iterable[Example]) -> None:
    search.warn_of_recorded_overlap(bank, [task], evaluated)
