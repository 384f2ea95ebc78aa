"""Skipping broken rows, and reading a file in parts, which are made small here."""

import csv
import io
import json
import pickle
import random
import tracemalloc

import pyarrow as pa
import pytest

from peft_tcl.data import files, read_examples, split_by_task, spool
from peft_tcl.data.file_types import json_text

HEADER = "task,prompt,completion\n"
CHAT = [{"role": "user", "content": "café"}, {"role": "assistant", "content": "007"}]
GOOD = {
    "csv": "a,café,007\n".encode(),
    "jsonl": '{"task": "a", "prompt": "café", "completion": "007"}\n'.encode(),
}


@pytest.fixture(params=[64, json_text.READ_CHARACTERS])
def any_part_size(request, monkeypatch):
    monkeypatch.setattr(json_text, "READ_CHARACTERS", request.param)


def with_odd_row(suffix, odd):
    """A file whose line 41 is `odd`, among 60 good rows or more."""
    top = HEADER.encode() if suffix == "csv" else GOOD[suffix]
    return top + GOOD[suffix] * 39 + odd + b"\n" + GOOD[suffix] * 21


ODD_ROWS = [
    ("csv", b"a,b, ", "'completion' is empty"),
    ("csv", b"a,b,c,d", "the header has 3 columns but this row has 4"),
    ("csv", b'a,"b,c', "a quoted cell does not end properly"),
    ("csv", b'a,"b"b,c', "a quoted cell does not end properly"),
    ("csv", b"a,b," + b"c" * 100_000, "the example has 100,002 characters"),
    ("csv", b"a,b," + b"c" * 200_000, "a cell has more than 131,072 characters"),
    ("csv", b"a,\xc3,c", "the text cannot be decoded.*--encoding"),
    ("jsonl", b'{"task": "a", "prompt": "b', "not valid JSON"),
    ("jsonl", b'{"task": "a", "prompt": [', "not valid JSON"),
    ("jsonl", b"[2024-01-02] restarted", "not valid JSON"),
    ("jsonl", b"null", "expected an object"),
    ("jsonl", b'{"task": "a", "prompt": "b"}', "there is no 'completion' column"),
    ("jsonl", b'{"prompt": "b", "completion": "c"}', "this example has no task"),
    ("jsonl", b'{"task": "a", "prompt": "b", "prompt": "b", "completion": "c"}', ".* could each be the 'prompt'"),
    ("jsonl", rb'{"task": "a", "prompt": "\ud83d", "completion": "c"}', "'prompt' holds half of a character"),
    ("jsonl", b'{"task": "a", "prompt": "\xc3", "completion": "c"}', "the text cannot be decoded.*--encoding"),
]


@pytest.mark.parametrize(("suffix", "odd", "cause"), ODD_ROWS, ids=range(len(ODD_ROWS)))
def test_one_odd_row_raises_or_is_skipped(read, any_part_size, caplog, suffix, odd, cause):
    name, content = f"a.{suffix}", with_odd_row(suffix, odd)
    with pytest.raises(ValueError, match=f"^{name}, line 41: {cause}") as refusal:
        read(name, content, encoding="utf-8")
    rows = read(name, content, encoding="utf-8", skip_broken=True, places=True)
    lines = [line for line in range(2 if suffix == "csv" else 1, 63) if line != 41]
    assert rows == [{"task": "a", "prompt": "café", "completion": "007", "place": f"{name}, line {n}"} for n in lines]
    assert caplog.messages == [str(refusal.value).replace(f"{name}, line 41", f"Skipped 1 row ({name}, line 41)", 1)]


def test_a_log_that_was_cut_within_a_character_loses_only_that_line(read):
    rows = read("a.jsonl", GOOD["jsonl"] * 3 + GOOD["jsonl"].partition(b"\xa9")[0], skip_broken=True)
    assert [row["prompt"] for row in rows] == ["café"] * 3


def test_a_broken_file_is_not_skipped_row_by_row(read):
    with pytest.raises(ValueError, match=r"^a\.csv, line 12: 'prompt' is empty.* 2 of 12 rows cannot be used"):
        read("a.csv", HEADER + "a,b,c\n" * 10 + "a,,c\n" * 2, skip_broken=True)
    line = GOOD["jsonl"].decode().strip()
    with pytest.raises(ValueError, match=r"^a\.json, line 1: not valid JSON"):
        read("a.json", "[" + ",".join([line] * 30 + ["{oops}"] + [line] * 30) + "]", skip_broken=True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
def test_parts_may_end_anywhere(read, any_part_size, suffix, encoding):
    rng = random.Random(0)
    texts = ["é" + "".join(rng.choices([*',"\n\\ :{', "é"], k=rng.randrange(9))) for _ in range(200)]
    examples = [{"task": rng.choice("ab"), "prompt": text, "completion": text[::-1]} for text in texts]
    file, starts = io.StringIO(), []
    table = csv.DictWriter(file, list(examples[0]), lineterminator="\n")
    file.write({"csv": HEADER, "json": "[\n"}.get(suffix, ""))
    for example in examples:
        starts.append(file.getvalue().count("\n") + 1)
        if suffix == "csv":
            table.writerow(example)
        elif suffix == "jsonl":
            file.write(json.dumps(example, ensure_ascii=False) + "\n")
        else:
            file.write(json.dumps(example, indent=1) + ("]" if example is examples[-1] else ",\n"))
    rows = read(f"a.{suffix}", file.getvalue().replace("\n", "\r\n").encode(encoding), places=True)
    assert [row.pop("place") for row in rows] == [f"a.{suffix}, line {line}" for line in starts]
    assert rows == examples


def test_later_rows_may_bring_other_keys_and_types(read, any_part_size):
    odd = '{"task": " a", "prompt": 1.50, "completion": [1], "Kind": "x"}\n' * 30 + json.dumps(
        {"task": 7, "messages": CHAT}
    )
    rows = read("a.jsonl", with_odd_row("jsonl", odd.encode()), optional=("kind",))
    assert rows[69] == {"task": "a", "prompt": "1.50", "completion": "[1]", "kind": "x", "messages": None}
    assert (rows[70]["task"], json.loads(rows[70]["messages"])) == ("7", CHAT)
    assert rows[0] == rows[-1] == {"task": "a", "prompt": "café", "completion": "007", "kind": "", "messages": None}


def test_a_large_file_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 1 << 16)
    monkeypatch.setattr(spool, "IN_MEMORY_BYTES", 1 << 16)
    path = tmp_path / "a.csv"
    path.write_text(HEADER + "".join(f"t{number % 2},{'b' * 1000},{number}\n" for number in range(4000)))
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        dataset = read_examples(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < path.stat().st_size / 4
    odd = pickle.loads(pickle.dumps(split_by_task(dataset)["t1"]))
    assert (len(odd), odd[-1]["completion"]) == (2000, "3999")
