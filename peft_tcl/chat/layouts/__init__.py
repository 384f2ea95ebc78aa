"""The registry of layouts. A layout is a way to write a conversation as the columns of a row.

Each module here registers one. They are not in `data/`, because the trainer also reads a caller's own rows with them.
"""

import importlib
import pkgutil
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..exchanges import Logged as Logged
from ..messages import Note
from ..traces.spans import Span

Fields = dict[str, Any]  # the filled cells of a row, by column
Merge = Callable[[list[Fields]], Iterable[Fields]]

_IGNORED = re.compile(r"[\s_\-\ufeff\u200b]+|^ï»¿")  # The last is a byte-order mark that was read as Windows-1252.

# A row of any layout may have these columns.
REPLIES = ("completion", "chosen", "preferred_output", "output", "response", "choices")
OPTIONS = ("tools", "functions", "parallel_tool_calls", "chat_template_kwargs")
MEDIA = ("image", "images", "audio", "audios", "video", "videos")
VERDICTS = ("label", "kto_tag")
UNUSED = {
    **dict.fromkeys(("rejected", "non_preferred_output"), "only the preferred reply is learned"),
    **dict.fromkeys(("weight", "sample_weight"), "rows count alike; give an assistant turn the weight 0 to skip it"),
    "documents": "put their text in a message",
    "response_format": "replies are learned as they are written",
    "tool_choice": "the model learns to choose its tools by itself",
}


@dataclass(frozen=True)
class TextPair:
    """The columns of a layout from which a prompt and a completion are read, where they hold plain text.

    Args:
        prompt: The prompt's column, and any that continue it on a new line.
        completion: The columns that may hold the completion. The first that a file has is taken.
        context: The columns that make a row a conversation, if it fills one.
    """

    prompt: tuple[str, ...]
    completion: tuple[str, ...]
    context: tuple[str, ...] = ()


@dataclass(frozen=True)
class Layout:
    """One way to write a conversation as a row. CONTRIBUTING.md has an example.

    Args:
        name: Such as "sharegpt".
        keys: Sets of columns. A row that fills any one of the sets has this layout.
        read: Takes the row's fields, and a function that warns of what is not honoured. Returns `messages` in OpenAI's
            form, `tools` or `system` if the row keeps those elsewhere, and `logged` if it is one request of a log.
            Raises `ValueError` for a broken row.
        optional: The other columns that `read` looks at.
        priority: Of several layouts that fit a row, the one with the lowest is taken.
        pair: Where its rows may be plain text.
        merge: For a log that spreads a conversation over several rows. Takes all such rows of a source, each with its
            `place`, and returns one row for each conversation, in any layout and with the `place` of one of them.
    """

    name: str
    keys: tuple[tuple[str, ...], ...]
    read: Callable[[Fields, Note], Fields]
    optional: tuple[str, ...] = ()
    priority: int = 0
    pair: TextPair | None = None
    merge: Merge | None = None


@dataclass(frozen=True)
class TraceLayout:
    """How a tracing tool or a gateway writes its records. Its columns, such as `id`, mean nothing in other layouts.

    Args:
        name: Such as "langfuse".
        keys: Sets of columns, as `fold` spells them. A row that has any one of the sets has this layout.
        spans: Takes all cells of a row by their folded titles, and a function that warns of what is not honoured.
            Yields what the row says of each step. Raises `ValueError` for a broken row.
        priority: As for a `Layout`, with which it competes.
    """

    name: str
    keys: tuple[tuple[str, ...], ...]
    spans: Callable[[Fields, Note], Iterable[Span]]
    priority: int = 0


LAYOUTS: list[Layout] = []
TRACE_LAYOUTS: list[TraceLayout] = []
FIELDS = {*REPLIES, *OPTIONS, *MEDIA, *VERDICTS, *UNUSED, "system", "history"}  # every column that is looked at


def register_layout(layout: Layout) -> None:
    """Let `read_examples` and the trainer read rows of this `layout`."""
    LAYOUTS.append(layout)
    LAYOUTS.sort(key=lambda each: each.priority)
    FIELDS.update(*layout.keys, layout.optional)


def register_trace_layout(layout: TraceLayout) -> None:
    """Let `read_examples` read rows of this `layout`."""
    TRACE_LAYOUTS.append(layout)
    TRACE_LAYOUTS.sort(key=lambda each: each.priority)


def find_layout(columns: Collection[str]) -> Layout | None:
    """Return the layout that these `columns` have, if any."""
    return next((layout for layout in LAYOUTS if _fits(layout, columns)), None)


def find_trace_layout(columns: Collection[str]) -> TraceLayout | None:
    """Return the layout of traces that these folded `columns` have, if any."""
    return next((layout for layout in TRACE_LAYOUTS if _fits(layout, columns)), None)


@lru_cache(maxsize=4096)
def fold(title: str) -> str:
    """Spell a column's title so that `Dialogue ID`, `dialogueId` and `dialogue_id` are equal."""
    return _IGNORED.sub("", title).casefold()


def folded(given: Mapping[str, Any]) -> Fields:
    """An object with its keys folded."""
    return {fold(str(key)): value for key, value in given.items()}


def _fits(layout: Layout | TraceLayout, columns: Collection[str]) -> bool:
    return any(all(name in columns for name in names) for names in layout.keys)


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
