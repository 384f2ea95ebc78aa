"""What was cut, skipped or not honoured, counted so that a million rows give a few lines."""

from __future__ import annotations

import logging
from collections import Counter

MAX_KINDS = 20
MAX_PLACES = 3


class Notes:
    """Counts remarks by kind, and keeps the first few places of each.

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
        return self._skips.counts.total() + self._skips.others

    def add(self, what: str, where: str) -> None:
        """Count one case of `what`, which should read the same for every row."""
        self._remarks.add(what, where)

    def skip(self, where: str, cause: str) -> None:
        """Record a row that is left out. `cause` says why, and how to fix it."""
        self._skips.add(cause, where)

    def lines(self) -> list[str]:
        """One line for each kind, skipped rows first."""
        skips = self._skips
        remarks = self._remarks
        lines = [
            f"Skipped {_counted(count, 'row')} ({skips.listing(cause)}): {cause}"
            for cause, count in skips.counts.items()
        ]
        if skips.others:
            lines.append(f"Skipped {_counted(skips.others, 'more row')} for other causes.")
        for what, count in remarks.counts.items():
            details = ": ".join(filter(None, [f"{count:,} times" if count > 1 else "", remarks.listing(what)]))
            lines.append(f"{what} ({details})" if details else what)
        if remarks.others:
            lines.append(f"And {_counted(remarks.others, 'more note')} of other kinds.")
        return lines

    def check(self, total: int) -> None:
        """Raise ValueError unless the skipped rows are one, or up to a tenth, and fewer than half of `total`."""
        skipped = self.skipped
        if not skipped or (skipped <= max(1, total // 10) and skipped < total / 2):
            return
        cause, places = next(iter(self._skips.places.items()))
        verdict = f" {skipped:,} of {total:,} rows cannot be used, which is too many to skip." if total > 1 else ""
        raise ValueError(f"{places[0]}: {cause}{verdict}")

    def warn(self, logger: logging.Logger) -> None:
        """Log each line as a warning."""
        for line in self.lines():
            logger.warning("%s", line)


class _Tally:
    """A count and the first places for each of the first kinds, and one count for all later kinds."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.places: dict[str, list[str]] = {}
        self.others = 0

    def add(self, kind: str, where: str) -> None:
        if kind not in self.counts and len(self.counts) == MAX_KINDS:
            self.others += 1
            return
        self.counts[kind] += 1
        places = self.places.setdefault(kind, [])
        if where not in places and len(places) <= MAX_PLACES:  # One more than is shown tells that there are more.
            places.append(where)

    def listing(self, kind: str) -> str:
        places = [place for place in self.places[kind] if place]
        return "; ".join([*places[:MAX_PLACES], "..."] if len(places) > MAX_PLACES else places)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
