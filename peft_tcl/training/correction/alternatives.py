"""What else a user may say at a corrected turn, and what the task answers to it.

The cheapest way to learn "No, don't book it" is never to book after that question. The same history with other last
messages rules that out, and shows whether it has happened. They are stock phrases, the correction without its
negation, the user's words at other turns of the corrections, and some that the task writes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from ...chat.messages import Message
from ...chat.template import QUESTION
from ...routing.turns import user_turns
from ...utils.seeds import sampled
from ..examples import Row
from .anchors import HELD_OUT, Answer, Examples
from .replies import Tokens, reply_tokens, row_of
from .speaker import Speaker
from .wording import PHRASES, is_bare, stance_of, without_negation, words_of

BORROWED, WRITTEN, WRITTEN_OPENINGS = 4, 2, 15  # for each turn
WHOLE_CALLS = 5  # Stock phrases have no values, so another tool's arguments after so many stand for all.
TEXT_TOKENS = 8  # of a reply in words, that are held in a task without tools
UNWANTED_TOKENS = 4  # by which a corrected text is known
SOURCE = "other messages at the last turn of {}"


@dataclass(frozen=True)
class _Turn:
    """The user's last message in a correction, with what came before it and the `reply` that it is to get.

    Attributes:
        mistake: The tool that the task calls now, if any.
        brings_values: Whether the corrected arguments come from this message, and not from the history.
    """

    place: str
    history: list[Message]
    said: str
    reply: Message
    mistake: str | None = None
    brings_values: bool = False

    @classmethod
    def last_of(cls, place: str, talk: Sequence[Message]) -> _Turn | None:
        pairs = [at for at in range(len(talk) - 1) if (talk[at]["role"], talk[at + 1]["role"]) == ("user", "assistant")]
        return cls(place, list(talk[: pairs[-1]]), talk[pairs[-1]]["content"], talk[pairs[-1] + 1]) if pairs else None

    @property
    def tool(self) -> str | None:
        return next((call["function"]["name"] for call in self.reply.get("tool_calls", ())), None)

    @property
    def is_opening(self) -> bool:
        return all(turn["role"] != "assistant" for turn in self.history)

    def asking(self, text: str) -> list[Message]:
        return [*self.history, Message(role="user", content=text)]

    def needs_arguments(self, text: str, tool: str) -> bool:
        """Whether the call of `tool` after `text` counts beyond its name."""
        if text == self.said:
            return tool == self.tool
        if tool == self.tool:
            return self.brings_values
        return text not in PHRASES[WHOLE_CALLS:]


@dataclass(frozen=True)
class _Reply:
    """The task's reply to one message at a turn, as far as it shows whether it calls and which `tool`."""

    text: str
    row: Row
    tool: str | None
    is_guess: bool


def alternatives(speaker: Speaker, talks: Mapping[str, Sequence[Message]], seed: int) -> Examples:
    """For the last turn of each conversation, which is given by its place. Every third message is held out."""
    speaks_first = any(turn["content"] and "tool_calls" in turn for talk in talks.values() for turn in talk)
    turns = [turn for place, talk in talks.items() if (turn := _Turn.last_of(place, talk))]
    mistakes = _replies(speaker, [(turn, turn.said) for turn in turns], speaks_first)
    turns = [_with_mistake(speaker, turn, mistake) for turn, mistake in zip(turns, mistakes, strict=True)]

    heard = sorted({text for talk in talks.values() for text in user_turns(talk) if text})
    counts = [WRITTEN_OPENINGS if turn.is_opening else WRITTEN for turn in turns]
    histories = [turn.history for turn, count in zip(turns, counts, strict=True) for _ in range(count)]
    all_written = iter(speaker.requests(histories, seed))
    watched = []
    asked = []
    for number, (turn, count) in enumerate(zip(turns, counts, strict=True)):
        borrowed = sampled([text for text in heard if text != turn.said], BORROWED, f"{seed}/{number}")
        written = list(islice(all_written, count))
        # What a task writes in the middle of a conversation is too odd to judge a correction by.
        sound = [*written, *borrowed] if turn.is_opening else [*PHRASES, *borrowed]
        watched.append(sound[1::HELD_OUT])
        others = filter(None, dict.fromkeys([without_negation(turn.said), *sound, *written]))
        asked.append([text for text in others if not speaker.rewordings.are_alike(text, turn.said)])

    pairs = [(turn, text) for turn, texts in zip(turns, asked, strict=True) for text in texts]
    replies = iter(_replies(speaker, pairs, speaks_first))
    found = Examples()
    for turn, own, texts in zip(turns, watched, asked, strict=True):
        for answer in _to_keep(speaker, turn, list(islice(replies, len(texts)))):
            (found.held_out if answer.request in own else found.rehearsed).append(answer)
    return found


