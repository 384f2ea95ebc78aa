"""Refuse YAML whose aliases or nesting would make far more of it than its text."""

import yaml

from peft_tcl.chat.nesting import MAX_DEPTH

LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
MAX_ALIASED_CHARACTERS = 1_000_000  # that all aliases stand for together, or as many as the text has itself


def check_yaml(text: str | bytes, source: str) -> None:
    """It reads the parser's events, which take no recursion. A fault of syntax raises a `yaml.YAMLError`."""
    anchors: dict[str | None, tuple[int, int]] = {}  # the size and the depth of what each names, once that has ended
    opened: list[tuple[str | None, int]] = []  # each open collection's anchor, and the size before it
    depths = [0]  # of the deepest item so far, at the top and in each open collection
    size = aliased = 0
    limit = max(MAX_ALIASED_CHARACTERS, len(text))
    for event in yaml.parse(text, LOADER):
        depth = 0
        if isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = 1 + len(event.value), 0
            size += 1 + len(event.value)
        elif isinstance(event, yaml.CollectionStartEvent):
            anchors[event.anchor] = limit + 1, 0  # An alias within it would repeat it without end.
            opened.append((event.anchor, size))
            depths.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            depth = 1 + depths.pop()
            anchors[anchor] = size - start, depth
        elif isinstance(event, yaml.AliasEvent):
            repeated, depth = anchors.get(event.anchor, (0, 0))
            size += repeated
            aliased += repeated
        depths[-1] = max(depths[-1], depth)
        if aliased > limit:
            raise _refusal(source, event, f"its aliases stand for more than {limit:,} characters. Use fewer.")
        if len(opened) + depth > MAX_DEPTH:
            raise _refusal(source, event, f"it is nested more than {MAX_DEPTH} levels deep. Flatten it.")


def _refusal(source: str, event: yaml.Event, cause: str) -> ValueError:
    place = f", line {event.start_mark.line + 1}" if event.start_mark else ""
    return ValueError(f"{source}{place}: {cause}")
