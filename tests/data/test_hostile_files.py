"""A small file takes little memory and time, and a damaged one raises a `ValueError` that names it."""

import bz2
import gzip
import io
import json
import lzma
import tracemalloc
import zipfile
from argparse import ArgumentParser
from functools import partial
from random import Random

import chats
import hostile
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peft_tcl.cli.config_file import flags_in

MB = 1 << 20
PAIR = {"prompt": "Hi", "completion": "Yes"}
DOUBLING = "".join(f"  a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
RASA = "nlu:\n- intent: greet\n  examples: &hello |\n    - Hi [Ann](name)\n- intent: wave\n  examples: *hello\n"


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def workbook(change=lambda xml: xml):
    book = openpyxl.Workbook()
    for row in (PAIR.keys(), PAIR.values()):
        book.active.append(list(row))
    book.save(buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return zipped(members | {"xl/worksheets/sheet1.xml": change(members["xl/worksheets/sheet1.xml"])})


def parquet(table, **options):
    pq.write_table(table, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a.jsonl.gz", gzip.compress),
        ("a.csv.bz2", bz2.compress),
        ("a.yml.xz", lzma.compress),
        ("a.parquet.zst", lambda data: pa.compress(data, "zstd", asbytes=True)),
    ],
)
def test_a_line_of_a_gigabyte_is_refused_before_it_is_in_memory(read, name, pack):
    content = pack(b"a" * MB) * 1024
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=f"{name}: one line unpacks to more than 50 times"):
            read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 200 * MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.zip", lambda: zipped({"a.jsonl": b"a" * 40 * MB}), "one line unpacks"),
        ("a.jsonl.bz2", lambda: bz2.compress((b" " * 1023 + b"\n") * 1024) * 1024, "more than 500 times"),
        ("a.json", lambda: b'{"prompt": [\n' + (b'"' + b"a" * 1020 + b'",\n') * 40_000, "line 1: this record runs on"),
        (
            "a.csv",
            lambda: b"prompt,completion\n" + (b'"' + b"a" * 99_999 + b'\n",') * 400,
            "line 2: this record runs on",
        ),
        ("a.xlsx", lambda: workbook(lambda xml: xml + b" " * 40 * MB), "it unpacks to more than 50 times"),
        ("a.xlsx", lambda: workbook(lambda xml: xml.replace(b'<row r="2"', b'<row r="99999999999"')), "past 1,048,576"),
        ("a.parquet", lambda: parquet(pa.table({"prompt": ["a" * 40 * MB]}), compression="zstd"), "unpacks to more"),
        ("a.yml", lambda: f"x:\n  a0: &a0 a\n{DOUBLING}? *a60\n: 1\nnlu: []", "aliases stand for more than"),
        ("a.yml", lambda: "nlu: &all [{intent: a, examples: *all}]", "aliases stand for more than"),
        ("a.yml", lambda: "nlu: " + "[" * 500 + "]" * 500, "line 1: it is nested more than 64 levels"),
        ("a.jsonl", lambda: '{"chosen": ' + "[" * 600 + "]" * 600 + ', "rejected": 1}', "more than 64 levels"),
    ],
    ids=["zip", "blanks", "record", "row", "sheet", "number", "parquet", "aliases", "circle", "yaml depth", "depth"],
)
def test_other_files_that_grow_are_refused(read, name, make, cause):
    with pytest.raises(ValueError, match=cause):
        read(name, make())


def test_logs_that_pack_well_and_plain_aliases_are_read(read):
    policy = Random(0).randbytes(5000).hex()
    lines = "".join(json.dumps(PAIR | {"policy": policy, "id": number}) + "\n" for number in range(4000)).encode()
    packed = gzip.compress(lines, 3)
    assert len(lines) > max(100 * len(packed), 32 * MB) and len(read("a.jsonl.gz", packed)) == 4000
    assert [(row["prompt"], row["completion"]) for row in read("a.yml", RASA)] == [
        ("Hi Ann", "greet"),
        ("Hi Ann", "wave"),
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"lr-scheduler-kwargs:\n  a0: &a0 a\n{DOUBLING}", "aliases stand for more than"),
        ("lr-scheduler-kwargs: &a {b: *a}", "aliases stand for more than"),
        ("epochs: " + "[" * 500 + "]" * 500, "nested more than 64 levels"),
        ("a0: &a0 a\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(1000)), "nested more than 64 levels"),
    ],
    ids=["aliases", "circle", "depth", "depth by aliases"],
)
def test_a_config_that_grows_is_refused(tmp_path, text, cause):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(ValueError, match=cause):
        flags_in(str(tmp_path / "run.yaml"), ArgumentParser(), [])


def damaged(random, content):
    pieces = [*(bytes([each]) for each in b"\"',;:[]{}\\\n\r\0\xff-&*?|! "), b"\xef\xbb\xbf", b"\\ud800", b"1e999"]
    for _ in range(random.randint(1, 3)):
        start, other = random.randrange(len(content)), random.randrange(len(content))
        new = random.choice([random.choice(pieces), random.randbytes(1), content[other : other + 12]])
        content = content[:start] + new + content[start + random.choice([0, len(new), len(new), 5]) :]
    return content


def test_damaged_files_are_read_or_refused_by_name(read):
    logs = [{"messages": chats.ride("Ely")[:4], "task": "a"}, PAIR | {"task": "b"}]
    lines = "".join(json.dumps(row) + "\n" for row in logs).encode()
    samples = {
        "a.jsonl": lines,
        "a.json": json.dumps(logs, indent=1).encode(),
        "a.csv": b"prompt,completion\n\"a,\nb\",c\n\"[{'role': 'user', 'content': 'Hi'}]\",d\n",
        "a.tsv": "prompt\tcompletion\né\tb\n".encode("utf-16"),
        "a.yml": RASA.encode(),
        "a.jsonl.gz": gzip.compress(lines, mtime=0),
        "a.zip": zipped({"a.jsonl": lines}),
        "a.parquet": parquet(pa.Table.from_pylist([PAIR] * 3)),
        "a.xlsx": None,
    }
    outcomes = []
    for seed in hostile.seeds(200):
        random = Random(seed)
        name = random.choice(list(samples))
        content = damaged(random, samples[name]) if samples[name] else workbook(partial(damaged, random))
        try:
            outcomes.append(bool(read(name, content, skip_broken=seed % 2 == 0)))
        except ValueError as error:
            assert name in str(error), seed
            outcomes.append(False)
        except Exception as error:
            raise AssertionError(f"Seed {seed}: {name}") from error
    assert 10 < sum(outcomes) < len(outcomes) - 10


def test_damaged_configs_are_read_or_refused_by_name(tmp_path):
    parser, path = ArgumentParser(), tmp_path / "run.yaml"
    parser.add_argument("--tasks", nargs="+")
    parser.add_argument("--exact", action="store_true")
    parser.add_argument("--optim-kwargs")
    sample = b"tasks: &a [no, '007', ~/a]\nexact: yes\noptim-kwargs:\n  a: 1e-5\n  b: *a\n  c: {d: null}\n"
    read = 0
    for seed in hostile.seeds(300):
        path.write_bytes(damaged(Random(seed), sample))
        try:
            read += bool(flags_in(str(path), parser, []))
        except ValueError as error:
            assert "run.yaml" in str(error), seed
    assert read > 10
