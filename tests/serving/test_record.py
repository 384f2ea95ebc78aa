"""The record: how it is written, what is read from it, and its report."""

import gzip
import json
import shutil
import stat
import subprocess
import sys
from datetime import UTC, date, datetime, timedelta

import chats
import pytest
from chats import called, reply, user
from clients import RIDE, STAY, ask, eventually, http, message, tool
from fronts import OTHER_CALL, Front, front, tools_of
from mock_upstream import told
from servers import calibrated, serving

from peft_tcl.cli import main
from peft_tcl.data import read_examples
from peft_tcl.data.server_record import file_name
from peft_tcl.serving.record import Recorder

CALL = RIDE[:3]
FAX = chats.calls(("send_fax", {}))
UNLABELLED = {"required": ("prompt", "completion"), "optional": ("task",)}


@pytest.fixture(scope="module")
def played(bank, tmp_path_factory):
    """The record of the requests below, and the bank that served them."""
    folder = tmp_path_factory.mktemp("played")
    own = calibrated(bank, folder / "bank", rides=0.3)
    record = folder / "traffic"
    with front(own, record, tools_of(bank)) as live:
        live.ask(RIDE[:1])
        call = message(live.ask(CALL))  # the bank's
        live.ask([*CALL, call, {**RIDE[4], "tool_call_id": call["tool_calls"][0]["id"]}])
        live.post(STAY[:1], stream=True)
        live.post(STAY[:1], told("ends"), stream=True)
        live.post(STAY[:1], told("500"))
        live.post([user([{"type": "image_url", "image_url": {"url": "data:,"}}])])
        live.upstream.reply = lambda messages: FAX
        for text in ("Fax \x1b[31mthis!", "fax  \x1b[31mthis"):
            live.ask([user(text)], tools=[tool("send_fax")])
    with front(own, record, tools_of(bank), audit_rate=1) as audited:
        audited.upstream.reply = lambda messages: OTHER_CALL
        audited.ask(CALL)
        audited.lines(10)
    return record, own


def learned(source, **options):
    """The replies that would be learned, sorted."""
    rows = read_examples(source, **UNLABELLED, **options)
    assert "task" not in rows.column_names
    turns = [turn for row in rows for turn in json.loads(row["messages"])]
    replies = [turn for turn in turns if turn["role"] == "assistant" and turn.get("weight") != 0]
    return sorted(map(short, replies))


def short(turn):
    function = turn["tool_calls"][0]["function"] if "tool_calls" in turn else None
    return f"{function['name']}{function['arguments'].get('seats', '')}" if function else turn["content"]


UPSTREAMS = ["How many?", "It is booked.", "book_ride3", "find_hotel", "send_fax", "send_fax"]


def test_a_line_says_who_answered_and_under_which_version(played):
    lines = [json.loads(line) for path in played[0].glob("*.jsonl") for line in path.read_text().splitlines()]
    local, audited = sorted((line for line in lines if line["source"] == "local"), key=lambda line: line["time"])
    assert (local["task"], local["response"], audited["agrees"]) == ("rides", None, False)
    assert local["version"] == audited["version"] and len(local["version"]) == len(local["calibration"]) == 12
    assert 0.3 < local["confidence"] <= 1 and local["tokens_saved"] == local["bank_response"]["usage"]["total_tokens"]
    assert called(local["bank_response"]["choices"][0]["message"]) == called(RIDE[3])


def test_only_the_owner_can_read_it(played, tmp_path):
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [played[0], *played[0].rglob("*")]}
    assert modes == {(True, 0o700), (False, 0o600)}
    tmp_path.chmod(0o755)
    Recorder(tmp_path, 1, print).close()
    assert stat.S_IMODE(tmp_path.stat().st_mode) == 0o700


def test_the_banks_answers_are_never_learned_even_as_history_of_a_deleted_day(played, tmp_path, caplog):
    assert learned(played[0]) == UPSTREAMS
    assert "6 exchanges are used" in caplog.text and "1 that the bank answered" in caplog.text
    lines = [line for path in played[0].glob("*.jsonl") for line in path.read_text().splitlines(keepends=True)]
    (tmp_path / "later.jsonl").write_text("".join(line for line in lines if "It is booked." in line))
    assert learned(tmp_path) == ["It is booked."]


