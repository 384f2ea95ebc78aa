"""Generated tokens as an assistant's message in OpenAI's form."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NotRequired, TypedDict

from .messages import FunctionCall, Message
from .syntax import Syntax
from .tools import Toolset

FinishReason = Literal["stop", "length", "tool_calls"]


class WrittenFunction(TypedDict):
    name: str
    arguments: str  # JSON


class WrittenCall(TypedDict):
    id: str
    type: Literal["function"]
    function: WrittenFunction


class AssistantMessage(TypedDict):
    role: Literal["assistant"]
    content: str | None
    reasoning_content: NotRequired[str]
    refusal: NotRequired[str]
    tool_calls: NotRequired[list[WrittenCall]]


@dataclass(frozen=True)
class Response:
    message: AssistantMessage
    finish_reason: FinishReason
    failed_call: str = ""  # the end of the content, if that began a call and is none
    ids: Sequence[int] = ()  # what was generated
    likelihood: float = 1.0  # the chance that the model gave to it

    @classmethod
    def of_text(cls, text: str, is_cut: bool = False) -> Response:
        return cls({"role": "assistant", "content": text}, "length" if is_cut else "stop")

    @property
    def text(self) -> str:
        return self.message["content"] or ""

    @property
    def spoken(self) -> str:
        """The text that is meant for a person."""
        return self.text.removesuffix(self.failed_call).rstrip() if self.failed_call else self.text

    def withheld(self, reason: str) -> Response:
        """With a refusal in place of its calls."""
        names = " and ".join(dict.fromkeys(call["function"]["name"] for call in self.message["tool_calls"]))
        refusal = f"The call of {names} was withheld, because {reason}."
        message: AssistantMessage = {"role": "assistant", "content": self.message["content"], "refusal": refusal}
        return replace(self, message=message, finish_reason="stop")


def why_ungrounded(response: Response, toolset: Toolset, history: Sequence[Message]) -> str | None:
    """Why its calls may not be made, if they have an identifier from elsewhere. The reason does not repeat that."""
    arguments = [json.loads(call["function"]["arguments"]) for call in response.message.get("tool_calls", ())]
    unsaid = toolset.unsaid_identifiers(arguments, history)
    return f"its {unsaid[0].kind} is not in the conversation" if unsaid else None


def read_reply(
    syntax: Syntax, toolset: Toolset | None, prompt: Sequence[int], ids: Sequence[int], is_cut: bool
) -> Response:
    """Calls count only if all are whole and valid. Anything else stays text, so that no wrong call is ever run."""
    reasoning, text = syntax.split(syntax.decode(ids))
    start = syntax.calls.start_in(text) if syntax.calls and toolset and toolset.called else None
    response = replace(Response.of_text(text, is_cut), failed_call="" if start is None else text[start:])
    calls = None
    if syntax.calls and toolset and start is not None and not is_cut:
        calls = syntax.calls.parse(text[start:], toolset.schemas)
    if calls and toolset and not any(map(toolset.fault_of, calls)):
        written = written_calls(calls, [*prompt, *ids])
        content = text[:start].rstrip() or None
        response = Response({"role": "assistant", "content": content, "tool_calls": written}, "tool_calls")
    if reasoning:
        response.message["reasoning_content"] = reasoning
    return replace(response, ids=ids)


def written_calls(calls: Sequence[FunctionCall], tokens: list[int]) -> list[WrittenCall]:
    """In OpenAI's form. The ids come from the `tokens` of prompt and reply, so the same request gets the same ones."""
    stem = hashlib.sha256(json.dumps(tokens).encode()).hexdigest()[:20]
    return [
        {
            "id": f"call_{stem}{position}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json.dumps(call["arguments"], ensure_ascii=False)},
        }
        for position, call in enumerate(calls)
    ]


def text_so_far(syntax: Syntax, toolset: Toolset | None, ids: Sequence[int]) -> str:
    """The start of the message's content that an unfinished reply is sure to have."""
    written = syntax.decode(ids)
    openings = [syntax.answer, *(syntax.reasoning or ())[:1]]
    text = "" if any(opening.startswith(written) for opening in openings) else syntax.split(written)[1]
    if syntax.answer.startswith(text):
        return ""
    if syntax.calls is None or toolset is None or not toolset.called:
        return text
    trigger = syntax.calls.trigger
    start = syntax.calls.start_in(text)
    begun = next((size for size in range(len(trigger), 0, -1) if text.endswith(trigger[:size])), 0)
    return text[: len(text) - begun if start is None else start]
