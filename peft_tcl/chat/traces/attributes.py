"""What a span's attributes say of it: in OpenTelemetry's conventions, old and new, and in those of frameworks."""

import re
from typing import Any

from ..dialects.opentelemetry import EVENT_ROLES
from ..lookup import Object, as_list, at, decoded, first, objects, text_at, unflattened
from .spans import Kind, Span, reached_limit

_KIND_KEYS = (
    *("langfuse.observation.type", "openinference.span.kind", "langsmith.span.kind", "gen_ai.operation.name"),
    *("llm.request.type", "traceloop.span.kind", "mlflow.spanType"),
)
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("generation", "llm", "chat", "chat_model", "chat.completions", "completion"), "generation"),
    **dict.fromkeys(("text_completion", "generate_content"), "generation"),
    **dict.fromkeys(("tool", "execute_tool"), "tool"),
    **dict.fromkeys(("agent", "invoke_agent", "invoke_workflow", "workflow"), "agent"),
}
_OTHER_KINDS = ("embedding", "embeddings", "retriever", "retrieval", "rerank", "reranker", "chain", "create_agent")

# Only a request to a model has one of these. `input.value` and its like are on spans of every kind.
_REQUESTS = ("gen_ai.input.messages", "ai.prompt.messages", "gcp.vertex.agent.llm_request", "gen_ai.prompt")
_RESPONSES = ("gen_ai.output.messages", "gcp.vertex.agent.llm_response", "gen_ai.completion")
_INPUTS = ("langfuse.observation.input", "input.value", "mlflow.spanInputs", "request_data", "ai.prompt")
_OUTPUTS = ("langfuse.observation.output", "output.value", "mlflow.spanOutputs", "response_data")
_CALL_INPUTS = ("gen_ai.tool.call.arguments", "ai.toolCall.args", "gcp.vertex.agent.tool_call_args")
_CALL_OUTPUTS = ("gen_ai.tool.call.result", "ai.toolCall.result", "gcp.vertex.agent.tool_response")
_LISTS = ("gen_ai.prompt.", "llm.input_messages.", "llm.prompts.")
_SESSIONS = ("gen_ai.conversation.id", "session.id", "langfuse.session.id", "user.id", "gen_ai.user", "enduser.id")
_NUMBERED = re.compile(r"(?:gen_ai\.prompt|llm\.input_messages)\.(\d{1,8})\.")


def described(trace: str, identity: str, attributes: Object) -> Span:
    """The span that has these `attributes`."""
    numbered = [_numbered(attributes, prefix) for prefix in _LISTS]
    requests = [attributes.get(key) for key in _REQUESTS]
    events = [event for event in objects(attributes.get("events")) if text_at(event, "event.name") in EVENT_ROLES]
    replies = [_numbered(attributes, prefix) for prefix in ("gen_ai.completion.", "llm.output_messages.")]
    reason = first(attributes, "gen_ai.response.finish_reasons", "ai.response.finishReason", "llm.finish_reason")
    tokens = first(attributes, "gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens")
    return Span(
        trace,
        identity,
        kind=_kind(attributes, has_request=any([*requests, *numbered, events])),
        name=text_at(attributes, "gen_ai.tool.name", "tool.name", "ai.toolCall.name"),
        session=text_at(attributes, *_SESSIONS),
        inputs=[*requests, *map(attributes.get, _INPUTS + _CALL_INPUTS), *numbered],
        outputs=[*map(attributes.get, _RESPONSES + _OUTPUTS + _CALL_OUTPUTS), *replies, _vercel_reply(attributes)],
        events=events,
        system=attributes.get("gen_ai.system_instructions"),
        tools=_tools(attributes),
        failed=bool(attributes.get("error.type")) or attributes.get("langfuse.observation.level") == "ERROR",
        finish_reason=reason or reached_limit(tokens, attributes.get("gen_ai.request.max_tokens")),
        has_choices=text_at(attributes, "gen_ai.request.choice.count") not in ("", "1"),
        response_id=text_at(attributes, "gen_ai.response.id", "ai.response.id"),
        call_id=text_at(attributes, "gen_ai.tool.call.id", "ai.toolCall.id"),
        fault=_lost_messages(attributes),
    )


def _kind(attributes: Object, has_request: bool) -> Kind:
    if "ai.toolCall.name" in attributes:
        return "tool"
    for key in _KIND_KEYS:
        word = text_at(attributes, key).strip('"').lower()
        if word in _KINDS or word in _OTHER_KINDS:
            return _KINDS.get(word, "")
    return "generation" if has_request else ""


def _numbered(attributes: Object, prefix: str) -> list[Any]:
    """The messages under keys such as `gen_ai.prompt.0.role`. One that is empty has no key for its content."""
    found = unflattened(attributes, prefix)
    role = "assistant" if "completion" in prefix else "user"
    messages = objects(found) if isinstance(found, list) else []
    return [each if "message" in each else _with_content(each, role) for each in messages]


def _with_content(message: Object, role: str) -> Object:
    turn = {"role": role, "content": at(message, "prompt", "text"), **message}
    turn.pop("prompt", None)
    turn.pop("content_filter_results", None)
    blocks = objects(turn["content"])
    if blocks and all(
        block.get("type") in ("text", "image_url", "image", "tool_use", "tool_result") for block in blocks
    ):
        turn["content"] = blocks
    return turn


def _vercel_reply(attributes: Object) -> Object | None:
    text = first(attributes, "ai.response.text", "ai.response.object", "ai.result.text")
    calls = first(attributes, "ai.response.toolCalls", "ai.result.toolCalls")
    if not text and not calls:
        return None
    return {"text": text, "toolCalls": calls, "finishReason": attributes.get("ai.response.finishReason")}


def _tools(attributes: Object) -> list[Any]:
    own = attributes.get("model_request_parameters")  # Pydantic AI
    found = (
        first(attributes, "gen_ai.tool.definitions", "ai.prompt.tools", "gen_ai.request.tools"),
        unflattened(attributes, "llm.request.functions."),
        unflattened(attributes, "llm.tools."),
        first(attributes.get("llm.invocation_parameters"), "tools", "functions"),
        [*as_list(at(own, "function_tools")), *as_list(at(own, "output_tools"))],
    )
    return next((as_list(tools) for tools in map(decoded, found) if tools), [])


def _lost_messages(attributes: Object) -> str:
    numbers = {int(found[1]) for found in map(_NUMBERED.match, attributes) if found}
    if not numbers or len(numbers) > max(numbers) or (min(numbers) == 1 and len(numbers) == max(numbers)):
        return ""
    return (
        "some of the span's numbered messages are missing, as when it has more attributes than its exporter keeps. "
        "Raise OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT where the traces are made."
    )
