"""Alpaca and Dolly: an instruction, perhaps its input, and the output."""

from ..messages import Note, json_text
from . import Fields, Layout, TextPair, register_layout
from .common import reply_turns

PAIR = TextPair(
    prompt=("instruction", "input", "context"),
    completion=("completion", "output", "response", "chosen"),
    context=("system", "history"),
)


def read(fields: Fields, note: Note) -> Fields:
    parts = [fields[name] for name in PAIR.prompt if name in fields]
    prompt = "\n".join(part if isinstance(part, str) else json_text(part) for part in parts)
    return {"messages": [{"role": "user", "content": prompt}, *reply_turns(fields, note)]}


KEYS = tuple(("instruction", name) for name in PAIR.completion)
register_layout(Layout("alpaca", KEYS, read, optional=PAIR.prompt, priority=40, pair=PAIR))
