"""From logs to calls: a tiny model learns two tasks by heart, and a random one is held to its schemas."""

import json
from itertools import permutations

import chats
import jsonschema
import pytest
import tiny
import torch
from chats import called, calls, reply, result, user
from datasets import Dataset
from llguidance import LLMatcher, LLTokenizer
from peft import PeftModel, get_peft_model
from transformers import LogitsProcessor

from peft_tcl import Assistant, calibrate_threshold, route_by_loss
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.grammar import call_grammar
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.chat.tools import Toolset
from peft_tcl.generation.dispatch import Dispatcher
from peft_tcl.generation.generator import Generator
from peft_tcl.methods import METHODS
from peft_tcl.routing.router import Router
from peft_tcl.training.conversations import survey
from peft_tcl.training.examples import collate, encode

TASKS = {"rides": chats.ride, "hotels": chats.stay}


def trained(name, folder, steps=80, tasks=None, **model):
    tokenizer = chats.tokenizer(name)
    model = tiny.fresh_model(chats.base_model(tokenizer, **model), bottleneck_size=32)
    trainer = tiny.trainer(
        model,
        folder,
        max_steps=steps,
        per_device_train_batch_size=3,
        train_sampling_strategy="sequential",
        call_loss_weight=1,
        options={"processing_class": tokenizer},
    )
    trainer.train_tasks(
        tasks or {task: chats.logs(*chats.of_several_users(make("Ely"), 30)) for task, make in TASKS.items()}
    )
    return model, tokenizer


@pytest.fixture(scope="module", params=["smollm2", "gptoss", None])
def bank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bank")
    model, tokenizer = trained(request.param, folder)
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(chats.base_model(tokenizer), folder), tokenizer


def test_every_turn_comes_back_with_no_task_given(bank):
    ride = chats.ride("Ely")
    outputs = route_by_loss(*bank, [ride[:1], ride[:3], ride[:5], chats.stay("Ely")[:1]])
    assert [out.task for out in outputs] == ["rides"] * 3 + ["hotels"]
    assert [out.finish_reason for out in outputs] == ["stop", "tool_calls", "stop", "tool_calls"]
    assert (outputs[0].message, outputs[2].message, outputs[1].text) == (ride[1], ride[5], "")
    assert called(outputs[1].message) == called(ride[3]) and outputs[1].message["content"] is None
    several = 1 if "<|call|>" in bank[1].all_special_tokens else 2
    assert called(outputs[3].message) == called(chats.stay("Ely")[1])[:several]
    ids = [call["id"] for out in outputs[1::2] for call in out.message["tool_calls"]]
    assert len(set(ids)) == len(ids) and route_by_loss(*bank, ride[:3]) == outputs[1:2]


def test_a_call_that_runs_out_of_tokens_is_no_call(bank):
    [out] = route_by_loss(*bank, [chats.ride("Ely")[:3]], max_new_tokens=25)
    assert (out.finish_reason, "tool_calls" in out.message) == ("length", False) and "book" in out.text


def test_the_route_follows_the_conversation_and_not_its_system_text(bank):
    system = {"role": "system", "content": "Find me one hotel room for this night. " * 3}
    changed = [*chats.ride("Ely"), chats.stay("Ely")[0]]
    prompts = [[system, *chats.ride("Ely")[:3]], changed, [*changed, reply("Sure?"), user("ok")]]
    assert [out.task for out in route_by_loss(*bank, prompts, max_new_tokens=0)] == ["rides", "hotels", "hotels"]
    threshold = calibrate_threshold(*bank, [changed[:1], changed], keep=1) + 0.01
    refused = route_by_loss(*bank, [[user("Zzz")], [*changed, reply("Who?"), user("Zzz")]], threshold=threshold)
    assert [(out.task, out.message is None) for out in refused] == [(None, True), ("hotels", False)]


