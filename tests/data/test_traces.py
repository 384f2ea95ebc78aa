"""One conversation, as each provider, framework and tracing tool writes it, is read as the same conversation."""

import copy
import csv
import io
import json
import os
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from trace_logs import (
    ANSWER,
    ARGUMENTS,
    ASK,
    CALL,
    CHAT,
    CUT,
    EXPECTED,
    FUNCTION,
    ITEMS,
    LAYOUTS,
    PARTS,
    RESULT,
    SCHEMA,
    SPELLED,
    SYSTEM,
    TOOL,
    anthropic,
    chat,
    gemini,
    langsmith,
    lines,
    observations,
    openai_batch,
    otlp,
    request_log,
    responses,
    typed,
    vercel,
)

from peft_tcl.chat.responses import chat_request
from peft_tcl.cli import main
from peft_tcl.data import read_examples


def summary(row):
    """Each turn's role and its calls or text. A turn that is not learned has a third item."""
    turns = []
    for turn in json.loads(row["messages"]):
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in turn.get("tool_calls", ())]
        turns.append((turn["role"], calls or turn["content"], *(["muted"] if "weight" in turn else [])))
    return turns


def check(rows, expected=EXPECTED):
    assert [summary(row) for row in rows] == [expected]
    assert json.loads(rows[0]["tools"]) == [TOOL]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_dialect_in_every_layout(read, layout, caplog):
    for dialect in CUT:
        rows = read("rides.jsonl", lines(layout(dialect())))
        check(rows)
        assert rows[0]["task"] == "rides"
    assert caplog.messages == []


@pytest.mark.parametrize("dialect", CUT)
def test_a_reply_that_is_cut_short_is_not_learned(read, dialect, caplog):
    check(read("a.jsonl", lines(observations(dialect(CUT[dialect])))), [*EXPECTED[:4], ("assistant", ANSWER, "muted")])
    [message] = caplog.messages
    assert "cut short" in message


def flat(value, prefix):
    if not isinstance(value, dict | list):
        return {} if value is None else {prefix: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in flat(item, f"{prefix}.{key}").items()}


def numbered(end):
    turns = [
        {**turn, "tool_calls": [{"id": "c1", **CALL["function"]}]} if "tool_calls" in turn else turn for turn in CHAT
    ]
    tools = {"llm.request.functions.0.name": "book", "llm.request.functions.0.parameters": json.dumps(SCHEMA)}
    return flat(turns[:end], "gen_ai.prompt") | flat([turns[end]], "gen_ai.completion") | tools


def newer(end):
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": json.dumps(PARTS[0]["parts"]),
        "gen_ai.input.messages": PARTS[1:end],
        "gen_ai.output.messages": json.dumps([PARTS[end]]),
        "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
    }


def arize(end):
    call = {"tool_call": {"id": "c1", "function": CALL["function"]}}
    turns = [{"message": {**turn, "tool_calls": [call]} if "tool_calls" in turn else turn} for turn in CHAT]
    turns[1] = {"message": {"role": "user", "contents": [{"message_content": {"type": "text", "text": ASK}}]}}
    printed = {"input.value": json.dumps({"messages": ["Message(role='user')"]}), "output.value": "Reply()"}
    tools = {"llm.tools.0.tool.json_schema": json.dumps(TOOL)}
    return flat(turns[:end], "llm.input_messages") | flat([turns[end]], "llm.output_messages") | printed | tools


def ai_sdk(end):
    request, _ = vercel()[end == 4]
    calls = {"ai.response.toolCalls": json.dumps([{"toolCallId": "c1", "toolName": "book", "args": SPELLED}])}
    reply = {"ai.response.text": ANSWER} if end == 4 else calls
    return {"ai.prompt.messages": json.dumps(request["messages"]), "ai.prompt.tools": request["tools"], **reply}


