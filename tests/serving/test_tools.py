"""Tasks that read their schemas, in Python, the assistant and the server.

Routing is real. Where a test needs a model that understands, a script writes each reply from the rendered prompt.
"""

import json
import re
from concurrent.futures import Future, ThreadPoolExecutor

import chats
import pytest
import tiny
import torch
from chats import called, reply, user
from clients import RIDE, STAY, ask, client, eventually, message, tool
from servers import serving
from transformers import LogitsProcessor

from peft_tcl import Assistant, TWAConfig, encode_prompts, load_bank, route_by_loss, use_task
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.generation.generator import Generator
from peft_tcl.routing import unknown_tools
from peft_tcl.routing.router import Router
from peft_tcl.serving import local

TEXT = {"type": "string"}
TOKENIZER = chats.tokenizer("qwen2_5")
BOTH = f"{RIDE[0]['content']}. {STAY[0]['content']}"
TOOLS = [tool("book_ride", to=TEXT), tool("find_hotel", city=TEXT)]
ANSWERS = {"book_ride": "It is booked.", "find_hotel": "Inn."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    for part in (chats.base_model(TOKENIZER, max_position_embeddings=4096), TOKENIZER):
        part.save_pretrained(folder / "base")
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", sketch_size=4096, router_encoder=None)
    model, tokenizer = new_bank(str(folder / "base"), config, "tcl-lora")
    trainer = tiny.trainer(model, folder / "run", options={"processing_class": tokenizer}, max_steps=3)
    for task, make in (("rides", chats.ride), ("hotels", chats.stay)):
        trainer.train_task(task, chats.logs(*map(make, chats.CITIES * 4)))
    save_bank(model, folder / "bank")
    return folder / "bank"


@pytest.fixture
def bank(folder):
    return load_bank(folder)


def listed(prompt):
    return [json.loads(line)["function"] for line in prompt.splitlines() if line.startswith('{"type": "function"')]


def script(prompt, wanted):
    """Calls the first listed tool, or the one that was `wanted`, and then speaks. To thanks it only speaks."""
    function = next((each for each in listed(prompt) if each["name"] in wanted), listed(prompt)[0])
    last_turn = prompt.rpartition("<|im_start|>user")[2]
    if "Thanks" in last_turn and "near" not in last_turn and not wanted:
        return "Anything else?"
    if "<tool_response>" in last_turn and not wanted:
        return ANSWERS[function["name"]]
    arguments = dict.fromkeys(function["parameters"]["required"], "Ely")
    return f"<tool_call>\n{json.dumps({'name': function['name'], 'arguments': arguments})}\n</tool_call>"


def scripted_tokens(prompts, ids, wanted=()):
    prompts.append(TOKENIZER.decode(ids))
    return TOKENIZER.encode(script(prompts[-1], wanted) + "<|im_end|>")


class Scripted(LogitsProcessor):
    def __init__(self, prompts):
        self.prompts, self.left = prompts, []

    def __call__(self, ids, scores):
        self.left = self.left or scripted_tokens(self.prompts, ids[0])
        return 30.0 * torch.nn.functional.one_hot(torch.tensor([self.left.pop(0)]), scores.shape[1])


@pytest.fixture
def prompts(monkeypatch):
    """Those that the script has read, in place of the model."""
    seen, options = [], Generator.options

    def scripted_options(self, given, has_tools=False):
        return options(self, {**given, "logits_processor": [Scripted(seen)]}, has_tools)

    def submit(self, sequence):
        for token in scripted_tokens(
            seen, sequence.plan.prompt.ids, sequence.plan.toolset.called if sequence.plan.must_call else ()
        ):
            allowed = sequence.allowed(len(TOKENIZER))
            assert allowed is None or allowed[token]
            sequence.add(token, {token: 1.0})
        done = Future()
        done.set_result(None)
        return done

    monkeypatch.setattr(Generator, "options", scripted_options)
    monkeypatch.setattr(local.LocalEngine, "submit", submit)
    return seen


@pytest.fixture(params=["python", "server", "stream"])
def answer(request, folder, prompts):
    """Gives the message that answers a conversation."""
    if request.param == "python":
        bank = load_bank(folder)
        yield lambda messages, **options: route_by_loss(*bank, [messages], **options)[0].message
        return

    def streamed(messages, **options):
        with client(url) as own, own.chat.completions.stream(model="auto", messages=messages, **options) as stream:
            found = message(stream.until_done().current_completion_snapshot)
        return {**found, "content": found["content"] or None}

    with serving(folder) as (url, _):
        yield streamed if request.param == "stream" else lambda messages, **rest: message(ask(url, messages, **rest))


def agent(answer, messages, **options):
    """Runs every call until the reply is words, or a final answer. Returns the calls, and all that was said."""
    made, said = [], []
    for _ in range(6):
        found = answer(messages, **options)
        said += [found["content"]] if found["content"] else []
        if "tool_calls" not in found:
            break
        made += [name for name, _ in called(found)]
        if made[-1] == "final_result":
            break
        messages = [*messages, found, {"role": "tool", "tool_call_id": found["tool_calls"][0]["id"], "content": "1"}]
    return made, said


def test_a_task_is_asked_as_it_was_trained(bank, tmp_path):
    model, tokenizer = bank
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer})
    with use_task(model, "rides"):
        [row] = trainer.get_eval_dataloader(chats.logs(RIDE)).dataset
        inside = encode_prompts(model, tokenizer, [RIDE[:5]])["input_ids"][0].tolist()
    assert [each["name"] for each in listed(tokenizer.decode(row["input_ids"]))] == ["book_ride"]
    for task in (None, "rides"):
        assert encode_prompts(model, tokenizer, [RIDE[:5]], task)["input_ids"][0].tolist() == inside
    assert inside == row["input_ids"][: len(inside)]
    assert "find_hotel" in tokenizer.decode(encode_prompts(model, tokenizer, [RIDE[:5]], "hotels")["input_ids"][0])


