"""CONTRIBUTING.md's file type and layout, each saved as one new module."""

import gzip
import importlib
import json
import re
import sys
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import pytest

from peft_tcl.chat import layouts
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import conversation_of
from peft_tcl.data import file_types

GUIDE = Path(__file__).parents[2] / "CONTRIBUTING.md"
TICKET = [{"role": "user", "content": "No café"}, {"role": "assistant", "content": "007"}]


@pytest.fixture(autouse=True)
def restored_registries():
    saved = list(layouts.LAYOUTS), set(layouts.FIELDS), dict(file_types.FILE_TYPES)
    yield
    layouts.LAYOUTS[:] = saved[0]
    layouts.FIELDS.intersection_update(saved[1])
    file_types.FILE_TYPES.clear()
    file_types.FILE_TYPES.update(saved[2])


@pytest.fixture
def add_module(tmp_path_factory, monkeypatch):
    """Saves a section's snippet as a module of a package, and runs the package's own search for modules."""

    def add(package, heading):
        section = GUIDE.read_text(encoding="utf-8").partition(f"## {heading}\n")[2]
        folder = tmp_path_factory.mktemp("modules")
        (folder / "added.py").write_text(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1])
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(folder)])
        importlib.invalidate_caches()
        exec(Path(package.__file__).read_text(encoding="utf-8"), dict(vars(package)))
        del sys.modules[f"{package.__name__}.added"]

    return add


def test_a_file_type_is_one_new_module(read, add_module):
    content = '[[example]]\nPrompt = "café"\ncompletion = "007"\n'
    with pytest.raises(ValueError, match=r"cannot read \.toml files"):
        read("a.toml", content)
    add_module(file_types, "Adding a file type")
    assert read("a.toml.gz", gzip.compress(content.encode("utf-16")), places=True) == [
        {"task": "a", "prompt": "café", "completion": "007", "place": "a.toml.gz, example 1"}
    ]


def test_a_layout_is_one_new_module(read, add_module, caplog):
    content = "Ticket;Resolution;Rating\nNo café;007;5\n"
    with pytest.raises(ValueError, match="there is no 'prompt' column"):
        read("a.csv", content)
    add_module(layouts, "Adding a log layout")
    [row] = read("a.csv", content)
    assert json.loads(row["messages"]) == TICKET
    assert caplog.messages == ["a ticket's 'rating' is not used (a.csv, line 2)"]
    assert conversation_of({"ticket": "No café", "resolution": "007"}, Notes(), "").messages == TICKET


def test_a_layout_may_merge_rows_into_conversations(read):
    def merge(rows):
        for _, group in groupby(sorted(rows, key=itemgetter("trace")), itemgetter("trace")):
            spans = list(group)
            yield {"place": spans[0]["place"], "task": spans[0]["task"], "messages": [each["span"] for each in spans]}

    layouts.register_layout(
        layouts.Layout("spans", (("trace", "span"),), lambda fields, note: {"messages": [fields["span"]]}, merge=merge)
    )
    spans = [{"domain": trace, "trace": trace, "span": turn} for turn in TICKET for trace in "ab"]
    rows = read("a.jsonl", "\n".join(map(json.dumps, spans)), columns={"task": "domain"}, places=True)
    assert [(row["task"], json.loads(row["messages"]), row["place"]) for row in rows] == [
        ("a", TICKET, "a.jsonl, line 1"),
        ("b", TICKET, "a.jsonl, line 2"),
    ]
