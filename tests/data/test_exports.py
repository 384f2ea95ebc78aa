"""Logs as tools export them: newest first, nested in folders, and with edited turns."""

import json
import zipfile
from datetime import UTC, datetime

import pytest
from chats import calls, reply, result, user
from traffic import tool

from peft_tcl.chat.lookup import seconds
from peft_tcl.chat.notes import Notes
from peft_tcl.data import read_examples
from peft_tcl.training.conversations import requests_of, survey
from peft_tcl.training.pseudonymising import pseudonymised
from peft_tcl.training.screening.screen import screen

START = 1_750_000_000
PHONE = "415-555-0134"


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def exchange(messages, tools=(), **response):
    choices = [{"message": messages[-1], "finish_reason": "stop"}]
    return {"request": {"messages": messages[:-1], "tools": tools}, "response": {"choices": choices, **response}}


def iso(time):
    return datetime.fromtimestamp(time, UTC).isoformat()


def langfuse(row, time):
    ids = {"id": f"o{time}", "trace_id": f"t{time}", "type": "GENERATION", "start_time": iso(time)}
    return ids | {"input": row["request"], "output": row["response"]}


def langsmith(row, time):
    ids = {"id": f"r{time}", "run_type": "llm", "start_time": iso(time)}
    return ids | {"inputs": row["request"], "outputs": row["response"]}


def litellm(row, time):
    return {"call_type": "completion", "startTime": time, "messages": row["request"], "response": row["response"]}


def opentelemetry(row, time):
    attributes = {"openinference.span.kind": "LLM", "input.value": row["request"], "output.value": row["response"]}
    return {"traceId": f"t{time}", "spanId": "s", "startTimeUnixNano": str(time * 10**9), "attributes": attributes}


def own_log(row, time):
    return row | {"response": row["response"] | {"created": time}}


def rides(logged, count=8):
    """Oldest first. The tool is `book_cab`, and from halfway on `order_cab`."""
    rows = []
    for number in range(count):
        name = "book_cab" if number < count / 2 else "order_cab"
        messages = [user(f"A cab to gate {number}"), calls((name, {"to": f"gate {number}"}))]
        rows.append(logged(exchange(messages, [tool(name, "Get a cab to a place", "to")]), START + number))
    return rows


@pytest.mark.parametrize("logged", [langfuse, langsmith, litellm, opentelemetry, own_log])
def test_the_newest_name_of_a_tool_is_kept_in_any_order_of_rows_and_files(logged, tmp_path):
    rows = rides(logged)[::-1]
    write(tmp_path / "rides" / "page1.jsonl", rows[:4])
    write(tmp_path / "rides" / "page2.jsonl", rows[4:])
    assert screen(read_examples(tmp_path), "Logs", None).renames.names == {"book_cab": "order_cab"}


def test_times_do_not_change_the_order_of_tasks(tmp_path):
    for name, time in (("a", START + 9), ("b", START)):
        write(tmp_path / f"{name}.jsonl", [own_log(exchange([user(name), reply("Yes")]), time)])
    assert read_examples(tmp_path)["task"][:] == ["a", "b"]


def test_a_time_is_read_in_any_unit_and_zone():
    times = [START, START * 1000, str(START * 10**9), "2025-06-15 15:06:40.000000", "2025-06-15T17:06:40+02:00"]
    assert {seconds(time) for time in times} == {START}
    assert {seconds(time) for time in (None, "", "soon", float("nan"), "inf", -1, {}, 10**400)} == {0}


