"""With no `max_length`, long examples go in smaller batches, and a step stays the same."""

import logging

import pytest
import tiny
import torch

from peft_tcl.training import batches


def run(folder, **arguments):
    """The model, its metrics, and the rows in each of its passes."""
    model = tiny.bank_model(["taxi"])
    sizes = []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, output: sizes.append(len(output)))
    trainer = tiny.trainer(model, folder, num_train_epochs=2, **arguments)
    output = trainer.train_task("hotel", tiny.dataset("hotel"), tiny.dataset("hotel"))
    return trainer, output, sizes


@pytest.mark.parametrize(("tokens", "most"), [(30, 3), (5, 1)])
def test_no_pass_is_too_large_and_the_task_learns_the_same(tokens, most, tmp_path, monkeypatch, caplog):
    whole, expected, sizes = run(tmp_path)
    assert max(sizes) == 8
    monkeypatch.setattr(batches, "BATCH_TOKENS", tokens)
    with caplog.at_level(logging.INFO, batches.__name__):
        split, output, sizes = run(tmp_path)
    assert max(sizes) == most
    assert caplog.text.count("each step accumulates") == 1
    assert output.global_step == expected.global_step
    assert output.metrics["eval_loss"] == pytest.approx(expected.metrics["eval_loss"], rel=1e-3)
    torch.testing.assert_close(tiny.logits(split.model, "hotel"), tiny.logits(whole.model, "hotel"), atol=1e-2, rtol=0)
    assert (split.args.per_device_train_batch_size, split.args.gradient_accumulation_steps) == (8, 1)


def test_a_given_max_length_keeps_the_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_TOKENS", 5)
    assert max(run(tmp_path, max_length=64)[2]) == 8


def test_a_short_task_after_a_long_one_has_whole_batches_again(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "BATCH_TOKENS", 50)
    trainer, _, sizes = run(tmp_path)
    assert max(sizes) < 8
    trainer.train_task("train", tiny.dataset("train").select([0, 4, 8, 12] * 2))
    assert max(sizes) == 8
