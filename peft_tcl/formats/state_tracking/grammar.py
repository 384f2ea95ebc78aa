"""Constrained decoding with llguidance: a change can name only what the schema has, and values that were said."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable

from ...chat.rules import quoted
from .schema import Schema, pieces
from .state import escaped, label


def change_grammar(schema: Schema, said: str, held: Collection[str] = ()) -> str:
    """The rest of a `Call` line. It is one terminal, because llguidance's lexer would not give back a span's end.

    Any intent may remove the slots that are `held`, as the model learned to do when the intent changes.
    """
    calls = []
    for intent, slots in schema.slots.items():
        items = [f"{quoted(label(slot) + ':')} ({_values(schema.values[slot])})?" for slot in slots]
        items += [quoted(f"{label(slot)}:") for slot in held if slot not in slots]
        items += [quoted(f"{label(slot)}?") for slot in schema.requested[intent]]
        calls.append(quoted(f" {intent}") + (f' ("; " ({" | ".join(items)})){{0,{len(items)}}}' if items else ""))
    spans = json.dumps({"substring_chunks": [escaped(piece) for piece in pieces(said)]}, ensure_ascii=False)
    return "\n".join(
        [
            "start: LINE",
            f'LINE: ({" | ".join(calls)})? "\\n"',
            f"SAID: %regex {spans}",
            r"TEXT: /([^;\\\n]|\\[;\\])+/",
        ]
    )


def _values(unsaid: Iterable[str] | None) -> str:
    options = ["TEXT"] if unsaid is None else ["SAID", *(quoted(escaped(value)) for value in unsaid)]
    return f'" " ({" | ".join(options)})'
