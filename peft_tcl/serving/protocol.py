"""The requests of OpenAI's API that the server takes. What it could not honour is refused here."""

from __future__ import annotations

from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from ..chat.lookup import at
from ..chat.messages import with_results_as_text
from ..chat.nesting import containers
from .errors import Refusal

AUTO, BASE = "auto", "base"
MAX_CHOICES = 16
MAX_TOOLS = 128
MAX_MESSAGES = 2048
MAX_VALUES = 50_000  # in all lists and objects
MAX_ENTRIES = 1024  # of `logit_bias`, `metadata` or the request itself
# These describe a request, or tell a provider how to work or what to keep. A reply is as valid without them.
HINTS = ("user", "safety_identifier", "service_tier", "prompt_cache_retention")

Stop = Annotated[str, Field(min_length=1, max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


def _check_size(given: dict[str, object]) -> None:
    """Before Pydantic, which would report each wrong entry."""
    if any(count > MAX_VALUES for count in accumulate(map(len, containers(given)))):
        raise ValueError(f"it has too many values, and the limit is {MAX_VALUES:,}")
    own = [given, given.get("logit_bias"), given.get("metadata")]
    if any(isinstance(each, dict) and len(each) > MAX_ENTRIES for each in own):
        raise ValueError(f"an object has more than {MAX_ENTRIES} entries")


class Part(BaseModel):
    """A request, or an object in one. Nulls and `hints` are ignored, and any other unknown member is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    hints: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        _check_size(given)
        return {key: value for key, value in given.items() if value is not None and key not in cls.hints}

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            # Of a union's branches, the one that had the right type, and got furthest, says most.
            fault = min(error.errors(), key=lambda each: (each["type"].endswith("_type"), -len(each["loc"])))
        place = [str(part) for part in fault["loc"]]
        if fault["type"] == "extra_forbidden":
            raise Refusal(400, f"This server cannot honour {'.'.join(place):.80}.", "unsupported_parameter", place[0])
        cause = fault["msg"].removeprefix("Value error, ").rstrip(".")
        named = ".".join(part for part in place if part.isdigit() or part.replace("_", "").isalpha())
        raise Refusal(400, f"{named or 'The body':.80}: {cause}.", None, place[0] if place else None)


class StreamOptions(Part):
    hints = ("include_obfuscation",)

    include_usage: bool = False


class JsonSchema(Part):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Part):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Named(Part):
    name: str


class NamedChoice(Part):
    type: Literal["function"]
    function: Named


class AllowedTools(Part):
    mode: Literal["auto", "required"]
    tools: list[dict[str, Any]] = Field(max_length=MAX_TOOLS)


class AllowedChoice(Part):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class Generation(Part):
    """Without a `temperature`, decoding is greedy."""

    hints: ClassVar[tuple[str, ...]] = HINTS

    model: str = AUTO
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = Field(None, ge=-(1 << 63), lt=1 << 63)
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] = []
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logprobs: Literal[False] = False
    prompt_cache_key: str = ""


class ChatRequest(Generation):
    """Once it is read, `tools` has only those that `allowed_tools` allows, and `tool_choice` is that one's mode."""

    hints = (*HINTS, "reasoning_effort", "verbosity", "prediction", "store", "metadata", "prompt_cache_options")

    messages: list[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=1)
    tools: list[dict[str, Any]] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice | AllowedChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat = ResponseFormat(type="text")
    top_logprobs: Literal[0] = 0
    modalities: list[Literal["text"]] = Field([], max_length=4)
    _is_narrowed: bool = False

    @property
    def is_narrowed(self) -> bool:
        """Whether `allowed_tools` has left some of the tools out."""
        return self._is_narrowed

    @field_validator("messages")
    @classmethod
    def _with_results_as_text(cls, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return with_results_as_text(messages)

    @model_validator(mode="after")
    def _with_allowed_tools(self) -> Self:
        if not isinstance(self.tool_choice, AllowedChoice):
            return self
        allowed = self.tool_choice.allowed_tools
        names = list(map(_name_of, allowed.tools))
        offered = list(map(_name_of, self.tools or ()))
        for name in names:
            if name is None or name not in offered:
                message = f"allowed_tools names {name!r:.80}, which is not among the functions in tools."
                raise Refusal(400, message, None, "tool_choice")
        self._is_narrowed = any(name not in names for name in offered)
        self.tool_choice = allowed.mode if names or allowed.mode == "required" else "none"
        if self.tool_choice != "none":
            self.tools = [tool for tool in self.tools or () if _name_of(tool) in names]
        return self


def _name_of(tool: dict[str, Any]) -> object:
    return at(tool, "function", "name") or tool.get("name")


class CompletionRequest(Generation):
    prompt: str | Annotated[list[str], Field(min_length=1, max_length=MAX_CHOICES)]
    max_tokens: int | None = Field(16, ge=1)
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    @property
    def prompts(self) -> list[str]:
        return [self.prompt] if isinstance(self.prompt, str) else self.prompt


class RouteRequest(Part):
    model: Literal["auto"] = "auto"
    messages: list[dict[str, Any]] | None = Field(None, min_length=1, max_length=MAX_MESSAGES)
    prompt: str | None = None
