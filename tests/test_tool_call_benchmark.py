import json
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import chats
import pytest
import tiny
import tool_calls
import torch
from parts.blocked_attention import blocked_attention
from parts.tool_calls import changes, greedy_decoding, ours
from parts.tool_calls import peers as tool_call_peers
from parts.tool_calls import report as tool_call_report
from parts.tool_calls.changes import change_turn
from parts.tool_calls.peers import encode, parse_hermes, render
from parts.tool_calls.scores import (
    Turn,
    calls,
    is_exact,
    is_said,
    is_valid,
    normal_forms,
    paired_difference,
    score,
    score_floor,
)
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

EXAMPLES = Path(__file__).parents[1] / "examples"
converter = runpy.run_path(str(EXAMPLES / "sgd_to_logs.py"))

SCHEMA = {
    "service_name": "Boats_1",
    "slots": [
        {"name": name, "description": f"The {name}", "is_categorical": bool(values), "possible_values": values}
        for name, values in {"port": [], "sailing_date": [], "start_time": [], "seats": ["1", "2"], "boat": []}.items()
    ],
    "intents": [
        {
            "name": "FindBoat",
            "description": "Find a boat",
            "required_slots": ["sailing_date", "port"],
            "optional_slots": {"seats": "1", "start_time": "dontcare"},
        }
    ],
}
ARGUMENTS = {"port": "San Francisco", "sailing_date": "2019-03-02", "seats": "2"}


def sgd_turn(speaker, utterance, act, pairs=(), **frame):
    actions = [
        {"act": act, "slot": slot, "values": [said], "canonical_values": [canonical]} for slot, said, canonical in pairs
    ]
    return {"speaker": speaker, "utterance": utterance, "frames": [{"service": "Boats_1", "actions": actions, **frame}]}


def sgd_dialogue(arguments=ARGUMENTS):
    asked = [("port", "SF", "San Francisco"), ("sailing_date", "tomorrow", "2019-03-02")]
    backend = {
        "service_call": {"method": "FindBoat", "parameters": arguments},
        "service_results": [{"boat": name} for name in ("Gull", "Tern", "Puffin")],
    }
    turns = [
        sgd_turn("USER", "A boat for two from SF tomorrow, near Pier Nine.", "INFORM", asked),
        sgd_turn("SYSTEM", "How about Puffin?", "OFFER", [("boat", "Puffin", "Puffin")], **backend),
        sgd_turn("USER", "Another, at noon?", "INFORM", [("start_time", "noon", "12:00")]),
        sgd_turn("SYSTEM", "There is Tern.", "OFFER", [("boat", "Tern", "Tern")]),
    ]
    return {"services": ["Boats_1"], "turns": turns}


def call_turn(dialogue=0, position=2):
    record = sgd_dialogue()
    messages, tools = converter["to_messages"](record), converter["to_tools"](SCHEMA, [record])
    history = messages[:position]
    return Turn("Boats_1", dialogue, position, history, messages[position], tools, normal_forms(record, history))


def called(name="FindBoat", **changes):
    return parse_hermes(
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': ARGUMENTS | changes})}\n</tool_call>", True
    )


@pytest.fixture
def corpus(tmp_path):
    mixed = sgd_dialogue() | {"services": ["Boats_1", "Boats_2"]}
    for part, dialogues in (("train", [mixed] + [sgd_dialogue()] * 8), ("test", [sgd_dialogue({"port": "Hull"})] * 2)):
        (tmp_path / part).mkdir()
        (tmp_path / part / "schema.json").write_text(json.dumps([SCHEMA]))
        (tmp_path / part / "dialogues_001.json").write_text(json.dumps(dialogues))
    return tmp_path


def test_a_call_is_followed_by_the_mentioned_results_and_then_the_words():
    messages = converter["to_messages"](sgd_dialogue())
    system, _, call, result, words, *_ = messages
    assert " ".join(each["role"] for each in messages) == "system user assistant tool assistant user assistant"
    assert "2019-03-01" in system["content"]
    assert call["content"] is None
    assert call["tool_calls"][0]["function"] == {"name": "FindBoat", "arguments": json.dumps(ARGUMENTS)}
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]
    assert json.loads(result["content"]) == [{"boat": "Puffin"}, {"boat": "Tern"}]
    assert words["content"] == "How about Puffin?"