def test_an_export_to_blob_storage_is_one_task(tmp_path, caplog):
    project = tmp_path / "rides"
    rows = rides(langfuse, 12)
    write(project / "observations_v2" / "2025-06-15T15-00-00.jsonl", rows)
    write(project / "observations_v2" / "2025-06-15T16-00-00.jsonl", [])
    image = user([{"type": "image_url", "image_url": {"url": "a.png"}}])
    write(project / "observations_v2" / "2025-06-15T17-00-00.jsonl", [langfuse(exchange([image, reply("A cat")]), 1)])
    score = {"id": "s", "trace_id": "t", "observation_id": None, "value": 1, "source": "API", "data_type": "NUMERIC"}
    write(project / "scores" / "2025-06-15T15-00-00.jsonl", [score])
    manifest = {"version": 1, "projectId": "p", "exportSource": "EVENTS", "files": [{"table": "scores"}]}
    write(project / "manifests" / "2025-06-15T15-00-00.json", [manifest])
    assert read_examples(tmp_path, skip_broken=True)["task"][:] == ["rides"] * 12
    assert len(caplog.messages) == 2 and "Skipped 1 row" in caplog.text and "scores and manifests" in caplog.text
    assert read_examples(project, skip_broken=True)["task"][:] == ["observations_v2"] * 12
    write(project / "observations_v2" / "2025-06-15T18-00-00.jsonl", [langfuse(exchange([image, reply("A dog")]), 2)])
    with pytest.raises(ValueError, match="2 of 14 rows cannot be used"):
        read_examples(tmp_path, skip_broken=True)


def test_subfolders_beside_data_files_are_named_and_not_read(tmp_path, caplog):
    write(tmp_path / "rides.jsonl", rides(own_log))
    write(tmp_path / "old" / "rides.jsonl", rides(own_log))
    assert len(read_examples(tmp_path)) == 8
    assert "its subfolders are not read: old." in caplog.text


def test_folders_of_splits_are_not_read_as_one(tmp_path):
    with zipfile.ZipFile(tmp_path / "logs.zip", "w") as archive:
        for split in ("train", "test"):
            archive.write(write(tmp_path / "logs" / split / "rides.jsonl", rides(own_log)), f"{split}/rides.jsonl")
    for source in ("logs", "logs.zip"):
        with pytest.raises(ValueError, match="named after the splits"):
            read_examples(tmp_path / source)


def edits(count):
    opening = [user(f"I am Zed, on {PHONE}"), reply("Where to?")]
    found = calls(("book", {"rider": "Zed Zeal"}))
    return [exchange(opening), *(exchange([*opening, user(f"To gate {gate}."), found]) for gate in range(count))]


def test_one_customer_who_edits_a_turn_is_not_several(tmp_path):
    failed = [user("Hi"), calls(("book", {})), result({"error": "no rider"}), reply("Sorry")]
    dataset = read_examples(write(tmp_path / "rides.jsonl", [*edits(6), exchange(failed)]))
    assert len(dataset) == 7 and len(set(dataset["dialogue_id"][:6])) == 1 and not dataset["dialogue_id"][6]
    screened = screen(dataset, "Logs", None).applied_to(dataset, "Logs", Notes())
    assert PHONE not in str(pseudonymised(screened, "Logs", Notes()).to_list())
    assert sum("Zed" in " ".join(turns) for turns in requests_of(screened)) == 1


def test_many_who_continue_an_opening_that_is_logged_once_are_several(tmp_path):
    assert "dialogue_id" not in read_examples(write(tmp_path / "rides.jsonl", edits(30))).column_names


@pytest.mark.parametrize(("first", "needed"), [(0, None), (1, ["Zed Zeal"])])
def test_a_value_that_only_one_customers_edits_need_is_not_stored(first, needed, tmp_path):
    """Without the first request, nothing says that they are one customer's."""
    others = [exchange([user(f"For Al, {number}."), calls(("book", {"rider": "Al"}))]) for number in range(40)]
    dataset = read_examples(write(tmp_path / "rides.jsonl", [*edits(6)[first:], *others]))
    assert survey(dataset, "Logs", None, Notes()).called["book"].get("rider") == needed


def test_a_failed_call_is_seen_where_its_conversation_ends_with_the_error(tmp_path):
    asked = [user("A cab"), calls(("book", {}))]
    broken = {"request": {"messages": [*asked, result({"error": "no place"})]}, "response": {"error": "overloaded"}}
    dataset = read_examples(write(tmp_path / "rides.jsonl", [exchange(asked), broken]))
    assert [finding.kind for finding in screen(dataset, "Logs", None).findings] == ["failed"]
