"""Examples that stand in for a task's old data: requests that it writes for itself, with its own replies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import cycle, islice

from datasets import Dataset

from ...chat.messages import Message, checked_messages
from ...chat.notes import Notes
from ...chat.records import Conversation
from ...chat.tools import Toolset
from ...routing.generation import default_new_tokens
from ...routing.imitation import imitated_requests
from ...routing.router import Router
from ...routing.turns import user_turns
from ...utils.seeds import sampled
from ..examples import Row
from ..inputs import Encoder
from .examples import as_log, as_pair

ROUNDS = 2  # of a request and its reply, in a conversation
REPLY_TOKENS = 80
BATCH_SIZE = 256
SAME_WORDS = 0.8  # the overlap from which a request is taken for a new example's, whose old reply must not be kept


def rehearsal(
    encoder: Encoder,
    task: str,
    count: int,
    new: Sequence[Sequence[Message]],
    next_toolset: Toolset | None = None,
    cut_replies: bool = True,
) -> list[Row]:
    """Up to `count` examples, as the finished task would answer now.

    Args:
        new: The conversations that it is about to learn. Ours go on from their earlier turns, and avoid their requests.
        next_toolset: Its tools once it has learned those, whose schemas our examples then get too.
        cut_replies: Keep the replies that ran out of tokens.
    """
    assert encoder.tokenizer is not None
    router, seed = Router(encoder.model, encoder.tokenizer), encoder.args.seed
    toolset = router.toolsets.get(task)
    talks = [list(start) for start in islice(cycle(_starts(new, seed) if toolset else [[]]), count)]
    avoided = [_words(turns[-1]) for turns in map(user_turns, new) if len(turns) == 1]
    going_on, done = list(range(count)), set()
    for number in range(ROUNDS if toolset and toolset.called else 1):
        requests = imitated_requests(router, task, [talks[row] for row in going_on], seed + number)
        asked = {
            row: [*talks[row], Message(role="user", content=text)]
            for row, text in zip(going_on, requests, strict=True)
            if text and not (len(user_turns(talks[row])) == 0 and _is_among(_words(text), avoided))
        }
        going_on = []
        for (row, messages), reply in zip(
            asked.items(), _replies(router, task, [*asked.values()], cut_replies), strict=True
        ):
            if reply is not None:
                talks[row] = [*messages, reply]
                done.add(row)
                going_on += [] if "tool_calls" in reply else [row]
    return as_rows(
        encoder, {repr(talks[row]): talks[row] for row in sorted(done)}.values(), toolset and (next_toolset or toolset)
    )


def as_rows(encoder: Encoder, talks: Iterable[list[Message]], toolset: Toolset | None) -> list[Row]:
    examples = [as_log(Conversation(talk, [], {})) if toolset else as_pair(talk) for talk in talks]
    try:
        return encoder.encode(Dataset.from_list(examples), "The rehearsal", None, toolset, Notes()).to_list()
    except ValueError:  # there are none, or none that the bank's format can hold
        return []


def _starts(conversations: Sequence[Sequence[Message]], seed: int) -> list[list[Message]]:
    """Histories after which a user speaks, but not the one after which the corrected reply was asked for."""
    starts: list[list[Message]] = []
    for messages in conversations:
        heard: list[Message] = [{key: value for key, value in each.items() if key != "weight"} for each in messages]  # type: ignore[misc]
        asks = [index for index, turn in enumerate(heard) if turn["role"] == "user"]
        starts += [heard[:index] for index in asks[:-1] or asks[:1]]
    return sampled(starts, len(starts), f"{seed}/rehearsal") or [[]]


def _replies(router: Router, task: str, asked: Sequence[list[Message]], cut_replies: bool) -> list[Message | None]:
    options, new_tokens = router.options({"max_new_tokens": default_new_tokens(router.model, REPLY_TOKENS)})
    prompts = router.encode(
        [each if task in router.toolsets else each[0]["content"] for each in asked], new_tokens, True
    )
    replies: list[Message | None] = []
    for first, *_ in router.responses([(prompt, task) for prompt in prompts], options, BATCH_SIZE):
        is_whole = (cut_replies or first.finish_reason != "length") and not first.failed_call
        has_content = first.text.strip() or "tool_calls" in first.message
        replies.append(checked_messages([first.message])[0] if is_whole and has_content else None)
    return replies


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def _is_among(words: set[str], others: Sequence[set[str]]) -> bool:
    return any(len(words & each) >= SAME_WORDS * len(words | each) for each in others)
