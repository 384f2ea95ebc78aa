"""Chat logs through the commands."""

import io
import json
import re

import chats
import pytest
from chats import reply, user
from clients import tool

from peft_tcl import load_bank
from peft_tcl.benchmark.holdout import hold_out
from peft_tcl.cli import main
from peft_tcl.evaluation.evaluator import evaluate
from peft_tcl.evaluation.prediction import Cache, Options, cases_of
from peft_tcl.evaluation.scores import score_by_task
from peft_tcl.routing.router import Router


def write(path, *conversations):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in conversations))
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("logs"), chats.tokenizer("smollm2")
    for part in (chats.base_model(tokenizer), tokenizer):
        part.save_pretrained(folder / "base")
    write(folder / "logs" / "rides.jsonl", *chats.of_several_users(chats.ride("Ely"), 9), [user("Hello?")])
    write(folder / "logs" / "stays.jsonl", *chats.of_several_users(chats.stay("Ely"), 9))
    recipe = ["--max-steps", "80", "--batch-size", "2", "--learning-rate", "0.01", "--bottleneck-size", "32"]
    paths = [
        f"--{flag}={folder / name}" for flag, name in [("data", "logs"), ("model", "base"), ("output-dir", "bank")]
    ]
    assert main(["train", *paths, *recipe, "--bf16", "false"]) == 0
    return folder


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in arguments else out

    return run


