"""Correct a stateful task from a few annotated dialogues, with none of its old ones."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from itertools import cycle, islice
from typing import TYPE_CHECKING

from ..bank.manifest import DIALOGUE
from ..chat.messages import Message
from ..chat.notes import Notes
from ..chat.tokens import EncodedPrompt
from ..formats.state_tracking.dialogues import Dialogue
from ..formats.state_tracking.pseudonymising import pseudonymised
from ..formats.state_tracking.schema import Schema
from ..formats.state_tracking.state import Exchange, exchanges_of, one_line
from ..formats.state_tracking.transcript import Tokens, Transcript
from ..generation.pseudo_queries import requests_after
from ..kernels.losses import IGNORE
from ..training.correction.alternatives import SOURCE
from ..training.correction.anchors import HELD_OUT, Answer, Examples
from ..training.correction.examples import Correction
from ..training.correction.guard import MAX_DAMAGE
from ..training.correction.lesson import Setting
from ..training.correction.speaker import WRITTEN, Speaker
from ..training.correction.task import CorrectionReport, apply, check_can_correct
from ..training.correction.wording import PHRASES, stance_of
from ..training.examples import Row, as_dataset
from ..training.inputs import Encoder
from ..training.pseudonymising import unlearnable_correction
from ..utils.seeds import sampled
from .decoding import Decoder
from .routes import route_dialogues

if TYPE_CHECKING:
    from ..training import ContinualTrainer

logger = logging.getLogger(__name__)

DIALOGUES = 48  # that a task writes for itself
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

    Args:
        trainer: The trainer of the bank.
        name: The task. With None, each dialogue's last turn belongs to no task, and has neither an intent nor a reply.
        dialogues: The corrections. Of each, all states and the last reply are learned, and its last turn is routed to
            the task.
        eval_dialogues: Real dialogues on which to count changed answers, in place of ones that the task writes.
        max_damage: The share of the task's other answers that may change.

    Returns:
        What was fixed and rerouted, and which other answers changed.

    Example:
        >>> dialogues = read_dialogues("dialogues.jsonl")
        >>> outputs = train_dialogues(trainer, dialogues)
        >>> report = correct_dialogues(trainer, "taxi", dialogues["taxi"][:1], max_damage=1.0)
    """
    encoder = Encoder(trainer.model, trainer.processing_class, trainer.args)
    notes = Notes()
    check_can_correct(encoder, name, max_damage)
    decoder = Decoder(trainer.model, trainer.processing_class)
    if name is not None and name not in decoder.schemas:
        raise ValueError(f"Task {name!r} was not learned from annotated dialogues. Correct it in its own format.")
    talks = exchanges_of(name or "", dialogues)
    if not talks or len(talks) < len(dialogues):
        raise ValueError("A correction takes one dialogue or more, and a turn of the user's in each.")
    places = [f"Dialogue {number} ({each.id})" for number, each in enumerate(dialogues, 1)]
    _check_consistent(places, talks)
    if name is not None and trainer.args.replace_identifiers is not False:
        talks, census = pseudonymised(talks, decoder.schemas[name].shared)
        for position, kind in census.unlearnable.items():
            raise ValueError(unlearnable_correction(places[position], kind))
    corrections = [_correction(decoder, name, *each, notes) for each in zip(places, talks, strict=True)]
    routes = {place: tasks[-1] for place, tasks in zip(places, route_dialogues(decoder, dialogues)[0], strict=True)}

    def real(speaker: Speaker) -> list[Answer]:
        held_out = exchanges_of(speaker.task, eval_dialogues or ())
        transcript = decoder.transcripts[speaker.task]
        return [each for talk in held_out for each in _answers(speaker, transcript, "a real dialogue", talk, 0, True)]

    def write(speaker: Speaker, wrong: Sequence[Correction]) -> Examples:
        own = {each.place: talks[places.index(each.place)] for each in wrong}
        return _rehearsal(decoder, speaker, talks) + _alternatives(decoder, speaker, own)

    def setting(task: str, _: Sequence[Correction]) -> Setting:
        known = decoder.schemas[task]
        schema = Schema.seen_in(talks, known.max_length, replies=False, are_few=True).merged(known)
        return Setting(write, real, {DIALOGUE: asdict(schema)})

    try:
        return apply(encoder, name, corrections, routes, setting, max_damage, notes)
    finally:
        trainer.model.eval()


def _correction(decoder: Decoder, task: str | None, place: str, talk: Sequence[Exchange], notes: Notes) -> Correction:
    last = talk[-1]
    request = list[Message]()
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


