"""What could make a threshold or the gate say more than the examples prove."""

import json
import math
import stat

import chats
import pytest
from fronts import front, tools_of

from peft_tcl import load_bank
from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.evaluation import calibrate
from peft_tcl.evaluation.binomial import Trial, proved_threshold
from peft_tcl.evaluation.calibration import handover, trials_of
from peft_tcl.evaluation.gate import compare, faults
from peft_tcl.evaluation.prediction import cases_of

RIDE = "I need a cab ride with a taxi driver"
RIGHT = chats.calls(("book_ride", {"seats": 2}))
OTHER = chats.calls(("book_ride", {"seats": 3}))
BRIEFLY = ("--max-steps", 1, "--learning-rate", 1e-6, "--no-check")


def exchange(text, reply, **fields):
    call = {"id": "c1", "type": "function", "function": reply["tool_calls"][0]["function"].copy()}
    if not isinstance(call["function"]["arguments"], str):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    choice = {"finish_reason": "tool_calls", "message": {"role": "assistant", "content": None, "tool_calls": [call]}}
    line = {"peft_tcl_record": 1, "source": "upstream", "task": "rides", "in_sample": True, **fields}
    return line | {"request": {"messages": [chats.user(text)]}, "response": {"choices": [choice]}}


def row(task, found, expected=RIGHT, **fields):
    routed = {"routed_task": task, "answered_by": task, "routed_prediction": found, "confidence": 1.0}
    return {"task": None, "expected": expected, **routed, **fields}


def test_a_threshold_holds_both_for_the_matched_requests_and_for_all():
    right = [Trial(True, number) for number in range(100)]
    wrong = [Trial(False, -1 - number) for number in range(10)]
    many_unmatched = [Trial(True, 100 + number, is_matched=False) for number in range(400)]
    assert proved_threshold(right, 0.95, 0.05) == 1
    assert proved_threshold([*right, *wrong, *many_unmatched], 0.95, 0.05) is None
    assert proved_threshold([*right, *(each._replace(is_matched=False) for each in wrong)], 0.95, 0.05) is None


def test_what_the_server_turns_away_is_not_covered(bank, logs, monkeypatch):
    model, tokenizer = load_bank(bank)
    assert calibrate(model, tokenizer, logs("rides", 6), precision=0.5)["rides"].coverage == 1
    save_bank(model, bank)
    monkeypatch.setattr("peft_tcl.evaluation.matching.BY_MEANING", -1e6)
    with front(bank, None, tools_of(bank)) as server:
        assert server.reason([chats.user(RIDE)]) == "no_task"
    assert calibrate(model, tokenizer, logs("rides", 6), precision=0.5)["rides"].threshold is None


def test_only_matched_calls_are_taken_over_in_a_bank_that_also_has_pairs():
    pair = {"answered_by": "faq", "completion": "Yes", "routed_prediction": "Yes", "confidence": 1.0}
    rows = [pair, row("rides", RIGHT), row("rides", RIGHT, is_matched=False)]
    found = handover(rows, dict.fromkeys(["faq", "rides"], Calibration(0.5, 0.95)), {"rides"})
    assert (found["due"], found["accepted"], found["local_share"]) == (2, 1, 50)


def test_the_rows_of_one_conversation_are_one_trial(logs):
    cases = cases_of([each | {"task": None, "dialogue_id": "same"} for each in logs("rides", 70)])
    trials = trials_of([row("rides", RIGHT) | case.row for case in cases], "rides", calls_only=True)
    assert len(trials) == 70 and proved_threshold(trials, 0.95, 0.05) is None


def test_train_calibrates_on_the_fair_sample_of_a_record(bank, cli, jsonl):
    lines = [exchange(f"{RIDE} {number}", RIGHT, in_sample=False) for number in range(40)]
    lines += [exchange(RIDE, RIGHT, in_sample=number < 10) for number in range(20)]
    flags = ("--discover-tasks", "--precision", 0.5, "--holdout", 0.99, *BRIEFLY)
    data = jsonl([*lines, *(exchange(f"{RIDE} {number}", RIGHT, in_sample=False) for number in range(40, 400))])
    status, result, _ = cli("train", "--data", data, "--from", bank, *flags)
    assert status == 0 and 4 <= result["calibrations"]["rides"]["answers"] <= 16


