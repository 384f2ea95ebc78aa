import os
import tarfile

import datasets
import pytest

from peft_tcl.dialogue import STREAMS, load_stream
from peft_tcl.dialogue import cache as cache_module
from peft_tcl.dialogue.corpora import sgd

TASKS = ["sgd_alarm", "sgd_buses", "sgd_weather"]


@pytest.fixture
def data(corpora):
    corpora.sgd()
    return corpora.root


@pytest.fixture
def files_read(monkeypatch):
    paths, read = [], sgd.read_json
    monkeypatch.setattr(sgd, "read_json", lambda path, *rest: paths.append(path) or read(path, *rest))
    return paths


def test_a_stream_maps_tasks_to_three_splits(data):
    stream = load_stream("sgd", data)
    assert list(stream) == TASKS
    assert isinstance(stream["sgd_buses"], datasets.DatasetDict)
    assert stream["sgd_buses"].num_rows == {"train": 28, "validation": 4, "test": 8}
    assert stream["sgd_buses"]["validation"][0] == {
        "task": "sgd_buses",
        "dialogue_id": "d14",
        "kind": "api",
        "prompt": "USER: Number 14.",
        "completion": 'Find(number="14")',
    }


def test_tasks_picks_and_orders(data):
    assert list(load_stream("sgd", data, tasks=["sgd_weather", "sgd_alarm"])) == ["sgd_weather", "sgd_alarm"]


def test_an_order_is_a_repeatable_shuffle(data):
    orders = [tuple(load_stream("sgd", data, order=order)) for order in (0, 1, 2, 3, 4, 0)]
    assert orders[0] == orders[-1]
    assert len(set(orders)) > 2
    assert all(sorted(order) == TASKS for order in orders)


def test_a_sample_is_seeded_nested_in_corpus_order_and_blind_to_other_tasks(data):
    def sample(cap, **options):
        return load_stream("sgd", data, max_examples=cap, **options)["sgd_buses"]["train"].to_list()

    whole, large, small = sample(None), sample(12), sample(5)
    assert (len(whole), len(large), len(small)) == (28, 12, 5)
    assert large == [row for row in whole if row in large] != whole[:12]
    assert small == [row for row in large if row in small]
    assert small == sample(5, tasks=["sgd_buses"]) == sample({"train": 5}, order=3) != sample(5, seed=1)


def test_a_mapping_caps_only_its_splits(data):
    splits = load_stream("sgd", data, max_examples={"validation": 0, "test": 3})["sgd_alarm"]
    assert splits.num_rows == {"train": 28, "validation": 0, "test": 3}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("sdg", {}, "Unknown stream 'sdg'.*todcl37"),
        ("sgd", {"mode": "chat"}, "no mode 'chat'.*e2e"),
        ("clinc150", {"mode": "dst"}, r"no mode 'dst'.*\['intent'\]"),
        ("sgd", {"tasks": ["sgd_bus"]}, "Unknown task 'sgd_bus'.*sgd_buses"),
        ("sgd", {"tasks": ["sgd_homes"]}, "no examples of 'sgd_homes'"),
        ("sgd", {"tasks": ["sgd_alarm", "sgd_alarm"]}, "none twice"),
        ("sgd", {"tasks": []}, "at least one task"),
        ("sgd", {"max_examples": -1}, "got -1"),
        ("sgd", {"max_examples": 0.5}, "got 0.5"),
        ("sgd", {"max_examples": {"dev": 1}}, "Unknown split 'dev'"),
        ("blurry16", {}, "no example of any task"),
    ],
)
def test_bad_arguments_are_explained(data, name, options, message):
    with pytest.raises(ValueError, match=message):
        load_stream(name, data, **options)


@pytest.mark.parametrize("name", STREAMS)
def test_a_folder_without_the_corpus_says_what_was_expected(corpora, name):
    with pytest.raises(FileNotFoundError, match=r"Found no \w+ corpus in .*Expected .*\.json"):
        load_stream(name, corpora.root)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load_stream(name, corpora.root / "absent")


def test_a_partial_corpus_says_what_is_missing_even_from_the_cache(data, caplog):
    load_stream("todcl37", data)
    caplog.clear()
    assert list(load_stream("todcl37", data)) == TASKS
    for missing in ("no taskmaster corpus", "no multiwoz corpus", "train/dialogues_{002,", "34 of the", "MWOZ_taxi"):
        assert missing in caplog.text


def test_a_corpus_is_found_under_its_clone_name_or_packed(corpora, tmp_path):
    folder = corpora.sgd(folder="dstc8-schema-guided-dialogue").parents[1]
    with tarfile.open(tmp_path / "sgd.tar.xz", "w:xz") as archive:
        archive.add(folder, "sgd")
    for data_dir in (folder, str(corpora.root), tmp_path):
        assert list(load_stream("sgd", data_dir)) == TASKS

    (tmp_path / "sgd.tar.xz").write_bytes((tmp_path / "sgd.tar.xz").read_bytes()[:200])
    with pytest.raises(ValueError, match=r"sgd\.tar\.xz is not a whole tar archive"):
        load_stream("sgd", tmp_path)


def test_files_are_parsed_once_until_the_code_changes(data, files_read, monkeypatch):
    first = load_stream("sgd", data)["sgd_alarm"]["test"].to_list()
    assert load_stream("sgd", data, order=1)["sgd_alarm"]["test"].to_list() == first
    assert len(files_read) == 1
    monkeypatch.setattr(cache_module, "_code_hashes", lambda: ["edited"])
    load_stream("sgd", data)
    assert len(files_read) == 2


def test_an_edit_that_keeps_size_and_time_is_noticed(corpora):
    path = corpora.sgd()
    load_stream("sgd", corpora.root)
    before = path.stat()
    path.write_text(path.read_text().replace("Found it.", "Lost one."))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_stream("sgd", corpora.root)["sgd_alarm"]["test"][1]["completion"] == "Lost one."


def test_modes_and_streams_do_not_share_cached_examples(corpora):
    corpora.sgd(services=["Alarm_1", "Alarm_1 Homes_1"])
    assert load_stream("sgd", corpora.root, mode="nlg")["sgd_alarm"]["train"][0]["completion"] == "Found it."
    assert load_stream("sgd", corpora.root, mode="intent")["sgd_alarm"]["train"][0]["completion"] == "find"
    assert list(load_stream("blurry16", corpora.root, mode="intent")) == ["sgd_alarm+sgd_homes"]


def test_an_unusable_cache_costs_only_time(data, cache, caplog):
    cache.parent.write_text("a file where the folder should be")
    assert list(load_stream("sgd", data)) == TASKS
    assert "HF_DATASETS_CACHE" in caplog.text


def test_a_damaged_cache_says_what_to_delete(data, cache):
    load_stream("sgd", data)
    next(cache.rglob("*.arrow")).write_bytes(b"not arrow")
    with pytest.raises(OSError, match=r"damaged .*Delete that folder"):
        load_stream("sgd", data)
