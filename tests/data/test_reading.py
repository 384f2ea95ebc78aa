import csv
import io
import json
import random
import re
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from peft_tcl.data import files, read_examples, split_by_task, warn_of_similar_tasks

EXAMPLES = [
    {"task": "hotel", "prompt": "A café in Zürich, please", "completion": 'find(city="Zürich")'},
    {"task": "taxi", "prompt": "€5; fine\nand back", "completion": "007"},
    {"task": "hotel", "prompt": "NA", "completion": "1.50"},
    {"task": "taxi", "prompt": "null", "completion": "yes"},
]
HEADER = "task,prompt,completion\n"
LINE = '{"task": "a", "prompt": "b", "completion": "c"}\n'
SCORED = {"required": ("task", "prompt", "completion", "prediction"), "optional": ("kind", "dialogue_id")}


def as_table(examples, delimiter=",", **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(examples[0]), delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(examples)
    return text.getvalue()


def as_lines(examples):
    return "".join(json.dumps(example, ensure_ascii=False) + "\n" for example in examples)


WRITERS = {
    "csv": as_table,
    "tsv": lambda examples: as_table(examples, "\t"),
    "jsonl": as_lines,
    "json": lambda examples: json.dumps(examples, ensure_ascii=False, indent=1),
}
CLEAN = as_table(EXAMPLES)
BODY = CLEAN.removeprefix(HEADER)


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_encodings_and_line_ends_give_the_same_examples(read, suffix, encoding):
    for line_end in ("\n", "\r\n", "\r"):
        assert read(f"a.{suffix}", WRITERS[suffix](EXAMPLES).replace("\n", line_end).encode(encoding)) == EXAMPLES


@pytest.mark.parametrize("text", ["é", "°", "½ £3", "São João", "“a” \u2013 b", "§§ ¤¤ ±±"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-16"])
def test_a_file_of_a_few_bytes_is_decoded_right(read, text, encoding):
    assert read("a.csv", f"prompt\n{text}".encode(encoding), required=("prompt",)) == [{"prompt": text}]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_the_only_accent_may_come_at_the_end_of_a_long_file(read, encoding):
    content = HEADER + f"a,{'b' * 500},c\n" * 3000 + "a,café,c\n"
    examples = read("a.csv", content.encode(encoding))
    assert (len(examples), examples[-1]["prompt"]) == (3001, "café")


def test_an_accent_beyond_the_sample_is_read_as_utf8_or_refused(read, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE_BYTES", 1000)
    content = HEADER + "a,b,c\n" * 200 + "a,café,c\n"
    assert read("a.csv", content)[-1]["prompt"] == "café"
    assert read("a.csv", content.encode("cp1252"), encoding="cp1252")[-1]["prompt"] == "café"
    with pytest.raises(ValueError, match=r"line 202: the text cannot be decoded.*--encoding"):
        read("a.csv", content.encode("cp1252"))


@pytest.mark.parametrize("letter", ["é", "€", "😀"])
@pytest.mark.parametrize("size", range(60, 64))
def test_the_sample_may_end_within_the_first_accent(read, monkeypatch, letter, size):
    monkeypatch.setattr(files, "SAMPLE_BYTES", size)
    text = "a" * 53 + letter * 3
    assert read("a.csv", f"prompt\n{text}", required=("prompt",)) == [{"prompt": text}]


def test_another_encoding_can_be_named(read, caplog):
    content = (HEADER + "a,Привет,c\n").encode("cp1251")
    assert read("a.csv", content, encoding="cp1251")[0]["prompt"] == "Привет"
    read("a.csv", content)
    assert "read as Windows-1252" in caplog.text
    with pytest.raises(ValueError, match=r"a\.csv, line 2: the text cannot be decoded.*--encoding"):
        read("a.csv", content, encoding="utf-8")
    with pytest.raises(ValueError, match="Unknown encoding 'klingon'"):
        read("a.csv", content, encoding="klingon")


SAVED_TABLES = {
    "semicolons": as_table(EXAMPLES, ";"),
    "tabs": as_table(EXAMPLES, "\t"),
    "all quoted": as_table(EXAMPLES, quoting=csv.QUOTE_ALL),
    "header case and spaces": " Task ,PROMPT , Completion\n" + BODY,
    "blank rows": "\n" + HEADER + "\n,,\n  \n" + BODY + ",,\n\n",
    "title": 'Our "best prompt, completion pairs\nExported,March\n\n' + CLEAN,
    "separator line": "sep=;\n" + as_table(EXAMPLES, ";"),
    "empty last column": as_table([{**example, "": ""} for example in EXAMPLES]),
    "index column": as_table([{"": index, **example} for index, example in enumerate(EXAMPLES)]),
    "joined files": as_table(EXAMPLES[:2]) + "\ufeff" + as_table(EXAMPLES[2:]),
    "spaces after commas": as_table(EXAMPLES, "|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "spaces before bare cells": CLEAN.replace(",", ", ").replace(', "', ',"').replace(",  ", ", "),
    "garbled byte-order mark": "ï»¿" + CLEAN,
    "spaces around a task": CLEAN.replace("taxi", " taxi ", 1),
}


@pytest.mark.parametrize("content", SAVED_TABLES.values(), ids=SAVED_TABLES)
def test_tables_as_people_save_them(read, content):
    assert read("a.CSV", content) == EXAMPLES


def test_a_spaced_header_does_not_strip_the_text(read):
    assert read("a.csv", "task, prompt, completion\na,b, c\n")[0]["completion"] == " c"


@pytest.mark.parametrize("suffix", WRITERS)
def test_any_text_round_trips(read, suffix):
    rng = random.Random(0)
    pieces = [*",;|\t\n\"'\\ []{}\x0c\x85\u2028é😀", "NA", "007", "1e3"]

    def text():
        return "".join(rng.choices(pieces, k=rng.randrange(5))) + "x" + "".join(rng.choices(pieces, k=rng.randrange(5)))

    for _ in range(25):
        examples = [{"task": "a", "prompt": text(), "completion": text()} for _ in range(rng.randint(1, 8))]
        assert read(f"a.{suffix}", WRITERS[suffix](examples)) == examples


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_damaged_file_is_read_or_refused_by_name(read, suffix):
    rng = random.Random(0)
    refusals = []
    for _ in range(100):
        content = bytearray(WRITERS[suffix](EXAMPLES).encode())
        start = rng.randrange(len(content))
        content[start : start + rng.choice([0, 1, 9, 999])] = rng.choices(b'",\n[]{}\\\x00\x81\xff', k=rng.randrange(3))
        try:
            read(f"a.{suffix}", bytes(content))
        except ValueError as error:
            refusals.append(str(error))
    assert len(refusals) > 30
    assert [text for text in refusals if not re.search(rf"a\.{suffix}(, line \d+: | has no examples)", text)] == []


def test_bare_json_values_stay_as_typed(read):
    values = ["1.50", "1e3", "-0", "9" * 5000, "true", "Infinity"]
    content = "".join(f'{{"prompt": {value}}}\n' for value in values)
    assert [example["prompt"] for example in read("a.jsonl", content, required=("prompt",))] == values


def test_json_layout_does_not_depend_on_the_suffix(read):
    assert read("a.json", as_lines(EXAMPLES[:2]) + "\n{}\n\ufeff" + as_lines(EXAMPLES[2:])) == EXAMPLES
    assert read("a.jsonl", json.dumps(EXAMPLES)) == EXAMPLES


BROKEN = [
    ("a.csv", "", "has no examples"),
    ("a.csv", HEADER, "has no examples"),
    ("a.json", "[]", "has no examples"),
    ("a.csv", "Title\ntask,question,completion\na,b,c\n", "line 2: there is no 'prompt'.*'question'.*--prompt-column"),
    ("a.csv", "prompt,prompt,completion\na,b,c\n", "could each be the 'prompt' column"),
    ("a.csv", HEADER + 'a,"b\nb",c\n\na, ,c\n', "line 5: 'prompt' is empty"),
    ("a.csv", HEADER + ",b,c\n", "line 2: 'task' is empty"),
    ("a.csv", HEADER + "a,hello, world,c\n", "line 2: the header has 3 columns but this row has 4"),
    ("a.csv", HEADER + "a,b,c\nTotal\n", "line 3: the header has 3 columns but this row has 1"),
    ("a.csv", HEADER + 'a,b,c\na,"b,c\na,b,c\n', "line 3: a quoted cell does not end properly"),
    ("a.csv", "a,b,c\n" + HEADER + "x,y,z\n", "line 1: this looks like an example"),
    ("a.csv", HEADER + f"a,{'b' * 200_000},c\n", "line 2: a cell has more than 131,072 characters"),
    ("a.jsonl", LINE + LINE[:-2] + "\n" + LINE, "line 2: not valid JSON.*line 3, column 1"),
    ("a.jsonl", LINE + "\n42\n", "line 3: expected an object.*'42'"),
    ("a.jsonl", LINE.replace('"b"', "null"), "line 1: 'prompt' is empty"),
    ("a.jsonl", LINE.replace('"b"', "NaN"), "line 1: 'prompt' is empty"),
    ("a.jsonl", LINE.replace('"b"', '["b"]'), "line 1: 'prompt' holds a list"),
    ("a.jsonl", LINE.replace('"b"', '"b", "prompt": "x"'), "line 1: .* could each be the 'prompt' column"),
    ("a.jsonl", LINE.replace('"b"', r'"\ud83d"'), "line 1: 'prompt' holds half of a character"),
    ("a.jsonl", LINE + LINE.replace("task", "topic"), "line 2: this example has no task"),
    ("a.jsonl", LINE.replace("task", "topic") + LINE, "line 2: this example has a task"),
    ("a.json", f'[\n{LINE},\n{{"task": "a", "prompt": "b"}}]', "line 4: there is no 'completion' column"),
    ("a.json", f"[\n{LINE}", "line 1: not valid JSON .no ']' ends this list"),
    ("a.json", f"[\n{LINE}{LINE}]", "line 3: not valid JSON .no ',' comes before"),
    ("a.json", "[" * 100_000, "line 1: not valid JSON"),
    ("a.parquet", "PAR1", "is not a readable Parquet file"),
    ("a.xlsx", "PK", "is not a readable Excel workbook"),
    ("a.xls", "PK", "cannot read .xls files"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[case[2] for case in BROKEN])
def test_a_broken_file_is_refused_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(ValueError, match=f"{re.escape(name)}.*{message}"):
        read(name, content)


@pytest.mark.parametrize("suffix", WRITERS)
def test_an_example_may_have_100_000_characters(read, suffix):
    example = {"task": "a", "prompt": "b" * 99_998, "completion": "c"}
    assert read(f"a.{suffix}", WRITERS[suffix]([example])) == [example]
    with pytest.raises(ValueError, match="100,001 characters, and the limit is 100,000"):
        read(f"a.{suffix}", WRITERS[suffix]([{**example, "completion": "cc"}]))


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ("Title\n" + CLEAN, "skipped the text above the header, which is on line 2"),
        (CLEAN + HEADER, "line 7: skipped a repeat of the header"),
        (CLEAN + "Hotel.,b,c\n", "line 7: 'Hotel.' is a different task from 'hotel'"),
        (HEADER + 'a,"b,c\na,5",c\n', "lines 2 to 3: quotes make one example"),
        ("domain,prompt,completion\nx,b,c\n", "all its examples belong to the task 'a'"),
    ],
)
def test_a_likely_mistake_is_reported(read, caplog, content, warning):
    read("a.csv", CLEAN)
    assert not caplog.text
    read("a.csv", content)
    assert warning in caplog.text


def test_a_task_is_one_task_however_its_accents_are_stored(read):
    assert [row["task"] for row in read("a.csv", HEADER + "café,b,c\ncafe\u0301,b,c\n")] == ["café", "café"]


def test_columns_can_be_renamed(read):
    content = "Domain,User Text,prompt,completion\na,b,unused,c\n"
    columns = {"task": "domain", "prompt": "user_text", "prediction": "not asked for"}
    assert read("x.csv", content, columns=columns) == [json.loads(LINE)]
    with pytest.raises(ValueError, match=r"no 'topic' column.*--task-column"):
        read("x.csv", content, columns={"task": "topic"})


def test_a_prediction_may_be_empty_but_not_missing(read):
    example = {**json.loads(LINE), "prediction": ""}
    assert read("a.csv", as_table([example]), **SCORED) == [example]
    with pytest.raises(ValueError, match="line 1: 'prediction' is empty"):
        read("a.jsonl", as_lines([{**example, "prediction": None}]), **SCORED)


def test_an_optional_column_is_returned_if_any_row_has_it(read):
    content = '{"prompt": "a"}\n{"prompt": "b", "Dialogue ID": 7}\n'
    assert read("a.jsonl", content, required=("prompt",), optional=("task", "kind", "dialogue_id")) == [
        {"prompt": "a", "dialogue_id": ""},
        {"prompt": "b", "dialogue_id": "7"},
    ]


def test_a_file_with_no_task_column_is_one_task(read):
    assert read("taxi.csv", "prompt,completion\nb,c\n") == [{"task": "taxi", "prompt": "b", "completion": "c"}]


def test_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    table = {"Task": ["a", None, "b"], "prompt": ["x", None, "y"], "completion": [7, None, 8], "v": [[1], None, [2]]}
    pq.write_table(pa.table(table), path)
    dataset = read_examples(path)
    assert dataset.to_dict() == {"task": ["a", "b"], "prompt": ["x", "y"], "completion": ["7", "8"]}
    assert set(map(str, dataset.data.schema.types)) == {"string"}
    pq.write_table(pa.table({**table, "v": [[1], [3], [2]]}), path)
    with pytest.raises(ValueError, match=r"a\.parquet, row 2: 'Task' is empty"):
        read_examples(path)


def test_a_folder_has_one_file_a_task_in_natural_order(tmp_path, caplog):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "._step2.csv").write_bytes(b"\x00\x05")
    with pytest.raises(ValueError, match="has no data files"):
        read_examples(tmp_path)
    (tmp_path / "step10.jsonl").write_text('{"prompt": "b", "completion": "c"}')
    (tmp_path / "step2.csv").write_text("prompt,completion\nb,c\n")
    (tmp_path / "z.jsonl").write_text(LINE)
    assert read_examples(str(tmp_path))["task"][:] == ["step2", "step10", "a"]
    assert "skipped what is not a data file: notes.txt." in caplog.text


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(as_lines(EXAMPLES).encode("utf-16"))))
    assert read_examples("-").to_list() == EXAMPLES
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(LINE.replace("task", "topic").encode())))
    with pytest.raises(ValueError, match="standard input, line 1: there is no 'task' column"):
        read_examples("-")


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A Hub with the one dataset `acme/intents`. Returns the names that it was asked for."""
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["book", "cancel"]))
    splits = {
        "train": datasets.Dataset.from_dict({"text": ["Stop", "Go"], "label": [1, 0]}, features),
        "test": datasets.Dataset.from_dict({"text": ["Stop"], "label": [-1]}, features),
    }
    requests = []

    def load_dataset(name, config="plus", *, split):
        requests.append(name)
        if name == "acme/scripted":
            raise RuntimeError("Dataset scripts are no longer supported, but found scripted.py")
        if (name, config) != ("acme/intents", "plus"):
            raise datasets.exceptions.DatasetNotFoundError(f"Dataset '{name}' doesn't exist on the Hub")
        if split not in splits:
            raise ValueError(f'Unknown split "{split}". Should be one of {list(splits)}.')
        return splits[split]

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.chdir(tmp_path)
    return requests


def test_a_hub_dataset_may_name_its_configuration(hub):
    columns = {"prompt": "text", "completion": "label"}
    assert list(read_examples("acme/intents:plus", columns=columns)["prompt"]) == ["Stop", "Go"]
    with pytest.raises(FileNotFoundError):
        read_examples("acme/intents:small", columns=columns)


@pytest.mark.parametrize("text", ["task,prompt,completion\ntaxi,a cab,book\n", "task,prompt,completion\ntaxi,café,é\n"])
def test_ascii_and_utf8_get_no_warning(tmp_path, caplog, text):
    (tmp_path / "a.csv").write_text(text, "utf-8")
    assert len(read_examples(tmp_path / "a.csv")) == 1
    assert not caplog.records


def test_a_folder_of_splits_is_not_read_as_tasks(tmp_path):
    for name in ("train", "taxi"):
        (tmp_path / f"{name}.csv").write_text("prompt,completion\na,b\n")
    assert list(read_examples(tmp_path)["task"]) == ["taxi", "train"]
    (tmp_path / "Test.csv").write_text("prompt,completion\na,b\n")
    with pytest.raises(ValueError, match="named after the splits"):
        read_examples(tmp_path)


def test_a_hub_dataset(hub):
    columns = {"prompt": "text", "completion": "label"}
    assert read_examples("acme/intents", columns=columns).to_list() == [
        {"task": "intents", "prompt": "Stop", "completion": "cancel"},
        {"task": "intents", "prompt": "Go", "completion": "book"},
    ]
    with pytest.raises(ValueError, match=r"acme/intents \(test\), row 1: 'label' is empty"):
        read_examples("acme/intents", columns=columns, split="test")
    with pytest.raises(ValueError, match="split 'dev' of the Hub dataset acme/intents"):
        read_examples("acme/intents", columns=columns, split="dev")
    with pytest.raises(FileNotFoundError, match="acme/intnets: no such file or folder, and no Hub dataset"):
        read_examples("acme/intnets")


def test_a_hub_dataset_with_a_script_is_refused_with_the_fix(hub):
    with pytest.raises(ValueError, match=r"acme/scripted is built by a script.*Download its data files"):
        read_examples("acme/scripted")


@pytest.mark.parametrize(
    "name", ["a/b.jsonl.gz", "trian.jsonl", "dtaa/train.csv", "data/tasks", "tasks", "./a/b", "a/b/c", "a/b/", ""]
)
def test_a_mistyped_path_never_reaches_the_hub(hub, tmp_path, name):
    (tmp_path / "data").mkdir()
    with pytest.raises(FileNotFoundError, match="no such file or folder"):
        read_examples(name)
    assert hub == []


def test_split_by_task_keeps_the_order_of_tasks_and_rows():
    dataset = datasets.Dataset.from_list(EXAMPLES).select([3, 2, 1, 0])
    assert [(task, rows.to_list()) for task, rows in split_by_task(dataset).items()] == [
        ("taxi", [EXAMPLES[3], EXAMPLES[1]]),
        ("hotel", [EXAMPLES[2], EXAMPLES[0]]),
    ]
    with pytest.raises(ValueError, match="no 'task' column"):
        split_by_task(dataset.remove_columns("task"))


def test_a_new_task_that_is_nearly_a_known_one_is_reported(caplog):
    warn_of_similar_tasks(["Hotel", "taxi", "train"], iter(["hotel", "Taxi", "taxi"]), "more.csv")
    assert caplog.messages == ["more.csv: 'Hotel' is a different task from 'hotel'. If they are one, spell them alike."]