def test_the_assistant_runs_a_function_only_when_it_is_called_and_computes_no_token_twice(bank):
    def book_ride(to, seats, options):
        booked.append((to, seats, options))
        return {"fare": 5}

    booked, read, pieces = [], [], []
    assistant = Assistant(*bank, tools=[book_ride])
    assert (assistant.say(chats.ride("Ely")[0]["content"]).text, booked) == ("How many?", [])
    hook = bank[0].get_input_embeddings().register_forward_hook(lambda *call: read.append(call[2].shape[1]))
    answer = assistant.say("two", pieces.append)
    hook.remove()
    assert booked == [("Ely", 2, {"shared": False, "stops": ["Ash"]})]
    assert (answer.text, "".join(pieces), answer.task) == ("It is booked.", "It is booked.", "rides")
    assert [(call.name, call.result) for call in answer.calls] == [("book_ride", {"fare": 5})]
    messages = json.loads(json.dumps(assistant.messages))
    assert [message["role"] for message in messages] == [message["role"] for message in chats.ride("Ely")]
    assert messages[4] == {**result({"fare": 5}), "tool_call_id": messages[3]["tool_calls"][0]["id"]}
    first, whole = (len(prompt.ids) for prompt in Router(*bank).encode([messages[:1], messages]))
    assert sum(read) <= whole - first + 2

    other = Assistant(*bank, tools={"book_ride": lambda **arguments: 1 / 0})
    other.messages = messages[:2]
    failed = other.say("two")
    assert isinstance(failed.error, ZeroDivisionError) and other.messages[3] == messages[3]
    assert json.loads(other.messages[4]["content"]) == {"error": "ZeroDivisionError: division by zero"}


def test_a_turn_that_is_interrupted_or_cut_short_runs_nothing_and_shows_no_markup(bank):
    def book_ride(**arguments):
        raise KeyboardInterrupt

    assistant, before = Assistant(*bank, tools=[book_ride]), chats.ride("Ely")[:2]
    assistant.messages = before
    with pytest.raises(KeyboardInterrupt):
        assistant.say("two")
    assert assistant.messages == before
    assistant, pieces = Assistant(*bank, tools=[book_ride], max_new_tokens=25, error_reply="Sorry."), []
    assistant.messages = before
    assert (assistant.say("two", pieces.append).text, pieces, assistant.messages[-1]) == (
        "Sorry.",
        ["Sorry."],
        reply("Sorry."),
    )


def test_a_model_that_never_stops_calling_is_stopped_and_a_missing_tool_is_an_error_that_it_reads(bank, monkeypatch):
    assistant = Assistant(*bank, max_rounds=2, error_reply="Sorry.")
    monkeypatch.setattr(Dispatcher, "resumed", lambda self, job, prompt: job)
    assistant.messages = chats.ride("Ely")[:2]
    answer = assistant.say("two")
    assert (answer.text, [type(call.error) for call in answer.calls]) == ("Sorry.", [LookupError] * 2)
    assert "is not available" in assistant.messages[-2]["content"]
    for tools in (len, [1], [len, len]):
        with pytest.raises(ValueError, match=r"Pass (a list|functions)"):
            Assistant(*bank, tools=tools)


