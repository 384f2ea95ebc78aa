"""The real corpora against what the original benchmark's scripts make of them."""

import json
from collections import Counter
from operator import itemgetter

import pytest

from peft_tcl.dialogue import format_calls, load_out_of_scope, load_stream, parse_calls, score_predictions
from peft_tcl.dialogue.corpora import sgd
from peft_tcl.dialogue.examples import dialogue_examples
from peft_tcl.dialogue.names import WINDOWED_MODES


def reference(real_data, name):
    with open(real_data / "reference" / f"{name}.jsonl", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def by_dialogue(rows):
    return sorted(rows, key=itemgetter("dialogue_id"))


@pytest.fixture(scope="module")
def sgd_splits(sgd_dir):
    """Parsed once for all four modes."""
    return sgd.read(sgd.find(sgd_dir))


@pytest.mark.parametrize("mode", WINDOWED_MODES)
def test_sgd_examples_and_counts(real_data, sgd_splits, mode):
    firsts = {dialogue.task: dialogue for dialogue in reversed(sgd_splits["train"])}
    assert [row for task in sgd.TASKS for row in dialogue_examples(firsts[task], mode)] == reference(
        real_data, f"sgd_{mode}"
    )
    counts = json.loads((real_data / "reference" / "sgd_counts.json").read_bytes())
    for split, dialogues in sgd_splits.items():
        assert Counter(one.task for one in dialogues) == {task: counts[task][split]["dialogues"] for task in counts}
        examples = Counter(row["task"] for one in dialogues for row in dialogue_examples(one, mode))
        assert examples == {task: counts[task][split][mode] for task in counts}


def test_real_calls_round_trip(sgd_splits):
    for calls in {turn.calls for dialogue in sgd_splits["test"] for turn in dialogue.turns}:
        assert tuple(parse_calls(format_calls(calls))) == calls


@pytest.mark.parametrize("mode", ["e2e", "nlg"])
def test_taskmaster_examples(real_data, mode):
    stream = load_stream("taskmaster", real_data / "data", mode=mode)
    rows = [row for splits in stream.values() for split in splits.values() for row in split.to_list()]
    expected = reference(real_data, f"taskmaster1_{mode}") + reference(real_data, f"taskmaster2_{mode}")
    assert by_dialogue(rows) == by_dialogue(expected)


@pytest.mark.parametrize("mode", ["e2e", "nlg"])
def test_multiwoz_examples(real_data, mode):
    stream = load_stream("multiwoz", real_data / "data", mode=mode)
    expected = reference(real_data, f"multiwoz_{mode}")
    wanted = {row["dialogue_id"] for row in expected}
    rows = [row for splits in stream.values() for row in splits["validation"].to_list() if row["dialogue_id"] in wanted]
    assert by_dialogue(rows) == by_dialogue(expected)


def test_multiwoz_22_in_its_official_layout(real_data):
    stream = load_stream("multiwoz", real_data / "data" / "multiwoz22" / "layout_sample", mode="dst")
    rows = [row for splits in stream.values() for row in splits["train"]]
    assert rows
    assert all(parse_calls(row["completion"])[0].name.startswith(row["task"].removeprefix("MWOZ_")) for row in rows)


def test_clinc150_sizes(real_data):
    stream = load_stream("clinc150", real_data / "data")
    assert list(stream) == list(json.loads((real_data / "data" / "clinc150" / "domains.json").read_bytes()))
    for splits in stream.values():
        assert splits.num_rows == {"train": 1500, "validation": 300, "test": 450}
        assert len(set(splits["test"]["completion"][:])) == 15
    assert len(load_out_of_scope(real_data / "data")) == 1000


@pytest.mark.parametrize("with_kind", [True, False])
def test_the_todcl_scorer_gives_the_original_scores(real_data, with_kind):
    rows = [row if with_kind else {**row, "kind": None} for row in reference(real_data, "scored")]
    expected = json.loads((real_data / "reference" / "scored_expected.json").read_bytes())
    assert {name: round(score, 2) for name, score in score_predictions(rows, "todcl").items()} == expected


def test_gold_answers_are_perfect_under_the_strict_scorer(real_data):
    rows = [{**row, "prediction": row["completion"]} for row in reference(real_data, "scored")]
    scores = score_predictions(rows)
    assert [scores[name] for name in ("intent_accuracy", "jga", "bleu")] == pytest.approx([100] * 3)
