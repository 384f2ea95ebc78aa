"""Correct a stateful task from a few annotated dialogues, with none of its old ones."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import cycle, islice
from typing import TYPE_CHECKING

from ..bank.manifest import DIALOGUE
from ..chat.messages import Message
from ..chat.notes import Notes
from ..chat.tokens import EncodedPrompt
from ..dialogue.records import Dialogue
from ..kernels.losses import IGNORE
from ..routing.imitation import requests_after
from ..training.correction.examples import Correction
from ..training.correction.task import CONVERSATIONS, MAX_DAMAGE, CorrectionReport, Setting, apply, check_can_correct
from ..training.examples import Row, as_dataset
from ..training.inputs import Encoder
from ..utils.seeds import sampled
from .decoding import Decoder
from .routes import route_dialogues
from .schema import Schema
from .state import Exchange, one_line
from .training import exchanges_of
from .transcript import Tokens, Transcript

if TYPE_CHECKING:
    from ..training import ContinualTrainer

logger = logging.getLogger(__name__)

ROUNDS = 2  # of the user's words and what follows them, in a written dialogue


def correct_dialogues(
    trainer: ContinualTrainer,
    name: str | None,
    dialogues: Sequence[Dialogue],
    eval_dialogues: Sequence[Dialogue] | None = None,
    *,
    max_damage: float = MAX_DAMAGE,
) -> CorrectionReport:
    """`trainer.correct_task` for a task that was learned with `train_dialogues`.

    Of each dialogue, all states and the last reply are learned, and its last turn is routed to the task. Where `name`
    is None, that turn belongs to no task, and has neither an intent nor a reply.
    """
    encoder, notes = Encoder(trainer.model, trainer.processing_class, trainer.args), Notes()
    check_can_correct(encoder, name, max_damage)
    decoder = Decoder(trainer.model, trainer.processing_class)
    if name is not None and name not in decoder.schemas:
        raise ValueError(f"Task {name!r} was not learned from annotated dialogues. Correct it in its own format.")
    talks = exchanges_of(name or "", dialogues)
    if not talks or len(talks) < len(dialogues):
        raise ValueError("A correction takes one dialogue or more, and a turn of the user's in each.")
    places = [f"Dialogue {number} ({each.id})" for number, each in enumerate(dialogues, 1)]
    _check_consistent(places, talks)
    corrections = [_correction(decoder, name, *each, notes) for each in zip(places, talks, strict=True)]
    routes = {place: tasks[-1] for place, tasks in zip(places, route_dialogues(decoder, dialogues)[0], strict=True)}
    others = None
    if name is not None and eval_dialogues is not None:
        transcript = decoder.transcripts[name]
        others = as_dataset([row for talk in exchanges_of(name, eval_dialogues) for row in _states(transcript, talk)])

    def setting(task: str, _: Sequence[Correction]) -> Setting:
        known = decoder.schemas[task]
        schema = Schema.seen_in(talks, known.max_length, replies=False, are_few=True).merged(known)
        return Setting(partial(_rehearsal, decoder, task, talks, trainer.args.seed), {DIALOGUE: asdict(schema)})

    try:
        return apply(encoder, name, corrections, routes, setting, others, max_damage, notes)
    finally:
        trainer.model.eval()


def _correction(decoder: Decoder, task: str | None, place: str, talk: Sequence[Exchange], notes: Notes) -> Correction:
    last, request = talk[-1], list[Message]()
    for exchange in talk:
        request += [Message(role="user", content=exchange.user), Message(role="assistant", content=exchange.reply)]
    if task is None:
        if last.state.intent or last.reply:
            raise ValueError(f"{place} belongs to no task, so none can learn its last intent or reply. Leave them out.")
        return Correction(place, request[:-1])
    transcript = decoder.transcripts[task]
    sequences = [*transcript.training_sequences(talk, replies=False)]
    if last.reply and decoder.schemas[task].replies:
        sequences.append(transcript.reply_sequence(talk))
    elif last.reply:
        notes.add(f"the reply is not learned, since {task!r} only tracks the state", place)
    if any(each.shortened for each in sequences):
        raise ValueError(f"{place} has a line of over {transcript.line_tokens} tokens. Shorten it.")
    return Correction(place, request[:-1], as_dataset(list(map(_row, sequences))))


def _check_consistent(places: Sequence[str], talks: Sequence[Sequence[Exchange]]) -> None:
    seen: dict[tuple[str, ...], tuple[str, Exchange]] = {}
    for place, talk in zip(places, talks, strict=True):
        said: tuple[str, ...] = ()
        for number, exchange in enumerate(talk, 1):
            first, theirs = seen.setdefault((*said, exchange.user), (place, exchange))
            if theirs.state != exchange.state:
                raise ValueError(f"{place} gives another state to turn {number} of {first}. Keep one of the two.")
            said = (*said, exchange.user, exchange.reply)


def _rehearsal(decoder: Decoder, task: str, corrected: Sequence[Sequence[Exchange]], seed: int) -> list[Row]:
    """Dialogues that go on from the corrections' earlier turns, as the task would answer now.

    It has never learned to write a user's words, but it has read them, and its sketch keeps it to their vocabulary.
    """
    transcript = decoder.transcripts[task]
    starts = [list(talk[:count]) for talk in corrected for count in range(len(talk))]
    talks = [list(each) for each in islice(cycle(sampled(starts, len(starts), f"{seed}/rehearsal")), CONVERSATIONS)]
    firsts, avoided = list(map(len, talks)), {each.user.casefold() for talk in corrected for each in talk}
    for number in range(ROUNDS):
        prompts = [EncodedPrompt(transcript.user_prompt(talk), []) for talk in talks]
        texts = map(one_line, requests_after(decoder.router, task, prompts, seed + number, transcript.line_tokens - 4))
        asked = [(talk, text) for talk, text in zip(talks, texts, strict=True) if text.casefold() not in {"", *avoided}]
        for (talk, text), tracked in zip(asked, decoder.track([(task, *each) for each in asked]), strict=True):
            talk.append(Exchange(text, tracked.state))
        worded = [talk for talk, _ in asked if decoder.schemas[task].replies]
        for talk, reply in zip(worded, decoder.word(worded), strict=True):
            talk[-1] = replace(talk[-1], reply=reply)
    rows = [row for talk, first in zip(talks, firsts, strict=True) for row in _states(transcript, talk, first, True)]
    return list({tuple(row["input_ids"]): row for row in rows}.values())


def _states(transcript: Transcript, talk: Sequence[Exchange], first: int = 0, replies: bool = False) -> list[Row]:
    """Rows in which the changes of state are decisive, and the wording of `replies` is not."""
    learned, calls = (transcript.training_sequences(talk, each, first) for each in (replies, False))
    return [
        {**_row(whole), "decisive": [label != IGNORE for label in own.labels]}
        for whole, own in zip(learned, calls, strict=False)
        if any(label != IGNORE for label in own.labels)
    ]


def _row(sequence: Tokens) -> Row:
    first = next(place for place, label in enumerate(sequence.labels) if label != IGNORE)
    return Row(input_ids=sequence.ids, labels=sequence.labels, prompt_length=first, length=len(sequence))