def test_a_dry_run_counts_names_what_is_skipped_and_marks_what_is_learned(files, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["train", "--data", files / "logs", "--model", files / "base", "--dry-run", "--output-dir", "bank"]
    found, shown = run(*flags, "--json"), run(*flags)
    rides = found["tasks"]["rides"]
    assert (rides["rows"], rides["skipped"], rides["sequences"], rides["tools"]) == (10, 1, 9, ["book_ride"])
    assert 0 < rides["learned_tokens"] < rides["tokens"] and not list(tmp_path.iterdir())
    assert "rides.jsonl, line 10): the conversation has no assistant turn" in found["notes"][0]
    assert "assistant\n«How many?<|im_end|>»\n<|im_start|>user\ntwo<|im_end|>" in found["example"]
    assert found["example"].count("«") == 3 and found["example"] in shown and found["notes"][0] in shown


def test_a_long_policy_is_learned_whole_and_a_cut_is_one_line_with_the_length_to_pass(files, run, tmp_path):
    tokenizer = chats.tokenizer("smollm2")
    for part in (chats.base_model(tokenizer, max_position_embeddings=4096), tokenizer):
        part.save_pretrained(tmp_path / "base")
    policy = {"role": "system", "content": "Be kind. " * 200 + "The end of the policy."}
    data = write(tmp_path / "logs" / "rides.jsonl", *([policy, *chats.ride(city)] for city in chats.CITIES))
    flags = ["train", "--data", data, "--model", tmp_path / "base", "--dry-run", "--json"]
    whole = run(*flags)
    assert whole["notes"] == [] and policy["content"] in whole["example"] and whole["tasks"]["rides"]["tokens"] > 4096
    [note] = run(*flags, "--max-length", 1024)["notes"]
    needed = int(re.search(r"4 of 4 examples are over 1024 tokens.*--max-length (\d+)", note)[1])
    assert run(*flags, "--max-length", needed)["notes"] == [] != run(*flags, "--max-length", needed - 1)["notes"]


def test_a_task_that_differs_from_the_banks_only_in_case_gets_a_warning(files, run, tmp_path):
    data = write(tmp_path / "Rides.jsonl", chats.ride("Ely"))
    assert "'Rides' is a different task from 'rides'" in run(
        "train", "--data", data, "--from", files / "bank", "--dry-run"
    )


@pytest.mark.parametrize(
    ("flags", "adapter_type"),
    [([], "lora"), (["--rank", 4], "lora"), (["--method", "tcl"], "bottleneck"), (["--norm", "post"], "bottleneck")],
)
def test_logs_get_lora_tasks_on_a_base_that_knows_tools(files, run, monkeypatch, flags, adapter_type):
    def refuse(name, config, method, **placement):
        raise ValueError(f"{name} {config.adapter_type}")

    monkeypatch.setattr("peft_tcl.cli.train.new_bank", refuse)
    error = run("train", "--data", files / "logs", "--dry-run", *flags, status=1)
    assert error.endswith(f"ibm-granite/granite-4.0-350m {adapter_type}\n")


def test_generate_shows_calls_and_evaluate_scores_each_turn(files, run, tmp_path):
    bank, wrong = files / "bank", chats.ride("Ely")
    calls = 'find_hotel({"city": "Ely"}) weather({})'
    for task in ([], ["--task", "stays"]):
        assert run("generate", bank, chats.stay("Ely")[0]["content"], *task) == f"[stays] {calls}\n"
    asked = run("generate", bank, "--data", write(tmp_path / "asked.jsonl", wrong[:3], wrong), "--json")
    assert [(row["finish_reason"], row["text"]) for row in asked] == [("tool_calls", ""), ("stop", "It is booked.")]

    data = write(tmp_path / "rides.jsonl", wrong, [*wrong[:3], reply("No.")])
    scores = run("evaluate", bank, "--data", data, "--output-dir", tmp_path / "out", "--json")
    assert scores["routed"] == {"exact_match": 80, "exact_calls": 100, "needless_calls": 25, "routing_accuracy": 100}
    assert scores["coverage"][0]["accuracy"] == 50  # of its two calls; its words are not ranked
    last = json.loads((tmp_path / "out" / "predictions.jsonl").read_text().splitlines()[-1])
    assert (last["place"], last["turn"], chats.called(last["prediction"])) == (
        f"{data}, line 2",
        4,
        chats.called(wrong[3]),
    )
    (tmp_path / "a.csv").write_text("task,prompt,completion\nstays,Hi,Hello\n")
    (tmp_path / "asked.jsonl").unlink()
    assert run("evaluate", bank, "--data", tmp_path, "--json")["examples"] == 6


def test_benchmark_takes_chat_logs_and_scores_them_as_evaluate_does(files, run, tmp_path):
    for task, make in (("rides", chats.ride), ("stays", chats.stay)):
        write(tmp_path / "logs" / f"{task}.jsonl", *chats.of_several_users(make("Ely"), 8))
    recipe = ["--max-steps", 100, "--batch-size", 1, "--learning-rate", 0.01, "--bottleneck-size", 32]
    places = ["--data", tmp_path / "logs", "--model", files / "base", "--output-dir", tmp_path / "runs"]
    routed = run("benchmark", *places, *recipe, "--bf16", "false", "--json")["methods"]["tcl"]["routed"]
    scores = run("evaluate", tmp_path / "runs/tcl/order-1/bank", "--data", tmp_path / "logs", "--json")["routed"]
    assert routed["exact_calls"]["average"]["mean"] == scores["exact_calls"] > 0
    assert routed["exact_calls"]["forgetting"]["mean"] == 0
    assert "Exact calls" in (tmp_path / "runs" / "report.html").read_text()


def test_an_answer_is_not_cached_while_its_prompt_has_tools_that_no_task_knows(files):
    router, cache = Router(*load_bank(files / "bank")), Cache()
    log = {"task": "rides", "messages": json.dumps(chats.ride("Ely")[:2])}
    pair = {"task": "stays", "prompt": "A room", "completion": "Inn"}
    evaluate(router, [log | {"tools": json.dumps([tool("play")])}], Options(max_new_tokens=2), cache)
    assert not cache.answers
    evaluate(router, [log, pair], Options(max_new_tokens=2), cache)
    assert {key for _, key in cache.answers} == {case.key for row in (log, pair) for case in cases_of([row])}


def test_the_rows_of_one_conversation_are_held_out_together():
    rows = [chats.ride(city)[:end] for city in chats.CITIES for end in (2, 4, 6)]
    splits = hold_out("rides", chats.logs(*rows), 0.5, 0, {})
    train, test = ({json.loads(row["messages"])[0]["content"] for row in splits[name]} for name in ("train", "test"))
    assert len(train) == len(test) == 2 and not train & test


def test_calls_are_exact_in_any_order_and_only_with_the_same_types():
    both, swapped = chats.calls(("f", {"a": 1, "b": 2}), ("g", {})), chats.calls(("g", {}), ("f", {"b": 2, "a": 1}))
    found = [swapped, chats.calls(("f", {"a": "1", "b": 2}), ("g", {})), chats.calls(("g", {})), None]
    scores = score_by_task([{"task": "a", "expected": both, "prediction": each} for each in found])
    assert scores["a"]["known"] == {"exact_match": 25, "exact_calls": 25}


def test_chat_runs_the_tools_of_a_file(files, run, tmp_path, monkeypatch):
    (tmp_path / "functions.py").write_text("def book_ride(**trip):\n    return {'fare': 5}\n\nTOOLS = [book_ride]\n")
    monkeypatch.syspath_prepend(tmp_path)  # which puts the path back afterwards
    monkeypatch.setattr("sys.stdin", io.StringIO(chats.ride("Ely")[0]["content"] + "\ntwo\n"))
    shown = run("chat", files / "bank", "--tools", tmp_path / "functions.py")
    assert "bot> It is booked." in shown and '[call] book_ride({"to": "Ely"' in shown and '-> {"fare": 5}' in shown


@pytest.mark.parametrize("errors", ["strict", "surrogateescape"])
def test_bytes_that_are_no_text_get_a_clear_error(errors, files, run, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9\n"), "utf-8", errors))
    assert "utf-8" in run("generate", files / "bank", status=1).lower()


def test_the_card_says_what_the_bank_keeps_of_its_tools_and_has_no_path_as_its_base(files):
    card = (files / "bank" / "README.md").read_text()
    assert "the schemas of 3 tool(s)" in card and "base_model" not in card.split("---")[1]