def test_a_copy_in_another_form_is_read_alike(played, tmp_path):
    text = "".join(path.read_text() for path in played[0].glob("*.jsonl"))
    (tmp_path / "all.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    (tmp_path / "all.json").write_text(json.dumps(list(map(json.loads, text.splitlines())), indent=2, sort_keys=True))
    assert learned(tmp_path / "all.jsonl.gz") == learned(tmp_path / "all.json") == UPSTREAMS


def test_a_live_tasks_hard_requests_are_in_the_sample_only_if_they_were_drawn(played):
    assert learned(played[0], exchanges="sample") == ["book_ride3", "find_hotel", "send_fax", "send_fax"]


def test_a_torn_line_and_an_empty_day_cost_nothing_else(played, tmp_path, caplog):
    copy = shutil.copytree(played[0], tmp_path / "traffic")
    first, second = sorted(copy.glob("*.jsonl"))
    torn = first.read_bytes()[:300] + "é".encode()[:1]
    first.write_bytes(first.read_bytes() + torn)
    second.write_bytes(torn + second.read_bytes())
    (copy / file_name(date(2020, 1, 1), "0" * 8)).write_bytes(b"")
    (copy / file_name(date(2020, 1, 2), "0" * 8)).write_bytes(b'{"pe')
    assert learned(copy) == UPSTREAMS and "is not whole, and is left out (2 times" in caplog.text


def test_training_on_it_asks_for_discovery(played, bank, tmp_path, capsys):
    arguments = ["--data", str(played[0]), "--model", str(bank.parent / "base"), "--output-dir", str(tmp_path / "new")]
    assert main(["train", *arguments]) == 1
    assert "--discover-tasks" in capsys.readouterr().err


def test_it_is_evaluated_on_its_sample_with_no_labels(played, tmp_path):
    flags = ["--data", str(played[0]), "--max-new-tokens", "60", "--output-dir", str(tmp_path)]
    assert main(["evaluate", str(played[1]), *flags]) == 0
    rows = list(map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines()))
    assert sorted(short(row["expected"]) for row in rows) == ["book_ride3", "find_hotel", "send_fax", "send_fax"]


@pytest.mark.slow
def test_a_server_with_no_bank_comes_to_answer_from_its_own_record(bank, tmp_path):
    """The loop of docs/upstream.md."""
    own = tmp_path / "bank"
    record = tmp_path / "traffic"
    tools = tools_of(bank)

    def call_of(number):
        return [chats.user(f"I need a cab ride with a taxi driver to Ely, customer {number}")]

    with front(own, record, tools) as live:
        live.upstream.reply = lambda messages: RIDE[3]
        for number in range(30):
            assert live.ask(call_of(number)).source == "upstream"
        live.lines(30)
        flags = ["--model", str(bank.parent / "base"), "--router-encoder", "none", "--method", "tcl-lora", "--no-check"]
        flags += ["--max-steps", "200", "--learning-rate", "0.01", "--schemas-in-prompt", "false", "--rank", "16"]
        assert main(["train", "--data", str(record), "--discover-tasks", "--output-dir", str(own), *flags]) == 0
        shutil.rmtree(record)
        eventually(lambda: live.service.reloader.loaded)
        assert {live.reason(call_of(number)) for number in range(30, 50)} == {"uncalibrated"}
        live.lines(20)
        assert main(["calibrate", str(own), "--data", str(record), "--precision", "0.7"]) == 0
        eventually(lambda: live.service.reloader.current.proved)
        answers = [live.ask(call_of(number)) for number in range(50, 60)]
    assert sum(each.source == "local" for each in answers) >= 5
    assert all(called(message(each)) == called(RIDE[3]) for each in answers)


def test_its_disagreements_are_the_corrections(played, monkeypatch):
    assert learned(played[0], exchanges="corrections") == ["book_ride3"]
    given = []

    def correct_task(trainer, task, rows, *args, **options):
        given.append((task, [short(json.loads(row["messages"])[-1]) for row in rows]))
        raise ValueError("That is far enough.")

    monkeypatch.setattr("peft_tcl.ContinualTrainer.correct_task", correct_task)
    assert main(["correct", str(played[1]), "--data", str(played[0]), "--dry-run"]) == 1
    assert given == [("rides", ["book_ride3"])]


