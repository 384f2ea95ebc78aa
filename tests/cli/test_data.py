import json
from argparse import Namespace

import pytest

from peft_tcl.cli import main
from peft_tcl.cli.sources import load_tasks

CSV = "Task;Question;Completion\r\ntaxi;Which cab?;007\r\nhotel;Café?;NA\r\ntaxi;How much?;1.50\r\n"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "rows.csv"
    path.write_bytes(CSV.encode("utf-8-sig"))
    return str(path)


def printed(capsys, *argv):
    assert main(["data", *argv]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_file_comes_in_its_own_order_and_as_typed(file, capsys, flags):
    assert printed(capsys, file, "--prompt-column", "question", *flags) == [
        {"task": "taxi", "prompt": "Which cab?", "completion": "007"},
        {"task": "hotel", "prompt": "Café?", "completion": "NA"},
        {"task": "taxi", "prompt": "How much?", "completion": "1.50"},
    ]


def test_a_selection_comes_task_by_task(file, capsys):
    rows = printed(capsys, file, "--prompt-column", "question", "--tasks", "hotel", "taxi", "--max-examples", "1")
    assert [row["task"] for row in rows] == ["hotel", "taxi"]


@pytest.mark.parametrize(("flags", "message"), [([], "--prompt-column"), (["--mode", "dst"], "are for a stream")])
def test_a_mistake_prints_no_rows(file, capsys, flags, message):
    assert main(["data", file, *flags]) == 1
    out, err = capsys.readouterr()
    assert not out and message in err


def test_conversations_are_printed_as_a_log_that_reads_the_same(tmp_path, capsys):
    chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]
    (tmp_path / "greet.jsonl").write_text(json.dumps({"messages": chat, "tools": [{"name": "wave"}]}))
    (tmp_path / "taxi.csv").write_text("prompt,completion\nWhich cab?,[7]\n")
    rows = printed(capsys, str(tmp_path))
    assert rows == [
        {"task": "greet", "messages": chat, "tools": [{"name": "wave"}]},
        {"task": "taxi", "prompt": "Which cab?", "completion": "[7]"},
    ]
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert printed(capsys, str(tmp_path / "all.jsonl")) == rows
    (tmp_path / "all.jsonl").write_text(json.dumps({"dialog": chat}))
    assert printed(capsys, str(tmp_path / "all.jsonl"), "--messages-column", "dialog")[0]["messages"] == chat


def test_only_training_skips_a_row_and_rows_know_their_lines(tmp_path, caplog):
    path = tmp_path / "a.csv"
    path.write_text("prompt,completion\na,b\nc,\nd,e\n")
    flags = {"seed": 0, "mode": None, "data_dir": None, "tasks": None, "encoding": None, "task_column": None}
    rows = load_tasks(str(path), Namespace(command="train", **flags), {"train": None})["a"]["train"]
    assert list(rows["place"]) == [f"{path}, line 2", f"{path}, line 4"]
    assert f"Skipped 1 row ({path}, line 3): 'completion' is empty. Fill it in" in caplog.text
    with pytest.raises(ValueError, match="line 3: 'completion' is empty"):
        load_tasks(str(path), Namespace(command="evaluate", **flags), {"test": None})


def test_a_stream_comes_task_by_task(real_data, capsys):
    source = ["clinc150", "--data-dir", str(real_data / "data" / "clinc150"), "--tasks", "travel", "banking"]
    assert [row["task"] for row in printed(capsys, *source)] == ["travel"] * 1500 + ["banking"] * 1500
    assert len(printed(capsys, *source, "--split", "test")) == 900


def test_dialogues_are_those_of_the_reference(real_data, capsys):
    source = ["taskmaster", "--data-dir", str(real_data / "data" / "taskmaster"), "--mode", "nlg"]
    rows = [row for split in ("train", "validation", "test") for row in printed(capsys, *source, "--split", split)]
    lines = (real_data / "reference" / "taskmaster1_nlg.jsonl").read_text().splitlines()
    assert rows and set(rows[0]) == {"task", "prompt", "completion", "dialogue_id", "kind"}
    ours = {(row["dialogue_id"], row["prompt"], row["completion"]) for row in rows if row["task"].startswith("TMA")}
    assert ours == {(row["dialogue_id"], row["prompt"], row["completion"]) for row in map(json.loads, lines)}
