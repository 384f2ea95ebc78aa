import json

import chats
import pytest
import tiny
import torch

from peft_tcl import load_bank, route_by_loss
from peft_tcl.bank import history
from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.moving import copy_tasks, exported
from peft_tcl.bank.tasks import require_bank
from peft_tcl.evaluation import calibrate, calibrations
from peft_tcl.evaluation.validity import lost_share, void_calibrations


@pytest.fixture
def calibrated(bank):
    model, tokenizer = load_bank(bank)
    for task in model.task_names:
        proved = Calibration(0.5, 0.95, answers=100, lost=lost_share(require_bank(model), task), dtype="float32")
        store_calibrations(require_bank(model), {task: proved})
    return model, tokenizer


def test_the_command_stores_thresholds_and_says_what_a_task_lacks(bank, cli, logs, jsonl):
    data = jsonl([*logs("rides", 70), *logs("hotels", 20)])
    versions = cli("tasks", "history", bank)[1]
    status, out, _ = cli("calibrate", bank, "--data", data, as_json=False)
    assert status == 0 and "'hotels' needs examples for about 39 more answers." in out
    assert "at least 95% of a task's accepted answers are right" in out

    model, tokenizer = load_bank(bank)
    found = calibrations(model)
    assert (found["rides"].answers, found["rides"].right, found["rides"].coverage) == (70, 70, 1)
    assert found["hotels"].threshold is None and not found["hotels"].accepts(1.0)
    (out,) = route_by_loss(model, tokenizer, [logs("rides", 1)[0]["messages"][:1]])
    assert out.confidence == pytest.approx(found["rides"].threshold, rel=1e-3)
    assert cli("tasks", "history", bank)[1] == versions
    assert cli("info", bank)[1]["calibrations"]["rides"]["threshold"] == found["rides"].threshold
    handover = cli("evaluate", bank, "--data", data)[1]["handover"]
    assert (handover["due"], handover["accepted"], handover["local_precision"]) == (90, 70, 100)


@pytest.mark.parametrize("logged", [chats.calls(("book_ride", {"seats": 3})), chats.reply("Where to?")])
def test_other_arguments_and_a_call_that_was_not_due_are_wrong(bank, logs, logged):
    wrong = [{"messages": [each["messages"][0], logged]} for each in logs("rides", 20)]
    found = calibrate(*load_bank(bank), [*wrong, *logs("rides", 70)])["rides"]
    assert (found.answers, found.threshold, found.needed) == (90, None, None)


def test_examples_that_were_learned_are_refused(bank, logs):
    learned = [{"messages": json.dumps(each["messages"])} for each in logs("rides", 20, last="B")]
    with pytest.raises(ValueError, match="'rides' was trained on at least 20 of these"):
        calibrate(*load_bank(bank), learned)


def test_learned_calls_are_found_in_logs_that_are_cut_into_other_rows(bank, tmp_path):
    model, tokenizer = load_bank(bank)
    own = [[chats.user(f"Rain on day {day}?"), chats.calls(("rain", {})), chats.result(1)] for day in range(20)]
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=1)
    trainer.train_task("weather", chats.logs(*own))
    whole = [{"messages": [*each, chats.user("A cab"), chats.calls(("book_ride", {}), first=1)]} for each in own]
    with pytest.raises(ValueError, match="'weather' was trained on at least 20"):
        calibrate(model, tokenizer, whole)


def test_a_month_without_a_task_s_requests_keeps_its_threshold_unless_they_contradict_it(calibrated, logs):
    assert calibrate(*calibrated, logs("hotels", 3))["rides"].threshold == 0.5
    assert calibrate(*calibrated, logs("rides", 9, ("book_ride", {"seats": 3})))["rides"].threshold is None
    assert calibrate(*calibrated, logs("rides", 3), precision=0.99)["hotels"].threshold is None


def test_a_change_voids_a_threshold_and_a_rollback_brings_it_back(calibrated, logs, tmp_path):
    model, tokenizer = calibrated
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=1)
    trainer.train_task("rides", chats.logs(logs("rides", 1)[0]["messages"]), update=True)
    assert void_calibrations(model) == {"rides": "the task has changed"}
    assert list(calibrations(model)) == ["hotels"]
    model.rollback_task("rides")
    model.rename_task("hotels", "stays")
    assert list(calibrations(model)) == ["rides", "stays"]


def test_a_new_task_voids_only_the_thresholds_of_those_whose_requests_it_takes(calibrated):
    bank = require_bank(calibrated[0])
    twin = exported(bank, ["rides"], False).bank
    history.rename(twin, "rides", "cabs")
    twin.record("cabs", {"examples": 1})
    copy_tasks(bank, twin, None, False)
    void = void_calibrations(calibrated[0])
    assert "'cabs' is new or changed, and takes about" in void["rides"]
    assert "hotels" not in void and "cabs" not in calibrations(calibrated[0])


def test_another_dtype_router_or_a_deleted_task_voids_them(calibrated, bank):
    model, _ = calibrated
    model.save_pretrained(bank)
    assert len(calibrations(load_bank(bank)[0])) == 2
    assert "float32" in void_calibrations(load_bank(bank, dtype=torch.bfloat16)[0])["rides"]
    assert "encoder" in void_calibrations(load_bank(bank, router_encoder=None)[0])["rides"]
    model.delete_task("hotels")
    assert "is gone" in void_calibrations(model)["rides"]
    assert "hotels" not in json.dumps(require_bank(model).task_info("rides"))


@pytest.mark.parametrize("flags", [["--precision", "1"], ["--precision", "0.095"], ["--risk", "0.95"]])
def test_targets_that_cannot_be_meant_are_refused(bank, cli, flags):
    status, _, log = cli("calibrate", bank, "--data", "missing.jsonl", *flags)
    assert status == 1 and "must be" in log


@pytest.mark.parametrize("flags", [[], ["--discover-tasks"]])
def test_train_holds_conversations_out_and_calibrates_on_them(bank, cli, logs, jsonl, flags):
    data = jsonl(logs("rides", 60), "rides.jsonl")
    recipe = ("--max-steps", 1, "--learning-rate", 1e-6, "--precision", 0.6, "--no-check")
    status, result, _ = cli("train", "--data", data, "--from", bank, "--update", *recipe, *flags)
    held_out = result["calibrations"]["rides"]["answers"]
    assert status == 0 and 6 <= held_out <= 20 and result["trained"]["rides"]["examples"] == 60 - held_out
    assert calibrations(load_bank(bank)[0])["rides"].accepted == held_out
    if not flags:
        assert f"was trained on at least {60 - held_out}" in cli("calibrate", bank, "--data", data)[2]
    log = cli("train", "--data", data, "--from", bank, "--update", "--max-steps", 1, "--no-check")[2]
    assert "The threshold of 'rides' no longer holds: the task has changed" in log
