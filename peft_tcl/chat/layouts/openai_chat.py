"""OpenAI's chat format: a list of messages."""

from ..messages import Note
from . import Fields, Layout, register_layout
from .common import log_turns, logged_request


def read(fields: Fields, note: Note) -> Fields:
    if "response" in fields or "choices" in fields:
        return logged_request(fields, note)
    return {"messages": log_turns(fields["messages"], fields, note)}


register_layout(Layout("messages", (("messages",),), read, priority=20))