def _with_mistake(speaker: Speaker, turn: _Turn, mistake: _Reply) -> _Turn:
    """A value that comes from the history is to change for other messages too. One from this message is not."""
    given = speaker.message(reply_tokens(mistake.row)) if mistake.tool == turn.tool else None
    wrong = _arguments(given) if given else {}
    new = [set(words_of(str(value))) for key, value in _arguments(turn.reply).items() if wrong.get(key) != value]
    earlier = " ".join(each["content"] for each in turn.history if each["role"] != "tool")
    is_said_now = any(words <= set(words_of(turn.said)) for words in new)
    is_said_earlier = any(words <= set(words_of(earlier)) for words in new)
    may_be_implied = bool(new) and not is_said_earlier and stance_of(turn.said) != "yes"
    return replace(turn, mistake=mistake.tool, brings_values=is_said_now or may_be_implied)


def _arguments(reply: Message) -> Mapping[str, object]:
    """Of its first call."""
    return next((call["function"]["arguments"] for call in reply.get("tool_calls", ())), {})


def _replies(speaker: Speaker, asked: Sequence[tuple[_Turn, str]], speaks_first: bool) -> list[_Reply]:
    text_tokens = TEXT_TOKENS if speaker.call_opening is None else 1

    def is_enough(index: int, tokens: Tokens) -> bool:
        turn, text = asked[index]
        if tokens[-1] in speaker.ends:
            return True
        tool = speaker.tool_in(tokens)
        if tool:
            return not turn.needs_arguments(text, tool)
        is_text = not speaks_first and speaker.calls_text(tokens) is None and speaker.has_text(tokens)
        return is_text and len(tokens) >= text_tokens

    prompts = speaker.prompts([turn.asking(text) for turn, text in asked])
    written = speaker.replies.write(prompts, speaker.reply_limit, is_enough)
    rows = list(map(row_of, prompts, written))
    texts = [text for _, text in asked]
    return list(map(_Reply, texts, rows, map(speaker.tool_in, written), speaker.are_guesses(rows)))


def _to_keep(speaker: Speaker, turn: _Turn, replies: Sequence[_Reply]) -> Iterator[Answer]:
    """Leaves out the calls whose values the task had to guess. Where a yes or no was due, assents always stay."""
    stance = stance_of(turn.said)
    unwanted = _start_of_text(speaker, turn)
    whole = [reply for reply in replies if reply.text in PHRASES[:WHOLE_CALLS] and reply.tool]
    guessed = {reply.tool for reply in whole} - {reply.tool for reply in whole if not reply.is_guess}
    for reply in replies:
        is_guess = reply.is_guess or (reply.text in PHRASES and reply.tool in guessed)
        if is_guess and not (reply.tool and stance and stance_of(reply.text) == "yes"):
            continue
        if reply.tool == turn.mistake and _shares_the_mistake(turn, reply.text):
            continue
        may_get_the_text = reply.tool or (stance and stance_of(reply.text) == stance)
        answer = speaker.answer(SOURCE.format(turn.place), reply.text, reply.row, is_near=True)
        yield answer if may_get_the_text else replace(answer, unwanted=unwanted)


def _shares_the_mistake(turn: _Turn, text: str) -> bool:
    """Whether `text`, which gets the tool that the corrected message got, or like it none, gets that wrongly too."""
    stance = stance_of(turn.said)
    if turn.mistake == turn.tool or stance is None:
        return False
    if stance == "no" and turn.tool is None:  # Of the stock phrases, only an assent asks for a call.
        return stance_of(text) == "no" or (text in PHRASES and stance_of(text) is None)
    follows_stance = stance == "yes" and turn.tool is not None
    return stance_of(text) == stance and (follows_stance or is_bare(turn.said))


def _start_of_text(speaker: Speaker, turn: _Turn) -> Tokens | None:
    """Of the corrected reply, if that is text."""
    rows = [] if turn.tool else speaker.rows([[QUESTION, Message(role="assistant", content=turn.reply["content"])]])
    lead = len(speaker.call_opening) - 1 if speaker.call_opening else 0
    return next((reply_tokens(row)[: lead + UNWANTED_TOKENS] for row in rows), None)
