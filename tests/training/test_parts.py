"""The trainer's parts, each without a trainer."""

import json
from types import SimpleNamespace

import pytest
import tiny
import torch
import torch.nn.functional as F
from torch.utils.data import RandomSampler, SequentialSampler
from transformers import EarlyStoppingCallback, TrainerControl, TrainerState

from peft_tcl import ContinualTrainingArguments
from peft_tcl.training.evaluation import LossTotals, logged_evaluation
from peft_tcl.training.examples import collate
from peft_tcl.training.inputs import Encoder
from peft_tcl.training.objective import BatchLosses
from peft_tcl.training.plan import Request, make_plan
from peft_tcl.training.resume.checkpoints import SEAL, Checkpoints, last_whole_checkpoint
from peft_tcl.training.resume.seeds import Seeds
from peft_tcl.utils.files import write_whole
from peft_tcl.utils.options import overridden


def arguments(folder, **options):
    return ContinualTrainingArguments(str(folder), bf16=False, **options)


def test_a_batchs_losses_are_told_apart_at_the_completion():
    model = tiny.bank_model()
    rows = [
        {"input_ids": ids, "labels": [-100, *ids[1:]], "prompt_length": 3} for ids in ([0, 7, 8, 9, 10], [0, 9, 8, 7])
    ]
    ids = torch.tensor(rows[0]["input_ids"])
    each = F.cross_entropy(model(input_ids=ids[None]).logits[0, :-1], ids[1:], reduction="none").tolist()
    losses = BatchLosses.of(model, collate(rows), fused=True)
    assert losses.sums()[0].tolist() == pytest.approx([sum(each[:2]), 2, sum(each[2:]), 2], rel=1e-5)
    assert (losses.sums()[1, 1::2].tolist(), losses.tokens) == ([2, 1], 7)


def test_an_evaluation_weighs_tokens_and_not_batches():
    totals = LossTotals()
    totals.add(torch.tensor([[4.0, 2, 1, 1]]))
    totals.add(torch.tensor([[0.0, 0, 5, 2], [2, 1, 6, 3]]))
    assert totals.metrics("test") == {"test_loss": 2, "test_completion_loss": 2, "test_prompt_loss": 2}
    totals = LossTotals()
    totals.add(torch.tensor([[0.0, 0, 3, 2]]))
    assert totals.metrics("eval") == {"eval_loss": 1.5, "eval_completion_loss": 1.5}


def test_the_final_evaluation_is_that_of_the_weights_that_were_kept():
    log = [{"step": 2, "eval_loss": 1.0}, {"step": 4, "eval_loss": 3.0}, {"step": 4, "loss": 0.1}]
    state = TrainerState(global_step=4, log_history=log, best_model_checkpoint="a-run/checkpoint-2")
    assert [logged_evaluation(state, best)["eval_loss"] for best in (True, False)] == [1, 3]
    assert logged_evaluation(TrainerState(global_step=5, log_history=log), True) is None


@pytest.mark.parametrize(
    ("update", "expected"), [(False, [("taxi", False)]), (True, [("hotel", True), ("taxi", False)])]
)
def test_a_plan_skips_or_updates_known_tasks_and_writes_nothing(update, expected, tmp_path):
    encoder = Encoder(tiny.bank_model(["hotel"]), tiny.tokenizer(), arguments(tmp_path))
    plan = make_plan(Request({task: tiny.dataset(task) for task in ("hotel", "taxi")}, update, True), encoder, {})
    assert [(lesson.task, lesson.update) for lesson in plan.lessons] == expected
    assert plan.tasks[-1].train[0]["input_ids"][-1] == 0 and not list(tmp_path.iterdir())


def test_an_epochs_order_follows_from_the_task_and_the_epoch_alone(tmp_path):
    seeds, args = Seeds(), arguments(tmp_path)
    sampler, fixed = seeds.sampler(RandomSampler(range(20)), args), SequentialSampler(range(20))

    def order(task, epoch):
        seeds.task, seeds.epoch = task, epoch
        torch.rand(1)
        return tuple(sampler)

    assert len({order("a", 0), order("a", 1), order("b", 0), order("a", 0)}) == 3
    assert seeds.sampler(fixed, args) is fixed


def test_a_checkpoint_at_an_epochs_end_waits_for_its_evaluation_and_restores_what_it_saw(tmp_path):
    args, state = arguments(tmp_path, save_strategy="steps"), TrainerState(global_step=4, epoch=1.0)
    control, stopping, restored = TrainerControl(should_save=True), EarlyStoppingCallback(3), []

    def save():
        with checkpoints.writing(args, state) as folder:
            write_whole(folder / "weights", b"abc")

    counters = SimpleNamespace(read=lambda: {"logged": 2.5}, write=restored.append)
    checkpoints = Checkpoints(save, counters, lambda: [stopping])
    with checkpoints.step_end(args, state, control, epoch=0):
        assert not control.should_save
    assert last_whole_checkpoint(tmp_path) is None
    stopping.early_stopping_patience_counter, control.should_training_stop = 3, True
    checkpoints.settle(args, state, control)
    assert json.loads((tmp_path / "checkpoint-4" / SEAL).read_text())["files"] == {"weights": 3}

    (tmp_path / "checkpoint-8").mkdir()  # which a kill left unsealed
    control, stopping = TrainerControl(), EarlyStoppingCallback(3)
    with checkpoints.resuming(args) as checkpoint:
        checkpoints.on_train_begin(args, state, control)
    assert [checkpoint] == list(tmp_path.iterdir()) == [tmp_path / "checkpoint-4"]
    assert (restored, control.should_training_stop) == ([{"logged": 2.5}], True)
    assert stopping.early_stopping_patience_counter == 3


def test_overridden_attributes_come_back_after_an_error():
    owner = SimpleNamespace(a=1, b=2)
    with pytest.raises(ZeroDivisionError), overridden(owner, a=0):
        owner.b / owner.a
    assert vars(owner) == {"a": 1, "b": 2}