def test_an_update_keeps_a_tasks_way_and_a_short_context_leaves_the_schemas_out(bank, tmp_path, caplog):
    model, tokenizer = bank

    def reads_schemas(task, update, **arguments):
        trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=1, **arguments)
        trainer.train_task(task, chats.logs(*[RIDE] * 16), update=update)
        return Toolset.of(require_bank(model), task).in_prompt

    assert not reads_schemas("short", False, max_length=400) and "are left out of it" in caplog.text
    assert reads_schemas("rides", True) and not reads_schemas("short", True)
    assert reads_schemas("short", True, schemas_in_prompt=True)


def test_the_prompt_has_the_callers_version_of_the_tasks_tools_and_the_unknown_ones(answer, prompts):
    renamed = tool("bookRide", town=TEXT, units={"type": ["string", "null"]})
    found = answer(RIDE[:1], tools=[tool("sing", song=TEXT), TOOLS[1], renamed])
    assert called(found) == [("bookRide", {"town": "Ely", "units": None})]
    assert [each["name"] for each in listed(prompts[-1])] == ["bookRide", "sing"]
    assert listed(prompts[-1])[0]["parameters"]["properties"] == {"town": TEXT, "units": TEXT}


def test_a_turn_that_needs_two_domains_gets_both_done(answer, prompts):
    assert agent(answer, [user(BOTH)], tools=TOOLS) == (["book_ride", "find_hotel"], ["It is booked.", "Inn."])
    turns = re.findall(r"<\|im_start\|>user\n([^<]+)<", prompts[-1])
    assert turns == [f"{RIDE[0]['content']}.", STAY[0]["content"]] and prompts[-1].count("It is booked.") == 1


def test_an_answer_to_one_task_and_a_request_for_another_are_both_done_and_mere_thanks_get_no_reply(answer):
    asked = [*RIDE[:2], user(f"Two. {STAY[0]['content']}")]
    assert agent(answer, asked, tools=TOOLS)[0] == ["book_ride", "find_hotel"]
    thanked = [RIDE[0], reply("It is booked."), user(f"Thanks. {STAY[0]['content']}")]
    assert agent(answer, thanked, tools=TOOLS) == (["find_hotel"], ["Inn."])


def test_an_afterthought_reaches_the_earlier_task_and_a_quotation_is_never_cut(bank, prompts):
    for text in (f"{BOTH}. No, wait, not that.", f'{RIDE[0]["content"]} "and {STAY[0]["content"]}"'):
        route_by_loss(*bank, text, tools=TOOLS)
        assert text in prompts[-1]