def test_a_service_is_cut_by_position_and_every_gold_call_is_valid(corpus):
    converter["main"]([str(corpus), str(corpus / "logs")])
    files = [corpus / "logs" / split / "Boats_1.jsonl" for split in ("train", "validation", "test")]
    splits = [[json.loads(line) for line in path.read_text().splitlines()] for path in files]
    assert [len(logs) for logs in splits] == [7, 1, 2]
    assert [str(logs).count("Hull") for logs in splits] == [0, 0, 2]
    for log in (log for logs in splits for log in logs):
        assert log["tools"][0]["function"]["parameters"]["required"] == ["port"]
        assert is_valid(Turn("Boats_1", 0, 2, [], {}, log["tools"]), {"message": log["messages"][2]})


def test_an_unknown_service_is_named(corpus, capsys):
    with pytest.raises(SystemExit):
        converter["main"]([str(corpus), str(corpus / "logs"), "--services", "Boat_1"])
    assert "Unknown services ['Boat_1']. Choose from ['Boats_1']" in capsys.readouterr().err


def test_an_exact_call_may_order_and_space_its_arguments_differently():
    prediction = called()
    reordered = json.dumps(dict(reversed(ARGUMENTS.items())), indent=1)
    prediction["message"]["tool_calls"][0]["function"]["arguments"] = reordered
    assert is_exact(call_turn(), prediction)
    assert not is_exact(call_turn(), called(port="san francisco"))


@pytest.mark.parametrize(
    "change",
    [{"name": "Sail"}, {"seats": "3"}, {"seats": 2}, {"sailing_date": "tomorrow"}, {"start_time": "noon"}, {"x": "y"}],
)
def test_a_call_that_breaks_its_schema_is_invalid(change):
    assert is_valid(call_turn(), called(start_time="12:00"))
    assert not is_valid(call_turn(), called(**change))


def test_a_value_is_said_only_as_whole_words():
    values = ("pier nine", "2019-03-01", "Pier Ni", "", "Puffin")
    assert [is_said(value, call_turn().history) for value in values] == [True, True, False, False, False]


def test_scores_worked_by_hand():
    predictions = [
        called(),  # exact; both values are normal forms
        called(port="pier nine", start_time="12:00"),  # noon is said only later
        called(port="Oslo", seats="3"),  # an invented port, and an enum is not free text
        parse_hermes("Which port?", True),
        parse_hermes('<tool_call>{"name": "FindBoat"</tool_call>', True),  # finished and unreadable
        parse_hermes('<tool_call>{"name": "Fi', False),
        parse_hermes("<tool_call>", False),  # this and the next answer a turn that needs no call
        parse_hermes("There is", False),
    ]
    tasks = ["Boats_1"] * 5 + ["Cars_1"] * 3
    routed = [each | {"task": task} for each, task in zip(predictions, tasks, strict=True)]
    scores = score([call_turn()] * 6 + [call_turn(position=6)] * 2, routed)
    scores |= scores.pop("invented_values")
    assert {name: (each["count"], each["of"]) for name, each in scores.items()} == {
        "exact_calls": (1, 6),
        "missed_calls": (1, 6),
        "unfinished_calls": (1, 6),
        "valid_calls": (2, 4),
        "needless_calls": (1, 2),
        "right_task": (5, 6),
        "all": (2, 7),
        "dates_and_times": (1, 4),
        "other_text": (1, 3),
    }


def test_the_interval_resamples_whole_dialogues():
    turns, right, wrong = [call_turn(0)] * 9 + [call_turn(1)], called(), called(port="Oslo")
    difference = paired_difference(turns, [right] * 9 + [wrong], [wrong] * 9 + [right], seed=0)
    assert difference == {"points": 80, "interval_95": [-100, 100], "dialogues": 2}


