"""One line of the report on a task's logs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .logs import Call

HOW_TO_LEARN = "screen_calls=False (--screen-calls false)"


@dataclass(frozen=True)
class Finding:
    """Something that is wrong with the logs.

    Attributes:
        kind: A fixed word, such as "failed" or "duplicates".
        count: How many calls, rows or tools it concerns.
        place: Where the first of them is.
        what: A sentence that has the count.
        first: What is at that place.
        fix: What the user can do, as a sentence.
        left_out: The calls that should not be learned.
    """

    kind: str
    count: int
    place: str
    what: str
    first: str
    fix: str
    left_out: Sequence[Call] = ()

    def line(self, is_screened: bool = True) -> str:
        outcome = ""
        if self.left_out:
            outcome = ", not learned" if is_screened else ", learned as they are"
        option = f", or pass {HOW_TO_LEARN}" if self.left_out and is_screened else ""
        return f"{self.what}{outcome}. First at {self.place}: {self.first}. {self.fix}{option}."
