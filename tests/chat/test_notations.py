"""Calls under templates that do not write their arguments as JSON."""

import copy
import json
import re
from dataclasses import asdict, replace
from functools import cache
from types import SimpleNamespace

import chats
import numpy as np
import pytest
from chats import called, calls, reply, result, user

from peft_tcl.bank.moving import check_same_format
from peft_tcl.chat import sources
from peft_tcl.chat.arranging import arranged
from peft_tcl.chat.grammar import allowed_tokens, begun_call, vocabulary
from peft_tcl.chat.messages import checked_messages
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.chat.replies import read_reply, text_so_far
from peft_tcl.chat.tools import Toolset

FAMILIES = ["qwen3_5_nothink", "qwen3_coder", "gemma4", "lfm2_2_5"]
VARIANTS = ["qwen3_5_think", "qwen3_6", "qwen3_coder_v2", "nemotron_3_nano", "gemma4_v2", "gemma4_v7", "gemma4_v10"]
VARIANTS += ["lfm2_2_5_v3", "lfm2_2_5_vl_v2", "olmo3_instruct_v2"]
STOP = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 9}, "at": {"type": ["number", "null"]}},
}
PROPERTIES = {
    "to": {"type": "string", "maxLength": 60},
    "zip": {"type": "string", "maxLength": 5},
    "seats": {"type": "integer", "minimum": 1, "maximum": 9},
    "Shared": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string", "maxLength": 5}, {"type": "null"}]},
    "kind": {"enum": ["1", "van"]},
    "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
    "pair": {"type": "array", "items": [{"const": "a"}, {"type": "boolean"}], "minItems": 2, "additionalItems": False},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": ["to", "kind"], "$defs": {"Stop": STOP}}
TRIP = {
    "to": ' Zoë\'s "Inn" 2, C:\\new (x=1)\n{2: [3]} ',
    "zip": "12345",
    "seats": 2,
    "Shared": False,
    "note": None,
    "kind": "1",
    "stops": [{"name": "l'Ash, \"B", "at": 1.5}, {"at": None}],
    "pair": ["a", True],
}


def toolset_of(**schemas):
    return Toolset.given([{"type": "function", "function": {"name": n, "parameters": s}} for n, s in schemas.items()])


TOOLS = toolset_of(book=SCHEMA, wait={"type": "object", "properties": {}})


@cache
def tokenizer_of(name):
    """Gemma 4's markers have a bar on one side only."""
    tokenizer = copy.deepcopy(chats.tokenizer(name))
    tokenizer.add_tokens(sorted({*re.findall(r"<\|\w+>|<\w+\|>", tokenizer.chat_template)}), special_tokens=True)
    return tokenizer


@cache
def format_of(name):
    return PromptFormat.create(None, tokenizer_of(name), chat=True)


def syntax_of(name):
    return format_of(name).syntax(tokenizer_of(name))


def native_reply(name, turn):
    """The tokens of a turn, less the end token, as the template's own text has them after the bank's prompt."""
    tokenizer, messages = tokenizer_of(name), checked_messages([user("Go"), turn])
    whole = tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    prompt = syntax_of(name).template.render(messages[:1]).text
    assert whole.startswith(prompt)
    return tokenizer.encode(whole.removeprefix(prompt))[:-1]


def is_allowed(name, toolset, ids, said="Go"):
    syntax = syntax_of(name)
    start = len(syntax.call_opening())
    matcher = begun_call(syntax, checked_messages([user(said)]), toolset, ids[:start])
    return matcher.consume_tokens(ids[start:]) and matcher.is_accepting()


@pytest.mark.parametrize("name", [*FAMILIES, *VARIANTS])
def test_native_calls_can_be_written_and_come_back_with_their_types(name):
    made = [("book", TRIP), ("wait", {}), ("book", {"to": "None", "note": "5", "kind": "van"})]
    ids = native_reply(name, calls(*made))
    response = read_reply(syntax_of(name), TOOLS, [], ids, False)
    assert (response.finish_reason, response.message["content"]) == ("tool_calls", None)
    assert json.dumps(called(response.message), sort_keys=True) == json.dumps(made, sort_keys=True)
    assert not any(text_so_far(syntax_of(name), TOOLS, ids[:end]).strip() for end in range(30))
    assert is_allowed(name, TOOLS, ids)


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    "made",
    [
        ("book", {"to": "Ely"}),
        ("book", {"to": "Ely", "kind": "bus"}),
        ("book", {"to": "Ely", "seats": 10, "kind": "van"}),
        ("book", {"to": "Ely", "kind": "van", "stops": [{"at": "noon"}]}),
        ("fly", {}),
    ],
    ids=str,
)
def test_an_invalid_native_call_cannot_be_written_and_stays_text(name, made):
    ids = native_reply(name, calls(made))
    response = read_reply(syntax_of(name), TOOLS, [], ids, False)
    assert "tool_calls" not in response.message and made[0] in response.failed_call
    assert not is_allowed(name, TOOLS, ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_part_of_a_native_call_is_a_call(name):
    ids = native_reply(name, calls(("book", TRIP)))
    assert {read_reply(syntax_of(name), TOOLS, [], ids[:end], False).finish_reason for end in range(len(ids))} == {
        "stop"
    }


@pytest.mark.parametrize("name", FAMILIES)
def test_a_free_form_object_takes_any_keys(name):
    arguments = {"a": {"b c": [1, {"d": "e"}], "f": False}, "g": "h"}
    toolset, ids = toolset_of(f={"type": "object"}), native_reply(name, calls(("f", arguments)))
    assert called(read_reply(syntax_of(name), toolset, [], ids, False).message) == [("f", arguments)]
    assert is_allowed(name, toolset, ids)


@pytest.mark.parametrize("name", FAMILIES)
def test_whatever_the_model_would_write_a_required_call_is_valid(name):
    syntax, tokenizer = syntax_of(name), tokenizer_of(name)
    tools, random = replace(TOOLS.only(["book"]), parallel=False), np.random.default_rng(0)
    for _ in range(8):
        ids = syntax.call_opening()
        matcher = begun_call(syntax, [user("Go")], tools, ids)
        while not matcher.is_accepting():
            allowed = allowed_tokens(matcher, len(tokenizer))
            allowed[vocabulary(tokenizer).eos_token] = False
            ids.append(int(random.choice(np.flatnonzero(allowed))))
            matcher.consume_token(ids[-1])
        assert read_reply(syntax, tools, [], ids, False).finish_reason == "tool_calls", syntax.decode(ids)


@pytest.mark.parametrize("name", [*FAMILIES, "lfm2_2_5_v3"])
def test_a_copied_argument_takes_what_was_said_or_learned_and_nothing_else(name):
    schema = {"type": "object", "properties": {"to": {"type": ["string", "null"]}}}
    toolset = replace(toolset_of(f=schema), called={"f": {"to": ["NYC"]}})
    values = {"Zoë's Inn": True, "NYC": True, None: True, "York": False, "Zoë's In": False}
    replies = {value: native_reply(name, calls(("f", {"to": value}))) for value in values}
    assert {value: is_allowed(name, toolset, ids, "To Zoë's Inn now") for value, ids in replies.items()} == values


@pytest.mark.parametrize("name", [*FAMILIES, "gemma4_v7", "lfm2_2_5_v3"])
def test_a_history_of_calls_is_rendered_as_the_base_knows_it(name):
    tokenizer, syntax = tokenizer_of(name), syntax_of(name)
    messages = checked_messages(chats.ride("Ely"))
    prompt, completion = syntax.template.turn(messages[:-1], messages[-1])
    assert prompt.text + completion == tokenizer.apply_chat_template(messages, tokenize=False).rstrip()
    assert prompt.text.count('{"fare": 5}') == 1 and "fare" not in completion


@pytest.mark.parametrize("name", FAMILIES)
def test_words_beside_a_call_are_kept_unless_they_would_end_the_turn(name):
    syntax = syntax_of(name)
    messages = checked_messages([user("Go"), {**calls(("wait", {})), "content": "One moment."}, result(1)])
    assert ("One moment." in syntax.template.render(arranged(syntax, messages)).text) == (name != "gemma4")
    ids = tokenizer_of(name).encode("One moment.") + native_reply(name, calls(("wait", {})))
    message = read_reply(syntax, TOOLS, [], ids, False).message
    assert (message["content"], called(message)) == ("One moment.", [("wait", {})])


def test_gemmas_thought_before_a_call_is_reasoning():
    ids = native_reply("gemma4", calls(("wait", {}), reasoning_content="Not yet."))
    message = read_reply(syntax_of("gemma4"), TOOLS, [], ids, False).message
    assert (message["reasoning_content"], message["content"], called(message)) == ("Not yet.", None, [("wait", {})])


@pytest.mark.parametrize("name", [*FAMILIES, "gemma4_v7"])
def test_a_bank_that_learned_json_keeps_it_and_its_base_still_writes_native_calls(name):
    tokenizer, new = tokenizer_of(name), format_of(name)
    stored = replace(new, chat_template=sources.with_tools(new.chat_template))
    assert stored.with_tools(tokenizer) == stored
    completion = stored.syntax(tokenizer).template.completion(checked_messages([calls(("wait", {}))])[0])
    assert '<tool_call>{"name": "wait", "arguments": {}}</tool_call>' in completion
    ids = native_reply(name, calls(("book", TRIP)))
    assert called(read_reply(stored.syntax(tokenizer, native=True), TOOLS, [], ids, False).message) == [("book", TRIP)]

    saved = new.with_tools(tokenizer)
    assert saved.syntax(tokenizer).calls == syntax_of(name).calls and saved.with_tools(tokenizer) == saved
    with pytest.raises(ValueError, match=r"formats differ|write calls as JSON"):
        check_same_format(*(SimpleNamespace(prompt_format=asdict(each), tasks=["a"]) for each in (stored, saved)))


def test_tasks_of_a_format_that_saves_no_template_keep_json():
    tokenizer = tokenizer_of("qwen3_coder")
    bare = PromptFormat.create(None, tokenizer)
    assert bare.syntax(tokenizer).calls.notation is None
    assert bare.syntax(tokenizer, native=True).calls == syntax_of("qwen3_coder").calls
    assert read_reply(bare.syntax(tokenizer, native=True), TOOLS, [], tokenizer.encode("Hi"), False).message == reply(
        "Hi"
    )
