"""Tell the tool by which an agent framework takes the final answer from the tools that do something.

Pydantic AI's `output_type` and LangChain's `response_format` demand a call in every reply, and add such a tool.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from .messages import Function, Tool
from .renaming import properties_of, words_in

_WORDS = frozenset(("final", "finish", "answer", "respond", "response", "reply", "output", "submit", "done", "user"))
_DESCRIBED = re.compile(r"\bfinal (answer|response|result|output)\b", re.IGNORECASE)
_CLASS_NAME = re.compile(r"[A-Z][A-Za-z0-9]*")


def final_answer_tools(unknown: Sequence[Tool], others: Sequence[Tool]) -> list[Tool]:
    """Those of the `unknown` tools whose name or description says so, or else that are named after a class.

    Where the `others` are named like classes too, only a lone unknown tool counts as one.
    """
    said = [tool for tool in unknown if takes_final_answer(tool["function"])]
    classes = [tool for tool in unknown if _is_class(tool) and properties_of(tool["function"]["parameters"])]
    stands_out = len(unknown) == 1 or not any(map(_is_class, others))
    return said or (classes if stands_out else [])


def takes_final_answer(function: Function) -> bool:
    """Whether its name or its description says so."""
    name = words_in(function["name"])
    is_named = "final" in name or (name <= _WORDS and bool(name - {"user"}))
    return is_named or bool(_DESCRIBED.search(function.get("description", "")))


def _is_class(tool: Tool) -> bool:
    return bool(_CLASS_NAME.fullmatch(tool["function"]["name"]))
