import io
import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import talk
import tiny

from peft_tcl import Assistant, route_by_loss
from peft_tcl.bank.loading import load_bank, new_bank, read_bank
from peft_tcl.cli import main
from peft_tcl.methods import METHODS
from peft_tcl.training.dialogues import add_dialogues_to_sketch

CAB = talk.opening("taxi", "Ely")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])

    def run(*arguments, typed="", status=0, terminal=False):
        capsys.readouterr()
        monkeypatch.setattr("sys.stdin", (Terminal if terminal else io.StringIO)(typed))
        assert main([str(argument) for argument in arguments]) == status
        return capsys.readouterr()[bool(status)]

    return run


def test_chat_shows_the_reply_the_task_and_the_state(run, talk_bank, tmp_path):
    backend = tmp_path / "backend.py"
    backend.write_text("BACKEND = {'Ride': lambda state: {'INFORM': {'fare': 'five'}} if state.requested else None}")
    typed = f"{CAB}\n\nyes please\n/reset\n/state\nQwx zzk\n/quit\n{CAB}\n"
    lines = run("chat", talk_bank, "--backend", backend, typed=typed).splitlines()
    assert lines[0] == "bot> Just you?"
    assert lines[1].startswith("  [taxi, margin ") and lines[1].endswith('] Ride(to_city="Ely")')
    assert (lines[2], lines[4]) == ("bot> It is five.", '  [result] INFORM(fare="five")')
    assert lines[5:] == [
        "  [a new conversation]",
        "  [no state yet]",
        "bot> Sorry, I cannot help with that.",
        "  [no match]",
    ]

    turn, states = map(json.loads, run("chat", talk_bank, "--json", typed=f"{CAB}\n/state\n").splitlines())
    assert (turn["task"], turn["text"], turn["state"]["slots"]) == ("taxi", "Just you?", {"to_city": "Ely"})
    assert states == {"states": [turn["state"]]}
    backend.write_text("")
    assert "has no BACKEND" in run("chat", talk_bank, "--backend", backend, status=1)


def test_a_backend_can_import_its_neighbours_and_print(run, talk_bank, tmp_path):
    (tmp_path / "cab_fares.py").write_text("RESULT = {'INFORM': {'fare': 'five'}}")
    backend = tmp_path / "backend.py"
    backend.write_text("import cab_fares\nBACKEND = {'Ride': lambda state: print('asking') or cab_fares.RESULT}")
    turn = json.loads(run("chat", talk_bank, "--backend", backend, "--json", typed=CAB))
    assert turn["result"] == {"INFORM": {"fare": "five"}}


def test_a_terminal_keeps_the_conversation_through_a_bad_turn(run, talk_bank, tmp_path):
    backend = tmp_path / "backend.py"
    backend.write_text("def stop(state):\n    raise KeyboardInterrupt\nBACKEND = {'Stay': stop}")
    chat, room = ("chat", talk_bank, "--backend", backend, "--json"), talk.opening("hotel", "Diss")
    too_long = "a" * 1_000_001
    printed = run(*chat, typed="\n".join([CAB, room, too_long, "/help", "yes please"]), terminal=True)
    _, last = map(json.loads, printed.splitlines())
    assert last["state"]["slots"] == {"to_city": "Ely", "people": "1"}
    run(*chat, typed=room, status=130)
    assert "Shorten it" in run(*chat, typed=too_long, status=1)


@pytest.mark.parametrize("method", ["finetune", "olora", "sapt"])
def test_a_bank_of_one_model_chats_with_no_task(method, run, tmp_path):
    model, _ = new_bank(tiny.save_base(tmp_path / "base"), METHODS[method].make_config(), method)
    for task in ("hotel", "taxi"):
        model.add_task(task)
        tiny.perturb(model)
        model.finish_task()
    model.save_pretrained(bank := tmp_path / "bank")
    (routed,) = route_by_loss(*load_bank(bank), "cab ride", max_new_tokens=8)
    turn = json.loads(run("chat", bank, "--max-new-tokens", 8, "--json", typed="cab ride"))
    assert routed.text and (turn["text"], turn["task"], turn["matched"]) == (routed.text, None, True)
    assert run("chat", bank, typed="cab ride").endswith("\n  [one model for all tasks]\n")
    with pytest.raises(ValueError, match="Leave the threshold out"):
        Assistant(*load_bank(bank), threshold=1)


