"""With no rate given, the trainer finds one that suits the base."""

import logging
import math

import chats
import pytest
import tiny
import torch
from datasets import concatenate_datasets
from peft import get_peft_model
from transformers import TrainerCallback

from peft_tcl.bank.manifest import RATE
from peft_tcl.bank.tasks import require_bank
from peft_tcl.baselines import FullWeightsConfig, LoraBankConfig
from peft_tcl.training import rates
from peft_tcl.training.correction.kfac import KFAC
from peft_tcl.tuners.masked import MaskedAdapterConfig

each_adapter = pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])
SCALES = (0.002, 0.2)


@torch.no_grad()
def scaled_base(scale):
    """The same function at any scale: the residual stream is `scale` times as large, and the norms undo that."""
    base = tiny.base_model("llama", rms_norm_eps=1e-12, tie_word_embeddings=False)
    for name, weight in base.model.named_parameters():
        if "norm" not in name:
            weight.mul_(scale)
        elif "layers" in name:
            weight.div_(scale)
    return base


def rate_of(model, task="hotel"):
    return require_bank(model).task_info(task)[RATE]


def learned(folder, scale, adapter_type, rate):
    """The completion loss after training, and the rate."""
    model = tiny.fresh_model(scaled_base(scale), adapter_type=adapter_type)
    data = concatenate_datasets([tiny.dataset(task) for task in tiny.WORDS])
    trainer = tiny.trainer(model, folder, learning_rate=rate, max_steps=40)
    try:
        metrics = trainer.train_task("hotel", data, data).metrics
    except FloatingPointError:
        return math.inf, rate
    return metrics["eval_completion_loss"], rate_of(model)


class PeakRate(TrainerCallback):
    def on_train_begin(self, *args, lr_scheduler, **kwargs):
        self.rates = set(lr_scheduler.base_lrs)


def watched(model, folder, options=None, **arguments):
    seen = PeakRate()
    options = {"callbacks": [seen], **(options or {})}
    return tiny.trainer(model, folder, options=options, **{"learning_rate": None, "max_steps": 2, **arguments}), seen


@pytest.mark.parametrize(
    ("adapter_type", "goal", "fixed_rates"), [("lora", 0.7, (3e-4, 1e-3, 3e-3)), ("bottleneck", 1.3, (1e-3, 3e-3))]
)
def test_the_default_suits_two_bases_a_hundredfold_apart(adapter_type, goal, fixed_rates, tmp_path):
    (small, low), (large, high) = (learned(tmp_path, scale, adapter_type, None) for scale in SCALES)
    assert high > 5 * low
    assert max(small, large) < goal  # from over 5
    for rate in fixed_rates:
        worse_first = SCALES if rate**2 > low * high else SCALES[::-1]
        assert any(learned(tmp_path, scale, adapter_type, rate)[0] > goal for scale in worse_first)


@each_adapter
def test_giving_the_found_rate_trains_the_same_bank(adapter_type, tmp_path, caplog):
    def train(rate):
        model = tiny.bank_model(["taxi"], tiny.base_model(resid_pdrop=0.1), adapter_type=adapter_type)
        trainer, seen = watched(model, tmp_path, learning_rate=rate)
        trainer.train_task("hotel", tiny.dataset("hotel"))
        assert seen.rates == {rate_of(model)}
        assert trainer.args.learning_rate == rate
        return model

    with caplog.at_level(logging.INFO, rates.__name__):
        found = train(None)
        given = train(rate_of(found))
    assert caplog.text.count(f"The learning rate is {rate_of(found):g}") == 1
    assert torch.equal(tiny.logits(found, "hotel"), tiny.logits(given, "hotel"))


@pytest.mark.parametrize("config", [{}, {"adapter_type": "lora"}, {"norm": "post", "hypernetwork": "linear"}])
def test_a_later_task_an_update_and_a_plain_run_get_the_first_tasks_rate(config, tmp_path):
    model = tiny.fresh_model(scaled_base(0.01), **config)
    trainer, seen = watched(model, tmp_path)
    trainer.train_task("hotel", tiny.dataset("hotel"))
    first = seen.rates
    assert first != {rates.FALLBACK_RATE}
    for name in ("taxi", "hotel"):
        trainer.train_task(name, tiny.dataset(name), update=name == "hotel")
        assert seen.rates == first
    model.add_task("train")
    tiny.perturb(model)
    trainer, seen = watched(model, tmp_path, {"train_dataset": tiny.dataset("train")}, orthogonal_updates=False)
    trainer.train()
    assert seen.rates == first


def test_a_step_of_one_example_gets_half_the_rate_however_a_step_is_split(tmp_path):
    def rate(size, accumulated):
        model = tiny.fresh_model()
        trainer, _ = watched(model, tmp_path, per_device_train_batch_size=size, gradient_accumulation_steps=accumulated)
        trainer.train_task("hotel", tiny.dataset("hotel"))
        return rate_of(model)

    assert rate(8, 1) == rate(1, 4) == pytest.approx(2 * rate(1, 1), rel=0.06)