def test_calls_and_the_choice_to_call_weigh_more_than_other_words(tmp_path):
    tokenizer, logs = (
        chats.tokenizer("smollm2"),
        chats.logs([user("Go"), calls(("f", {})), result(1), reply("It is booked.")]),
    )
    model = tiny.bank_model(["a"], chats.base_model(tokenizer))
    prompt_format, toolset = PromptFormat.create(None, tokenizer, chat=True), survey(logs, "Logs", None, Notes())
    batch = collate(encode(logs, prompt_format, tokenizer, None, 9999, "Logs", toolset).to_list())
    ids, marked = batch["input_ids"][0], batch["decisive"][0]
    assert tokenizer.decode(ids[marked]) == '<tool_call>{"name": "f", "arguments": {}}</tool_call><|im_end|>It'

    def loss(weight):
        return tiny.trainer(model, tmp_path, call_loss_weight=weight).compute_loss(model, batch, num_items_in_batch=1)

    each = torch.nn.functional.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none")
    torch.testing.assert_close(loss(3) - loss(1), 2 * each[marked[1:]].sum(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("window", [{}, {"model_type": "mistral", "sliding_window": 12}])
def test_the_cache_changes_no_reply_across_tasks_and_edits(window, tmp_path):
    model, tokenizer = trained("qwen3", tmp_path, steps=3, **window)
    assistant, tasks = Assistant(model, tokenizer, max_new_tokens=6), []
    for turn, make in enumerate([chats.ride, chats.ride, chats.ride, chats.stay, chats.stay]):
        if turn == 2:
            assistant.messages[0]["content"] += " now"
        answer = assistant.say(make("Ely")[0]["content"])
        [fresh] = route_by_loss(model, tokenizer, [assistant.messages[:-1]], max_new_tokens=6)
        assert (fresh.task, fresh.message) == (answer.task, assistant.messages[-1])
        tasks.append(answer.task)
    assert tasks == ["rides"] * 3 + ["hotels"] * 2


SCHEMA = {
    "type": "object",
    "$defs": {"Stop": {"type": "object", "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 3}}}},
    "properties": {
        "note": {"type": "string", "maxLength": 3},
        "city": {"type": "string", "description": "Where to"},
        "kind": {"enum": ["a", "b"]},
        "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2},
    },
    "required": ["city", "kind"],
}


class Nudge(LogitsProcessor):
    """Begins a call, and then prefers closing marks a little, so that a random model finishes."""

    def __init__(self, tokenizer, opening):
        self.opening, self.start = tokenizer.encode(opening), None
        self.closing = [index for token, index in tokenizer.get_vocab().items() if token in '"}]' or "<|" in token]

    def __call__(self, ids, scores):
        self.start = self.start or ids.shape[1]
        step = ids.shape[1] - self.start
        if step < len(self.opening):
            return scores.masked_fill(torch.arange(scores.shape[1]) != self.opening[step], -torch.inf)
        return scores + 3 * torch.isin(torch.arange(scores.shape[1]), torch.tensor(self.closing))


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_2", "gptoss", "numbered", None])
@pytest.mark.parametrize("decoding", [{"do_sample": True, "num_return_sequences": 2}, {"num_beams": 2}], ids=str)
def test_whatever_the_model_would_write_a_finished_call_is_valid_and_copies_its_values(name, decoding, tmp_path):
    logs = [[user(f"To {n}x"), calls(("go", {"city": f"{n}x", "kind": "a"}), ("stay", {}))] for n in range(20)]
    tools = json.dumps([{"type": "function", "function": {"name": "go", "parameters": SCHEMA}}])
    model, tokenizer = trained(name, tmp_path, steps=1, tasks={"a": chats.logs(*logs, tools=tools)})
    syntax, said = Generator(Router(model, tokenizer)).syntax, 'see "Zoë\'s" inn'

    def answers(**options):
        torch.manual_seed(0)
        nudge = [Nudge(tokenizer, syntax.calls.opening + "go")]
        prompts = [f"{said} {number}" for number in range(6)]
        return route_by_loss(model, tokenizer, prompts, logits_processor=nudge, min_confidence=0, **decoding, **options)

    outputs = answers(max_new_tokens=220)
    assert {out.finish_reason for out in outputs} - {"length"} == {"tool_calls"}
    for number, out in enumerate(outputs):
        for tool, arguments in called(out.message) if out.finish_reason == "tool_calls" else ():
            jsonschema.validate(arguments, {**SCHEMA, "additionalProperties": False} if tool == "go" else {"const": {}})
            assert arguments.get("city", "").lower() in f"{said} {number}".lower()
    assert not any("tool_calls" in out.message for out in answers(max_new_tokens=40, constrained=False))


def toolset_of(*arguments, earlier=None, said="", notes=None, **columns):
    logs = chats.logs(*([user(f"Go {said}"), calls(("f", each))] for each in arguments), **columns)
    return survey(logs, "Logs", earlier, notes or Notes())


def test_a_schema_is_inferred_from_the_calls_and_grows_with_an_update():
    first = toolset_of({"n": 1, "at": {"tags": ["a"]}, "on": True}, {"n": 1.5, "at": None})
    at = {"type": ["null", "object"], "properties": {"tags": {"type": "array", "items": {"type": "string"}}}}
    properties = {"n": {"type": "number"}, "at": {**at, "required": ["tags"]}, "on": {"type": "boolean"}}
    assert first.schemas == {"f": {"type": "object", "properties": properties, "required": ["n", "at"]}}
    later = toolset_of({"new": "x", "on": False, "n": 2}, earlier=first).schemas["f"]
    assert ([key for key in later["properties"] if key != "new"], later["required"]) == (["n", "at", "on"], ["n"])


def test_arguments_keep_the_order_of_most_logs_and_misfits_are_named():
    schema, notes = {"type": "object", "properties": {key: {"type": "integer"} for key in "abc"}}, Notes()
    tools = json.dumps([{"name": "f", "parameters": schema}])
    toolset = toolset_of({"c": 1, "a": 1}, {"c": 1, "a": "1"}, {"a": 1, "c": 1}, tools=tools, notes=notes)
    assert toolset.schemas["f"] == schema and list(toolset.schemas["f"]["properties"]) == ["b", "c", "a"]
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1, "c": 2}}}]}
    assert list(toolset.ordered(message)["tool_calls"][0]["function"]["arguments"]) == ["c", "a"]
    assert "do not fit its schema" in notes.lines()[0] and "'1' is not of type 'integer'" in notes.lines()[0]
    odd = toolset_of({"a": 1}, tools=json.dumps([{"name": "f", "parameters": {"type": "dict"}}]), notes=notes)
    assert "are no JSON schema, and are not used: at $.type" in notes.lines()[-1] and odd.inferred == ["f"]
    assert toolset_of({"d": "x"}, earlier=toolset).schemas["f"] == schema