def test_the_card_of_a_dialogue_bank_has_a_snippet_that_converses(talk_bank, monkeypatch, capsys):
    card = (talk_bank / "README.md").read_text()
    assert "the replies too" in card and "It holds 1 slot value(s) as plain text" in card
    monkeypatch.chdir(talk_bank)
    capsys.readouterr()
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("Your request", CAB), {})
    assert capsys.readouterr().out == "taxi Just you?\n"


def test_evaluate_writes_predictions_that_score_reads(run, talk_bank, dialogues_file, tmp_path):
    data = ["--data", dialogues_file, "--mode", "stateful", "--max-examples", 3, "--json"]
    scores = json.loads(run("evaluate", talk_bank, *data, "--output-dir", tmp_path))
    assert scores["examples"] == 30
    assert scores["known"]["jga"] == scores["known"]["valid_calls"] == scores["routed"]["routing_accuracy"] == 100
    assert "100.0" in run("score", tmp_path / "predictions.jsonl")
    assert "do not apply" in run("evaluate", talk_bank, *data, "--exact", status=1)
    assert "`generate` has no --mode stateful" in run("generate", talk_bank, *data, status=1)


def test_train_takes_a_file_of_validation_dialogues(run, talk_base, dialogues_file, tmp_path):
    data = ["--data", dialogues_file, "--eval-data", dialogues_file, "--mode", "stateful", "--tasks", "taxi"]
    result = json.loads(run("train", *data, "--model", talk_base, "--output-dir", tmp_path, "--max-steps", 1, "--json"))
    assert result["trained"]["taxi"]["eval_completion_loss"] > 0


def test_data_prints_dialogues_that_it_reads_back(run, dialogues_file, tmp_path):
    printed = run("data", dialogues_file, "--mode", "stateful")
    assert json.loads(printed.splitlines()[0])["turns"][2] == talk.records("taxi")[0]["turns"][2]
    (tmp_path / "again.jsonl").write_text(printed)
    assert run("data", tmp_path / "again.jsonl", "--mode", "stateful") == printed


def test_a_stopped_run_resumes_to_the_same_schemas_and_sketches(run, talk_base, dialogues_file, tmp_path, monkeypatch):
    def train(folder, status=0):
        data = ["--data", dialogues_file, "--mode", "stateful", "--model", talk_base, "--max-steps", 2]
        run("train", *data, "--output-dir", tmp_path / folder, status=status)
        _, manifest, weights = read_bank(tmp_path / folder)
        (sketch,) = (tensor for key, tensor in weights.items() if key.endswith("sketch"))
        return [info["dialogue"] for info in manifest.task_info.values()], sketch.tolist()

    def stop_at_hotel(bank, task, *rest):
        if task == "hotel":
            raise KeyboardInterrupt
        add_dialogues_to_sketch(bank, task, *rest)

    with monkeypatch.context() as patch:
        patch.setattr("peft_tcl.training.inputs.add_dialogues_to_sketch", stop_at_hotel)
        assert len(train("stopped", status=130)[0]) == 1
    assert train("stopped") == train("unbroken")


def test_the_example_runs_and_serves_as_a_backend(run, tmp_path, monkeypatch, capsys):
    example = Path(__file__).parents[2] / "examples" / "assistant.py"
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(example))["main"](talk.save_base(tmp_path / "base", hidden_size=16, max_position_embeddings=256))
    tasks = re.findall(r"^  \[(\w+)\]", capsys.readouterr().out, re.MULTILINE)
    assert tasks == ["train"] * 2 + ["weather"] * 3 + ["hotel"] * 2
    assert "[hotel, margin" in run("chat", "runs/assistant", "--backend", example, typed="I need a hotel room in Rome")


@pytest.mark.parametrize("command", ["train", "evaluate"])
def test_plain_prompts_do_not_reach_a_task_learned_from_dialogues(run, talk_bank, tmp_path, command):
    data = tmp_path / "plain.jsonl"
    data.write_text(json.dumps({"task": "taxi", "prompt": CAB, "completion": "Ride"}))
    bank = ["--from", talk_bank, "--update", "--output-dir", tmp_path / "new"] if command == "train" else [talk_bank]
    assert "learned from whole dialogues" in run(command, *bank, "--data", data, status=1)
