"""`--discover-tasks` in `train` and `data`."""

import io
import json
import shutil
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import chats
import pytest
import torch
from traffic import EVERY_TOOL, TOOLS, chat, rows, tool, use, visit, wandering

from peft_tcl import ContinualTrainer
from peft_tcl.bank.loading import open_bank, read_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.cli import main
from peft_tcl.routing.ngrams import counters

RECIPE = ["--max-steps", 2, "--batch-size", 2, "--learning-rate", 0.01, "--bf16", "false", "--no-check"]


def write(path, conversations, tools=EVERY_TOOL):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows(conversations, tools)))
    return path


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A bank that has found `hotels` and `taxi`, and a second month that brings trains."""
    folder = tmp_path_factory.mktemp("traffic")
    tokenizer = chats.tokenizer("smollm2")
    for part in (chats.base_model(tokenizer, num_hidden_layers=1, max_position_embeddings=2048), tokenizer):
        part.save_pretrained(folder / "base")
    write(folder / "june.jsonl", wandering("train", "taxi"))
    failed = [chats.user("taxi cab ride"), *use("bookTaxi", passengers=[]), chats.reply("The taxi is yours.")]
    may = write(folder / "may.jsonl", [*wandering("hotel", "taxi"), failed])  # Screening writes the task's rows anew.
    arguments = ["--data", may, "--model", folder / "base", "--output-dir", folder / "bank", *RECIPE]
    assert main(["train", "--discover-tasks", *map(str, arguments)]) == 0
    return folder


def run(*arguments, status=0):
    """What a command prints, as `out` and `err`."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        assert main(list(map(str, arguments))) == status
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def assert_same(first, second):
    (_, manifest, weights), (_, other_manifest, other_weights) = read_bank(first), read_bank(second)
    assert manifest.tasks == other_manifest.tasks
    for task in manifest.tasks:
        assert manifest.task_info[task]["prototypes"] == other_manifest.task_info[task]["prototypes"]
    assert all(torch.equal(each, other_weights[key]) for key, each in weights.items() if "_extra_state" not in key)


def test_a_task_keeps_only_its_own_tools_and_words(files):
    bank = open_bank(files / "bank").bank
    tokenizer = chats.tokenizer("smollm2")
    assert bank.task_names == ["hotels", "taxi"]
    assert [list(Toolset.of(bank, task).called) for task in bank.task_names] == [["find_hotels"], ["bookTaxi"]]
    assert "bookTaxi" not in Toolset.of(bank, "hotels").schemas
    index, _ = counters(
        tokenizer, [tokenizer.encode(" room")[-1:], tokenizer.encode(" cab")[-1:]], bank.config.sketch_size
    )
    assert (bank.shared.sketch[:, index[0]] > 0).tolist() == [[True, False], [False, True]]


def test_printed_rows_train_the_same_bank(files, tmp_path):
    printed = run("data", files / "may.jsonl", "--discover-tasks")
    assert [json.loads(line)["task"] for line in printed.out.splitlines()[:4]] == ["hotels", "taxi", "taxi", "hotels"]
    assert "find_hotels" in printed.err and "may.jsonl" not in printed.out
    (tmp_path / "sorted.jsonl").write_text(printed.out)
    run(
        "train", "--data", tmp_path / "sorted.jsonl", "--model", files / "base", "--output-dir", tmp_path / "b", *RECIPE
    )
    assert_same(files / "bank", tmp_path / "b")


def test_a_dry_run_shows_known_new_and_small_groups_as_plain_text(files, tmp_path):
    odd = [[chats.user("\x1b[2J Zzz, qqq. Xxx!"), *use("wipe_screen")]]
    data = write(tmp_path / "a.jsonl", [*wandering("train", "taxi"), *odd])
    flags = ["train", "--data", data, "--discover-tasks", "--from", files / "bank", "--dry-run"]
    found = json.loads(run(*flags, "--json").out)
    assert list(found["tasks"]) == ["trains"]
    sizes = {task: (each["status"], each["conversations"], each["turns"]) for task, each in found["discovered"].items()}
    assert sizes == {"trains": ("new", 12, 36), "taxi": ("known", 12, 36), "wipe": ("too small", 1, 1)}
    shown = run(*flags).out
    assert "trains: search_trains\n    train " in shown and "\x1b" not in shown
    assert "without --update: 36 turn(s) of 'taxi'" in shown and "too few for a task: 1 turn(s) of 'wipe'" in shown


def test_a_bank_recognises_a_renamed_tool_and_requests_without_calls(files, tmp_path):
    renamed = [visit("taxi", number, "rides_order") for number in range(12)]
    tools = [tool("rides_order", *TOOLS["taxi"][1:])]
    data = write(tmp_path / "a.jsonl", [*renamed, *wandering("hotel", part=chat)], tools)
    printed = run("data", data, "--discover-tasks", "--from", files / "bank").out
    assert [json.loads(line)["task"] for line in printed.splitlines()] == ["taxi"] * 12 + ["hotels"] * 12


def test_a_stopped_update_resumes_though_its_bank_now_knows_more(files, tmp_path, monkeypatch):
    held_out = write(tmp_path / "held_out.jsonl", [[*visit("taxi", 40), *visit("train", 40)]])

    def train(name, *more, status=0):
        if not (tmp_path / name).exists():
            shutil.copytree(files / "bank", tmp_path / name)
        flags = ["--data", files / "june.jsonl", "--eval-data", held_out, "--from", tmp_path / name, "--update"]
        return run("train", "--discover-tasks", *flags, *RECIPE, *more, "--json", status=status).out

    whole = json.loads(train("whole"))
    assert list(whole["trained"]) == ["trains", "taxi"] and all(
        "eval_loss" in each for each in whole["trained"].values()
    )
    step = ContinualTrainer.training_step

    def stopping(self, *args):
        if self.model.open_task == "taxi":
            raise KeyboardInterrupt
        return step(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(ContinualTrainer, "training_step", stopping)
        train("stopped", status=130)
    assert read_bank(tmp_path / "stopped")[1].tasks == ["hotels", "taxi", "trains"]
    assert json.loads(train("stopped"))["discovered"] == whole["discovered"]
    assert_same(tmp_path / "whole", tmp_path / "stopped")
    assert not (tmp_path / "stopped" / ".checkpoints").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["clinc150", "--discover-tasks"], "has its tasks already"),
        (["a.jsonl", "--discover-tasks", "--task-column", "kind"], "--task-column does not go with"),
        (["a.jsonl", "--min-conversations", 3], "is for --discover-tasks"),
        (["a.jsonl", "--from", "bank"], "are for --discover-tasks"),
    ],
)
def test_flags_that_cannot_act_are_refused(flags, message):
    assert message in run("data", *flags, status=1).err