def test_a_task_that_reads_schemas_gets_half_the_rate_at_most(tmp_path):
    def rate(reads_schemas, size):
        tokenizer = chats.tokenizer("smollm2")
        model = tiny.fresh_model(chats.base_model(tokenizer))
        arguments = {"schemas_in_prompt": reads_schemas, "per_device_train_batch_size": size}
        trainer, _ = watched(model, tmp_path, {"processing_class": tokenizer}, **arguments)
        trainer.train_task("hotel", chats.logs(chats.stay("Ely")))
        return rate_of(model)

    assert rate(True, 8) == rate(True, 1) == pytest.approx(rate(False, 8) / 2, rel=0.06)


@pytest.mark.parametrize(
    ("tuner", "rate"), [(MaskedAdapterConfig, 3e-3), (LoraBankConfig, 3e-3), (FullWeightsConfig, 6.25e-5)]
)
def test_another_tuner_gets_its_methods_rate(tuner, rate, tmp_path):
    model = get_peft_model(tiny.base_model(), tuner(task_type="CAUSAL_LM", router_encoder=None))
    trainer, seen = watched(model, tmp_path, meta_steps=0)
    trainer.train_task("hotel", tiny.dataset("hotel"))
    assert seen.rates == {rate} == {rate_of(model)}


def test_an_optimiser_of_the_users_keeps_its_own_rate(tmp_path):
    model = tiny.fresh_model()
    trainer, seen = watched(model, tmp_path, {"optimizer_cls_and_kwargs": (torch.optim.Adam, {"lr": 0.05})})
    trainer.train_task("hotel", tiny.dataset("hotel"))
    assert seen.rates == {0.05} == {rate_of(model)}


def test_sgd_without_a_rate_is_warned_of(tmp_path, caplog):
    watched(tiny.fresh_model(), tmp_path, optim="sgd")[0].train_task("hotel", tiny.dataset("hotel"))
    assert "Pass one for SGD" in caplog.text


@pytest.mark.parametrize("true", [1e-5, 0.04, 30.0])
@pytest.mark.parametrize("power", [1, 4])
def test_the_search_finds_the_noise_on_a_curve_that_is_steep_or_levels_off(true, power):
    def change_at(noise):
        return min(rates.CHANGE * (noise / true) ** power, 3.0)

    assert rates.noise_for_change(change_at) == pytest.approx(true, rel=0.3)


@pytest.mark.parametrize("change", [0.0, math.nan])
def test_the_search_gives_up_on_an_adapter_without_a_measurable_effect(change):
    assert rates.noise_for_change(lambda noise: change) is None


@torch.no_grad()
def same_task_at(scale, adapter_type):
    """An open task that computes the same on `scaled_base(scale)`, whatever the scale."""
    model = tiny.fresh_model(scaled_base(scale), adapter_type=adapter_type, hypernetwork="none")
    model.add_task("taxi")
    bank = require_bank(model)
    for block in bank.blocks:
        start, rows, columns = bank.projections()[block.delta][1]
        block.delta[start : start + rows * columns] = 0.1 * scale * torch.randn(rows * columns)
    return model.eval()


@each_adapter
def test_a_corrections_step_does_the_same_at_any_scale(adapter_type):
    def moves(scale):
        model = same_task_at(scale, adapter_type)
        steering = KFAC(model)

        def scores(rows):
            return model(input_ids=tiny.INPUT_IDS[rows]).logits[:, -1, 5]

        before = model(input_ids=tiny.INPUT_IDS).logits.detach()
        with steering.watching():
            steering.protect(scores([0, 1, 2]))
            steering.step([steering.gradients(scores([0]))], torch.tensor([0.5]), torch.zeros(1))
        return model(input_ids=tiny.INPUT_IDS).logits.detach() - before

    small, large = moves(1.0), moves(100.0)
    assert small[0, -1, 5] == pytest.approx(0.5, rel=0.3)
    torch.testing.assert_close(small, large, atol=5e-3, rtol=0)


@each_adapter
def test_on_a_base_with_small_weights_a_spoiled_task_is_no_start_for_the_next(adapter_type, tmp_path):
    def next_task(is_spoiled):
        model = tiny.fresh_model(scaled_base(SCALES[0]), adapter_type=adapter_type)
        trainer, _ = watched(model, tmp_path, max_steps=20)
        trainer.train_task("hotel", tiny.dataset("hotel"))
        if is_spoiled:
            model.add_task("bad")
            tiny.perturb(model, 0.05)
            model.finish_task()
            assert require_bank(model).sources() == [0, 1]  # too near the blank adapter to be told by its weights
        trainer.train_task("more", tiny.dataset("hotel"))
        return tiny.logits(model, "more")

    assert torch.equal(next_task(is_spoiled=True), next_task(is_spoiled=False))
