"""Guessing how a call goes on, and keeping the schemas' keys and values."""

import json
from itertools import takewhile

import pytest
import torch

from peft_tcl.chat.syntax import CallSyntax
from peft_tcl.chat.tools import Toolset
from peft_tcl.generation.feeds import Past
from peft_tcl.generation.prefix_cache import PrefixStore
from peft_tcl.serving.call_drafts import CallDrafter

CALLS = CallSyntax('<call>{"name": "', '", "arguments": ', None, "}</call>", 0, (", ", ": "), "<call>", True)
PROPERTIES = {
    "city": {"type": "string"},
    "fare": {"enum": ["plain", "first class"]},
    "seats": {"type": "integer"},
    "stops": {"type": "array"},
    "note": True,
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["city", "seats"]}
TOOLS = Toolset.given([{"function": {"name": name, "parameters": SCHEMA}} for name in ("book", "cancel")])
ASKED = [{"role": "user", "content": "To San Luis Obispo, please."}]
FARE = [{"role": "user", "content": "A Plain fare to Bob's, for at most $1,500."}]
CALL = {"function": {"name": "book", "arguments": {"city": "Ely", "fare": "plain"}}}
BOOKED = [
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": json.dumps([{"seats": 4}])},
    {"role": "tool", "content": "[" * 5000},
]
HEAD = '<call>{"name": "book", "arguments": {'


@pytest.mark.parametrize(
    ("history", "written", "expected"),
    [
        (ASKED, "Hello", None),
        (ASKED, "<call>", '{"name": "book", "arguments": {"city": "'),
        (ASKED, '<call>{"name": "c', 'ancel", "arguments": {"city": "'),
        (ASKED, HEAD + '"city": "San', ' Luis Obispo", "seats": '),
        (ASKED, HEAD + '"city": "Ely', '", "seats": '),
        (ASKED, HEAD + '"city": "a}, \\"b", "f', 'are": '),
        (ASKED, HEAD + '"city": "Ely", "fare": "f', 'irst class", "seats": '),
        (ASKED, HEAD + '"city": "Ely", "seats": 2', "}}</call>"),
        (ASKED, HEAD + '"city": "Ely", "stops": ["a', None),
        (ASKED, HEAD + '"note": "(', '"}}</call>'),
        (FARE, HEAD + '"city": "Ely", "fare": ', '"plain", "seats": '),
        (FARE, HEAD + '"city": "Bo', 'b", "seats": '),
        (FARE, HEAD + '"note": "150', '0"}}</call>'),
        (BOOKED, HEAD, '"city": "Ely", "fare": "plain", "seats": 4}}</call>'),
    ],
)
def test_a_call_is_drafted_from_its_schema_and_the_conversation(history, written, expected):
    pieces = CallDrafter(CALLS, TOOLS, history).following(written)
    assert (pieces and "".join(each.text for each in pieces)) == expected


@pytest.mark.parametrize(
    ("written", "certain"),
    [
        ("<call>", '{"name": "'),
        ('<call>{"name": "b', 'ook", "arguments": {"city": "'),
        (HEAD + '"city": "Ely", "fare": "f', 'irst class", "seats": '),
        (HEAD + '"city": "Ely"', ""),
        (HEAD + '"city": "Ely", "seats": 2, "note": null', "}}</call>"),
    ],
)
def test_what_the_schema_leaves_no_choice_in_is_certain(written, certain):
    pieces = CallDrafter(CALLS, TOOLS, ASKED).following(written)
    assert "".join(each.text for each in takewhile(lambda each: each.chance == 1, pieces)) == certain


def test_shared_starts_outlast_conversations_up_to_half_of_the_room():
    def past():
        return Past({0: [torch.zeros(1, 1, 2, 1)]}, 2)

    store = PrefixStore(4 * past().bytes)
    for task in "abc":
        store.keep(task, [1, 2], past(), is_start=True)
    for number in range(9):
        store.keep(number, [1, 2], past())
    assert [owner for owner in [*"abc", *range(9)] if store.longest([owner], [1, 2]).length] == ["b", "c", 7, 8]