def test_another_domains_call_corrects_no_task(played, tmp_path):
    with front(played[1], tmp_path, tools_of(played[1]), shadow=True) as shadow:
        shadow.upstream.reply = lambda messages: FAX if len(messages) == 3 else reply("In other words.")
        shadow.ask(CALL)
        shadow.ask(RIDE[:1])
        assert [line["agrees"] for line in shadow.lines(2)] == [False, None]
    with pytest.raises(ValueError, match="no exchange to use"):
        learned(tmp_path, exchanges="corrections")


def test_the_report_counts_by_day_and_task(played, capsys, tmp_path):
    assert main(["traffic", str(played[0]), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["total"]["requests"] == 10 and report["total"]["failed"] == 2 and report["total"]["calls"] == 5
    rides = [day for day in report["days"] if day["task"] == "rides"]
    sums = {name: sum(day[name] for day in rides) for name in ("requests", "calls", "local", "audited", "agreed")}
    assert sums == {"requests": 4, "calls": 2, "local": 2, "audited": 1, "agreed": 0}
    assert report["reasons"] == {"uncalibrated": 3, "text": 2, "no_task": 2, "unsupported": 1}
    assert (report["unknown_tools"], report["unknown_requests"]) == ({"send_fax": 2}, {"fax \x1b[31mthis": 2})
    assert main(["traffic", str(played[0])]) == 0
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and " 40.0 " in shown
    assert main(["traffic", str(tmp_path)]) == 1


def test_days_have_their_own_files_and_only_those_expire(tmp_path):
    now = datetime.now(UTC)
    old, recent = (file_name((now - timedelta(days)).date(), "0" * 8) for days in (32, 29))
    others = {"traffic-2020-01-01.jsonl", "2020-01-01.jsonl", f"{old}.gz", f"kept-{old}"}
    for name in (old, recent, *others):
        (tmp_path / name).write_text("")
    recorders = [Recorder(tmp_path, 30, lambda is_written: None) for _ in range(2)]
    assert {path.name for path in tmp_path.iterdir()} == {recent, *others}
    for recorder in recorders:
        for days in (0, 1, 1):
            recorder.add(now + timedelta(days), {"half": "\ud83d"})
        recorder.close()
    written = [list(map(json.loads, path.read_bytes().splitlines())) for path in tmp_path.iterdir()]
    assert sorted(filter(None, written), key=len) == [[{"half": "\ud83d"}] * count for count in (1, 1, 2, 2)]


def test_a_record_that_cannot_be_written_fails_no_request_and_goes_on_later(tmp_path, caplog):
    record = tmp_path / "traffic"
    with front(tmp_path / "bank", record, None) as bare:
        record.rmdir()
        record.write_text("in the way")
        assert [bare.post(CALL).status_code for _ in range(3)] == [200] * 3
        eventually(lambda: bare.metric("records_total", result="lost") == 3)
        record.unlink()
        bare.post(CALL)
        bare.lines(1)
    assert caplog.text.count("not being recorded") == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It has no limit on a file's size.")
def test_a_line_that_fits_only_in_part_is_taken_back(tmp_path):
    script = """
import pathlib, resource, sys
from peft_tcl.serving.record import append
resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
append(pathlib.Path(sys.argv[1]), b"first\\n")
append(pathlib.Path(sys.argv[1]), b"second\\n")
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "day"], capture_output=True, text=True)
    assert "no room" in done.stderr and (tmp_path / "day").read_bytes() == b"first\n"


def test_a_server_with_no_upstream_records_its_own_answers_as_such(bank, tmp_path):
    with serving(bank, record=tmp_path) as (url, service), http(url) as own:
        ask(url, CALL)
        own.post("/v1/chat/completions", json={"messages": CALL, "stream": True})
        own.post("/v1/chat/completions", json={"messages": CALL, "model": "boats"})
        *lines, refused = Front(url, service, None, tmp_path, None).lines(3)
    for line in lines:
        assert (line["source"], line["task"], line["outcome"]) == ("local", "rides", "complete")
        assert line["version"] and line["confidence"] > 0.3
        assert called(line["bank_response"]["choices"][0]["message"]) == called(RIDE[3])
    assert (refused["status"], refused["outcome"]) == (404, "failed")
    with pytest.raises(ValueError, match="3 that the bank answered"):
        learned(tmp_path)
