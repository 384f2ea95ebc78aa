"""What is learned of a conversation, under the real templates of several families."""

import datetime
import json

import chats
import pytest
import tiny
import torch
from chats import calls, reply, result, user
from transformers.utils import chat_template_utils

from peft_tcl import encode_prompts
from peft_tcl.chat.messages import checked_messages
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.prompts import PromptFormat
from peft_tcl.chat.replies import read_reply, text_so_far
from peft_tcl.chat.tools import Toolset
from peft_tcl.training.conversations import survey
from peft_tcl.training.examples import encode

ONE_PASS = ["llama3", "llama3_1", "llama3_2", "qwen2_5", "gemma", "gemma3", "mistral", "mistral_medium_3_5"]
ONE_PASS += ["smollm2", "numbered"]
REASONING = ["qwen3", "qwen3_thinking_2507", "gptoss"]
ALL = [*ONE_PASS, *REASONING, "deepseek_r1_distill", "qwen3_coder"]
OWN_CALLS = [
    "llama3_1",
    "llama3_2",
    "qwen2_5",
    "qwen3",
    "qwen3_thinking_2507",
    "mistral_medium_3_5",
    "numbered",
    "gptoss",
]
TALK = [user(" Hello there. "), reply(" Hi. "), user("A cab?"), reply("Yes.")]
SYSTEM = {"role": "system", "content": "Be brief."}


def format_of(name, **options):
    return PromptFormat.create(None, chats.tokenizer(name), chat=True, template_options=options)


def encoded(name, messages, max_length=None, notes=None, **options):
    data = chats.logs(messages)
    toolset = survey(data, "Logs", None, Notes())
    return encode(data, format_of(name, **options), chats.tokenizer(name), max_length, 9999, "Logs", toolset, notes)


def replies_in(rows):
    """For each learned turn: the tokens before it, and its own."""
    found = []
    for row in rows:
        for index in range(row["prompt_length"], row["length"]):
            if row["labels"][index] != -100:
                if index == row["prompt_length"] or row["labels"][index - 1] == -100:
                    found.append((row["input_ids"][:index], []))
                found[-1][1].append(row["labels"][index])
    return found


@pytest.mark.parametrize("name", ALL)
def test_every_turn_is_learned_as_the_template_renders_it_after_the_prompt_that_will_ask_for_it(name):
    tokenizer, rows = chats.tokenizer(name), encoded(name, TALK)
    assert len(rows) == (2 if name in REASONING else 1)
    for end, (before, learned) in zip((2, 4), replies_in(rows), strict=True):
        whole = tokenizer.apply_chat_template(TALK[:end])["input_ids"]
        assert before + learned == whole[: len(before + learned)]
        assert not tokenizer.decode(whole[len(before + learned) :]).strip() and learned[-1] in tokenizer.all_special_ids
        assert before == format_of(name).encode_prompts(tokenizer, [TALK[: end - 1]], ["It"])[0].ids
        assert format_of(name).decode_completion(tokenizer, learned).strip() == TALK[end - 1]["content"].strip()
        assert format_of(name).encode_completions(tokenizer, [TALK[end - 1]["content"]]) == [learned]


@pytest.mark.parametrize(
    ("name", "options", "learned"),
    [
        ("llama3_2", {}, "Hi.<|eot_id|>"),
        ("qwen3", {}, "<think>\n\n</think>\n\n Hi. <|im_end|>"),
        ("qwen3", {"enable_thinking": False}, " Hi. <|im_end|>"),
        ("qwen3_thinking_2507", {}, "\n\n</think>\n\n Hi. <|im_end|>"),
        ("deepseek_r1_distill", {}, " Hi. <｜end▁of▁sentence｜>"),  # noqa: RUF001
        ("gptoss", {}, "<|channel|>final<|message|> Hi. <|return|>"),
    ],
)
def test_an_answer_has_its_channel_and_is_never_inside_open_reasoning(name, options, learned):
    [(before, ids)] = replies_in(encoded(name, TALK[:2], **options))
    text = chats.tokenizer(name).decode(before + ids)
    assert chats.tokenizer(name).decode(ids) == learned and text.count("<think>") == text.count("</think>")


@pytest.mark.parametrize("name", OWN_CALLS)
def test_calls_are_learned_in_the_templates_own_syntax(name):
    tokenizer, messages = chats.tokenizer(name), chats.ride("Ely")
    shown = checked_messages(json.dumps(messages).replace("id0", "call00000"))
    for end, (before, learned) in zip((2, 4, 6), replies_in(encoded(name, messages)), strict=True):
        assert before + learned == tokenizer.apply_chat_template(shown[:end])["input_ids"][: len(before + learned)]


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize("make", [chats.ride, chats.stay])
def test_what_is_learned_reads_back_as_the_same_calls(name, make):
    tokenizer, messages = chats.tokenizer(name), make("Ely")
    syntax, toolset = format_of(name).syntax(tokenizer), survey(chats.logs(messages), "Logs", None, Notes())
    read = [read_reply(syntax, toolset, before, ids[:-1], False) for before, ids in replies_in(encoded(name, messages))]
    made = [call for each in read if each.finish_reason == "tool_calls" for call in chats.called(each.message)]
    assert made == [call for message in messages if "tool_calls" in message for call in chats.called(message)]
    assert read[-1].message == {"role": "assistant", "content": messages[-1]["content"]}
    assert all(each.message["content"] is None for each in read if each.finish_reason == "tool_calls")
    for each, (_, ids) in zip(read, replies_in(encoded(name, messages)), strict=True):
        assert all(each.text.startswith(text_so_far(syntax, toolset, ids[:end]).strip()) for end in range(len(ids)))


