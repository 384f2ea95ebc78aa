"""The replies that one task is to learn, with all that keeps and watches its other answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from ...chat.notes import Notes
from ...chat.tools import Toolset
from ...tuners.selection import use_task
from ..examples import Row
from .anchors import Anchor, Answer, Examples, anchors_of, wording_of
from .examples import Correction
from .fitting import fit
from .guard import Guard
from .kept import earlier_corrections, relisting
from .replies import single_replies
from .speaker import Speaker


@dataclass(frozen=True)
class Setting:
    """What a kind of task brings to a correction.

    Attributes:
        write: Gives the answers that stand in for its old data, for the corrections that it gets wrong.
        real: Gives the answers in the examples that the user has held out.
        info: What it records of the corrections, so that its constrained decoding allows them.
        toolset: Its tools once it has learned them.
    """

    write: Callable[[Speaker, Sequence[Correction]], Examples]
    real: Callable[[Speaker], list[Answer]]
    info: Mapping[str, object]
    toolset: Toolset | None = None


class Lesson:
    """Made while the task is finished, and as it was. `new` and `earlier` are the rows of its corrections."""

    def __init__(self, speaker: Speaker, taught: Sequence[Correction], setting: Setting, notes: Notes) -> None:
        self._speaker = speaker
        self._taught = taught
        self._setting = setting
        encoder = speaker.encoder
        task = speaker.task
        self._relisted = relisting(encoder, self._speaker.toolset, setting.toolset)
        self._groups = [
            encoder.encode(each.example, each.place, None, setting.toolset, notes).to_list() for each in taught
        ]
        self._real = setting.real(self._speaker)
        self.new: list[Row] = list(chain.from_iterable(self._groups))
        self.earlier = earlier_corrections(encoder, task, self.new, setting.toolset)

    def are_learned(self) -> list[bool]:
        """For each correction, whether the task gives all of its replies."""
        found = iter(self._are_given(self.new))
        return [all(list(islice(found, len(rows)))) for rows in self._groups]

    def earlier_held(self) -> int:
        return sum(self._are_given(self.earlier))

    def _are_given(self, rows: Sequence[Row]) -> list[bool]:
        with use_task(self._speaker.encoder.model, self._speaker.task):
            return self._speaker.replies.are_given(rows)

    def examples(self, are_learned: Sequence[bool]) -> Examples:
        """Where the user has held out real examples, they take the place of those that the task writes freely."""
        wrong = [each for each, is_learned in zip(self._taught, are_learned, strict=True) if not is_learned]
        with use_task(self._speaker.encoder.model, self._speaker.task):
            examples = self._setting.write(self._speaker, wrong)
        asked = {tuple(each["input_ids"][: each["prompt_length"]]) for row in self.new for each in single_replies(row)}
        real = [each for each in self._real if tuple(each.prompt_in(self._relisted)) not in asked]
        if not real:
            return examples
        near = [each for each in examples.held_out if each.is_near]
        spare = [each for each in examples.held_out if not each.is_near]
        return Examples([*examples.rehearsed, *spare], [*near, *real])

    def guard(self, answers: Sequence[Answer]) -> Guard:
        return Guard(self._speaker, answers, self._relisted, [each.taught for each in self._taught if each.taught])

    def learn(self, rehearsed: Sequence[Answer]) -> int:
        """Change the task, and return the number of steps."""
        model = self._speaker.encoder.model
        task = self._speaker.task
        replies = self._speaker.replies
        with use_task(model, task):
            all_anchors = anchors_of(replies, rehearsed, self._relisted)
            others = wording_of(replies, rehearsed, self._relisted)
        near: list[Anchor] = []
        for answer, anchors in zip(rehearsed, all_anchors, strict=True):
            (near if answer.is_near else others).extend(anchors)
        model.add_task(task, update=True)
        with use_task(model, task):
            steps = fit(replies, self.new, self.earlier, others, near)
        model.finish_task()
        return steps
