"""Pseudo-rehearsal: requests that a task writes for itself, with its own replies, stand in for its old data."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice

from ...chat.messages import Message
from ...routing.turns import user_turns
from ...utils.seeds import sampled
from .speaker import Speaker
from .wording import Rewordings

ROUNDS = 2  # of a request and its reply, where no conversation shows how a later turn is reached


def rehearsal(
    speaker: Speaker, count: int, new: Sequence[Sequence[Message]], cut_replies: bool = True
) -> list[list[Message]]:
    """Up to `count` conversations, as the finished task would answer now. Only its own replies have a weight.

    Args:
        new: The conversations that it is about to learn. Ours go on from their earlier turns, and avoid their requests.
        cut_replies: Keep the replies that ran out of tokens.
    """
    toolset = speaker.toolset
    seed = speaker.encoder.args.seed
    talks = [list(start) for start in islice(cycle(_starts(new, seed) if toolset else [[]]), count)]
    avoided = [turns[-1] for turns in map(user_turns, new) if len(turns) == 1]
    going_on = list(range(count))
    done = set()
    for number in range(ROUNDS if toolset and toolset.called and not any(map(user_turns, talks)) else 1):
        requests = speaker.requests([talks[row] for row in going_on], seed + number)
        asked = {
            row: [*talks[row], Message(role="user", content=text)]
            for row, text in zip(going_on, requests, strict=True)
            if text and (user_turns(talks[row]) or not any(Rewordings().are_alike(text, each) for each in avoided))
        }
        going_on = []
        written = speaker.write(speaker.prompts([*asked.values()]))
        for (row, messages), tokens in zip(asked.items(), written, strict=True):
            reply = speaker.message(tokens, cut_replies)
            if reply:
                talks[row] = [*messages, reply]
                done.add(row)
                going_on += [] if "tool_calls" in reply else [row]
    return list({repr(talks[row]): talks[row] for row in sorted(done)}.values())


def _starts(conversations: Sequence[Sequence[Message]], seed: int) -> list[list[Message]]:
    """Histories after which a user speaks, but not the one after which the corrected reply was asked for."""
    starts: list[list[Message]] = []
    for messages in conversations:
        heard: list[Message] = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in messages]
        asks = [index for index, turn in enumerate(heard) if turn["role"] == "user"]
        starts += [heard[:index] for index in asks[:-1] or asks[:1]]
    return sampled(starts, len(starts), f"{seed}/rehearsal") or [[]]