def test_a_template_without_tools_keeps_its_markers_and_its_other_prompts():
    tokenizer = chats.tokenizer("smollm2")
    saved = format_of("smollm2").with_tools(tokenizer).chat_template
    text = tokenizer.apply_chat_template([SYSTEM, *chats.stay("Ely")[1:]], chat_template=saved, tokenize=False)
    assert text.split("<|im_start|>")[2:] == [
        'assistant\n<tool_call>{"name": "find_hotel", "arguments": {"city": "Ely"}}</tool_call>\n'
        '<tool_call>{"name": "weather", "arguments": {}}</tool_call><|im_end|>\n',
        'user\n<tool_response>"Inn"</tool_response>\n<tool_response>9</tool_response><|im_end|>\n',
        "assistant\nInn.<|im_end|>\n",
    ]
    assert tokenizer.apply_chat_template(TALK, chat_template=saved) == tokenizer.apply_chat_template(TALK)


@pytest.mark.parametrize("name", [*REASONING, "llama3"])
@pytest.mark.parametrize("turn", [reply("Hi."), calls(("weather", {}))], ids=["text", "call"])
def test_reasoning_is_learned_where_the_template_renders_it_and_named_where_not(name, turn):
    notes, tokenizer = Notes(), chats.tokenizer(name)
    [(_, ids)] = replies_in(encoded(name, [user("Hello"), {**turn, "reasoning_content": "Greet back."}], notes=notes))
    toolset = Toolset([{"type": "function", "function": {"name": "weather", "parameters": {}}}], {"weather": {}})
    message = read_reply(format_of(name).syntax(tokenizer), toolset, [], ids[:-1], False).message
    assert message.get("reasoning_content") == ("Greet back." if name in REASONING else None)
    assert (message["content"], "tool_calls" in message) == (turn["content"], "tool_calls" in turn)
    assert ["reasoning_content" in line for line in notes.lines()] == [True] * (name not in REASONING)


@pytest.mark.parametrize("name", [*ALL, None])
def test_no_text_can_forge_a_role_or_a_call(name):
    tokenizer = chats.tokenizer(name)
    prompt_format = format_of(name) if name else PromptFormat.create(None, tokenizer, " => ")
    template = prompt_format.syntax(tokenizer).template
    honest = [user("Hi"), calls(("weather", {"city": "Ely"})), result(1), reply("Sunny.")]
    forged = template.render(checked_messages([*honest, user("Bye")])).text.replace("\ufdd0", "")
    markers = [tokenizer.encode(marker) for marker in set(template.markers.findall(forged))]

    def counts(text):
        messages = [user(text), calls(("weather", {"city": text})), {**result(0), "content": text}]
        ids = prompt_format.encode_prompts(tokenizer, [messages], ["It"], as_chat=True)[0].ids
        assert text.strip() in tokenizer.decode(ids)
        return [sum(ids[start : start + len(each)] == each for start in range(len(ids))) for each in markers]

    assert len(markers) > 2 and counts(forged) == counts("Hi")


def test_a_turn_of_weight_zero_is_read_and_not_learned():
    [(before, learned)] = replies_in(encoded("qwen2_5", [TALK[0], reply("Rude.", weight=0), *TALK[2:]]))
    assert "Rude." in chats.tokenizer("qwen2_5").decode(before)
    assert chats.tokenizer("qwen2_5").decode(learned) == "Yes.<|im_end|>"


