"""Validation and decoding agree with JSON Schema, whichever way a schema says a thing."""

import copy
import json
import re
from functools import cache

import chats
import pytest
from chats import calls, user
from llguidance import LLMatcher, LLTokenizer

from peft_tcl.chat.grammar import begun_call, call_grammar
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.chat.replies import read_reply
from peft_tcl.chat.schemas import arguments_fault, closed, loosened, order_as, reorder, schema_fault
from peft_tcl.chat.tools import Toolset
from peft_tcl.training.conversations import survey

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
PAIR = {"type": "array", "items": [TEXT, WHOLE], "additionalItems": False}


def listing(**properties):
    return {"type": "object", "properties": properties}


def ref(name):
    return {"$ref": f"#/$defs/{name}"}


def tool(schema):
    return {"type": "function", "function": {"name": "f", "parameters": schema}}


@cache
def syntax():
    tokenizer = chats.tokenizer("smollm2")
    return PromptFormat.create(None, tokenizer, chat=True).syntax(tokenizer)


def call_text(arguments):
    return json.dumps({"name": "f", "arguments": arguments}) + "</tool_call>"


def writes(toolset, arguments, said="Go"):
    matcher = LLMatcher(LLTokenizer("byte"), call_grammar(syntax().calls, {}, toolset, [user(said)]), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher.consume_tokens(list(call_text(arguments).encode())) and matcher.is_accepting()


def learned(schema, *arguments):
    logs = chats.logs(*([user("Go"), calls(("f", each))] for each in arguments), tools=json.dumps([tool(schema)]))
    notes = Notes()
    toolset = survey(logs, "Logs", None, notes)
    assert not notes.lines()
    return toolset


ADDRESS = listing(city=TEXT, street=TEXT, zip=TEXT)
DEFS = {"$defs": {"Address": ADDRESS}}
FORMS = {
    "inline": listing(n=WHOLE, to=ADDRESS),
    "ref": listing(n=WHOLE, to=ref("Address")) | DEFS,
    "optional": listing(n=WHOLE, to={"anyOf": [{"type": "null"}, ADDRESS]}),
    "optional ref": listing(n=WHOLE, to={"anyOf": [ref("Address"), {"type": "null"}]}) | DEFS,
    "nullable": listing(n=WHOLE, to=ADDRESS | {"type": ["object", "null"]}),
    "described ref": listing(n=WHOLE, to={"allOf": [ref("Address")], "description": "Where"}) | DEFS,
    "ref to a ref": listing(n=WHOLE, to=ref("A")) | {"$defs": {"A": ref("a~1b"), "a/b": ADDRESS}},
    "root ref": ref("Trip") | {"$defs": {"Trip": listing(n=WHOLE, to=ref("Address")), "Address": ADDRESS}},
    "allOf": {"allOf": [listing(n=WHOLE), listing(to={"allOf": [listing(city=TEXT, zip=TEXT), listing(street=TEXT)]})]},
}
TRIP = {"to": {"zip": "1", "street": "s", "city": "c"}, "n": 1}


@pytest.mark.parametrize("logged", FORMS)
def test_a_nested_model_keeps_the_learned_order_whatever_form_the_logs_and_the_request_have(logged):
    toolset = learned(FORMS[logged], TRIP)
    assert writes(toolset, TRIP)
    for name, form in FORMS.items():
        schema = json.loads(json.dumps(form))
        order_as(schema, toolset.schemas["f"])
        offered = Toolset.given([tool(schema)])
        assert writes(offered, TRIP), name
        assert not writes(offered, {"to": {"city": "c", "zip": "1"}}), name
        assert not writes(offered, {"to": {"zip": "1", "invented": "x"}}), name


def test_one_model_in_two_places_keeps_the_order_of_each():
    arguments = {"home": {"zip": "1", "city": "c"}, "stops": [{"city": "c", "zip": "1"}]}
    toolset = learned(listing(home=ADDRESS, stops={"type": "array", "items": ADDRESS}), arguments)
    schema = copy.deepcopy(listing(home=ref("Address"), stops={"type": "array", "items": ref("Address")}) | DEFS)
    order_as(schema, toolset.schemas["f"])
    assert writes(Toolset.given([tool(schema)]), arguments) and schema == toolset.schemas["f"]


def test_each_branch_of_a_union_has_its_own_order():
    cat, dog = (listing(age=WHOLE, name=TEXT, kind={"const": kind}) for kind in ("cat", "dog"))
    pets = [{"pet": {"kind": "cat", "name": "A", "age": 1}}, {"pet": {"age": 1, "kind": "dog", "name": "B"}}]
    toolset = learned(listing(pet={"anyOf": [cat, dog]}), *pets)
    schema = listing(pet={"oneOf": [ref("Dog"), ref("Cat")]}) | copy.deepcopy({"$defs": {"Cat": cat}})
    schema["$defs"]["Dog"] = copy.deepcopy(dog)
    order_as(schema, toolset.schemas["f"])
    assert all(writes(each, pet) for each in (toolset, Toolset.given([tool(schema)])) for pet in pets)


def test_a_recursive_model_is_ordered_at_every_depth():
    node = listing(name=TEXT, next=ref("Node"))
    arguments = {"next": {"next": {"name": "c"}, "name": "b"}, "name": "a"}
    toolset = learned(ref("Node") | {"$defs": {"Node": node}}, arguments)
    schema = listing(name=TEXT, next={"$ref": "#"})
    order_as(schema, toolset.schemas["f"])
    assert writes(toolset, arguments) and writes(Toolset.given([tool(schema)]), arguments)


def test_an_update_keeps_a_nested_order_that_its_own_calls_do_not_have():
    earlier, schema = learned(FORMS["inline"], TRIP).schemas["f"], copy.deepcopy(FORMS["ref"])
    reorder(schema, [{"to": {"city": "c", "street": "s", "zip": "1"}}] * 3, earlier)
    assert writes(Toolset.given([tool(schema)]), TRIP)


@pytest.mark.parametrize(
    "schema",
    [
        listing(city=ref("Name")) | {"$defs": {"Name": TEXT}},
        ref("Trip") | {"$defs": {"Trip": listing(city=TEXT)}},
        {"allOf": [listing(city=TEXT), listing(n=WHOLE)]},
        listing(city=TEXT) | DRAFT_7,
    ],
)
def test_an_argument_copies_what_was_said_however_its_schema_is_written(schema):
    toolset = Toolset([tool(schema)], {"f": {"city": []}})
    assert writes(toolset, {"city": "Ely"}, "To Ely") and not writes(toolset, {"city": "York"}, "To Ely")


CENTS = listing(v={"type": "number", "multipleOf": 0.01})
BOOLEANS = listing(s=TEXT, any=ref("Any"), no=ref("No"), never=False) | {"$defs": {"Any": True, "No": False}}
BASE = {"$defs": {"Base": listing(a=WHOLE) | {"required": ["a"]}}}
EITHER = [listing(a=WHOLE) | {"required": ["a"]}, listing(b=WHOLE) | {"required": ["b"]}]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (CENTS, [{"v": 19.99}, {"v": 0.07}, {"v": 20}], [{"v": 19.995}]),
        (listing(v={"multipleOf": 0.1}, w={"$ref": "#"}) | DRAFT_7, [{"w": {"v": 0.3}}], [{"w": {"v": 0.35}}]),
        (listing(v=PAIR), [{"v": ["a", 1]}], [{"v": [1, "a"]}, {"v": ["a", 1, 1]}]),
        (listing(v=PAIR) | DRAFT_7, [{"v": ["a", 1]}], [{"v": [1, "a"]}, {"v": ["a", 1, 1]}]),
        (listing(v=PAIR, w={"$ref": "#/properties/v/items/1"}), [{"w": 1}], [{"w": "a"}]),
        ({"allOf": [ref("Base"), listing(b=TEXT)]} | BASE, [{"a": 1, "b": "x"}], [{"b": "x"}, {"a": 1, "b": 1}]),
        ({"allOf": [listing(a=WHOLE), listing(a={"minimum": 2})]}, [{"a": 2}], [{"a": 1}, {"a": 2.5}]),
        ({"allOf": [listing(a=WHOLE) | {"maxProperties": 5}, listing(b=TEXT)]}, [{"a": 1, "b": "x"}], [{"a": "x"}]),
        (listing(c=TEXT) | {"anyOf": EITHER}, [{"c": "x", "a": 1}, {"c": "x", "b": 1}], [{"c": "x"}]),
        (BOOLEANS, [{"s": "Go", "any": [1]}, {}], [{"no": 1}, {"never": 1}, {"s": 1}]),
        (listing(v=listing()), [{"v": {"any": 1}}, {"v": {}}], [{"v": 1}]),
        (listing(a=WHOLE) | {"required": ["b"]}, [{"a": 1, "b": 2}], [{"a": 1}]),
    ],
)
@pytest.mark.parametrize("copied", [{}, {"s": []}], ids=["free", "copying"])
def test_what_json_schema_allows_is_a_call_and_can_be_written(schema, valid, invalid, copied):
    assert schema_fault(schema) is None
    toolset = Toolset([tool(schema)], {"f": copied})
    for arguments in [*valid, *invalid]:
        assert (arguments_fault(schema, arguments) is None) == (arguments in valid), arguments
        assert writes(toolset, arguments) == (arguments in valid), arguments
    assert not learned(schema, *valid).loosened


