"""A prompt and its completion, each as text or, as in TRL, as messages."""

from ..messages import Note
from . import Fields, Layout, TextPair, register_layout
from .common import as_turns, reply_turns, unlearned


def read(fields: Fields, note: Note) -> Fields:
    prompt = as_turns(fields["prompt"], "user")
    return {"messages": [*unlearned(prompt), *reply_turns(fields, note)]}


PAIR = TextPair(prompt=("prompt",), completion=("completion", "chosen"))
register_layout(Layout("prompt-completion", (("prompt", "completion"),), read, priority=10, pair=PAIR))
