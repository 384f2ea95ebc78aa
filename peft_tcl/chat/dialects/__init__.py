"""The registry of dialects. A dialect is how one provider or framework writes messages, tools and responses.

Each module here registers one. Any dialect may turn up in any layout, and several in one row.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..lookup import Object
from ..messages import Note


class Text(NamedTuple):
    text: str
    is_fragment: bool = False  # It may begin or end within a sentence, so no line break parts it from its neighbours.


class Thought(NamedTuple):
    text: str  # empty if the provider hides it


class Call(NamedTuple):
    id: object
    name: object
    arguments: object


class Result(NamedTuple):
    id: object
    name: object
    content: object
    is_error: bool = False


class Hosted(NamedTuple):
    """A call or a result of a tool that the provider runs itself."""


class Medium(NamedTuple):
    kind: str


Part = Text | Thought | Call | Result | Hosted | Medium


@dataclass(frozen=True)
class Response:
    """What a model answered.

    Args:
        messages: In any dialect. There are none if the request failed.
        finish_reason: In the provider's own words.
        id: The provider's id for it.
        choices: How many answers there were, of which `messages` is the first.
        request: What it repeats of its request, as the body of a chat completion.
        continues_prefill: Whether its text continues an assistant turn that ends the request.
        time: When it was made, in any form that `seconds` reads.
    """

    messages: list[Any]
    finish_reason: str = ""
    id: str = ""
    choices: int = 1
    request: Object = field(default_factory=dict)
    continues_prefill: bool = False
    time: object = None


def _unknown(*values: object) -> None:
    return None


@dataclass(frozen=True)
class Dialect:
    """Each function returns None for a value that is not in this dialect.

    Args:
        message: Unwraps a message to one with a `role` and a `content`, whose parts may still be in any dialect.
        part: Reads one part of a message's content, or one of its `tool_calls`.
        tools: Turns one entry of a list of tools into OpenAI's.
        request: Turns the body of a request into that of a chat completion.
        response: Reads the body of a response.
    """

    message: Callable[[Object], Object | None] = _unknown
    part: Callable[[Object], Part | None] = _unknown
    tools: Callable[[Object], list[Any] | None] = _unknown
    request: Callable[[Object, Note], Object | None] = _unknown
    response: Callable[[Object], Response | None] = _unknown


DIALECTS: list[Dialect] = []


def as_text_parts(items: list[Any]) -> list[Any]:
    """Some dialects take bare text for a part. Elsewhere a list of texts is data."""
    return [{"type": "text", "text": item} if isinstance(item, str) else item for item in items]


def register_dialect(dialect: Dialect) -> None:
    DIALECTS.append(dialect)


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