@pytest.mark.parametrize("schema", [listing(), ref("None") | {"$defs": {"None": listing()}}])
def test_a_function_without_arguments_invents_none(schema):
    toolset = Toolset.given([tool(schema)])
    assert writes(toolset, {}) and not writes(toolset, {"invented": 1})


def test_data_and_names_that_look_like_keywords_are_left_alone():
    data = {"type": "object", "properties": {"a": 1}, "format": "x"}
    schema = listing(default=listing(a=WHOLE), format={"const": data})
    properties = closed(loosened(schema, 1))["properties"]
    assert properties["format"] == {"const": data} and properties["default"]["additionalProperties"] is False


def test_a_pattern_that_python_lacks_excuses_nothing_else():
    schema = listing(name={"type": "string", "pattern": r"^\p{L}+$"}, n=WHOLE)
    assert arguments_fault(schema, {"name": "Zoë", "n": 1}) is None
    assert "1.5 is not of type 'integer'" in arguments_fault(schema, {"name": "Zoë", "n": 1.5})


@pytest.mark.parametrize(
    ("part", "valid", "invalid", "holds_names"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z.]+$"}, "a.b", ".b", True),
        ({"type": "object", "patternProperties": {"a": WHOLE, "ab": WHOLE}}, {"ab": 1}, {"ab": "x"}, False),
    ],
)
def test_a_request_that_llguidance_cannot_hold_is_loosened_and_checked_afterwards(part, valid, invalid, holds_names):
    toolset, tokenizer = Toolset.given([tool(listing(v=part))]), chats.tokenizer("smollm2")
    assert not begun_call(syntax(), [user("Go")], toolset, syntax().call_opening()).is_error()
    assert writes(toolset, {"v": valid}) and writes(toolset, {"invented": 1}) != holds_names
    ids = [tokenizer.encode("<tool_call>" + call_text({"v": value})) for value in (valid, invalid)]
    assert [read_reply(syntax(), toolset, [], each, False).finish_reason for each in ids] == ["tool_calls", "stop"]


@pytest.mark.parametrize(
    ("schema", "fault"),
    [
        (listing(v=PAIR, w={"type": "dict"}), r"at \$.properties.w.type"),
        (listing(v=ref("Missing")), "refers to '#/\\$defs/Missing', which it does not hold"),
        (listing(v={"$ref": "#/type"}), "refers to '#/type'"),
        ({"properties": [1], "$schema": 5}, r"at \$"),
    ],
)
def test_what_is_no_json_schema_is_refused(schema, fault):
    assert re.search(fault, schema_fault(schema))


def test_references_that_double_at_every_level_are_not_all_copied():
    defs = {"M0": listing(a=WHOLE)}
    for level in range(1, 31):
        below = {"allOf": [ref(f"M{level - 1}"), listing(b=WHOLE)]}
        defs = {f"M{level}": listing(left=below, right=below)} | defs
    assert len(json.dumps(closed(ref("M30") | {"$defs": defs}))) < 500_000
