"""Find the wanted columns among a source's own."""

import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from peft_tcl.chat.layouts import FIELDS, LAYOUTS, TextPair, TraceLayout, find_layout, find_trace_layout, fold

PAIR = ("prompt", "completion")
TRACE = "(trace)"  # stands for all columns of a row in a layout of traces

_BESIDE_TRACES = ("task", "dialogue_id")
_WITH_FLAG = ("task", "prompt", "completion", "prediction", "messages")


def identifier(text: str) -> str:
    """Remove the differences that nobody can see, which would make two tasks of one."""
    return unicodedata.normalize("NFC", text.strip())


class Columns:
    """The columns that a caller wants. Each has a *name* of ours, and a *title* in the user's file.

    Args:
        required: The names of the columns that every row must fill.
        optional: The names of those to return if the source has them.
        renamed: The user's title for any of these, or for `messages`.
    """

    def __init__(self, required: Sequence[str], optional: Sequence[str], renamed: Mapping[str, str]) -> None:
        self.required = tuple(required)
        self.wanted = tuple(dict.fromkeys((*required, *optional)))
        # Predictions are scored as text. Elsewhere a prompt and its completion may come in any layout.
        self.has_layouts = "prompt" in required and "prediction" not in required and "messages" not in self.wanted
        self.titles = {name: renamed.get(name) or name for name in self.wanted}
        self.named = [name for name, title in self.titles.items() if title != name]  # by the user, so they must exist
        if self.has_layouts:
            self._add_layouts(renamed.get("messages"))

    def _add_layouts(self, messages_title: str | None) -> None:
        prompt_title = self.titles["prompt"]
        if messages_title:
            self.titles = {name: title for name, title in self.titles.items() if name not in PAIR}
            self.titles["messages"] = messages_title
            self.named = ["messages", *(name for name in self.named if name not in PAIR)]
        elif "prompt" in self.named and any(pair.prompt[0] == fold(prompt_title) for pair in _text_pairs()):
            # To name `instruction` as the prompt is to mean Alpaca's layout, with its input.
            self.titles[fold(prompt_title)] = self.titles.pop("prompt")
            self.named[self.named.index("prompt")] = fold(prompt_title)
        taken = {fold(title) for title in self.titles.values()}
        for name in sorted(FIELDS.difference(self.wanted, self.titles)):
            if fold(name) not in taken and not (messages_title and name in PAIR):
                self.titles[name] = name

    def candidates(self, header: Sequence[str]) -> dict[str, list[int]]:
        """Return the positions in `header` that could be each wanted column, or each field of a layout."""
        positions = defaultdict(list)
        for index, title in enumerate(header):
            positions[fold(title)].append(index)
        found = {}
        for name, title in self.titles.items():
            alike = positions[fold(title)]
            if name == "messages" and not alike:  # Only some of a folder's files may need the user's title.
                alike = positions[name]
            if alike:
                found[name] = [index for index in alike if header[index] == title] or alike
        if self._trace_layout(header, found):
            own = {name: found[name] for name in _BESIDE_TRACES if name in found}
            return own | {TRACE: list(range(len(header)))}
        return found

    def trace_layout(self, header: Sequence[str]) -> TraceLayout | None:
        """Return the layout of traces in which rows with this `header` are read, if any."""
        return find_trace_layout({*map(fold, header)}) if TRACE in self.candidates(header) else None

    def _trace_layout(self, header: Sequence[str], found: Collection[str]) -> TraceLayout | None:
        if not self.has_layouts or any(name not in _BESIDE_TRACES for name in self.named):
            return None  # A user who names the columns of the examples means those.
        trace = find_trace_layout({*map(fold, header)})
        other = find_layout(found)
        is_second = trace is None or self.text_pair(found) or (other and other.priority < trace.priority)
        return None if is_second else trace

    def positions(self, header: Sequence[str]) -> set[int]:
        """Return the positions in `header` that may be read."""
        return {index for positions in self.candidates(header).values() for index in positions}

    def text_pair(self, found: Collection[str]) -> TextPair | None:
        """Return where a source with the columns `found` has its plain prompts and completions, if anywhere."""
        with_prompt = [pair for pair in _text_pairs() if pair.prompt[0] in found]
        with_both = [pair for pair in with_prompt if any(name in found for name in pair.completion)]
        if "completion" in self.wanted and with_both:
            return with_both[0]
        return with_prompt[0] if with_prompt and "completion" not in self.required else None

    def missing(self, found: Collection[str]) -> list[str]:
        """Return the needed columns that are not among those `found`, and for which no layout stands in."""
        # A user who names another column as the prompt means a plain pair.
        has_layout = self.has_layouts and "prompt" not in self.named and (find_layout(found) or self.text_pair(found))
        excused = ("task", *PAIR) if has_layout or TRACE in found else ("task",)
        needed = [*self.named, *(name for name in self.required if name not in excused)]
        return [name for name in needed if name not in found]

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Return the position of each column that is read. Raises if one is repeated, or is needed and absent."""
        found = self.candidates(header)
        for name in self.missing(found):
            flag = name if name in (*self.wanted, "messages") else "prompt"
            fix = f"name the one to use with --{flag}-column" if flag in _WITH_FLAG else "rename one"
            if name == "prompt" and self.has_layouts and name not in self.named:
                fix += ", or with --messages-column if it holds conversations"
            title = self.titles.get(name, name)
            raise ValueError(f"there is no {title!r} column among {_listing(header)}. Add it, or {fix}.")
        found.pop(TRACE, None)
        is_plain = all(name in found for name in self.required if name != "task")  # Then no other field matters.
        for name, positions in found.items():
            if len(positions) > 1 and (name in self.wanted or not is_plain):
                titles = _listing([header[index] for index in positions])
                raise ValueError(f"{titles} could each be the {self.titles[name]!r} column. Rename all but one.")
        return {name: positions[0] for name, positions in found.items()}


def _text_pairs() -> list[TextPair]:
    return [layout.pair for layout in LAYOUTS if layout.pair]


def _listing(titles: Sequence[str]) -> str:
    short = reprlib.Repr()
    short.maxlist = 20
    short.maxstring = 60
    return short.repr(list(titles))
