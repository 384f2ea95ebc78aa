"""The tree gives what whole rows give, with fewer tokens through the model."""

import threading

import pytest
import tiny
import torch

from peft_tcl import use_task
from peft_tcl.training.correction.kfac import KFAC
from peft_tcl.training.correction.replies import Replies, Score, TreeReplies, replies_of, row_of
from peft_tcl.training.inputs import Encoder

START = [3, 4, 5, 6, 7, 8, 9, 10]
ROWS = [
    row_of([*START, 11], [12, 13]),
    row_of([*START, 14, 4], [5, 6, 7]),
    row_of(START[:3], [9]),
    row_of([*START, 11], [3]),
]
BASES = pytest.mark.parametrize(
    ("base", "adapter_type"), [("llama", "lora"), ("gpt2", "bottleneck"), ("gpt_neox", "lora")]
)


@pytest.fixture
def runners(tmp_path, monkeypatch):
    """Whole rows and the tree, for an open task of three blocks, of which the last two may change."""
    monkeypatch.setattr("peft_tcl.training.correction.replies.UPPER_BLOCKS", 2)
    monkeypatch.setattr("peft_tcl.training.correction.prefix_tree.CPU_PASS_TOKENS", 5)

    def make(base="llama", adapter_type="lora", **overrides):
        model = tiny.bank_model(
            ["taxi"], tiny.base_model(base, num_hidden_layers=3, **overrides), adapter_type=adapter_type
        )
        encoder = Encoder(model, tiny.tokenizer(), tiny.trainer(model, tmp_path).args)
        model.add_task("taxi", update=True)
        return Replies(encoder), replies_of(encoder, has_conversations=True, upper_only=True)

    return make


def raise_first_token(tree):
    steering, score = KFAC(tree.model, tree.frozen_blocks), Score(ROWS[0], torch.tensor([1.0, 0.0]))
    with steering.watching():
        for _, terms in tree.scores([Score(row, torch.eye(row["length"] - row["prompt_length"])[0]) for row in ROWS]):
            steering.protect(terms)
        passes = [steering.gradients(terms) for _, terms in tree.scores([score])]
    steering.step(passes, torch.tensor([0.5]), torch.zeros(1))
    tree.weights_changed()


@BASES
def test_chances_are_those_of_whole_rows_before_and_after_a_step(runners, base, adapter_type):
    whole, tree = runners(base, adapter_type)
    assert isinstance(tree, TreeReplies) and len(tree.frozen_blocks) == 1
    before = whole.chances(ROWS)
    torch.testing.assert_close(tree.chances(ROWS), before)
    raise_first_token(tree)
    after = whole.chances(ROWS)
    torch.testing.assert_close(tree.chances(ROWS), after)
    assert after[0][0].logit() > before[0][0].logit() + 0.1


def test_a_shared_token_runs_once_and_goes_through_the_frozen_blocks_only_the_first_time(runners):
    _, tree = runners()
    blocks, counts = tree.model.get_base_model().model.layers, [0, 0]

    def counter(index):
        def count(module, args):
            counts[index] += args[0].shape[1]

        return count

    for index in range(2):
        blocks[index].mlp.register_forward_pre_hook(counter(index))
    tree.chances(ROWS)
    assert counts == [14, 14]  # the start, 11 12, and 14 4 5 6
    tree.weights_changed()
    tree.chances(ROWS)
    assert counts == [14, 28]


@BASES
@pytest.mark.parametrize("stop", [None, 4])
def test_it_writes_what_generate_writes(runners, base, adapter_type, stop):
    prompts = [START, [*START, 3, 4], START[:2] * 3]
    whole, tree = (
        each.write(prompts, 20, lambda _, tokens: len(tokens) == stop or tokens[-1] == 0)
        for each in runners(base, adapter_type)
    )
    assert tree == whole and max(map(len, tree)) == (stop or 20)


def test_a_tree_that_outgrows_its_memory_starts_afresh(runners, monkeypatch):
    whole, tree = runners()
    monkeypatch.setattr("peft_tcl.training.correction.prefix_tree.MAX_BYTES", 1)
    assert [len(batch) for batch in tree.tree.batches([row["input_ids"] for row in ROWS])] == [1] * len(ROWS)
    torch.testing.assert_close(tree.chances(ROWS), whole.chances(ROWS))


def test_another_thread_runs_all_blocks_meanwhile(runners):
    _, tree = runners()
    model, found = tree.model, []
    expected = tiny.logits(model, "taxi")
    tree.chances(ROWS)

    def interrupt(module, args):
        if threading.current_thread() is threading.main_thread() and not found:
            other = threading.Thread(target=lambda: found.append(tiny.logits(model, "taxi")))
            other.start()
            other.join()

    model.get_base_model().model.norm.register_forward_pre_hook(interrupt)
    with use_task(model, "taxi"):
        tree.chances(ROWS)
    assert torch.equal(found[0], expected)


def test_a_model_with_a_sliding_window_runs_whole_rows(runners):
    assert type(runners("mistral", sliding_window=4)[1]) is Replies
