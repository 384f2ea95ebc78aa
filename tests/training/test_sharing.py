"""A start that all rows of a batch have is computed once, and padding is left out."""

import pytest
import tiny
import torch

from peft_tcl.training.examples import collate

START = [1, *range(10, 40)]


def rows(prompt_labels):
    found = []
    for own in ([5, 6, 7], [6], [7, 5, 5, 6, 8], [9, 9]):
        ids = [*START, *own, 4, 2]
        labels = [*(START if prompt_labels else [-100] * len(START)), *own, 4, 2]
        found.append({"input_ids": ids, "labels": labels, "prompt_length": len(ids) - 2, "length": len(ids)})
    return found


def step(trainer, batch):
    """The loss, the gradient, and the tokens that the model read."""
    model, read = trainer.model.train(), []
    hook = model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel()))
    loss = trainer.compute_loss(model, batch)
    hook.remove()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
    return loss, torch.cat([each.flatten() for each in gradients]), sum(read)


def trainer_of(base, folder, **config):
    model = tiny.bank_model(base=base, **config)
    model.add_task("new")
    torch.manual_seed(0)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.1)
    trainer = tiny.trainer(model, folder)
    step(trainer, collate(rows(False)[:1]))  # which checks the head
    return trainer


@pytest.mark.parametrize("prompt_labels", [False, True])
@pytest.mark.parametrize(
    ("model_type", "options", "adapter_type"),
    [
        ("llama", {"num_key_value_heads": 1}, "lora"),
        ("qwen3", {}, "bottleneck"),
        ("gpt2", dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop", "summary_first_dropout"), 0.0), "lora"),
    ],
)
def test_the_loss_and_gradient_are_those_of_whole_rows(model_type, options, adapter_type, prompt_labels, tmp_path):
    trainer = trainer_of(tiny.base_model(model_type, **options), tmp_path, adapter_type=adapter_type)
    batch = collate(rows(prompt_labels))
    *shared, read = step(trainer, batch)
    *whole, all_read = step(trainer, {key: value for key, value in batch.items() if key != "shared"})
    torch.testing.assert_close(shared, whole, atol=1e-5, rtol=1e-4)
    assert whole[1].norm() > 0.01 and read == all_read - 3 * (len(START) - 1)


@pytest.mark.parametrize(
    ("model_type", "options", "checkpoints"),
    [("llama", {"attention_dropout": 0.1}, False), ("mistral", {"sliding_window": 3}, False), ("llama", {}, True)],
)
def test_rows_stay_whole_where_sharing_would_change_them(model_type, options, checkpoints, tmp_path):
    trainer, batch = trainer_of(tiny.base_model(model_type, **options), tmp_path), collate(rows(False))
    if checkpoints:
        trainer.model.gradient_checkpointing_enable({"use_reentrant": False})
    assert "shared" in batch and step(trainer, batch)[2] == batch["input_ids"].numel()


@pytest.mark.parametrize(("start", "tokens"), [([1], 2 * 103 + 2 * 7), (START, 2 * 133 + 2 * 37 - 2 * 30)])
@pytest.mark.parametrize("adapter_type", ["lora", "bottleneck"])
def test_rows_of_unlike_length_take_passes_of_their_own(start, tokens, adapter_type, tmp_path):
    base = tiny.base_model("llama", max_position_embeddings=256)
    trainer, found = trainer_of(base, tmp_path, adapter_type=adapter_type), []
    for first, count in ((5, 3), (6, 101), (7, 5), (8, 100)):
        ids = [*start, first, *(5 + place % 7 for place in range(count))]
        found.append({"input_ids": ids, "labels": ids, "prompt_length": len(start) + 2, "length": len(ids)})
    batch = collate(found)
    *split, read = step(trainer, batch)
    positions = torch.arange(batch["input_ids"].shape[1])[None]  # with which a batch is left as it is
    *whole, all_read = step(trainer, batch | {"position_ids": positions})
    torch.testing.assert_close(split, whole, atol=1e-5, rtol=1e-4)
    assert whole[1].norm() > 0.01 and (read, all_read) == (tokens, batch["input_ids"].numel())