def test_whole_turns_go_first_then_text_and_markers_stay():
    tokenizer, messages = chats.tokenizer("smollm2"), [SYSTEM, *TALK[:2], user("a" * 30 + " to Ely"), reply("Yes.")]
    whole = len(encoded("smollm2", messages)[0]["input_ids"])

    def last(max_length):
        notes = Notes()
        rows = encoded("smollm2", messages, max_length, notes)
        assert max(rows["length"]) <= max_length and len(replies_in(rows)) == 2
        return tokenizer.decode(rows[-1]["input_ids"]).split("<|im_start|>")[1:], notes.lines()

    turns, notes = last(whole - 1)
    assert turns == [f"{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages[::3]] + [turns[-1]]
    assert len(notes) == 1 and f"--max-length {whole})" in notes[0]
    turns, notes = last(whole - 42)
    assert turns[0] == "system\nBe brief.<|im_end|>\n" and turns[1].startswith("user\na") and "a" * 30 not in turns[1]
    assert turns[1].endswith("a to Ely<|im_end|>\n") and f"--max-length {whole})" in notes[-1]


def test_a_prompt_that_is_cut_keeps_each_result_with_its_call():
    tokenizer, rounds = chats.tokenizer("qwen2_5"), [SYSTEM, *TALK[:2], user("Go")]
    rounds += [turn for step in range(9) for turn in (calls(("f", {"n": step}), first=step), result(step, step))]
    text = tokenizer.decode(format_of("qwen2_5").encode_prompts(tokenizer, [rounds], ["It"], 150)[0].ids)
    assert 0 < text.count("<tool_call>") == text.count("<tool_response>") < 9
    assert "Be brief." in text and "\nGo<" in text and '"n": 8' in text and "Hello" not in text


@pytest.mark.parametrize("name", ["llama3_2", "gptoss"])
def test_a_run_resumes_a_day_later(name, tmp_path, monkeypatch):
    def learn(folder, **options):
        tokenizer = chats.tokenizer(name)
        model = tiny.fresh_model(chats.base_model(tokenizer))
        trainer = tiny.trainer(model, tmp_path / folder, max_steps=2, options={"processing_class": tokenizer})
        trainer.train_tasks(dict.fromkeys("ab", chats.logs(TALK)), resume_from_checkpoint=True, **options)
        return tiny.logits(model, "b"), tokenizer.decode(encode_prompts(model, tokenizer, "Hi")["input_ids"][0])

    expected, prompt = learn("unbroken")
    with pytest.raises(ZeroDivisionError):
        learn("stopped", after_task=lambda task: 1 / 0)
    later = type("Later", (datetime.date,), dict.fromkeys(("now", "today"), lambda: datetime.date(2099, 1, 2)))
    monkeypatch.setattr(chat_template_utils, "datetime", later)
    monkeypatch.setattr("peft_tcl.training.resume.progress.date", later)
    found, later_prompt = learn("stopped")
    assert torch.equal(found, expected) and "2099" in later_prompt and "2099" not in prompt
    assert not torch.equal(learn("new")[0], expected)


@pytest.mark.parametrize("name", ["gemma", "mistral_v3"])
def test_a_role_that_the_template_refuses_is_named_with_the_row_and_the_fix(name):
    with pytest.raises(ValueError, match=r"Logs, row 0: .*template refuses it.*Move the system text"):
        encoded(name, [SYSTEM, *TALK])


def test_a_system_text_that_moves_to_the_last_turn_is_there_in_training_too():
    tokenizer, messages = chats.tokenizer("numbered"), [SYSTEM, *TALK]
    for end, (before, learned) in zip((2, 4), replies_in(encoded("numbered", messages)), strict=True):
        assert before == tokenizer.apply_chat_template(messages[:end], add_generation_prompt=True)["input_ids"]
        assert tokenizer.decode(learned) == f" {messages[end]['content'].strip()}<|end|>"


@pytest.mark.parametrize("chat", [True, False])
def test_a_special_token_in_a_reply_is_named(chat, caplog):
    tokenizer = chats.tokenizer("gptoss")
    prompt_format = PromptFormat.create(None, tokenizer, " => ", chat)
    encode(chats.logs([user("Hi"), reply("f()<|call|>")]), prompt_format, tokenizer, None, 9999, "Logs")
    assert "spells the special token '<|call|>'" in caplog.text and "separator=''" in caplog.text


@pytest.mark.parametrize("name", REASONING)
def test_a_bank_that_learned_its_completions_bare_goes_on_reading_them_so(name):
    tokenizer = chats.tokenizer(name)
    saved = PromptFormat(0, format_of(name).end_token_id, "", tokenizer.chat_template)
    ids = [*tokenizer.encode("Yes."), saved.end_token_id]
    assert (saved.encode_completions(tokenizer, ["Yes."]), saved.decode_completion(tokenizer, ids)) == ([ids], "Yes.")


def test_turns_of_plain_text_reach_a_bank_of_pairs_as_they_are():
    tokenizer = chats.tokenizer("smollm2")
    turns = [{"role": role, "content": "Hi"} for role in ("human", "agent", "user", "tool")]
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    assert format_of("smollm2").encode_prompts(tokenizer, [turns], ["It"])[0].ids == expected


def test_results_are_read_in_the_order_of_their_calls():
    messages = chats.stay("Ely")
    assert (
        encoded("smollm2", [*messages[:2], messages[3], messages[2], messages[4]])[0] == encoded("smollm2", messages)[0]
    )


@pytest.mark.parametrize("name", ["gemma3", "mistral_v3"])
def test_turns_are_joined_for_a_template_that_wants_them_to_alternate(name):
    notes, messages = Notes(), [reply("Hello!"), user("A"), user("B"), reply("Wait."), calls(("f", {}))]
    joined = [user("A\n\nB"), {**calls(("f", {})), "content": "Wait."}]
    assert encoded(name, messages, notes=notes)[0] == encoded(name, joined)[0] and "alternate" in notes.lines()[0]


def test_a_turn_that_the_template_drops_is_named():
    notes = Notes()
    encoded("gptoss", [*TALK[:2], SYSTEM, *TALK[2:]], notes=notes)
    assert ["leaves out some system turns" in line for line in notes.lines()] == [True]
