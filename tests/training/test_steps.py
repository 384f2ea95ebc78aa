import pytest
import tiny
import torch
import torch.nn.functional as F
from transformers import TrainerCallback

from peft_tcl import Strategy, use_task
from peft_tcl.bank.tasks import require_bank

DATA = tiny.dataset("hotel").select(range(8))


class Pull(Strategy):
    def penalty(self, trainer):
        return sum((block.delta - 1).square().sum() for block in require_bank(trainer.model).blocks) * 1e-3


class KeepGradients(TrainerCallback):
    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.gradients = [weight.grad.clone() for weight in model.parameters() if weight.requires_grad]


def first_gradients(folder, strategy=None, options=None, **arguments):
    kept = KeepGradients()
    options = {"callbacks": [kept], "strategy": strategy, **(options or {})}
    trainer = tiny.trainer(
        tiny.bank_model(["taxi"]), folder, max_steps=1, max_grad_norm=0, options=options, **arguments
    )
    trainer.train_task("hotel", DATA)
    return kept.gradients


def test_accumulation_does_not_change_gradients_or_penalties(tmp_path):
    whole = first_gradients(tmp_path, Pull())
    torch.testing.assert_close(
        first_gradients(tmp_path, Pull(), per_device_train_batch_size=4, gradient_accumulation_steps=2), whole
    )
    # The penalty's gradient on each entry of delta, which starts at zero, is -2e-3.
    differences = [(a - b).mean().item() for a, b in zip(whole, first_gradients(tmp_path), strict=True)]
    assert differences == pytest.approx([-2e-3, -2e-3], abs=1e-6)


def test_gradients_equal_those_of_the_stock_loss(tmp_path):
    def stock(outputs, labels, num_items_in_batch):
        return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], reduction="sum") / num_items_in_batch

    expected = first_gradients(tmp_path, options={"compute_loss_func": stock})
    # The embedding has none at the first step of a task that starts from a blank adapter.
    assert all(gradient.any() for gradient in expected if gradient.numel() > 1)
    for settings in ({}, {"fused_loss": False}, {"gradient_checkpointing": True}):
        torch.testing.assert_close(first_gradients(tmp_path, prompt_loss_weight=1, **settings), expected)


def test_prompt_tokens_count_by_their_weight(tmp_path):
    none, half, full = (first_gradients(tmp_path, prompt_loss_weight=weight) for weight in (0, 0.5, 1))
    assert not torch.allclose(none[-1], full[-1])
    torch.testing.assert_close(half, [(a + b) / 2 for a, b in zip(none, full, strict=True)])


@pytest.mark.parametrize("batch_size", [1, 3])
def test_evaluate_task_gives_losses_for_each_token(batch_size, tmp_path):
    model, tokenizer = tiny.bank_model(), tiny.tokenizer()
    prompt_losses, completion_losses = [], []
    for row in DATA:
        prompt = tokenizer.encode(row["prompt"])
        ids = torch.tensor([0, *prompt, *tokenizer.encode("hotel"), 0])
        losses = F.cross_entropy(tiny.logits(model, "taxi", ids[None])[0, :-1], ids[1:], reduction="none")
        prompt_losses += losses[: len(prompt)].tolist()
        completion_losses += losses[-2:].tolist()
    metrics = tiny.trainer(model, tmp_path, per_device_eval_batch_size=batch_size).evaluate_task("taxi", DATA)
    expected = {"prompt_loss": prompt_losses, "completion_loss": completion_losses}
    for name, losses in {**expected, "loss": prompt_losses + completion_losses}.items():
        assert metrics[name] == pytest.approx(sum(losses) / len(losses), rel=1e-5)


def test_metrics_and_predict_get_logits_with_fusion_on_and_off(tmp_path):
    def accuracy(prediction):
        hits = prediction.predictions[:, :-1].argmax(-1) == prediction.label_ids[:, 1:]
        return {"accuracy": hits.mean(), "peak": prediction.predictions.max()}

    model, results = tiny.bank_model(), []
    for fused in (True, False):
        trainer = tiny.trainer(model, tmp_path, fused_loss=fused, options={"compute_metrics": accuracy})
        metrics = trainer.evaluate_task("taxi", DATA)
        with use_task(model, "taxi"):
            predictions = trainer.predict(DATA).predictions
        assert predictions.shape == (8, 8, len(tiny.VOCABULARY))
        results.append([metrics["loss"], metrics["accuracy"], metrics["peak"], predictions.sum()])
    assert results[0] == pytest.approx(results[1])
    assert tiny.trainer(model, tmp_path).evaluate_task("taxi", DATA)["loss"] == pytest.approx(results[0][0])


def test_predictions_come_in_the_order_of_the_dataset(tmp_path):
    labels = tiny.trainer(tiny.bank_model(), tmp_path).predict(DATA).label_ids
    texts = [tiny.tokenizer().decode(row[row > 0]) for row in labels]
    assert texts == [row["prompt"] + row["completion"] for row in DATA]