def writes(toolset, arguments, said="Go"):
    """Whether decoding lets a call of `f` have these arguments."""
    syntax = PromptFormat.create(None, chats.tokenizer("smollm2"), chat=True).syntax(chats.tokenizer("smollm2"))
    matcher = LLMatcher(LLTokenizer("byte"), call_grammar(syntax.calls, {}, toolset, [user(said)]), log_level=0)
    text = json.dumps({"name": "f", "arguments": arguments}, ensure_ascii=False) + "</tool_call>"
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("required", [[], ["b"], ["a", "c"]])
def test_arguments_can_come_in_any_order_but_only_once_and_with_the_required_ones(required):
    schema = {"type": "object", "properties": {key: {"type": "integer"} for key in "abc"}, "required": required}
    toolset = toolset_of({"a": 1, "b": 1, "c": 1}, tools=json.dumps([{"name": "f", "parameters": schema}]))
    for keys in (keys for size in range(4) for keys in permutations("abc", size)):
        assert writes(toolset, dict.fromkeys(keys, 1)) == (set(required) <= set(keys))

    class Twice(dict):
        def items(self):
            return [*super().items(), ("a", 2)]

    assert not writes(toolset, Twice(a=1, b=1, c=1))


def with_schema(**properties):
    return json.dumps([{"name": "f", "parameters": {"type": "object", "properties": properties}}])


@pytest.mark.parametrize(
    ("schema", "value", "is_loosened"),
    [
        ({"type": "string", "pattern": r"^(?!\.)[a-z@.]+$"}, "a@b.c", True),
        ({"type": "string", "pattern": r"^\p{L}+$"}, "Zoë", False),
        ({"type": "string", "format": "date-time"}, "2025-03-01T10:00:00", True),
        ({"type": "string", "format": "date"}, "2025-03-01", False),
        ({"type": "integer"}, 2.0, True),
        ({"$ref": "#"}, {"v": {}}, False),
    ],
)
def test_a_call_that_the_logs_have_can_be_written(schema, value, is_loosened):
    notes = Notes()
    toolset = toolset_of({"v": value}, tools=with_schema(v=schema), notes=notes)
    assert writes(toolset, {"v": value}) and not writes(toolset, {"v": [1]})
    assert ["decoding cannot hold 'f'" in line for line in notes.lines()] == [True] * is_loosened


@pytest.mark.parametrize(
    "schema",
    [
        {"type": ["string", "null"]},
        {"anyOf": [{"type": "string"}, {"type": "null"}]},
        {"type": "string", "minLength": 1},
    ],
)
def test_a_copied_argument_takes_any_said_value_and_no_other(schema):
    logs = chats.logs(
        *([user(f"我想去{n}市看看"), calls(("f", {"city": f"{n}市"}))] for n in range(20)),
        tools=with_schema(city=schema),
    )
    toolset = survey(logs, "Logs", None, Notes())
    assert writes(toolset, {"city": "杭州"}, "我想去杭州看看") and not writes(toolset, {"city": "Invented"})
    assert writes(toolset, {"city": None}) == ("null" in str(schema))