def events(end):
    bodies = [{"id": "c1", "content": RESULT} if turn["role"] == "tool" else turn for turn in CHAT]
    asked = [(f"gen_ai.{turn['role']}.message", body) for turn, body in zip(CHAT[:end], bodies, strict=False)]
    return [*asked, ("gen_ai.choice", {"index": 0, "finish_reason": "stop", "message": CHAT[end]})]


def logfire(end):
    tools = json.dumps({"function_tools": [{"name": "book", "parameters_json_schema": SCHEMA}]})
    listed = [{**body, "event.name": name} for name, body in events(end)]
    return {"events": json.dumps(listed), "model_request_parameters": tools}


CONVENTIONS = [numbered, newer, arize, ai_sdk, logfire]


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_the_attributes_of_spans_wherever_they_are_exported(read, convention, caplog):
    both = [convention(2), convention(4)]
    console = [
        {"context": {"trace_id": "t", "span_id": n}, "start_time": n, "attributes": a} for n, a in enumerate(both)
    ]
    tags = [[{"key": key, "type": "string", "value": value} for key, value in each.items()] for each in both]
    jaeger = [{"traceID": "t", "spanID": f"s{n}", "startTime": n, "tags": each} for n, each in enumerate(tags)]
    langfuse = [{"id": n, "type": "GENERATION", "metadata": {"attributes": each}} for n, each in enumerate(both)]
    check(read("a.json", json.dumps(otlp(*both), indent=1)))
    check(read("a.json", "\n".join(json.dumps(span, indent=4) for span in console)))
    check(read("a.json", json.dumps({"data": [{"traceID": "t", "spans": jaeger}], "total": 0})))
    check(read("a.json", json.dumps({"id": "t", "input": ASK, "output": ANSWER, "observations": langfuse})))
    assert caplog.messages == []


