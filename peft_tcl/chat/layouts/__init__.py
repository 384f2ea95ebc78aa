"""The registry of layouts. A layout is a way to write a conversation as the columns of a row.

Each module here registers one. They are not in `data/`, because the trainer also reads a caller's own rows with them.
"""

import importlib
import pkgutil
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..messages import Message, Note

Fields = dict[str, Any]  # the filled cells of a row, by column
Merge = Callable[[list[Fields]], Iterable[Fields]]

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


@dataclass(frozen=True, slots=True)
class Logged:
    """Says that a row is one request of a log, to be merged with those that repeat its turns.

    A layout's `read` returns it under `logged`, with `messages` that end with the response if there is one. A response
    with the weight 0 is not learned, even where a later request repeats it.

    Args:
        only_response: Learn a turn of the history only where it is another request's learned response.
        length: How many messages the response has. By default it is the last one, if that is the assistant's.
        session: Whose request it is, such as a session's or a user's id.
        id: The response's own id.
    """

    only_response: bool = False
    length: int | None = None
    session: str = ""
    id: str = ""

    def response_length(self, messages: Sequence[Message]) -> int:
        if self.length is not None:
            return self.length
        return int(bool(messages) and messages[-1]["role"] == "assistant")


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


LAYOUTS: list[Layout] = []
FIELDS = {*REPLIES, *OPTIONS, *MEDIA, *VERDICTS, *UNUSED, "system", "history"}  # every column that is looked at


def register_layout(layout: Layout) -> None:
    """Let `read_examples` and the trainer read rows of this `layout`."""
    LAYOUTS.append(layout)
    LAYOUTS.sort(key=lambda each: each.priority)
    FIELDS.update(*layout.keys, layout.optional)


def find_layout(columns: Collection[str]) -> Layout | None:
    """Return the layout that these `columns` have, if any."""
    for layout in LAYOUTS:
        if any(all(name in columns for name in names) for names in layout.keys):
            return layout
    return None


for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")
