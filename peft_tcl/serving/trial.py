"""A reply that is given up as soon as it is plain that it will be no call of the confidence that is needed."""

from __future__ import annotations

import re

from ..formats.chat import ChatFormat
from ..formats.likelihood import Step, is_prose, of_tokens, steps_outside
from ..generation.confidence import confidence
from .sequence import Plan, SequenceState

_AROUND_VALUES = re.compile(r'(?<!\\)"|<[^<>\n]*>')  # a quote, or a tag of a notation


class Trial(SequenceState):
    """It cancels itself, and then says why.

    Args:
        floor: The least confidence that is of use. With None, the reply is written to its end.
        speaks_first: The task may say something before it calls, so words are no reason to give up.
    """

    def __init__(self, plan: Plan, floor: float | None, speaks_first: bool = False) -> None:
        super().__init__(plan)
        self._floor = floor
        self._speaks_first = speaks_first
        self._chances: list[Step] = []
        self._edges = [0]  # of the tokens, in the reply's text
        self.is_text = False
        self.is_doubtful = False

    def add(self, token: int, top: dict[int, float]) -> None:
        super().add(token, top)
        task_format = self.plan.format
        if self._floor is None or self.response or self.is_cancelled or not isinstance(task_format, ChatFormat):
            return
        syntax = task_format.syntax
        text = syntax.decode(self.ids)
        self._chances.append((token, top))
        self._edges.append(len(text))
        call = syntax.calls.start_in(syntax.split(text)[1]) if syntax.calls else None
        words = task_format.text_so_far(self.plan.prompt, self.ids).rstrip("\ufffd").strip()
        self.is_text = bool(words) and not self._speaks_first
        if call is not None and not self.is_text and self._is_below_floor(self._chances):
            start = len(text) - len(syntax.split(text)[1]) + call
            self.is_doubtful = self._is_below_floor(self._settled(text, start))
        if self.is_text or self.is_doubtful:
            self.is_cancelled = True

    def _is_below_floor(self, steps: list[Step]) -> bool:
        return confidence(self.plan.job.chance, of_tokens(steps)) < (self._floor or 0)

    def _settled(self, text: str, start: int) -> list[Step]:
        """The steps that are sure to count in the confidence, which leaves out prose. An open value may become that."""
        free = [(0, start)]
        for mark in _AROUND_VALUES.finditer(text, start):
            value = text[start : mark.start()].strip()
            if is_prose(value.replace("\\n", " ").replace('\\"', '"'), self.plan.prompt.messages):
                free.append((start, mark.end()))
            start = mark.end()
        free.append((start, len(text) + 1))
        return steps_outside(self._chances, self._edges, free)
