"""One conversation, as each provider, framework and tracing tool writes it."""

import json

SYSTEM, ASK, RESULT, ANSWER = "Be brief.", "A cab to Ely", "9 pounds", "Booked."
ARGUMENTS = {"to": "Ely"}
SPELLED = json.dumps(ARGUMENTS)
SCHEMA = {"type": "object", "properties": {"to": {"type": "string"}}}
FUNCTION = {"name": "book", "parameters": SCHEMA}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"id": "c1", "type": "function", "function": {"name": "book", "arguments": SPELLED}}
CHAT = [
    {"role": "system", "content": SYSTEM},
    {"role": "user", "content": ASK},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": RESULT},
    {"role": "assistant", "content": ANSWER},
]
EXPECTED = [
    ("system", SYSTEM),
    ("user", ASK),
    ("assistant", [("book", ARGUMENTS)]),
    ("tool", RESULT),
    ("assistant", ANSWER),
]


def exchanges(turns, request, response, stop="stop"):
    """The two requests of a conversation whose replies are the third turn from its end, and the last."""
    return [(request(turns[:end]), response(turns[end], stop if end == -1 else None)) for end in (-3, -1)]


def chat(stop="stop"):
    return exchanges(
        CHAT,
        lambda turns: {"model": "m", "messages": turns, "tools": [TOOL]},
        lambda turn, reason: {"choices": [{"message": turn, "finish_reason": reason or "tool_calls"}]},
        stop,
    )


ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": ASK}]},
    {"type": "function_call", "id": "fc", "call_id": "c1", "name": "book", "arguments": SPELLED, "status": "completed"},
    {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER, "annotations": []}]},
]


def responses(stop="completed"):
    return exchanges(
        ITEMS,
        lambda turns: {"instructions": SYSTEM, "input": turns, "tools": [{"type": "function", **FUNCTION}]},
        lambda turn, reason: {
            "object": "response",
            "error": None,
            "status": reason or "completed",
            "output": [{"type": "reasoning", "summary": []}, turn],
        },
        stop,
    )


def anthropic(stop="end_turn"):
    result = {"type": "tool_result", "tool_use_id": "c1", "content": [{"type": "text", "text": RESULT}]}
    turns = [
        {"role": "user", "content": [{"type": "text", "text": ASK, "cache_control": {"type": "ephemeral"}}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "book", "input": ARGUMENTS}]},
        {"role": "user", "content": [result]},
        {
            "role": "assistant",
            "content": [{"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": ANSWER}],
        },
    ]
    options = {
        "system": [{"type": "text", "text": SYSTEM}],
        "tools": [{"type": "custom", "name": "book", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
    }
    return exchanges(
        turns,
        lambda turns: {"messages": turns, **options},
        lambda turn, reason: {
            "type": "message",
            **turn,
            "stop_reason": reason or "tool_use",
            "usage": {"input_tokens": 1},
        },
        stop,
    )


def gemini(stop="STOP"):
    turns = [
        {"role": "user", "parts": [{"text": ASK, "function_call": None}]},
        {"role": "model", "parts": [{"functionCall": {"name": "book", "args": ARGUMENTS}, "thoughtSignature": "x"}]},
        {"role": "user", "parts": [{"function_response": {"name": "book", "response": RESULT}}]},
        {"role": "model", "parts": [{"text": ANSWER}]},
    ]
    declared = {"name": "book", "parameters": {"type": "OBJECT", "properties": {"to": {"type": "STRING"}}}}
    options = {"systemInstruction": {"parts": [{"text": SYSTEM}]}, "tools": [{"functionDeclarations": [declared]}]}
    return exchanges(
        turns,
        lambda turns: {"contents": turns, **options},
        lambda turn, reason: {"candidates": [{"content": turn, "finishReason": reason or "STOP"}]},
        stop,
    )


def bedrock(stop="end_turn"):
    turns = [
        {"role": "user", "content": [{"text": ASK}]},
        {"role": "assistant", "content": [{"toolUse": {"toolUseId": "c1", "name": "book", "input": ARGUMENTS}}]},
        {"role": "user", "content": [{"toolResult": {"toolUseId": "c1", "content": [{"text": RESULT}]}}]},
        {"role": "assistant", "content": [{"text": ANSWER}]},
    ]
    tools = {"tools": [{"toolSpec": {"name": "book", "inputSchema": {"json": SCHEMA}}}]}
    return exchanges(
        turns,
        lambda turns: {"messages": turns, "system": [{"text": SYSTEM}], "toolConfig": tools},
        lambda turn, reason: {"output": {"message": turn}, "stopReason": reason or "tool_use"},
        stop,
    )


def langchain(stop="stop"):
    def message(name, content, **fields):
        path = ["langchain", "schema", "messages", name]
        return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": content, **fields}}

    turns = [
        message("SystemMessage", SYSTEM),
        {"type": "human", "data": {"content": ASK, "additional_kwargs": {}}},
        message(
            "AIMessageChunk", "", tool_calls=[{"name": "book", "args": ARGUMENTS, "id": "c1", "type": "tool_call"}]
        ),
        {"type": "tool", "content": RESULT, "tool_call_id": "c1", "status": "success"},
        message("AIMessage", ANSWER, usage_metadata={"input_tokens": 1}),
    ]
    return exchanges(
        turns,
        lambda turns: {"messages": [[*turns, {"role": "tool", "content": TOOL}]]},
        lambda turn, reason: {"generations": [[{"message": turn, "generation_info": {"finish_reason": reason}}]]},
        stop,
    )


def vercel(stop="stop"):
    named = {"toolCallId": "c1", "toolName": "book"}
    turns = [
        *CHAT[:2],
        {"role": "assistant", "content": [{"type": "tool-call", **named, "input": ARGUMENTS}]},
        {"role": "tool", "content": [{"type": "tool-result", **named, "output": {"type": "text", "value": RESULT}}]},
    ]
    tools = [json.dumps({"type": "function", "name": "book", "inputSchema": SCHEMA})]
    return [
        ({"messages": turns[:2], "tools": tools}, [{**named, "input": SPELLED}]),
        ({"messages": turns, "tools": tools}, {"text": ANSWER, "finishReason": stop}),
    ]


PARTS = [
    {"role": "system", "parts": [{"type": "text", "content": SYSTEM}]},
    {"role": "user", "parts": [{"type": "text", "content": ASK}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "c1", "name": "book", "arguments": ARGUMENTS}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "c1", "response": RESULT}]},
    {"role": "assistant", "parts": [{"type": "text", "content": ANSWER}]},
]