def test_a_floor_withholds_the_calls_below_it():
    turns = [call_turn()] * 4 + [call_turn(position=6)] * 2
    made = [called(), called(), called(port="Oslo"), parse_hermes("Which port?", True), called(), called()]
    confidences = [0.1, 0.05, 0.01, 0.01, 0.01, 0.9]
    predictions = [each | {"confidence": value} for each, value in zip(made, confidences, strict=True)]
    scores = score_floor(turns, predictions, 0.1)
    assert {name: (each["count"], each["of"]) for name, each in scores.items() if name != "floor"} == {
        "exact_calls": (1, 4),
        "needless_calls": (1, 2),
        "right_calls_withheld": (1, 2),
        "wrong_calls_withheld": (2, 3),
    }


def test_a_row_is_compared_with_the_better_peer_that_answered_all_its_calls():
    turns = [call_turn(dialogue) for dialogue in range(4)]

    def row(*hits):
        return {turn.key: called() if hit else called(port="Oslo") for turn, hit in zip(turns, hits, strict=False)}

    peers = {"worse": row(0, 0, 0, 1), "better": row(1, 1, 0, 0), "unfinished": row(1, 1, 1)}
    found = tool_call_report.against_better_peer(turns, row(1, 0, 1, 1), peers, seed=0)
    assert (found["peer"], found["difference"]["points"], found["wrong_call_ratio"]) == ("better", 25, 0.5)


