"""The earlier turns that a request refers to, by `previous_response_id` and by item references.

The bank needs all of them written out. The upstream needs only the bank's, which it has never seen.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

import msgspec

from ...chat.lookup import as_list, at, text_at
from ..errors import Refusal
from ..json_members import with_members
from ..wire import Json, parsed
from .ids import MARK, is_own
from .store import Store

PREVIOUS = "previous_response_id"
_ADVICE = "It may have expired, or been made by another server or with store=false. Send the earlier turns as input."


def entries_of(request: Json, response: Json) -> dict[str, bytes]:
    """What to keep of a response, by id. Nothing if either side has said so, or the client's turns are elsewhere."""
    is_unstored = request.get("store") is False or response.get("store") is False
    if is_unstored or request.get("conversation") or not text_at(response, "id"):
        return {}
    output = as_list(response.get("output"))
    entries = {text_at(item, "id"): item for item in output if text_at(item, "id")}
    entries[text_at(response, "id")] = {PREVIOUS: request.get(PREVIOUS), "input": _input_of(request), "output": output}
    return {key: msgspec.json.encode(entry) for key, entry in entries.items()}


def forget(store: Store, response_id: str) -> bool:
    """Whether there was such a response."""
    entry = parsed(store.get(response_id) or b"")
    if entry is None or PREVIOUS not in entry:
        return False
    for key in [*(text_at(item, "id") for item in entry["output"]), response_id]:
        store.remove(key)
    return True


class History:
    """For one request. Its methods may wait for the disk.

    Args:
        limit: The most bytes that it reads from the store.
    """

    def __init__(self, store: Store, limit: int) -> None:
        self._store = store
        self._limit = limit
        self.bytes_read = 0

    def items(self, request: Json) -> list[Any]:
        """The whole conversation."""
        return self._written_out(request, lambda identity: True)[1]

    def for_upstream(self, body: bytes) -> bytes:
        """The body as it came, unless it has ids of the bank's.

        One that is not stored here stays for the upstream to refuse, or to know, as another server of ours may.
        """
        request = parsed(body) if MARK.encode() in body else None
        if request is None:
            return body
        ids = [request.get(PREVIOUS), *(at(item, "id") for item in _input_of(request))]
        if not any(map(is_own, ids)):
            return body
        try:
            previous, items = self._written_out(request, self._is_stored_own)
        except Refusal:
            return body
        # A provider looks an item up by its id, and takes no reasoning but its own.
        items = [item for item in items if not (is_own(at(item, "id")) and at(item, "type") == "reasoning")]
        members: Json = {"input": list(map(_without_own_id, items))}
        return with_members(body, members | ({PREVIOUS: previous} if PREVIOUS in request else {}))

    def _is_stored_own(self, identity: object) -> bool:
        return is_own(identity) and self._store.get(str(identity)) is not None

    def _written_out(self, request: Json, is_wanted: Callable[[object], bool]) -> tuple[object, list[Any]]:
        """The last response that is not wanted, and the items since."""
        turns = [_input_of(request)]
        previous = request.get(PREVIOUS)
        while previous and is_wanted(previous):
            entry = self._entry(previous)
            if entry is None or PREVIOUS not in entry:
                message = f"There is no response {previous!r:.80}. {_ADVICE}"
                raise Refusal(400, message, "previous_response_not_found", PREVIOUS)
            turns[-1] = _without_repeated_calls(turns[-1], entry["output"])
            turns.append([*entry["input"], *entry["output"]])
            previous = entry[PREVIOUS]
        items = [item for turn in reversed(turns) for item in turn]
        return previous, [self._item(item) if _is_reference(item) and is_wanted(item["id"]) else item for item in items]

    def _item(self, reference: Json) -> Json:
        item = self._entry(reference["id"])
        if item is None or PREVIOUS in item:
            raise Refusal(400, f"There is no item {reference['id']!r:.80}. {_ADVICE}", "item_not_found", "input")
        return item

    def _entry(self, identity: object) -> Json | None:
        content = self._store.get(str(identity)) or b""
        self.bytes_read += len(content)
        if self.bytes_read > self._limit:
            message = f"With its earlier turns the request is larger than {self._limit} bytes, which is the limit."
            raise Refusal(413, message, "request_too_large")
        return parsed(content)


def _input_of(request: Json) -> list[Any]:
    given = request.get("input")
    if given is None or isinstance(given, list):
        return given or []
    return [{"role": "user", "content": given}]


def _is_reference(item: object) -> bool:
    """Its type may be left out."""
    if not isinstance(item, dict) or "id" not in item:
        return False
    return item.get("type") == "item_reference" or (item.get("type") is None and "role" not in item)


def _without_own_id(item: object) -> object:
    if isinstance(item, dict) and is_own(item.get("id")) and not _is_reference(item):
        return {key: value for key, value in item.items() if key != "id"}
    return item


def _without_repeated_calls(items: list[Any], output: Sequence[object]) -> list[Any]:
    """Vercel's SDK sends the calls of the previous response again, before their results."""
    made = [at(item, "call_id") for item in output if at(item, "type") == "function_call"]
    opening = list(takewhile(lambda item: at(item, "type") != "function_call_output", items))
    kept = [item for item in opening if at(item, "type") != "function_call" or at(item, "call_id") not in made]
    return [*kept, *items[len(opening) :]]