def test_log_records_are_joined_to_their_spans_across_files(tmp_path):
    records = [
        {"traceId": "t", "spanId": f"s{n}", "eventName": name, "body": typed(body)}
        for n, end in enumerate((2, 4))
        for name, body in events(end)
    ]
    span = {"gen_ai.operation.name": "chat", "gen_ai.tool.definitions": json.dumps([TOOL])}
    (tmp_path / "logs.json").write_text(json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": records}]}]}))
    (tmp_path / "spans.json").write_text(json.dumps(otlp(span, span)))
    check(read_examples(tmp_path).to_list())


def test_a_request_that_two_tracers_record_is_learned_once_and_a_tools_own_request_is_kept(read):
    rows = [{**row, "traceId": "t"} for row in observations(chat())]
    outer = [{**row, "id": f"outer {row['id']}", "traceId": "t"} for row in observations(gemini())]
    inner = [{**row, "parentObservationId": f"outer {row['id']}"} for row in rows]
    check(read("a.jsonl", lines([*outer, *inner])))
    tool = {**rows[0], "id": "tool", "type": "TOOL", "parentObservationId": "o0", "input": SPELLED, "output": RESULT}
    own = {**rows[0], "id": "own", "parentObservationId": "tool", "input": "The fare?", "output": "9"}
    assert list(map(summary, read("a.jsonl", lines([*rows, tool, own])))) == [
        EXPECTED,
        [("user", "The fare?"), ("assistant", "9")],
    ]


@pytest.mark.parametrize("link", ["previous_response_id", "conversation"])
@pytest.mark.parametrize("layout", [request_log, observations])
def test_a_history_that_the_provider_kept_is_put_back(read, layout, link, caplog):
    (first, called), (second, answered) = responses()
    first |= {"conversation": "r1"} if link == "conversation" else {}
    second |= {"input": ITEMS[2:3], link: "r1"}
    pairs = [(second, answered | {"id": "r2", "created_at": 2}), (first, called | {"id": "r1", "created_at": 1})]
    logged = pairs[::-1] if layout is observations else pairs  # Either way, the newest comes first.
    check(read("a.jsonl", lines(layout(logged))))
    pairs[0][0]["previous_response_id"] = "gone"
    check(read("a.jsonl", lines(layout(logged))), EXPECTED[:3])
    assert "continues a response that is not found in the log" in caplog.text


def test_a_result_finds_its_call_in_another_trace_unless_two_calls_have_its_id(read, caplog):
    first, (second, answered) = responses()
    pairs = [first, (second | {"input": ITEMS[2:3]}, answered)]
    check(read("a.jsonl", lines(observations(pairs))))
    other = (first[0] | {"input": "A cab to Diss"}, first[1])
    assert [len(summary(row)) for row in read("a.jsonl", lines(observations([*pairs, other])))] == [3, 3]
    assert "continues a response that is not found in the log" in caplog.text


def test_langfuses_table_export_has_json_in_every_cell(read):
    rows = [{**row, "name": "rides", "model": "m", "sessionId": ""} for row in observations(chat())]
    rows.append({**rows[0], "id": "e", "model": "text-embedding-3-small", "input": "a", "output": {"count": 1}})
    text = io.StringIO()
    csv.writer(text).writerows([rows[0], *(map(json.dumps, row.values()) for row in rows)])
    found = read("a.csv", text.getvalue(), columns={"task": "name"})
    check(found)
    assert found[0]["task"] == "rides"


def test_a_stored_response_with_its_input_beside_it(read):
    check(read("a.jsonl", lines(response | request for request, response in responses())))


def test_litellms_standard_payload(read, caplog):
    rows = [
        {"id": "x", "call_type": "acompletion", "messages": request["messages"], "response": response}
        | {"model_parameters": {"tools": request["tools"]}, "status": "success", "error_str": None}
        for request, response in chat()
    ]
    failed = rows[1] | {"status": "failure", "response": {}, "error_str": "timeout"}
    hidden = rows[0] | {"messages": [{"role": "user", "content": "redacted-by-litellm"}]}
    embedding = rows[0] | {"call_type": "aembedding", "messages": "text", "response": {"data": []}}
    check(read("a.jsonl", lines([rows[0], failed, hidden, embedding, rows[1], failed])))
    assert [message[:28] for message in caplog.messages] == [
        "a request that failed, or wh",
        "a generation whose messages ",
        "a record of the 'call_type' ",
    ]


def test_langfuses_csv_and_parquet_exports(read, tmp_path):
    long = {"role": "system", "content": "x" * 140_000}
    rows = [
        {"id": n, "trace_id": "t", "type": "GENERATION", "start_time": n, "name": "rides"}
        | {"input": json.dumps([long, *CHAT[1:end]]), "output": ANSWER if end == 4 else json.dumps(CHAT[end])}
        | {"tool_definitions": json.dumps({"book": json.dumps({"parameters": json.dumps(SCHEMA)})})}
        for n, end in enumerate((2, 4))
    ]
    expected = [("system", long["content"]), *EXPECTED[1:]]
    text = io.StringIO()
    csv.writer(text, delimiter=";").writerows([rows[0], *(row.values() for row in rows)])
    found = read("a.csv", text.getvalue(), columns={"task": "name"})
    check(found, expected)
    assert found[0]["task"] == "rides" and csv.field_size_limit() == 131_072
    maps = pa.array([json.loads(row.pop("tool_definitions")) for row in rows], pa.map_(pa.string(), pa.string()))
    pq.write_table(pa.Table.from_pylist(rows).append_column("tool_definitions", maps), tmp_path / "a.parquet")
    check(read_examples(tmp_path / "a.parquet").to_list(), expected)


def test_a_batchs_files_are_joined_and_named_after_its_input(tmp_path, caplog):
    *outputs, first, second = openai_batch(chat())
    expired = {"custom_id": "r1", "response": None, "error": {"code": "batch_expired"}}
    (tmp_path / "batch_output.jsonl").write_text(lines(outputs))
    with pytest.raises(ValueError, match=r"line 1: no request has the 'custom_id' 'r1'\. Put the batch's input file"):
        read_examples(tmp_path)
    (tmp_path / "rides.jsonl").write_text(lines([first, second]))
    (tmp_path / "batch_errors.jsonl").write_text(lines([expired]))
    rows = read_examples(tmp_path).to_list()
    check(rows)
    assert rows[0]["task"] == "rides" and caplog.messages == []
    (tmp_path / "hotels.jsonl").write_text(lines([{**second, "custom_id": "r0"}]))
    with pytest.raises(ValueError, match="several requests or responses have the 'custom_id' 'r0'"):
        read_examples(tmp_path)


@pytest.mark.parametrize(
    "rows",
    [
        [{**observations(chat())[0], "level": "ERROR"}],
        [{**observations(chat())[0], "modelParameters": {"max_tokens": 5}, "usageDetails": {"output": 5}}],
        [otlp(newer(4), status={"code": "STATUS_CODE_ERROR"})],
        [otlp(newer(4), status={"code": 2})],
        [otlp(newer(4) | {"gen_ai.response.finish_reasons": ["length"]})],
        [{**langsmith(chat())[0]["child_runs"][1], "error": "CancelledError()"}],
    ],
)
def test_a_generation_that_the_tracer_marks_as_failed_is_not_learned(read, rows):
    check(read("a.jsonl", lines(rows)), [*EXPECTED[:4], ("assistant", ANSWER, "muted")])


def test_blocks_that_are_recorded_without_their_input_are_put_together(read, caplog):
    def step(time, kind, given, output, name=""):
        fields = {"id": time, "startTime": time, "type": kind, "name": name, "parentObservationId": "run"}
        return fields | {"input": given, "output": output}

    block = {"type": "tool_use", "id": "c1", "name": "book", "input": ARGUMENTS}
    steps = [
        {"id": "run", "type": "SPAN", "input": {"prompt": ASK, "system": SYSTEM, "tools": [TOOL]}},
        step(1, "GENERATION", CHAT[1], {"role": "assistant", "content": "One moment."}),
        step(2, "GENERATION", {"content": "role"}, {"role": "assistant", "content": [block]}),
        step(3, "TOOL", {"input": ARGUMENTS}, {"content": [{"type": "text", "text": RESULT}]}, "book"),
        step(4, "GENERATION", None, CHAT[4]),
    ]
    check(read("a.json", json.dumps({"trace": {"id": "t"}, "observations": steps})))
    assert "continue the generation before it" in caplog.text
    del steps[3]
    with pytest.raises(ValueError, match="span '4': the generation has an output and no input"):
        read("a.json", json.dumps({"trace": {"id": "t"}, "observations": steps}))


def test_a_trace_without_generations_is_learned_from_its_ends(read, caplog):
    run = {
        "id": "r",
        "run_type": "chain",
        "inputs": {"messages": CHAT[:2], "tools": [TOOL]},
        "outputs": {"messages": CHAT},
    }
    check(read("a.jsonl", lines([run])))
    assert "may lack the calls between" in caplog.text


def test_a_reply_after_a_built_in_tool_is_not_learned_and_a_failed_call_says_so(read, caplog):
    first, second = anthropic()
    second[1]["content"] = [{"type": "server_tool_use", "name": "web_search"}, {"type": "text", "text": ANSWER}]
    second[0]["messages"][2]["content"][0]["is_error"] = True
    rows = read("a.jsonl", lines(request_log([first, second])))
    check(rows, [*EXPECTED[:3], ("tool", f"Error: {RESULT}"), ("assistant", ANSWER, "muted")])
    assert "built-in tool" in caplog.text


def test_a_prefill_is_part_of_its_reply(read):
    request = {"messages": [CHAT[1], {"role": "assistant", "content": "Boo"}]}
    [row] = read(
        "a.jsonl", lines(request_log([(request, {"content": [{"type": "text", "text": "ked."}], "stop_reason": ""})]))
    )
    assert summary(row) == [("user", ASK), ("assistant", ANSWER)]


def generation(**fields):
    return {**observations(chat())[1], **fields}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            generation(input={"question": "a"}),
            r'input holds no messages in a known form: it has the keys \["question"\]',
        ),
        (generation(input=json.dumps(CHAT)[:50]), "input is not valid JSON.*limit on the length"),
        (generation(output=json.dumps(CHAT[4])[:30]), "output is JSON that ends too soon"),
        (generation(output={"usage": {}, "result": "a"}), "output is no reply in a known form"),
        (generation(input=[{"role": "user", "parts": [{"inlineData": {"data": "x"}}]}]), "turn 1 holds 'file'"),
        (generation(input=[{"type": "item_reference", "id": "a"}]), "item 1 has the type 'item_reference'"),
        (otlp({key: value for key, value in numbered(4).items() if ".prompt.1." not in key}), "messages are missing"),
        (otlp({"gen_ai.operation.name": "chat"}), "has no examples: a generation whose messages were not recorded"),
        (otlp({"http.method": "GET"}), "has no examples: a trace without a request to a model"),
        (responses()[0][1], "the response has no 'input'"),
        ({"observations": "a"}, "there is no 'prompt' column"),
        ({"input": "a", "output": "b"}, "--prompt-column and --completion-column"),
        ({"data": [{"a": 1}], "meta": {}}, r"lists objects with the keys \['a'\]"),
    ],
)
def test_what_cannot_be_read_is_named(read, row, message):
    with pytest.raises(ValueError, match=message):
        read("a.jsonl", lines([row]))


