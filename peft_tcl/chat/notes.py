"""What was cut, skipped or not honoured, counted so that a million rows give a few lines."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, field

MAX_KINDS = 20
MAX_PLACES = 3
MAX_NAMES = 5

# What differs between notes of one kind.
_QUOTED = re.compile(r"""(?<!\w)(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(?!\w)""")
_DATA = re.compile(r"[\[{].*[\]}]|\d[\d,]*")


class Notes:
    """Counts remarks by kind, and keeps the first few places of each.

    Remarks are of one kind if they differ only in what they quote and in their numbers.

    Example:
        >>> notes = Notes()
        >>> notes.add("'rejected' is not learned", "a.jsonl, line 1")
        >>> notes.add("'rejected' is not learned", "a.jsonl, line 2")
        >>> notes.lines()
        ["'rejected' is not learned (2 times: a.jsonl, line 1; a.jsonl, line 2)"]
    """

    def __init__(self) -> None:
        self._remarks = _Tally()
        self._skips = _Tally()

    @property
    def skipped(self) -> int:
        """How many rows were left out."""
        return sum(kind.count for kind in self._skips.kinds.values()) + self._skips.others

    def add(self, what: str, where: str) -> None:
        """Count one case of `what`, which should quote all that it takes from the row."""
        self._remarks.add(what, where)

    def skip(self, where: str, cause: str) -> None:
        """Record a row that is left out. `cause` says why, and how to fix it."""
        self._skips.add(cause, where)

    def lines(self) -> list[str]:
        """One line for each kind, skipped rows first."""
        skips = self._skips
        remarks = self._remarks
        lines = []
        for kind in skips.kinds.values():
            alike = " The other rows' causes are alike." if kind.varies else ""
            lines.append(f"Skipped {counted(kind.count, 'row')} ({kind.listing()}): {kind.first}{alike}")
        if skips.others:
            lines.append(f"Skipped {counted(skips.others, 'more row')} for other causes.")
        for kind in remarks.kinds.values():
            details = ": ".join(filter(None, [f"{kind.count:,} times" if kind.count > 1 else "", kind.listing()]))
            also = f"; likewise {_shortened(kind.names, MAX_NAMES, ', ')}" if kind.names else ""
            lines.append(f"{kind.first}{also} ({details})" if details else kind.first)
        if remarks.others:
            lines.append(f"And {counted(remarks.others, 'more note')} of other kinds.")
        return lines

    def check(self, total: int, elsewhere: int = 0) -> None:
        """Raise ValueError unless the skipped rows are one, or up to a tenth, and fewer than half of `total`.

        Those that were skipped `elsewhere` in the total count too.
        """
        skipped = self.skipped + elsewhere
        if not self.skipped or (skipped <= max(1, total // 10) and skipped < total / 2):
            return
        kind = next(iter(self._skips.kinds.values()))
        verdict = f" {skipped:,} of {total:,} rows cannot be used, which is too many to skip." if total > 1 else ""
        raise ValueError(f"{kind.places[0]}: {kind.first}{verdict}")

    def warn(self, logger: logging.Logger) -> None:
        """Log each line as a warning."""
        for line in self.lines():
            logger.warning("%s", line)


@dataclass
class _Kind:
    """The `first` note of a kind, and the first `places` and other quoted `names` of all. Of each, one more is kept
    than is shown, which tells that there are more."""

    first: str
    count: int = 0
    varies: bool = False
    places: list[str] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def add(self, text: str, where: str) -> None:
        self.count += 1
        if where not in self.places and len(self.places) <= MAX_PLACES:
            self.places.append(where)
        if text == self.first:
            return
        self.varies = True
        for name in _QUOTED.findall(text):
            if name not in self.first and name not in self.names and len(self.names) <= MAX_NAMES:
                self.names.append(name)

    def listing(self) -> str:
        return _shortened([place for place in self.places if place], MAX_PLACES, "; ")


class _Tally:
    """The first kinds, and one count for all later ones."""

    def __init__(self) -> None:
        self.kinds: dict[str, _Kind] = {}
        self.others = 0

    def add(self, text: str, where: str) -> None:
        key = _DATA.sub("", _QUOTED.sub("", text))
        if key not in self.kinds and len(self.kinds) == MAX_KINDS:
            self.others += 1
            return
        self.kinds.setdefault(key, _Kind(text)).add(text, where)


def _shortened(items: list[str], most: int, separator: str) -> str:
    return separator.join([*items[:most], "..."] if len(items) > most else items)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some_of(names: Collection[str]) -> str:
    """The first few names, quoted, and how many more there are."""
    shown = [f"{name!r:.80}" for name in list(names)[:MAX_NAMES]]
    if len(names) > MAX_NAMES:
        shown.append(f"{len(names) - MAX_NAMES:,} more")
    return " and ".join(filter(None, [", ".join(shown[:-1]), shown[-1]]))