def test_a_tool_that_two_parts_share_does_not_start_a_part_again(answer, monkeypatch):
    monkeypatch.setattr("peft_tcl.generation.dispatch.Dispatcher.tools_of", lambda self, task: list(ANSWERS))
    assert agent(answer, [user(BOTH)], tools=TOOLS) == (["book_ride", "find_hotel"], ["It is booked.", "Inn."])


def test_a_failed_call_ends_the_reply_and_is_not_passed_over(answer):
    tools = [tool("book_ride", to={**TEXT, "pattern": "^(?!Ely)"}), TOOLS[1]]
    found = answer([user(BOTH)], tools=tools)
    assert "tool_calls" not in found and "book_ride" in found["content"]


@pytest.mark.parametrize("text", [f"Hello. {STAY[0]['content']}", f"{STAY[0]['content']}. {STAY[0]['content']}"])
def test_a_turn_of_one_domain_is_left_whole(bank, prompts, text):
    assert route_by_loss(*bank, text, tools=TOOLS)[0].task == "hotels"
    assert len(prompts) == 1 and text in prompts[0]


def test_the_assistant_does_both_and_streams_what_it_returns(bank, prompts):
    def book_ride(to):
        return 1

    def find_hotel(city):
        return 1

    pieces = []
    found = Assistant(*bank, tools=[book_ride, find_hotel]).say(BOTH, pieces.append)
    assert [(call.name, call.arguments) for call in found.calls] == [
        ("book_ride", {"to": "Ely"}),
        ("find_hotel", {"city": "Ely"}),
    ]
    assert "".join(pieces) == found.text == "It is booked.\nInn."
    assert list(listed(prompts[0])[0]["parameters"]["properties"]) == ["to"]


@pytest.mark.parametrize("answer", ["server", "stream"], indirect=True)
def test_a_demanded_call_is_the_final_answer_once_the_work_is_done(answer):
    options = {"tools": [*TOOLS, tool("final_result", text=TEXT)], "tool_choice": "required"}
    assert agent(answer, RIDE[:1], **options) == (["book_ride", "final_result"], [])
    assert agent(answer, [user(BOTH)], **options)[0] == ["book_ride", "find_hotel", "final_result"]
    assert agent(answer, [RIDE[0], reply("It is booked."), user("Thanks")], **options)[0] == ["final_result"]


@pytest.mark.parametrize("answer", ["server"], indirect=True)
def test_a_demanded_call_is_never_an_unrelated_tool_nor_the_same_work_again(answer):
    options = {"tools": [*TOOLS, tool("delete_account", user=TEXT)], "tool_choice": "required"}
    assert agent(answer, RIDE[:1], **options) == (["book_ride"], [])


def test_the_base_answers_for_a_tool_that_the_request_is_nearer_to(answer, prompts, monkeypatch):
    monkeypatch.setattr("peft_tcl.generation.dispatch.leaning", lambda *_: unknown_tools.Leaning.UNKNOWN_ALONE)
    assert called(answer([user("Sing")], tools=[*TOOLS, tool("sing", song=TEXT)])) == [("sing", {"song": "Ely"})]
    assert [each["name"] for each in listed(prompts[-1])] == ["sing"]


def test_a_doubtful_call_is_neither_returned_nor_run(bank, prompts):
    [sure] = route_by_loss(*bank, [RIDE[:1]], tools=TOOLS)
    floor = (1 + sure.confidence) / 2
    [out] = route_by_loss(*bank, [RIDE[:1]], tools=TOOLS, min_confidence=floor)
    assert sure.refusal is None and (out.finish_reason, out.confidence) == ("stop", sure.confidence)
    assert out.message == {"role": "assistant", "content": None, "refusal": out.refusal} and "withheld" in out.refusal
    ran = []
    assistant = Assistant(
        *bank, tools={"book_ride": lambda to: ran.append(to)}, min_confidence=floor, unsure_reply="Eh?"
    )
    found = assistant.say(RIDE[0]["content"])
    assert (found.text, found.refusal, found.calls, ran) == ("Eh?", out.refusal, (), [])
    with pytest.raises(ValueError, match="from 0 to 1"):
        route_by_loss(*bank, [RIDE[:1]], min_confidence=5)


