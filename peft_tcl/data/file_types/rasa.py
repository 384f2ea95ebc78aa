"""Rasa's NLU training data in YAML: each example's text, and its intent as the completion."""

import re
from collections.abc import Iterator

import yaml

from peft_tcl.chat.notes import Notes
from peft_tcl.data.columns import Columns
from peft_tcl.data.file_types import FileType, register_file_type
from peft_tcl.data.files import File
from peft_tcl.data.records import BrokenRecord, Record, Records, Table
from peft_tcl.data.yaml_limits import LOADER, check_yaml

_NLU_KEY = re.compile(r"""^["']?nlu["']?\s*:""", re.MULTILINE)
# [text](entity), [text](entity:value), [text]{"entity": ...} and [text][{"entity": ...}, ...]
_ENTITY = re.compile(r"\[([^\[\]]+)\](?:\([^()]+\)|\{[^{}]+\}|\[\s*\{[^\[\]]*\}\s*\])")
_SHAPE = "Write it as in Rasa's nlu.yml: under `nlu:`, a list of `intent:` and `examples:`."


def read(file: File, columns: Columns) -> Iterator[Table]:
    notes = Notes()
    header = (columns.titles.get("prompt", "prompt"), columns.titles.get("completion", "completion"))
    yield Table(_records(file.read_text(), file.name, header, notes), notes=notes)


def has_nlu_key(file: File) -> bool:
    """A Rasa project's folder also has stories, rules and settings in YAML."""
    return _NLU_KEY.search(file.read_text()) is not None


def _records(text: str, source: str, header: tuple[str, str], notes: Notes) -> Records:
    """Yield each example under `header`. Entities, synonyms, stories and the like go to `notes`."""
    try:
        check_yaml(text, source)
        # Nodes know their lines, and hold text as it was typed: the intent `no` does not become False.
        documents = list(yaml.compose_all(text, LOADER))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or error
        place = f", line {mark.line + 1}" if mark else ""
        raise ValueError(f"{source}{place}: not valid YAML ({problem}). Check the indentation there.") from None
    sections = [entry for document in documents for entry in _entries(document)]
    if sections and all(key != "nlu" for key, _ in sections):
        raise ValueError(f"{source} has no 'nlu' key, and YAML is read only as Rasa's NLU data. {_SHAPE}")
    for key, section in sections:
        where = f"{source}, {_place(section)}"
        if key == "nlu" and isinstance(section, yaml.SequenceNode):
            for item in section.value:
                yield from _item(item, source, header, notes)
        elif key == "nlu" and section.value:
            raise ValueError(f"{where}: 'nlu' is not a list. {_SHAPE}")
        elif key not in ("nlu", "version"):
            notes.add(f"Rasa's {key!r} are not learned", where)


def _item(item: yaml.Node, source: str, header: tuple[str, str], notes: Notes) -> Records:
    entries = dict(_entries(item))
    where = f"{source}, {_place(item)}"
    kinds = entries.keys() & {"synonym", "regex", "lookup"}
    if kinds:
        notes.add(f"Rasa's {min(kinds)!r} items are not learned", where)
        return
    intent = entries.get("intent")
    if not isinstance(intent, yaml.ScalarNode) or len(entries) < len(item.value):
        yield BrokenRecord(_place(item), f"this item has no 'intent', or has a key twice. {_SHAPE}")
        return
    for key in sorted(entries.keys() - {"intent", "examples"}):
        notes.add(f"an intent's {key!r} is not learned", where)
    if not getattr(entries.get("examples"), "value", None):
        notes.add("an intent with no examples is not learned", where)
        return
    for example in _examples(entries["examples"], source, notes):
        if isinstance(example, BrokenRecord):
            yield example
            continue
        place, marked = example
        text, entities = _ENTITY.subn(r"\1", marked.strip())
        if entities:
            notes.add("entities are not learned: their marks are removed, and their text stays", f"{source}, {place}")
        yield Record(place, header, (text, intent.value))


def _examples(node: yaml.Node, source: str, notes: Notes) -> Iterator[tuple[str, str] | BrokenRecord]:
    """The place and the text of each example: the lines of one block of text, or the items of a list."""
    if isinstance(node, yaml.SequenceNode):
        for item in node.value:
            entries = dict(_entries(item))
            text = entries.pop("text", item)
            if not isinstance(text, yaml.ScalarNode):
                yield BrokenRecord(_place(item), "this example has no 'text'. Add it, or put `|` after `examples:`.")
                continue
            for key in entries:
                notes.add(f"an example's {key!r} is not learned", f"{source}, {_place(item)}")
            yield _place(item), text.value
    elif isinstance(node, yaml.ScalarNode) and node.style != ">":
        for offset, line in enumerate(map(str.strip, node.value.split("\n")), 1):
            place = _place(node, offset if node.style == "|" else 0)
            if line.startswith("-"):
                yield place, line[1:]
            elif line and not line.startswith("#"):
                yield BrokenRecord(
                    place, "this line of examples does not start with '- '. Add that, or delete the line."
                )
    else:
        yield BrokenRecord(_place(node), "these examples are not one to a line. Put `|` after `examples:`.")


def _entries(node: yaml.Node) -> list[tuple[str, yaml.Node]]:
    return [(str(key.value), value) for key, value in node.value] if isinstance(node, yaml.MappingNode) else []


def _place(node: yaml.Node, offset: int = 0) -> str:
    return f"line {node.start_mark.line + 1 + offset}"


register_file_type(FileType((".yml", ".yaml"), read, is_data=has_nlu_key))
