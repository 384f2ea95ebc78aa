import pytest
from datasets import Dataset

from peft_tcl.benchmark.holdout import hold_out
from peft_tcl.benchmark.plan import data_hash, task_orders


def test_orders_differ_until_none_is_left_and_only_grow():
    orders = task_orders(list("abc"), 8, "later", 0)
    assert orders[0] == list("abc") and len({tuple(order) for order in orders[:6]}) == 6
    assert orders[:3] == task_orders(list("abc"), 3, "later", 0)
    assert task_orders(["a"], 2, "all", 0) == [["a"], ["a"]]
    assert task_orders(list("abc"), 2, "none", 0) == [list("abc")] * 2
    assert task_orders(list("abcdefg"), 1, "all", 0) != [list("abcdefg")]


def test_the_hash_tells_fields_and_splits_apart():
    def hashed(prompt, completion, split="train"):
        return data_hash({"taxi": {split: [{"prompt": prompt, "completion": completion}]}})

    assert len({hashed("ab", "c"), hashed("ab", "c"), hashed("a", "bc"), hashed("ab", "c", "test")}) == 3


@pytest.mark.parametrize("column", ["dialogue_id", "prompt"])
def test_the_cut_keeps_dialogues_and_repeated_prompts_on_one_side(column):
    dataset = Dataset.from_list([{"prompt": f"p{row}", column: f"{row % 10}"} for row in range(30)])
    splits = hold_out("taxi", dataset, 0.2, 0, {})
    assert (len(splits["train"]), len(splits["test"])) == (24, 6)
    assert not set(splits["train"][column]) & set(splits["test"][column])
    capped = hold_out("taxi", dataset, 0.2, 0, {"train": 5})
    assert len(capped["train"]) == 5 and capped["test"].to_list() == splits["test"].to_list()


def test_one_prompt_cannot_be_cut():
    with pytest.raises(ValueError, match=r"'taxi' has only one .* --test-data"):
        hold_out("taxi", Dataset.from_dict({"prompt": ["a", "a"]}), 0.2, 0, {})
