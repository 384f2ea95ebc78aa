"""No schema, message or reply takes unbounded work, or raises anything but a `ValueError`."""

import json
from datetime import date
from functools import cache
from random import Random
from typing import Annotated, Literal

import chats
import hostile
import pytest
from chats import calls, user
from hostile import COSTLY, REFUSED, TEXT, listing, matching, nested
from pydantic import BaseModel, Field, create_model

from peft_tcl.chat.budget import Budget, TooCostly, bounded
from peft_tcl.chat.cache_scope import cache_scope
from peft_tcl.chat.grammar import call_grammar, call_matcher
from peft_tcl.chat.messages import checked_messages, checked_tools
from peft_tcl.chat.notations import NOTATIONS
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.offers import Catalog, Offer
from peft_tcl.chat.patterns import matches, pattern_size
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.chat.records import conversation_of
from peft_tcl.chat.schemas import arguments_fault, reorder, schema_fault
from peft_tcl.chat.strict import filled
from peft_tcl.chat.tools import Toolset
from peft_tcl.training.conversations import survey


def tool(schema, name="f"):
    return {"type": "function", "function": {"name": name, "parameters": schema}}


@cache
def syntax(name="smollm2"):
    tokenizer = chats.tokenizer(name)
    return PromptFormat.create(None, tokenizer, chat=True).syntax(tokenizer)


def surveyed(schema, arguments):
    notes = Notes()
    logs = chats.logs([user("Go"), calls(("f", arguments))], tools=json.dumps([tool(schema)]))
    return survey(logs, "Logs", None, notes), "\n".join(notes.lines())


@pytest.mark.parametrize("name", REFUSED)
def test_a_harmful_schema_is_refused_from_a_caller(name):
    schema, cause = REFUSED[name]
    with pytest.raises(ValueError, match=cause):
        Catalog(checked_tools([tool(schema)]), {})


@pytest.mark.parametrize("name", ["3,000 references", "doubling allOf", "a loop", "nested counts"])
def test_a_harmful_schema_in_logs_gives_way_to_one_from_the_calls(name):
    schema, cause = REFUSED[name]
    toolset, notes = surveyed(schema, {"v": "a"})
    assert cause in notes and toolset.schemas["f"]["properties"] == {"v": TEXT}


@pytest.mark.parametrize("name", COSTLY)
def test_a_call_that_takes_too_long_to_check_is_no_call(name):
    schema, arguments = COSTLY[name]
    assert schema_fault(schema) is None
    assert "too many steps" in arguments_fault(schema, arguments)


def test_a_history_that_takes_too_long_to_read_is_refused():
    schema = listing(v={"anyOf": [matching(hostile.SLOW_PATTERN), listing()]})
    history = checked_messages([user("Go"), calls(("f", {"v": {"v": "a" * 40}}))])
    with pytest.raises(TooCostly):
        Offer.unlearned([tool(schema)]).shown(history)
    assert "takes too many steps" in surveyed(schema, {"v": {"v": "a" * 40}})[1]


@pytest.mark.parametrize(
    ("pattern", "text", "found"),
    [
        ("^(a+)+b{50}$|^a{40}$", "a" * 40, True),
        (r"^(?!\.)(?!.*\.\.)[\w.]+@\w+$", "a..b@c", False),
        (r"^\p{L}+$", "Zoë", True),
        (r"^\p{L}+$", "Zo3", False),
        ("^[[:alpha:]]$", ":]", True),
        ("^a{e}$", "a{e}", True),
        ("(?x)(a{1 000}){1 000}", "a", None),
        ("(?u)(?a)", "a", None),
    ],
)
def test_patterns_mean_what_they_do_in_json_schema(pattern, text, found):
    assert matches(pattern, text) is found


def test_counts_multiply_within_a_group_and_add_up_beside_each_other():
    assert pattern_size("(a{99}){99}") > 10_000 > pattern_size(r"\(a{99}\){99}[(]a{99}[)]{99}(a{0,99}){99}")
    assert pattern_size("(a{99}[)]){99}") > 10_000 < pattern_size("(a{99})(?i){99}")