@pytest.mark.parametrize("mask", ["none", "boolean", "additive"])
@pytest.mark.parametrize(("queries", "keys"), [(150, 150), (131, 200), (1, 40)])
def test_blocked_attention_and_its_gradients_match_sdpa(mask, queries, keys):
    torch.manual_seed(0)
    shapes = [(2, 4, queries, 8), (2, 2, keys, 8), (2, 2, keys, 8)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    seen = torch.ones(2, 1, queries, keys, dtype=torch.bool).tril(keys - queries)
    seen[1, :, :, :9] = False  # left padding
    masks = {"none": None, "boolean": seen, "additive": torch.zeros(seen.shape).masked_fill(~seen, -torch.inf)}
    is_token = seen.any(-1)[:, 0]
    module = SimpleNamespace(num_key_value_groups=2, is_causal=True)
    results = []
    for attention in (blocked_attention, sdpa_attention_forward):
        output = attention(module, *inputs, masks[mask], scaling=0.7)[0][is_token]
        results.append([output, *torch.autograd.grad(output.square().sum(), inputs)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_peers_decode_as_generate_does_with_less_work():
    model = tiny.base_model("llama", num_attention_heads=4, vocab_size=12)
    shared = [3, 4, 5, 6, 7, 8] * 4
    prompts = [[*shared, 9, 3], shared, [*shared, 9, 3, 1, 1], [7], shared, [*shared[:20], 2]]
    limits = [30, 30, 3, 30, 8, 30]
    expected = []
    for prompt, limit in zip(prompts, limits, strict=True):
        ids = model.generate(torch.tensor([prompt]), max_new_tokens=limit, do_sample=False, eos_token_id=0)
        expected.append(ids[0, len(prompt) :].tolist())
    assert {reply[-1] == 0 for reply in expected} == {True, False}
    positions = []
    model.register_forward_pre_hook(lambda _, __, given: positions.append(given["position_ids"]), with_kwargs=True)
    assert greedy_decoding.decode(model, prompts, limits, {0}, batch_size=3) == expected
    assert sum((each == 0).sum() for each in positions) == 2  # Five of the prompts begin alike.

    positions.clear()
    longest = max(range(len(prompts)), key=lambda index: len(expected[index]))
    greedy_decoding.decode(model, [prompts[longest]], [limits[longest]], {0}, batch_size=1)
    assert len(positions) < len(expected[longest])  # Some guesses were right.


def boat_log():
    record = sgd_dialogue()
    return {"messages": converter["to_messages"](record), "tools": converter["to_tools"](SCHEMA, [record])}


def test_a_peer_learns_the_assistants_turns_alone():
    tokenizer = chats.tokenizer("qwen2_5")
    labels = encode(tokenizer, boat_log())["labels"]
    learned = tokenizer.decode([token for token in labels if token != -100])
    assert learned.split("<|im_end|>") == [called()["text"], "How about Puffin?", "There is Tern.", ""]


def test_a_template_that_drops_tools_is_refused():
    turn = call_turn()
    with pytest.raises(ValueError, match="drops tools"):
        render(chats.tokenizer("smollm2"), turn.history, turn.tools)


@pytest.fixture
def second_call(monkeypatch):
    """A call that has an earlier one in its history."""
    monkeypatch.setitem(changes.TOOL_NAMES, "FindBoat", "search_ferries")
    monkeypatch.setitem(changes.ARGUMENT_NAMES, "port", "harbour")
    return replace(call_turn(position=6), gold=call_turn().gold)


@pytest.mark.parametrize(
    ("change", "name", "arguments"),
    [
        ("renamed", "search_ferries", {"harbour": "San Francisco", "sailing_date": "2019-03-02", "seats": "2"}),
        ("strict", "FindBoat", ARGUMENTS | {"start_time": None}),
    ],
)
def test_a_change_reaches_the_tools_the_history_and_the_gold(second_call, change, name, arguments):
    changed = change_turn(change, second_call, seed=0)
    assert calls(changed.gold) == calls(changed.history[2]) == [(name, arguments)]
    assert is_valid(changed, {"message": changed.gold})
    assert not is_valid(changed, {"message": second_call.gold})
    assert calls(second_call.history[2]) == [("FindBoat", ARGUMENTS)]


def test_the_gold_has_the_new_argument_only_where_the_user_said_it(second_call):
    values = set()
    for dialogue in range(30):
        changed = change_turn("new_argument", replace(second_call, dialogue=dialogue), seed=0)
        [(_, arguments)] = calls(changed.gold)
        said = [value for value in ("email", "sms", "post") if is_said(value, changed.history[-1:])]
        assert said == ([arguments["notify_by"]] if "notify_by" in arguments else [])
        assert is_valid(changed, {"message": changed.gold})
        values.add(arguments.get("notify_by"))
    assert values == {None, "email", "sms", "post"}


def test_taskmaster_calls_follow_the_users_turn_and_unreadable_ones_drop_the_dialogue(tmp_path, capsys):
    def dialogue(request):
        steps = [("api_call", "show_menu", 0), ("response", "{}", 0)]
        steps += [("api_call", "get_menu_items", 1), ("request", request, 1), ("response", "[]", 1)]
        notes = [{"name": name, "value": value, "context": f"api_call_{step}"} for name, value, step in steps]
        turns = [{"speaker": "user", "text": "Tea?", "annotations": notes}, {"speaker": "assistant", "text": "No."}]
        return {"utterances": turns}

    (tmp_path / "data_00.json").write_text(json.dumps([dialogue('{"query":"Tea"}')] * 10 + [dialogue('{"query":')]))
    runpy.run_path(str(EXAMPLES / "taskmaster4_to_logs.py"))["main"]([str(tmp_path), str(tmp_path)])
    assert "7 train, 1 validation, 2 test, 1 dropped" in capsys.readouterr().out
    log = json.loads((tmp_path / "validation" / "Coffee.jsonl").read_text())
    messages = log["messages"]
    assert [each["content"] for each in messages] == ["Tea?", None, "{}", None, "[]", "No."]
    assert calls(messages[1]) + calls(messages[3]) == [("show_menu", {}), ("get_menu_items", {"query": "Tea"})]
    assert is_valid(Turn("Coffee", 0, 3, [], {}, log["tools"]), {"message": messages[3]})


@pytest.fixture
def snips_logs(tmp_path):
    rows = [
        ("PlayMusic", "play new songs by ann lee ", "O B-sort O O B-artist I-artist"),
        ("PlayMusic", "play ann or bo", "O B-artist O B-artist"),
        ("RateBook", "give it two", "O O B-rating_value"),
    ]
    for split in ("train", "dev", "test"):
        (tmp_path / split).mkdir()
        for name, column in zip(("label", "seq.in", "seq.out"), zip(*rows, strict=True), strict=True):
            (tmp_path / split / name).write_text("\n".join(column))
    runpy.run_path(str(EXAMPLES / "snips_to_logs.py"))["main"]([str(tmp_path), str(tmp_path / "logs")])
    return tmp_path / "logs"


def test_snips_slots_become_arguments_and_one_filled_twice_drops_the_request(snips_logs):
    [line] = (snips_logs / "validation" / "PlayMusic.jsonl").read_text().splitlines()
    log = json.loads(line)
    request, reply = log["messages"]
    assert request["content"] == "play new songs by ann lee"
    assert calls(reply) == [("PlayMusic", {"artist": "ann lee", "sort": "new"})]
    assert is_valid(Turn("PlayMusic", 0, 1, [], {}, log["tools"]), {"message": reply})


@pytest.fixture
def restored_attention():
    yield
    AttentionInterface.register("sdpa", sdpa_attention_forward)


@pytest.fixture
def benchmark(snips_logs, tmp_path, restored_attention):
    """Runs the command on two intents and a tiny base, and gives the rows of its report."""
    tokenizer = chats.tokenizer("qwen2_5")
    tokenizer.save_pretrained(tmp_path / "base")
    chats.base_model(tokenizer, max_position_embeddings=4096).save_pretrained(tmp_path / "base")
    output = tmp_path / "results.json"
    flags = ["--corpus", "snips", "--services", "PlayMusic", "RateBook", "--steps", "1", "--dtype", "float32"]
    flags += ["--logs", snips_logs, "--work", tmp_path / "work", "--model", tmp_path / "base", "--output", output]

    def run(*argv):
        tool_calls.main([*argv, *map(str, flags), "--max-new-tokens", "4"])
        return json.loads(output.read_text())["results"]["rows"]

    return run


def test_the_peers_run_to_a_report_and_no_work_is_done_twice(benchmark, monkeypatch):
    stages = ("search", "peer", "joint", "base", "report", "--search-rates", "0.01")
    rows = benchmark(*stages)
    assert {name: row["overall"]["exact_calls"]["of"] for name, row in rows.items()} == {
        "base": 2,
        "joint": 2,
        "peer": 2,
    }
    assert rows["joint"]["settings"]["rate"] == 0.01
    assert "--logs LOGS --work WORK" in rows["peer"]["runs"][0]["command"]

    monkeypatch.delattr(tool_call_peers, "load_base")
    assert benchmark(*stages) == rows
    with pytest.raises(ValueError, match=r"holds work made with \{'rate': 0.01\}"):
        benchmark("peer", "--peer-rate", "0.02")


def test_our_row_is_offered_the_changed_tools_and_scored_against_its_plain_turns(
    corpus, second_call, restored_attention, monkeypatch
):
    """The bank is a stand-in that calls the last tool on offer, for Hull, under the old name of that argument."""
    offered = []

    def route_by_loss(model, tokenizer, histories, tools, **options):
        offered.append([tool["function"]["name"] for tool in tools])
        reply = parse_hermes(
            f'<tool_call>{{"name": "{offered[-1][-1]}", "arguments": {{"port": "Hull"}}}}</tool_call>', True
        )
        return [SimpleNamespace(task="Boats_1", confidence=0.05, **reply) for _ in histories]

    monkeypatch.setattr(ours, "train_task", lambda *_: None)
    monkeypatch.setattr(ours, "load_bank", lambda *_: (None, None))
    monkeypatch.setattr(ours, "route_by_loss", route_by_loss)
    monkeypatch.setattr(changes, "NEW_SERVICES", ["Boats_1"])
    converter["main"]([str(corpus), str(corpus / "logs")])
    flags = ["--logs", corpus / "logs", "--work", corpus / "work", "--sgd", corpus, "--output", corpus / "out.json"]
    flags += ["--services", "Boats_1", "--changes", "plain", "renamed", "new_tool", "--changed-dialogues", 1]
    tool_calls.main(["ours", "report", "--name", "trial", *map(str, flags)])

    assert offered == [["FindBoat"], ["search_ferries"], ["FindBoat", "FindBoat"]]
    written = (corpus / "out.json").read_text()
    assert str(corpus) not in written
    row = json.loads(written)["results"]["rows"]["trial"]
    assert [each["exact_calls"]["count"] for each in row["floors"]] == [2, 2, 2, 2, 0, 0]
    renamed = row["changed_tools"]["renamed"]
    assert renamed["against_plain"]["exact_calls"] == {"percent": 100, "count": 1, "of": 1}
    assert renamed["against_plain"]["difference"]["points"] == -100
