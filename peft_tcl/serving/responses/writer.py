"""The bank's answer as a response, and as the events of its stream."""

from __future__ import annotations

import copy
import time

from ..answers import STAMPS
from ..errors import Refusal
from ..wire import Json
from .ids import new_id
from .request import ResponsesRequest

# By the key in a chat's message: the item that holds it, its part's type, and that part's key.
_TEXTS = {
    "reasoning_content": ("reasoning", "reasoning_text", "text"),
    "content": ("message", "output_text", "text"),
    "refusal": ("message", "refusal", "refusal"),
}


class ResponseWriter:
    """Takes a chat completion, or its chunks. `events` has those that have come of it since it was last called."""

    def __init__(self, request: ResponsesRequest) -> None:
        self.response: Json = {
            "id": new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **request.repeated(),
            "output": [],
        }
        self._events: list[Json] = []
        self._count = 0
        self._item: Json | None = None  # that is open, and so the last of the output
        self._part: Json | None = None  # the same, of its content
        self._is_cut = False

    def events(self) -> list[Json]:
        events = self._events
        self._events = []
        return events

    def add(self, chunk: Json) -> None:
        self.response |= {name: chunk[name] for name in ("model", *STAMPS) if name in chunk}
        if not self._count:
            self._tell("response.created", response=self.response)
            self._tell("response.in_progress", response=self.response)
        for choice in chunk["choices"]:
            message = choice.get("message") or choice["delta"]
            for key, place in _TEXTS.items():
                if message.get(key):
                    self._add_text(message[key], *place)
            for call in message.get("tool_calls", ()):
                self._add_call(call)
            self._is_cut |= choice["finish_reason"] == "length"
        if chunk.get("usage"):
            self.response["usage"] = _usage(chunk["usage"])

    def end(self) -> None:
        status = "incomplete" if self._is_cut else "completed"
        if not self.response["output"]:
            self._add_text("", *_TEXTS["content"])
        self._close_item(status)
        self.response["status"] = status
        if self._is_cut:
            self.response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            self.response["completed_at"] = int(time.time())
        self._tell(f"response.{status}", response=self.response)

    def fail(self, refusal: Refusal) -> None:
        """Some clients heed only the first of the two events, and some only the second."""
        if self._item is not None:
            self._item["status"] = "incomplete"
        code = "server_error" if refusal.status >= 500 else "invalid_prompt"
        self.response |= {"status": "failed", "error": {"code": code, "message": str(refusal)}}
        self._tell("error", code=refusal.code or code, message=str(refusal), param=refusal.param)
        self._tell("response.failed", response=self.response)

    def _tell(self, kind: str, **members: object) -> None:
        self._events.append({"type": kind, "sequence_number": self._count, **copy.deepcopy(members)})
        self._count += 1

    def _tell_of_item(self, kind: str, **members: object) -> None:
        assert self._item is not None
        if self._part is not None:
            members["content_index"] = len(self._item["content"]) - 1
        if kind.startswith("output_text"):
            members["logprobs"] = []
        self._tell(f"response.{kind}", item_id=self._item["id"], output_index=self._index, **members)

    @property
    def _index(self) -> int:
        return len(self.response["output"]) - 1

    def _open_item(self, prefix: str, **members: object) -> Json:
        self._close_item("completed")
        self._item = {"id": new_id(prefix), "status": "in_progress", **members}
        self.response["output"].append(self._item)
        self._tell("response.output_item.added", output_index=self._index, item=self._item)
        return self._item

    def _close_item(self, status: str) -> None:
        if self._item is None:
            return
        self._close_part()
        self._item["status"] = status
        self._tell("response.output_item.done", output_index=self._index, item=self._item)
        self._item = None

    def _close_part(self) -> None:
        if self._part is None:
            return
        text = {key: self._part[key] for key in ("text", "refusal") if key in self._part}
        self._tell_of_item(f"{self._part['type']}.done", **text)
        self._tell_of_item("content_part.done", part=self._part)
        self._part = None

    def _add_text(self, text: str, item_type: str, part_type: str, key: str) -> None:
        item = self._item
        if item is None or item["type"] != item_type:
            if item_type == "message":
                item = self._open_item("msg", type=item_type, role="assistant", content=[])
            else:
                item = self._open_item("rs", type=item_type, summary=[], content=[])
        if self._part is None or self._part["type"] != part_type:
            self._close_part()
            self._part = {"type": part_type, key: ""}
            if part_type == "output_text":
                self._part |= {"annotations": [], "logprobs": []}
            item["content"].append(self._part)
            self._tell_of_item("content_part.added", part=self._part)
        self._part[key] += text
        self._tell_of_item(f"{part_type}.delta", delta=text)

    def _add_call(self, call: Json) -> None:
        """It comes in one piece."""
        function = call["function"]
        item = self._open_item("fc", type="function_call", call_id=call["id"], name=function["name"], arguments="")
        item["arguments"] = function["arguments"]
        self._tell_of_item("function_call_arguments.delta", delta=item["arguments"])
        self._tell_of_item("function_call_arguments.done", arguments=item["arguments"])
        self._close_item("completed")


def _usage(usage: Json) -> Json:
    """Tokens of reasoning are not counted apart."""
    return {
        "input_tokens": usage["prompt_tokens"],
        "input_tokens_details": {**usage["prompt_tokens_details"], "cache_write_tokens": 0},
        "output_tokens": usage["completion_tokens"],
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": usage["total_tokens"],
    }