class Leaf(BaseModel):
    kind: Literal["leaf"]
    code: str = Field(pattern=r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$")
    day: date | None = None


class Branch(BaseModel):
    kind: Literal["branch"]
    children: "list[Annotated[Leaf | Branch, Field(discriminator='kind')]]" = Field(min_length=1)
    parent: "Branch | None" = None


def test_what_real_clients_send_takes_a_part_of_the_budget():
    fields = {f"field_{n}": (str | None, Field(description="What it is for.")) for n in range(6)}
    wide = create_model("Wide", tree=(Branch, ...), **fields).model_json_schema()
    leaf = {"kind": "leaf", "code": "01234567-0123-0123-0123-0123456789ab"}
    tree = nested(5, lambda inner: {"kind": "branch", "children": [inner, leaf, leaf]}, leaf)
    tools = checked_tools([tool(Branch.model_json_schema(), "tree"), *(tool(wide, f"f{n}") for n in range(40))])
    history = checked_messages([user("Go"), *[calls(("tree", tree))] * 5])
    with bounded(budget := Budget()), cache_scope("a client"):
        offer = Offer.unlearned(Catalog(tools, {}).unknown)
        offer.shown(history)
        assert not call_matcher(syntax(), history, offer.toolset).is_error()
        assert offer.toolset.fault_of({"name": "tree", "arguments": tree}) is None
    assert budget.steps > Budget().steps / 3


def test_a_schema_that_one_client_has_sent_costs_another_as_much():
    def steps(scope):
        with bounded(budget := Budget()), cache_scope(scope):
            call_grammar(syntax().calls, {}, Toolset.given([tool(schema)]), [user("Go")])
            assert arguments_fault(schema, {"v": 4711}, is_closed=True) is None
        return Budget().steps - budget.steps

    schema = listing(v={"const": 4711})
    assert steps("one") == steps("another") > steps("one")


@pytest.mark.parametrize(
    "schema",
    [
        listing(**{f"p{n}": TEXT for n in range(1400)}) | {"required": []},
        listing(**{f"p{n}": TEXT for n in range(1000)}) | {"$defs": {"a": {"description": "a" * 100_000}}},
        listing(**{f"p{n}": hostile.ref("a") for n in range(60)})
        | {"$defs": {"a": listing(**{f"p{n}": TEXT for n in range(600)})}},
    ],
    ids=["optional", "definitions", "references"],
)
def test_a_grammar_does_not_grow_with_the_square_of_its_schema(schema):
    assert schema_fault(schema) is None
    assert len(call_grammar(syntax().calls, {}, Toolset.given([tool(schema)]), [user("Go")])) < 1000


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (calls(("f", nested(300, lambda inner: {"a": inner}, 1))), "more than 64 levels"),
        (user(nested(5000, lambda inner: [inner], "a")), "more than 64 levels"),
        (calls(("f", {str(n): n for n in range(1001)})), "more than 1,000 keys"),
        (calls(*[("f", {})] * 257), "257 calls"),
        (calls(("f" * 257, {})), "longer than 256"),
    ],
    ids=["arguments", "content", "keys", "calls", "name"],
)
def test_a_message_past_the_limits_is_refused(message, cause):
    with pytest.raises(ValueError, match=f"turn 2 .*{cause}"):
        checked_messages([user("Go"), message])


def test_the_most_keys_that_a_call_may_have_are_put_in_its_order():
    keys = [f"p{n}" for n in range(1000)]
    schema = listing(**dict.fromkeys(keys, TEXT))
    reorder(schema, [dict.fromkeys(reversed(keys), "")], {})
    assert list(schema["properties"]) == keys[::-1]


def test_a_default_that_lacks_itself_is_filled_in_once():
    schema = listing(next={"$ref": "#", "default": {}})
    assert filled(schema, {}) == {"next": {}} and schema["properties"]["next"]["default"] == {}


def test_random_schemas_are_refused_or_work():
    learned = Toolset([tool(listing(a=listing(b=TEXT, a=TEXT), to=TEXT))], {"f": {"to": []}}, in_prompt=True)
    worked = 0
    for seed in hostile.seeds(300):
        random = Random(seed)
        schema, arguments = hostile.random_schema(random), hostile.random_object(random)
        try:
            catalog = Catalog(checked_tools([tool(schema)]), {"task": learned})
        except ValueError:
            continue
        try:
            offer = catalog.offer("task")
            history = offer.shown(checked_messages([user("Go"), calls(("f", arguments))]))
            offer.forms[0].callers_call(arguments)
            offer.toolset.fault_of({"name": "f", "arguments": arguments}, is_closed=True)
            call_matcher(syntax(random.choice(["smollm2", "qwen3_5_nothink"])), history, offer.toolset)
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {json.dumps(schema)}") from error
        worked += 1
    assert worked > 50


def test_random_rows_are_refused_or_give_messages_that_check_again():
    ride = chats.ride("Ely")
    rows = [
        {"messages": ride, "tools": [tool(listing(to=TEXT))], "chat_template_kwargs": {"a": 1}},
        {"request": {"messages": ride[:3]}, "response": {"choices": [{"message": ride[3], "finish_reason": "stop"}]}},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes", "weight": 1}]},
        {"chosen": ride[:2], "rejected": ride[:1], "prompt": [user([{"type": "text", "text": "Hi"}])], "label": True},
        {"instruction": "Hi", "output": "Yes", "system": "Be brief.", "history": [["a", "b"]]},
    ]
    worked = 0
    for seed in hostile.seeds(2000):
        random = Random(seed)
        row = hostile.mutated(random, hostile.mutated(random, random.choice(rows)))
        try:
            messages = conversation_of(row, Notes(), "").messages
        except ValueError:
            continue
        assert checked_messages(messages) == messages, seed
        worked += 1
    assert worked > 200


def test_random_text_in_a_notation_is_refused_or_read():
    pieces = [*"{}[],:='\"\\ \na1-.e", "<parameter=", ">\n", "\n</parameter>\n", '<|"|>', "True", "\\u", "d800", "a="]
    read = 0
    for seed in hostile.seeds(3000):
        random = Random(seed)
        notation = random.choice(NOTATIONS)
        text = f"{notation.before_key}a{notation.after_key}{''.join(random.choices(pieces, k=random.randrange(9)))}"
        try:
            arguments, end = notation.read(text + notation.after_value, 0, listing(a={}))
        except ValueError:
            continue
        assert "a" in arguments and 0 < end <= len(text + notation.after_value), seed
        read += 1
    assert read > 300
