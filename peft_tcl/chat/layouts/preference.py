"""Preference data, as TRL and OpenAI write it. Only the preferred reply is learned."""

from ..messages import Note
from . import Fields, Layout, register_layout
from .common import Turns, as_turns, is_messages, reply_turns, request_fields, unlearned


def read(fields: Fields, note: Note) -> Fields:
    if "preferred_output" in fields and "input" in fields:
        fields = fields | request_fields(fields, "input")
    prompt = as_turns(fields.get("prompt", fields.get("messages")), "user")
    reply = reply_turns(fields, note)
    is_whole_conversation = any(turn.get("role") in ("user", "human") for turn in reply)
    continues_prompt = is_messages(fields.get("prompt")) and reply[: len(prompt)] != prompt
    if is_whole_conversation and not continues_prompt:
        # The prompt is implicit: it is what the two conversations share.
        shared = _shared_length(reply[:-1], as_turns(fields.get("rejected"), "assistant"))
        prompt = reply[:shared]
        reply = reply[shared:]
    return fields | {"messages": [*unlearned(prompt), *reply]}


def _shared_length(chosen: Turns, rejected: Turns) -> int:
    length = min(len(chosen), len(rejected))
    return next((index for index in range(length) if chosen[index] != rejected[index]), length)


KEYS = (("chosen", "rejected"), ("prompt", "chosen"), ("input", "preferred_output"))
register_layout(Layout("preference", KEYS, read, priority=50))
