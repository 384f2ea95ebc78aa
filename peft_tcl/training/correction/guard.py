"""Which of a task's other answers a change has altered, measured on requests that the change was not fitted to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from ...bank.tasks import require_bank
from ...chat.messages import Message
from ...routing.turns import user_turns
from ...tuners.selection import use_task
from ...tuners.twa.weights import HyperBank
from ..examples import Row
from .anchors import Answer, anchors_of
from .examples import gist
from .replies import Tokens
from .speaker import Speaker

MAX_DAMAGE = 0.1
UNMEASURED = "Task {!r} is sure of none of its other answers, so the damage could not be measured."


@dataclass(frozen=True)
class ChangedAnswer:
    """An answer that a correction or an update has changed, though it was not asked to.

    Attributes:
        source: Where the request comes from: a real example's place, or how it was made.
        request: The user's last message.
        before, after: The task's replies, with each call written as `name(key=value)`.
    """

    source: str
    request: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.request!r} ({self.source})\n  before: {self.before!r}\n  after:  {self.after!r}"


@dataclass(frozen=True)
class Damage:
    """`share` is that of the changed answers among all, or in the group that has lost most, which is `worst`."""

    compared: int = 0
    changes: list[ChangedAnswer] = field(default_factory=list)
    share: float = 0.0
    worst: str = ""

    def summary(self, task: str) -> str:
        counts = f"{len(self.changes)} of {self.compared} other answers of {task!r}"
        return f"{counts} ({self.share:.1%}{self.worst and ' of those for '}{self.worst})"

    def listing(self) -> str:
        return "\n".join(map(str, self.changes))


class Guard:
    """Notes the task's answers before a change, and compares them after it. Both times the task must be finished.

    Args:
        answers: Those to watch.
        relisted: Gives a row the schemas that the task has after the change.
        taught: The conversations that it is to learn. A rewording of one may take that one's reply.
    """

    def __init__(
        self,
        speaker: Speaker,
        answers: Sequence[Answer],
        relisted: Callable[[Row], Row],
        taught: Sequence[Sequence[Message]] = (),
    ) -> None:
        self._speaker = speaker
        self._relisted = relisted
        self._taught = taught
        self._old_weights = _weights_of(speaker)
        with use_task(speaker.encoder.model, speaker.task):
            all_anchors = anchors_of(speaker.replies, answers, relisted)
        sure = [[anchor for anchor in anchors if anchor.is_sure] for anchors in all_anchors]
        self._watched = [(answer, anchors) for answer, anchors in zip(answers, sure, strict=True) if anchors]

    def damage(self) -> Damage:
        """Chances show which answers may have changed, and those alone are written out, before and after."""
        with self._running():
            suspects = self._suspects()
            after = self._write(suspects, [each.prompt_in(self._relisted) for each in suspects])
        with _with_weights(self._speaker, self._old_weights), self._running():
            before = self._write(suspects, [each.prompt for each in suspects])
            found = zip(suspects, before, after, strict=True)
            changed = [each for each in found if self._has_changed(*each) and not self._is_intended(*each)]
        words = self._speaker.in_words
        changes = [ChangedAnswer(answer.source, answer.request, words(old), words(new)) for answer, old, new in changed]
        share, worst = _worst_share([answer for answer, _ in self._watched], [answer for answer, _, _ in changed])
        return Damage(len(self._watched), changes, share, worst)

    @contextmanager
    def _running(self) -> Iterator[None]:
        self._speaker.replies.weights_changed()
        with use_task(self._speaker.encoder.model, self._speaker.task):
            yield
        self._speaker.replies.weights_changed()

    def _suspects(self) -> list[Answer]:
        rows = [anchor.row for _, anchors in self._watched for anchor in anchors]
        chances = iter(self._speaker.replies.chances(rows))
        moves = [[anchor.has_moved(next(chances)) for anchor in anchors] for _, anchors in self._watched]
        return [answer for (answer, _), moved in zip(self._watched, moves, strict=True) if any(moved)]

    def _write(self, answers: Sequence[Answer], prompts: Sequence[Tokens]) -> list[Tokens]:
        speaker = self._speaker
        ends = [{*speaker.ends, answer.end} for answer in answers]
        return speaker.replies.write(prompts, speaker.reply_limit, lambda index, tokens: tokens[-1] in ends[index])

    def _has_changed(self, answer: Answer, before: Tokens, after: Tokens) -> bool:
        unwanted = answer.unwanted or []
        takes_corrected_text = after[: len(unwanted)] == unwanted != before[: len(unwanted)]
        return takes_corrected_text or self._gist(before) != self._gist(after)

    def _gist(self, reply: Tokens) -> Tokens | str | None:
        """In a task with tools, all replies in words are alike."""
        return reply if self._speaker.call_opening is None else self._speaker.calls_text(reply)

    def _is_intended(self, answer: Answer, before: Tokens, after: Tokens) -> bool:
        """Whether it rewords a corrected request, and had and has that one's reply. Under the old weights."""
        speaker = self._speaker
        if answer.is_real or (message := speaker.message(after)) is None:
            return False
        requests = [talk[:-1] for talk in self._taught if gist(message) == gist(talk[-1]) and user_turns(talk)]
        alike = [each for each in requests if speaker.rewordings.are_alike(answer.request, user_turns(each)[-1])]
        return self._gist(before) in map(self._gist, speaker.write(speaker.prompts(alike[:1])))


def _worst_share(answers: Sequence[Answer], changed: Sequence[Answer]) -> tuple[float, str]:
    """Harm at one turn would vanish among the answers at all others. One answer alone says too little of its group."""

    def group(answer: Answer) -> str:
        return "the real examples" if answer.is_real else answer.source

    sizes = Counter(map(group, answers))
    losses = Counter(map(group, changed))
    shares = {"": len(changed) / max(len(answers), 1)}
    shares |= {name: count / sizes[name] for name, count in losses.items() if count > 1}
    worst = max(shares, key=shares.__getitem__)
    return shares[worst], worst


def _bank_of(speaker: Speaker) -> HyperBank:
    bank = require_bank(speaker.encoder.model)
    assert isinstance(bank, HyperBank)
    return bank


def _weights_of(speaker: Speaker) -> list[torch.Tensor]:
    bank = _bank_of(speaker)
    return [bank.stored(block, bank.index_of(speaker.task)).clone() for block in bank.blocks]


@contextmanager
def _with_weights(speaker: Speaker, weights: Sequence[torch.Tensor]) -> Iterator[None]:
    bank = _bank_of(speaker)
    present = _weights_of(speaker)

    @torch.no_grad()
    def store(thetas: Sequence[torch.Tensor]) -> None:
        for block, theta in zip(bank.blocks, thetas, strict=True):
            bank.store(block, bank.index_of(speaker.task), theta)

    try:
        store(weights)
        yield
    finally:
        store(present)