def parts(stop="stop"):
    return exchanges(
        PARTS,
        lambda turns: {"messages": turns, "tools": [{"type": "function", **FUNCTION}]},
        lambda turn, reason: [{**turn, "finish_reason": reason or "tool_call"}],
        stop,
    )


def pydantic_ai(stop="stop"):
    named = {"tool_name": "book", "tool_call_id": "c1"}
    turns = [
        {"kind": "request", "instructions": SYSTEM, "parts": [{"part_kind": "user-prompt", "content": ASK}]},
        {"kind": "response", "parts": [{"part_kind": "tool-call", **named, "args": SPELLED}]},
        {
            "kind": "request",
            "instructions": SYSTEM,
            "parts": [{"part_kind": "tool-return", **named, "content": RESULT}],
        },
        {"kind": "response", "parts": [{"part_kind": "text", "content": ANSWER}]},
    ]
    return exchanges(
        turns,
        lambda turns: {"messages": turns, "tools": [{"name": "book", "parameters_json_schema": SCHEMA}]},
        lambda turn, reason: {**turn, "finish_reason": reason},
        stop,
    )


CUT = {
    chat: "length",
    responses: "incomplete",
    anthropic: "max_tokens",
    gemini: "MAX_TOKENS",
    bedrock: "guardrail_intervened",
    langchain: "length",
    vercel: "content-filter",
    parts: "error",
    pydantic_ai: "length",
}


def request_log(pairs):
    return [{"request": request, "response": response} for request, response in pairs]


def openai_batch(pairs):
    inputs = [{"custom_id": f"r{n}", "url": "/v1/responses", "body": request} for n, (request, _) in enumerate(pairs)]
    outputs = [
        {"id": "b", "custom_id": f"r{n}", "response": {"status_code": 200, "body": response}, "error": None}
        for n, (_, response) in enumerate(pairs)
    ]
    return [*reversed(outputs), *inputs]


def anthropic_batch(pairs):
    inputs = [{"custom_id": f"r{n}", "params": request} for n, (request, _) in enumerate(pairs)]
    results = [
        {"custom_id": f"r{n}", "result": {"type": "succeeded", "message": each}} for n, (_, each) in enumerate(pairs)
    ]
    return [{"requests": inputs}, *results]


def litellm(pairs):
    return [
        {
            "request_id": f"r{n}",
            "call_type": "acompletion",
            "messages": "{}",
            "proxy_server_request": json.dumps(request),
        }
        | {"response": response, "status": "success"}
        for n, (request, response) in enumerate(pairs)
    ]


def observations(pairs):
    """The newest comes first, and each is in a trace of its own."""
    return [
        {"id": f"o{n}", "traceId": f"t{n}", "type": "GENERATION", "startTime": f"2026-01-0{n + 1}", "level": "DEFAULT"}
        | {"input": json.dumps(request), "output": json.dumps(json.dumps(response))}
        for n, (request, response) in enumerate(pairs)
    ][::-1]


def langfuse_page(pairs):
    return [{"data": observations(pairs), "meta": {"page": 1}}]


def langsmith(pairs):
    runs = [
        {"id": f"r{n}", "run_type": "llm", "start_time": str(n), "inputs": request, "outputs": {"output": response}}
        for n, (request, response) in enumerate(pairs)
    ]
    return [
        {"id": "root", "run_type": "chain", "inputs": {"q": ASK}, "outputs": {"output": ANSWER}, "child_runs": runs}
    ]


def typed(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": key, "value": typed(item)} for key, item in value.items()]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    return {"intValue": str(value)} if isinstance(value, int) else {} if value is None else {"stringValue": value}


def pairs_of(attributes):
    return typed(attributes)["kvlistValue"]["values"]


def otlp(*attributes, **fields):
    spans = [
        {"traceId": "t", "spanId": f"s{n}", "startTimeUnixNano": str(n + 1), "attributes": pairs_of(each), **fields}
        for n, each in enumerate(attributes)
    ]
    return {"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}


def openinference(pairs):
    kind = {"openinference.span.kind": "LLM"}
    return [
        otlp(*({**kind, "input.value": json.dumps(one), "output.value": json.dumps(other)} for one, other in pairs))
    ]


LAYOUTS = [request_log, openai_batch, anthropic_batch, litellm, observations, langfuse_page, langsmith, openinference]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)
