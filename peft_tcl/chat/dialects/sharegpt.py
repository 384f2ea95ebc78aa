"""ShareGPT's turns, with LLaMA-Factory's role for calls."""

from ..lookup import Object
from . import Dialect, register_dialect


def message(turn: Object) -> Object | None:
    if turn.get("role") is None and "from" in turn:
        rest = {key: value for key, value in turn.items() if key not in ("from", "value", "markdown")}
        return rest | {"role": turn["from"], "content": turn.get("value")}
    if turn.get("role") != "function_call":
        return None
    calls = turn.get("content")
    if isinstance(calls, str) and "<tool_call>" in calls:
        return {**turn, "role": "assistant"}
    reply = {**turn, "role": "assistant", "content": "", "tool_calls": calls}
    if isinstance(calls, str) and calls.lstrip().startswith("<think>") and "</think>" in calls:
        reasoning, _, reply["tool_calls"] = calls.lstrip().removeprefix("<think>").partition("</think>")
        reply["reasoning_content"] = reasoning.strip()
    return reply


register_dialect(Dialect(message))
