import shutil

import chats
import pytest

from peft_tcl.evaluation.gate import compare
from peft_tcl.evaluation.mistakes import call_errors


def rows(task, right, wrong):
    due = chats.calls(("a", {}))
    made = [due] * right + [chats.reply("No.")] * wrong
    return [
        {"task": task, "place": f"{task} {number}", "expected": due, "routed_prediction": each}
        for number, each in enumerate(made)
    ]


def worse(candidate, baseline):
    return [each["task"] for each in compare(candidate, baseline) if each["is_worse"]]


def test_a_candidate_is_worse_beyond_chance_or_by_many_points():
    assert worse(rows("a", 98, 2), rows("a", 100, 0)) == []
    assert worse(rows("a", 994, 6), rows("a", 1000, 0)) == ["a"]
    assert worse(rows("a", 7, 3), rows("a", 10, 0)) == ["a"]
    assert worse(rows("a", 10, 0), rows("a", 0, 10)) == []


def test_a_new_task_s_gain_hides_no_old_task_s_loss():
    assert worse([*rows("old", 10, 10), *rows("new", 90, 0)], [*rows("old", 20, 0), *rows("new", 0, 90)]) == ["old"]


def test_errors_are_counted_by_tool_and_argument():
    due = chats.calls(("ride", {"to": "Ely", "seats": 1}), ("ride", {"to": "Diss"}))
    cases = [
        (due, chats.calls(("ride", {"to": "Diss"}), ("ride", {"to": "York", "shared": True}))),
        (due, chats.calls(("stay", {}))),
        (chats.reply("When?"), chats.calls(("stay", {}))),
    ]
    tools, arguments = call_errors([{"expected": due, "made": made} for due, made in cases], "made")
    assert [[*each.values()] for each in tools] == [["ride", 4, 1, 1, 1, 1, 0], ["stay", 0, 0, 0, 0, 0, 1]]
    assert sorted([*each.values()][1:] for each in arguments) == [
        ["seats", 2, 0, 1, 0],
        ["shared", 2, 0, 0, 1],
        ["to", 2, 1, 0, 0],
    ]


def test_the_gate_s_status_follows_the_baseline(bank, cli, logs, jsonl, tmp_path):
    smaller = shutil.copytree(bank, tmp_path / "smaller")
    assert cli("tasks", "delete", smaller, "hotels")[0] == 0
    unlabelled = jsonl([*logs("rides", 6), *logs("hotels", 6)])
    status, out, _ = cli("evaluate", smaller, "--data", unlabelled, "--baseline", bank, as_json=False)
    assert status == 1 and "exact_calls goes from 100.0 to 50.0" in out

    jsonl(logs("rides", 6), "test/rides.jsonl")
    labelled = jsonl(logs("hotels", 6), "test/hotels.jsonl").parent
    status, result, _ = cli("evaluate", bank, "--data", labelled, "--baseline", smaller)
    gain = next(each for each in result["baseline"] if (each["task"], each["metric"]) == ("hotels", "exact_calls"))
    assert (status, result["passed"], gain["won"], gain["lost"]) == (0, True, 6, 0)
    assert result["intervals"]["rides"]["exact_calls"] == pytest.approx([54.07, 100], abs=0.01)


def test_limits_and_the_report(bank, cli, logs, jsonl, tmp_path):
    hostile = ("book_ride", {"seats": "<script>alert(1)</script>"})
    data = jsonl([*logs("rides", 3), *logs("rides", 1, hostile)], "rides.jsonl")
    assert cli("evaluate", bank, "--data", data, "--min-score", "exact_calls=75")[0] == 0
    limits = ("--min-score", "exact_calls=80%", "local_share=50", "--output-dir", tmp_path / "out")
    status, result, _ = cli("evaluate", bank, "--data", data, *limits)
    assert status == 1 and result["faults"][0] == "exact_calls is 75, and should be at least 80."
    assert "local_share has a limit, and these examples give no such score" in result["faults"][1]
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "<mark>seats = 2</mark>" in page and "<svg" in page and "rides.jsonl, line 4" in page


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("exact_calls=0.9", "write exact_calls=90 or"),
        ("exact_calls=nan", "a number"),
        ("calls=90", "with one of"),
        ("needless_calls=2", "--max-score"),
    ],
)
def test_a_limit_that_could_pass_by_mistake_is_refused(cli, capsys, limit, message):
    with pytest.raises(SystemExit):
        cli("evaluate", "bank", "--data", "test.jsonl", "--min-score", limit)
    assert message in capsys.readouterr().err
