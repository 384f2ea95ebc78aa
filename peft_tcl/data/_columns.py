"""Find the wanted columns among a source's own."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_IGNORED = re.compile(r"[\s_\-\ufeff\u200b]+|^ï»¿")  # The last is a byte-order mark that was read as Windows-1252.
_FLAGGED = ("task", "prompt", "completion", "prediction")


class Row(NamedTuple):
    """One record of any format."""

    place: str  # "line 3" or "row 3"
    header: tuple[str, ...]
    cells: Sequence[object]


def fold(name: str) -> str:
    """Spell a column's name so that `Dialogue ID`, `dialogueId` and `dialogue_id` are equal."""
    return _IGNORED.sub("", name).casefold()


class Columns:
    """The columns that a caller wants, and what the user calls them."""

    def __init__(self, required: Sequence[str], optional: Sequence[str], renamed: Mapping[str, str]) -> None:
        self.required = tuple(required)
        self.theirs = {name: renamed.get(name) or name for name in (*required, *optional)}
        # A source may do without a task column, unless the user has named one.
        self.needed = tuple(
            name for name, theirs in self.theirs.items() if theirs != name or (name in required and name != "task")
        )

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return the positions that could be each wanted column, leaving out the columns that have none."""
        folded = [fold(title) for title in header]
        found = {}
        for name, theirs in self.theirs.items():
            wanted = fold(theirs)
            if positions := [index for index, title in enumerate(folded) if title == wanted]:
                found[name] = [index for index in positions if header[index] == theirs] or positions
        return found

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Return the position of each wanted column in `header`. Raises if one is repeated, or needed and absent."""
        found = self.candidates(header)
        for name in self.needed:
            if name not in found:
                fix = f"name the one to use with --{name}-column" if name in _FLAGGED else "rename one"
                raise ValueError(
                    f"there is no {self.theirs[name]!r} column among {_listing(header)}. Add it, or {fix}."
                )
        for name, positions in found.items():
            if len(positions) > 1:
                titles = _listing([header[index] for index in positions])
                raise ValueError(f"{titles} could each be the {self.theirs[name]!r} column. Rename all but one.")
        return {name: positions[0] for name, positions in found.items()}


def _listing(titles: Sequence[str]) -> str:
    short = reprlib.Repr()
    short.maxlist, short.maxstring = 20, 60
    return short.repr(list(titles))