def test_rows_that_an_earlier_run_learned_are_no_holdout(bank, cli, jsonl):
    data = jsonl([exchange(f"{RIDE} {number}", RIGHT) for number in range(40)])
    command = ("train", "--data", data, "--from", bank, "--discover-tasks", *BRIEFLY)
    assert cli(*command, "--update")[0] == 0
    status, result, log = cli(*command, "--precision", 0.5)
    assert status == 0 and "'rides' learned held-out rows earlier" in log and "rides" not in result["calibrations"]
    for flags in (("calibrate", "--max-examples", 8), ("evaluate", "--min-score", "exact_calls=1%")):
        status, _, log = cli(flags[0], bank, "--data", data, *flags[1:])
        assert status == 1 and "'rides' was trained on at least 40" in log


def test_a_record_calibrates_the_run_that_holds_out_of_it_and_its_sample_no_later_one(bank, cli, jsonl):
    lines = [exchange(f"{RIDE} {number}", RIGHT, in_sample=number % 2 == 0) for number in range(60)]
    data = jsonl(lines, "traffic/traffic-2026-05-02-0123abcd.jsonl").parent
    flags = ("--discover-tasks", "--update", "--precision", 0.5, *BRIEFLY)
    status, result, _ = cli("train", "--data", data, "--from", bank, *flags)
    assert status == 0 and result["calibrations"]["rides"]["recorded_since"] == "2026-05-02"
    assert "'rides' was trained on at least 30" in cli("calibrate", bank, "--data", data)[2]


def test_a_broken_row_is_not_held_out(bank, cli, logs, jsonl):
    broken = [{"messages": [chats.user(f"Unanswered {number}")]} for number in range(3)]
    data = jsonl([*logs("rides", 40), *broken], "rides.jsonl")
    status, result, _ = cli("train", "--data", data, "--from", bank, "--precision", 0.5, "--holdout", 0.9, *BRIEFLY)
    assert status == 0 and result["calibrations"]["rides"]["threshold"]


@pytest.mark.slow
def test_a_record_corrects_a_task_and_then_proves_nothing_of_it(bank, cli, jsonl):
    data = jsonl([exchange(f"{RIDE} at night", OTHER, is_correction=True), exchange(RIDE, RIGHT)])
    status, result, _ = cli("correct", bank, "--data", data, "--max-damage", 1)
    assert status == 0 and [(each["task"], each["fixed"]) for each in result["tasks"]] == [("rides", 1)]
    assert "'rides' was corrected from" in cli("calibrate", bank, "--data", data)[2]
    later = jsonl([exchange(f"{RIDE} at night", OTHER), exchange("A cab", RIGHT, is_correction=True)], "later.jsonl")
    assert cli("calibrate", bank, "--data", later)[0] == 0


def worse(candidate, baseline):
    return {(each["task"], each["metric"]) for each in compare(candidate, baseline) if each["is_worse"]}


def test_without_labels_a_new_task_hides_no_loss_of_the_requests_that_it_takes():
    baseline = [row("old", RIGHT)] * 20 + [row("old", OTHER)] * 90
    candidate = [row("old", RIGHT)] * 10 + [row("new", OTHER)] * 10 + [row("new", RIGHT)] * 90
    assert worse(candidate, baseline) == {("old", "exact_calls")}


def test_in_a_mixed_file_no_kind_of_example_hides_another():
    def pair(found, **fields):
        return {"task": "a", "completion": "Yes", "routed_prediction": found, **fields}

    call = row("a", RIGHT) | {"task": "a"}
    assert worse([pair("No"), call], [pair("Yes"), call]) == {("a", "exact_match")}
    api = pair("Yes", kind="api", task="b")
    assert ("a", "exact_calls") in worse([api, call | {"routed_prediction": OTHER}], [api, call])


def test_a_loss_that_is_no_number_fails():
    assert faults({"completion_loss": math.nan}, {}, {"completion_loss": 1})


def test_the_gate_fails_a_broken_promise_and_refuses_a_bank_as_its_own_baseline(bank, cli, logs, jsonl, tmp_path):
    saved = open_bank(bank)
    store_calibrations(saved.bank, {"rides": Calibration(0.1, 0.95)})
    save_bank(saved, bank)
    pair = {"prompt": RIDE, "completion": "Done."}
    data = jsonl([pair, *logs("rides", 6), *logs("rides", 6, ("book_ride", {"seats": 3}))], "rides.jsonl")
    flags = ("--min-score", "exact_calls=50", "--output-dir", tmp_path / "out")
    status, result, _ = cli("evaluate", bank, "--data", data, *flags)
    assert (status, result["faults"]) == (1, ["Its thresholds promise a precision of 95, and give 50.0."])
    assert stat.S_IMODE((tmp_path / "out").stat().st_mode) == 0o700
    (tmp_path / "live").symlink_to(bank)
    assert "is the very bank" in cli("evaluate", bank, "--data", data, "--baseline", tmp_path / "live")[2]
