"""What ends the suspension of a task that has failed its audits."""

import json
import shutil
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta

import pytest
from clients import RIDE

from peft_tcl.bank.calibration import Calibration, stored_calibrations
from peft_tcl.bank.loading import open_bank
from peft_tcl.cli import main
from peft_tcl.data.server_record import file_name
from peft_tcl.serving.audit import Audits

FIRST = Calibration(0.5, 0.95, version="0123456789ab", recorded_since="2020-01-01")


def day(offset):
    return str(datetime.now(UTC).date() + timedelta(offset))


@pytest.mark.parametrize("is_recorded", [True, False])
def test_only_later_traffic_or_another_version_lifts_a_suspension(is_recorded, tmp_path):
    audits = Audits(tmp_path if is_recorded else None)
    today = day(0)
    for number in range(5):  # as if it were calibrated between any two audits
        audits.add("rides", replace(FIRST, date=str(number)), agrees=False)
    audits = Audits(tmp_path) if is_recorded else audits
    for change in ({}, {"precision": 0.5}, {"threshold": 0.99}, {"recorded_since": ""}, {"recorded_since": today}):
        assert audits.is_suspended("renamed", replace(FIRST, date="later", **change))
    assert not audits.is_suspended("rides", replace(FIRST, recorded_since=day(1)))
    assert not audits.is_suspended("rides", replace(FIRST, version="ba9876543210"))
    assert audits.is_suspended("rides", FIRST)


def test_a_task_that_is_back_starts_clean_and_can_fail_again(tmp_path, caplog):
    file = tmp_path / ".audits" / FIRST.version
    file.parent.mkdir()
    file.write_text(f"{day(-9)} 0.95 -\n" * 20 + "damaged\n")
    audits = Audits(tmp_path)
    back = replace(FIRST, recorded_since=day(-8))
    audits.add("rides", back, agrees=False)
    assert not audits.is_suspended("rides", back)
    assert audits.is_suspended("rides", FIRST) and f"days after {day(-9)}" in caplog.text
    for _ in range(4):
        audits.add("rides", back, agrees=False)
    assert audits.is_suspended("rides", back)


def test_calibrating_notes_the_first_day_of_a_record(bank, tmp_path):
    own = shutil.copytree(bank, tmp_path / "bank")
    call = {"id": "c1", "type": "function", "function": {"name": "book_ride", "arguments": "{}"}}
    choice = {"finish_reason": "tool_calls", "message": {"role": "assistant", "content": None, "tool_calls": [call]}}
    (tmp_path / "days").mkdir()

    def since_with(name):
        request = {"messages": [{"role": "system", "content": name}, RIDE[0]]}
        line = {"peft_tcl_record": 1, "in_sample": True, "request": request, "response": {"choices": [choice]}}
        (tmp_path / "days" / name).write_text(json.dumps(line) + "\n")
        assert main(["calibrate", str(own), "--data", str(tmp_path / "days")]) == 0
        return stored_calibrations(open_bank(own).bank)["rides"].recorded_since

    assert since_with(file_name(date(2026, 5, 9), "0" * 8)) == "2026-05-09"
    assert since_with(file_name(date(2026, 5, 2), "0" * 8)) == "2026-05-02"
    assert since_with("undated.jsonl") == ""
