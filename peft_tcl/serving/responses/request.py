"""A request to `/v1/responses`. What the bank could not honour is refused here."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from ..errors import Refusal
from ..protocol import AUTO, HINTS, MAX_MESSAGES, MAX_TOOLS, AllowedTools, JsonSchema, Named, Part

_NOT_HERE = {
    "conversation": "This server keeps no conversations. Send the earlier turns, or previous_response_id.",
    "prompt": "This server keeps no prompts. Send the text as instructions.",
    "background": "This server makes no response in the background. Leave that out.",
}
LOGPROBS = "message.output_text.logprobs"


class FunctionTool(Part):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    output_schema: dict[str, Any] | None = None
    allowed_callers: list[Literal["direct"]] | None = Field(None, min_length=1, max_length=1)
    defer_loading: Literal[False] | None = None
    is_async: Literal[False] | None = Field(None, alias="async")


class FunctionChoice(Named):
    type: Literal["function"]


class AllowedChoice(AllowedTools):
    type: Literal["allowed_tools"]


class PlainFormat(Part):
    type: Literal["text", "json_object"]


class SchemaFormat(JsonSchema):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class Text(Part):
    hints = ("verbosity",)

    format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] = PlainFormat(type="text")


class CacheOptions(Part):
    hints = ("mode", "ttl", "comparison_response_id")

    prewarm: Literal[False] = False


class ResponsesRequest(Part):
    """A prompt that is too long is refused, whatever `truncation` and `context_management` would allow."""

    hints = (
        *HINTS,
        *("reasoning", "stream_options", "truncation", "context_management", "storage_routing", "access_programs"),
        *("max_tool_calls", "image", "background_options"),  # of what is refused anyway
    )

    model: str = AUTO
    input: str | Annotated[list[dict[str, Any]], Field(max_length=MAX_MESSAGES)] = ""
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[FunctionTool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | FunctionChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    top_logprobs: Literal[0] = 0
    stream: bool = False
    store: bool = True
    include: list[str] = Field([], max_length=16)
    metadata: dict[str, str] = Field(default_factory=dict)
    prompt_cache_key: str = ""
    prompt_cache_options: CacheOptions = CacheOptions()

    @model_validator(mode="before")
    @classmethod
    def _without_providers_state(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for name, message in _NOT_HERE.items():
            if given.get(name):
                raise Refusal(400, message, "unsupported_parameter", name)
        return {name: value for name, value in given.items() if name not in _NOT_HERE}

    @field_validator("tools", mode="before")
    @classmethod
    def _only_functions(cls, tools: object) -> object:
        for tool in tools if isinstance(tools, list) else ():
            if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
                message = f"This server has no tool of the type {tool['type']!r:.40}. Offer only functions."
                raise Refusal(400, message, "unsupported_parameter", "tools")
        return tools

    @field_validator("include")
    @classmethod
    def _without_logprobs(cls, include: list[str]) -> list[str]:
        """The others are of items that the bank never writes."""
        if LOGPROBS in include:
            raise Refusal(400, f"This server cannot honour {LOGPROBS}.", "unsupported_parameter", "include")
        return include

    def repeated(self) -> dict[str, Any]:
        """The members that a response repeats."""
        optional = {"instructions", "previous_response_id", "max_output_tokens"}
        always = {"tools", "tool_choice", "parallel_tool_calls", "text", "temperature", "top_p", "metadata"}
        return dict.fromkeys(optional) | self.model_dump(include=optional | always, by_alias=True, exclude_none=True)
