"""Run the user's Python functions for the calls that a model makes."""

from __future__ import annotations

import inspect
import json
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, is_dataclass

from ..chat.replies import WrittenCall

logger = logging.getLogger(__name__)

RESULT_CHARACTERS = 100_000  # the rest of a longer result is cut

Function = Callable[..., object]


@dataclass(frozen=True)
class CallMade:
    """One tool call that an `Assistant` made.

    Attributes:
        name: The tool's name.
        arguments: What the model passed to it.
        result: What its function returned.
        error: What its function raised, if anything.
        confidence: The chance that the call is right, as in `RoutedOutput`.

    Example:
        >>> CallMade("book_ride", {"city": "Ely", "seats": 2}, result={"fare": 24}).content
        '{"fare": 24}'
    """

    name: str
    arguments: dict[str, object]
    result: object = None
    error: Exception | None = None
    confidence: float = field(default=0.0, compare=False)

    @property
    def content(self) -> str:
        """What the model reads: text as it is, and anything else as JSON."""
        value = self.result if self.error is None else {"error": f"{type(self.error).__name__}: {self.error}"}
        try:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=_plain)
        except (TypeError, ValueError):  # a key that is no text, or a value that holds itself
            text = str(value)
        return text[:RESULT_CHARACTERS].encode(errors="replace").decode()


def _plain(value: object) -> object:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.model_dump() if hasattr(value, "model_dump") else str(value)


def by_name(tools: Iterable[Function] | Mapping[str, Function]) -> dict[str, Function]:
    """The functions under their tools' names."""
    if callable(tools):
        raise ValueError("tools is one function. Pass a list of them.")
    pairs = tools.items() if isinstance(tools, Mapping) else ((getattr(each, "__name__", ""), each) for each in tools)
    functions: dict[str, Function] = {}
    for name, function in pairs:
        if not callable(function) or not name or name in functions:
            raise ValueError(f"tools has {function!r:.60}. Pass functions with different names, or a dict of them.")
        if inspect.iscoroutinefunction(function):
            raise ValueError(f"The tool {name!r} is async. Wrap it in a plain function that waits for its result.")
        functions[name] = function
    return functions


def run_call(functions: Mapping[str, Function], call: WrittenCall, confidence: float) -> CallMade:
    name = call["function"]["name"]
    written = call["function"]["arguments"]
    try:
        if name not in functions:
            raise LookupError(f"the tool {name!r} is not available")
        return CallMade(name, json.loads(written), functions[name](**json.loads(written)), confidence=confidence)
    except Exception as error:
        logger.warning(f"The tool {name} failed: {error!r}")
        return CallMade(name, json.loads(written), error=error, confidence=confidence)
