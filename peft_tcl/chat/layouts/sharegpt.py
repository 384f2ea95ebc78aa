"""ShareGPT: a list of turns with `from` and `value`."""

from ..messages import Note
from . import Fields, Layout, register_layout
from .common import log_turns


def read(fields: Fields, note: Note) -> Fields:
    log = fields.get("conversations", fields.get("conversation"))
    return {"messages": log_turns(log, fields, note)}


register_layout(Layout("sharegpt", (("conversations",), ("conversation",)), read, priority=30))