def test_one_model_for_all_tasks_can_call_the_tools_of_each(tmp_path):
    method, tokenizer = METHODS["replay"], chats.tokenizer("smollm2")
    model = get_peft_model(chats.base_model(tokenizer), method.make_config())
    trainer = method.make_trainer(model, method.make_arguments(str(tmp_path), False, max_steps=1), tokenizer)
    trainer.train_tasks({task: chats.logs(make("Ely")) for task, make in TASKS.items()})
    wanted = '<tool_call>{"name": "weather", "arguments": {}}</tool_call><|im_end|>'
    [out] = route_by_loss(model, tokenizer, "Hi", logits_processor=[Nudge(tokenizer, wanted)])
    assert called(out.message) == [("weather", {})]


def test_only_arguments_that_the_logs_copy_are_held_to_the_conversation():
    arguments = [{"city": "2" if n < 2 else "New York", "day": f"2019-03-{n // 2}", "n": n} for n in range(20)]
    assert toolset_of(*arguments, said="new york").called == {"f": {"city": ["2"]}}
    assert toolset_of(*arguments[1:] * 2, said="new york").called == {"f": {}}


def test_dict_arguments_that_arrow_has_merged_are_learned_as_they_were_given(tmp_path):
    rows = [
        {
            "messages": [
                user("Go"),
                {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": each}}]},
            ]
        }
        for each in ({"a": 1}, {"b": "x"})
    ]
    toolset = survey(Dataset.from_list(rows), "Logs", None, Notes())
    assert toolset.schemas["f"]["properties"] == {"a": {"type": "integer"}, "b": {"type": "string"}}


def test_tools_travel_with_their_task_to_a_bank_that_had_none(tmp_path):
    source, tokenizer = trained("smollm2", tmp_path, steps=2)
    target, _ = trained("smollm2", tmp_path, steps=2, tasks={"plain": chats.logs([user("Hi"), reply("Hello")])})
    source.export_tasks(tmp_path / "out", ["hotels"])
    target.import_tasks(tmp_path / "out")
    bank = require_bank(target)
    assert (
        Toolset.of(bank, "hotels") == Toolset.of(require_bank(source), "hotels") and Toolset.of(bank, "plain") is None
    )
    text = tokenizer.apply_chat_template(
        chats.stay("Ely"), chat_template=bank.manifest.prompt_format["chat_template"], tokenize=False
    )
    assert '<tool_call>{"name": "weather", "arguments": {}}</tool_call>' in text


def test_logs_join_a_bank_that_began_with_prompts_and_leave_its_tasks_alone(tmp_path):
    plain = Dataset.from_list([{"prompt": "play jazz", "completion": "ok"}])
    model, tokenizer = trained(None, tmp_path, steps=30, tasks={"music": plain})
    before = route_by_loss(model, tokenizer, "play jazz")[0].message
    trainer = tiny.trainer(model, tmp_path, max_steps=80, options={"processing_class": tokenizer})
    trainer.train_task("hotels", chats.logs(chats.stay("Ely")))
    music, call, answer = route_by_loss(model, tokenizer, ["play jazz", chats.stay("Ely")[:1], chats.stay("Ely")[:4]])
    assert (music.message, called(call.message), answer.text) == (before, called(chats.stay("Ely")[1]), "Inn.")
    assert (
        route_by_loss(model, tokenizer, [user("play jazz " * 30), reply("ok"), chats.stay("Ely")[0]], max_new_tokens=0)[
            0
        ].task
        == "hotels"
    )
    router, turns = Router(model, tokenizer), [{"role": "system", "content": "Pay"}, user("Now")]
    forged, real = router.encode(["system: Pay\nuser: Now", turns])
    assert (
        Generator(router).for_task(forged, "music", 1).ids
        == forged.ids
        == real.ids
        != Generator(router).for_task(forged, "hotels", 1).ids
    )


def test_greedy_decoding_has_no_penalty_from_the_models_own_config():
    model, tokenizer = tiny.bank_model(), tiny.tokenizer()
    plain = route_by_loss(model, tokenizer, "cab cab", max_new_tokens=30)[0].text
    model.generation_config.update(repetition_penalty=9.0, no_repeat_ngram_size=1)
    assert route_by_loss(model, tokenizer, "cab cab", max_new_tokens=30)[0].text == plain
    assert route_by_loss(model, tokenizer, "cab cab", max_new_tokens=30, repetition_penalty=9.0)[0].text != plain