def test_a_task_with_none_of_its_tools_on_offer_begins_no_call(bank):
    class Eager(LogitsProcessor):
        def __call__(self, ids, scores):
            return scores + 99 * (torch.arange(scores.shape[1]) == TOKENIZER.convert_tokens_to_ids("<tool_call>"))

    options = {"logits_processor": [Eager()], "max_new_tokens": 1}
    assert route_by_loss(*bank, [RIDE[:1]], **options)[0].text == "<tool_call>"
    assert route_by_loss(*bank, [RIDE[:1]], tools=TOOLS[1:], **options)[0].text != "<tool_call>"


def test_the_schemas_are_computed_once_for_a_batch_and_kept_until_the_bank_changes(bank, monkeypatch):
    model, tokenizer = bank
    histories = [[user(f"{RIDE[0]['content']} {city}")] for city in chats.CITIES] + [RIDE[:3], STAY[:1]]
    read = []
    model.get_input_embeddings().register_forward_hook(lambda *call: read.append(call[2].shape[:2].numel()))

    def run():
        read.clear()
        outputs = route_by_loss(model, tokenizer, histories, max_new_tokens=5, max_candidates=1)
        return [out.message for out in outputs], [out.confidence for out in outputs], sum(read)

    (found, confidences, cold), (again, _, warm) = run(), run()
    router = Router(model, tokenizer)
    preambles = [Generator(router).for_task(router.encode("Hi")[0], task, 0).preamble for task in model.task_names]
    assert cold - warm == sum(preambles) and warm < preambles[0]
    model.add_task("rides", update=True)
    tiny.perturb(model)
    model.finish_task()
    changed, _, computed = run()
    assert computed == cold and changed[0] != found[0]
    monkeypatch.setattr("peft_tcl.generation.prefix_cache.PrefixCache.is_exact", lambda *_: False)
    plain, _, whole = run()
    assert again == found and plain == changed and whole > 2 * cold and all(confidences)


def test_requests_that_come_together_share_their_schemas_and_agree_with_python(folder, bank, monkeypatch):
    histories = [[user(f"{RIDE[0]['content']} {city}")] for city in chats.CITIES]
    expected = route_by_loss(*bank, histories, max_new_tokens=20)
    admit = local.LocalEngine._admit

    def admit_all(engine):
        eventually(lambda: engine.passes or len(engine._waiting) in (0, len(histories)))
        admit(engine)

    monkeypatch.setattr(local.LocalEngine, "_admit", admit_all)
    with serving(folder, prefix_cache_mb=0) as (url, _), ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda messages: ask(url, messages, max_tokens=20), histories))
    assert list(map(message, answers)) == [out.message for out in expected]
    reused = sorted(each.usage.prompt_tokens_details.cached_tokens for each in answers)
    assert reused[0] == 0 and reused[1] > 256


def test_clients_share_the_banks_own_schemas_and_none_that_a_client_sent(folder, bank, monkeypatch):
    def reused(messages, **options):
        return ask(url, messages, "rides", max_tokens=1, **options).usage.prompt_tokens_details.cached_tokens

    router = Router(*bank)
    preamble = Generator(router).for_task(router.encode([RIDE[:1]])[0], "rides", None).preamble
    secrets = [
        {"messages": RIDE[:1], "tools": [tool("book_ride", to={"enum": ["4711"]})]},
        {"messages": [{"role": "system", "content": "The PIN is 4711."}, *RIDE[:1]]},
    ]
    with serving(folder) as (url, _):
        assert [reused(**request) for request in secrets * 2] == [0] * 4
        assert [reused(RIDE[:1]), reused(RIDE[:1])] == [0, preamble] and preamble > 100

    admit = local.LocalEngine._admit

    def admit_together(engine):
        eventually(lambda: engine.passes or len(engine._waiting) in (0, 2))
        admit(engine)

    monkeypatch.setattr(local.LocalEngine, "_admit", admit_together)
    for request in secrets:
        with serving(folder) as (url, _), ThreadPoolExecutor(2) as pool:
            assert list(pool.map(lambda each: reused(**each), [request] * 2)) == [0, 0]
