"""Tell the calls whose result is plainly an error."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...chat.messages import FunctionCall, Message
from ...privacy.grounding import as_data

_ERROR_TEXT = re.compile(
    r"""\W{0,3}(?:
        (?:(?:tool[ _](?:use_|call[ ]|execution[ ])?|validation[ ])?(?:error|exception)|(?-i:[\w.]+(?:Error|Exception)))
            (?:\s*[:(>\]]|\s+-\s|\W?$)
        | error\s+(?:executing|calling|invoking|running|while|code|in\s+tool|\d{3}\b)
        | an?\s+(?:\w+\s+)?(?:error|exception)\s+(?:has\s+)?occurred
        | (?:tool\s+(?:call\s+|execution\s+)?failed|failed\s+to)\b
        | \d+\s+validation\s+errors?\b
        | traceback\s+\(most\s+recent\s+call\s+last\)
    )""",
    re.IGNORECASE | re.VERBOSE,
)
_ERROR_KEYS = ("error", "errors", "errormessage", "iserror", "exception")
_NO_ERROR = ("0", "none", "null", "false", "ok")
# All that a result has if it holds no data. A record of a failed job or payment has more, and is a good result.
_ENVELOPE = {
    *_ERROR_KEYS,
    *("status", "statuscode", "code", "errorcode", "errortype", "type", "success", "ok", "jsonrpc", "requestid"),
    *("message", "detail", "details", "reason", "hint", "content", "timestamp", "path"),
}


def is_error(result: str) -> bool:
    """Whether a tool's result says that the call failed. Finding nothing is no failure.

    Example:
        >>> is_error("Error: no such flight"), is_error('{"error": null, "flights": []}')
        (True, False)
    """
    data = as_data(result)
    if not isinstance(data, dict):
        return isinstance(data, str) and bool(_ERROR_TEXT.match(data.strip()[:200]))
    filled = {re.sub(r"[_-]", "", key.lower()): value for key, value in data.items() if value}
    errors = [key for key in _ERROR_KEYS if key in filled and str(filled[key]).lower() not in _NO_ERROR]
    if filled.keys() <= _ENVELOPE:
        return bool(errors) or str(filled.get("status")).lower() == "error"
    return next(iter(filled)) == "error" and "error" in errors and not isinstance(filled["error"], float)


def errors_in(messages: Sequence[Message]) -> dict[int, list[str | None]]:
    """By turn, each call's error or None. A call that then worked unchanged, as after a timeout, was no wrong one."""
    errors: dict[int, list[str | None]] = {}
    results: dict[str, str] = {}
    next_worked: dict[str, FunctionCall | None] = {}  # By tool, its next call, if that worked.
    for turn in reversed(range(len(messages))):
        message = messages[turn]
        if message["role"] == "tool":
            results[message["tool_call_id"]] = message["content"]
        worked = {}
        for call in message.get("tool_calls", ()):
            function = call["function"]
            result = results.pop(call["id"], None)
            has_failed = result is not None and is_error(result) and next_worked.get(function["name"]) != function
            errors.setdefault(turn, []).append(result if has_failed else None)
            worked[function["name"]] = None if has_failed or result is None else function
        next_worked |= worked
    return errors