def test_named_columns_are_still_read_as_pairs(read):
    rows = read(
        "a.jsonl", lines([generation(input="a", output="b")]), columns={"prompt": "input", "completion": "output"}
    )
    assert rows == [{"task": "a", "prompt": "a", "completion": "b"}]


def test_a_request_to_the_responses_api_becomes_a_chat_completion():
    request = responses()[1][0] | {
        "tool_choice": {"type": "function", "name": "book"},
        "text": {"format": {"type": "json_schema", "name": "fare", "schema": SCHEMA}},
    }
    assert chat_request(request) == {
        "messages": [CHAT[0], ITEMS[0], *CHAT[2:4]],
        "tools": [TOOL],
        "tool_choice": {"type": "function", "function": {"name": "book"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "fare", "schema": SCHEMA}},
    }
    with pytest.raises(ValueError, match="item 1 has the type 'web_search_call'"):
        chat_request({"input": [{"type": "web_search_call"}]})


def damaged(value, rng):
    """A copy in which one value, perhaps within JSON text, is of another type."""
    if isinstance(value, str) and value.startswith(("[", "{", '"')) and rng.random() < 0.9:
        return json.dumps(damaged(json.loads(value), rng))
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice([None, 1, 1.5, True, "", "x", "[", [], [[]], [1, 2], [{}], {}, {"a": [1]}])
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = damaged(value[key], rng)
    return value


def test_a_damaged_trace_gives_a_conversation_or_a_message(read):
    rng = random.Random(0)
    sources = [layout(dialect()) for layout in LAYOUTS for dialect in CUT]
    sources += [[otlp(convention(2), convention(4))] for convention in CONVENTIONS] * 4
    for _ in range(300 * int(os.environ.get("PEFT_TCL_TEST_FUZZ", 1))):
        rows = list(rng.choice(sources))
        number = rng.randrange(len(rows))
        rows[number] = damaged(rows[number], rng)
        try:
            read("a.jsonl", lines(rows))
        except ValueError as error:
            assert str(error).startswith("a.jsonl")


def test_the_guides_example_prints_what_is_shown(tmp_path, monkeypatch, capsys):
    guide = Path(__file__).parents[2] / "docs" / "traces.md"
    log, command, printed = (
        block.partition("\n")[2] for block in guide.read_text(encoding="utf-8").split("```")[1:6:2]
    )
    monkeypatch.chdir(tmp_path)
    Path("rides.jsonl").write_text(log)
    main(command.split()[1:])
    assert capsys.readouterr().out == printed
