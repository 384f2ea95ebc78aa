"""Replies in the shapes of OpenAI's API, whole or as the chunks of a stream."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from urllib.parse import quote

from ..chat.replies import Response
from ..generation.confidence import confidence
from .planning import model_id
from .sequence import SequenceState

Json = dict[str, object]

LOCAL, UPSTREAM = "local", "upstream"  # a reply's `source`
STAMPS = ("source", "task", "confidence", "reason")


def stamp_headers(reply: Mapping[str, object]) -> dict[str, str]:
    """Headers for what a reply says of its origin, as far as that is known. They are percent-encoded."""
    known = [name for name in STAMPS if reply.get(name) is not None]
    return {f"x-peft-tcl-{name}": quote(str(reply[name]), errors="replace") for name in known}


class Answer:
    """To one request. Each of its `sequences` is one of OpenAI's choices."""

    def __init__(self, sequences: Sequence[SequenceState], is_chat: bool, copies: int) -> None:
        self.sequences = sequences
        self._is_chat = is_chat
        self._copies = copies
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._stamp = {"id": name, "created": int(time.time())}

    @property
    def _head(self) -> Json:
        """Of the task that is writing now, since a reply to a turn of several parts passes from one to the next."""
        task = self.sequences[0].plan.task
        return {**self._stamp, "model": model_id(task), "source": LOCAL, "task": task}

    def _response(self, index: int) -> Response:
        response = self.sequences[index].response
        assert response is not None
        return response

    def confidence(self, index: int) -> float:
        return confidence(self.sequences[index].plan.job.chance, self._response(index).likelihood)

    def usage(self) -> Json:
        """A prompt counts once, however many replies it has."""
        firsts = self.sequences[:: self._copies]
        read = sum(len(each.plan.prompt.ids) for each in firsts)
        written = sum(len(each.ids) for each in self.sequences)
        details = {"cached_tokens": sum(each.reused_tokens for each in firsts)}
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": details,
        }

    def whole(self) -> Json:
        choices = [
            self._ended(index)
            | ({"message": {"refusal": None, **each.message}} if self._is_chat else {"text": each.text})
            for index, each in enumerate(map(self._response, range(len(self.sequences))))
        ]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": self.usage(),
            "confidence": self.confidence(0),
        }

    def _ended(self, index: int) -> Json:
        own = {"task": self.sequences[index].plan.task, "confidence": self.confidence(index)}
        return {"index": index, "finish_reason": self._response(index).finish_reason, "logprobs": None, **own}

    def chunk(self, *choices: Json) -> Json:
        return {
            **self._head,
            "object": "chat.completion.chunk" if self._is_chat else "text_completion",
            "choices": choices,
        }

    def _delta(self, index: int, **delta: object) -> Json:
        body = {"delta": delta} if self._is_chat else {"text": delta.get("content", "")}
        return {"index": index, "finish_reason": None, "logprobs": None, **body}

    def first_chunks(self) -> Iterator[Json]:
        for index in range(len(self.sequences)) if self._is_chat else ():
            yield self.chunk(self._delta(index, role="assistant", content=""))

    def text_chunk(self, index: int, text: str) -> Json:
        return self.chunk(self._delta(index, content=text))

    def last_chunks(self, index: int) -> Iterator[Json]:
        """A call is sent in one piece, since only then is it known to be valid."""
        message = self._response(index).message
        if self._is_chat and "reasoning_content" in message:
            yield self.chunk(self._delta(index, reasoning_content=message["reasoning_content"]))
        if "refusal" in message:
            yield self.chunk(self._delta(index, refusal=message["refusal"]))
        for place, call in enumerate(message.get("tool_calls", ())):
            yield self.chunk(self._delta(index, tool_calls=[{"index": place, **call}]))
        yield self.chunk(self._delta(index) | self._ended(index)) | {"confidence": self.confidence(index)}