def _rehearsal(decoder: Decoder, speaker: Speaker, corrected: Sequence[Sequence[Exchange]]) -> Examples:
    """Dialogues that go on from the corrections' earlier turns, as the task would answer now.

    It has never learned to write a user's words, but it has read them, and its sketch keeps it to their vocabulary.
    """
    task = speaker.task
    seed = speaker.encoder.args.seed
    transcript = decoder.transcripts[task]
    starts = [list(talk[:count]) for talk in corrected for count in range(len(talk))]
    talks = [list(each) for each in islice(cycle(sampled(starts, len(starts), f"{seed}/rehearsal")), DIALOGUES)]
    firsts = list(map(len, talks))
    avoided = {each.user.casefold() for talk in corrected for each in talk}
    for number in range(ROUNDS):
        prompts = [EncodedPrompt(transcript.user_prompt(talk), []) for talk in talks]
        texts = map(one_line, requests_after(decoder.router, task, prompts, seed + number, transcript.line_tokens - 4))
        asked = [(talk, text) for talk, text in zip(talks, texts, strict=True) if text.casefold() not in {"", *avoided}]
        for (talk, text), tracked in zip(asked, decoder.track([(task, *each) for each in asked]), strict=True):
            talk.append(Exchange(text, tracked.state))
        worded = [talk for talk, _ in asked if decoder.schemas[task].replies]
        for talk, reply in zip(worded, decoder.word(worded), strict=True):
            talk[-1] = replace(talk[-1], reply=reply)
    distinct = {repr(talk): (talk, first) for talk, first in zip(talks, firsts, strict=True)}
    examples = Examples()
    for number, (talk, first) in enumerate(distinct.values()):
        if number % HELD_OUT:
            is_near = any(talk[:first] == list(each[:-1]) for each in corrected)
            rows = _with_replies(transcript, talk, first)
            examples.rehearsed += [Answer(WRITTEN, talk[-1].user, row, is_near=is_near) for row in rows]
        else:
            examples.held_out += _answers(speaker, transcript, WRITTEN, talk, first)
    return examples


def _alternatives(decoder: Decoder, speaker: Speaker, corrected: Mapping[str, Sequence[Exchange]]) -> Examples:
    """The states after stock phrases in place of each last turn, but for those that agree or refuse as it does."""
    asked = [
        (place, list(talk[:-1]), text)
        for place, talk in corrected.items()
        if len(talk) > 1
        for text in PHRASES
        if not speaker.rewordings.are_alike(text, talk[-1].user)
        and (stance_of(text) is None or stance_of(text) != stance_of(talk[-1].user))
    ]
    states = decoder.track([(speaker.task, history, text) for _, history, text in asked])
    transcript = decoder.transcripts[speaker.task]
    examples = Examples()
    for (place, history, text), tracked in zip(asked, states, strict=True):
        talk = [*history, Exchange(text, tracked.state)]
        answers = _answers(speaker, transcript, SOURCE.format(place), talk, len(history))
        part = examples.held_out if text in PHRASES[1::HELD_OUT] else examples.rehearsed
        part.extend(replace(each, is_near=True) for each in answers)
    return examples


def _answers(
    speaker: Speaker, transcript: Transcript, source: str, talk: Sequence[Exchange], first: int, is_real: bool = False
) -> list[Answer]:
    """The change of state at each exchange from the `first` on."""
    sequences = transcript.training_sequences(talk, replies=False, first=first)
    rows = [_row(each) for each in sequences if any(label != IGNORE for label in each.labels)]
    answers = speaker.answers_of(source, rows, is_real)
    return [replace(answer, request=exchange.user) for answer, exchange in zip(answers, talk[first:], strict=False)]


def _with_replies(transcript: Transcript, talk: Sequence[Exchange], first: int) -> list[Row]:
    """Rows in which the changes of state are decisive, and the wording of the replies is not."""
    learned, calls = (transcript.training_sequences(talk, each, first) for each in (True, False))
    return [
        {**_row(whole), "decisive": [label != IGNORE for label in own.labels]}
        for whole, own in zip(learned, calls, strict=False)
        if any(label != IGNORE for label in own.labels)
    ]


def _row(sequence: Tokens) -> Row:
    first = next(place for place, label in enumerate(sequence.labels) if label != IGNORE)
    return Row(input_ids=sequence.ids, labels=sequence.labels, prompt_length=first, length=len(sequence))
