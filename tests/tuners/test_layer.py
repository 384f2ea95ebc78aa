import copy
import pickle
import subprocess
import sys

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model

from peft_tcl import TWAConfig, use_task
from peft_tcl.bank.tasks import require_bank

ARCHITECTURES = ["gpt2", "llama", "qwen3", "gemma2", "opt", "gpt_neox", "bloom", "phi", "mixtral"]


def base_logits(base):
    with torch.no_grad():
        return base(input_ids=tiny.INPUT_IDS).logits


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_every_block_gets_an_adapter_that_starts_as_the_identity(model_type):
    base = tiny.base_model(model_type)
    before, keys = base_logits(base), set(base.state_dict())
    model = tiny.fresh_model(base)
    assert [name[-2:] for name in model.targeted_module_names] == [".0", ".1"]
    assert keys < set(base.state_dict())
    assert torch.equal(tiny.logits(model, "default"), before)
    tiny.perturb(model)
    assert not torch.allclose(tiny.logits(model, "default"), before, atol=1e-3)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("hypernetwork", ["affine", "linear", "none"])
def test_adapter_computes_the_documented_formula(norm, hypernetwork):
    before = base_logits(tiny.base_model())
    model = tiny.fresh_model(norm=norm, hypernetwork=hypernetwork, task_embedding_dim=3)
    assert torch.equal(tiny.logits(model, "default"), before)
    tiny.perturb(model)
    bank = require_bank(model)
    block, shared = bank.blocks[1], bank.shared
    theta = block.delta + block.start
    if hypernetwork == "affine":
        theta = block.start + block.delta + block.hyper_bias
    elif hypernetwork == "linear":
        theta = block.delta + shared.hyper_weight @ shared.embedding
    down, down_bias, up, up_bias, scale, shift = theta.split([8 * 32, 8, 32 * 8, 32, 32, 32])

    def bottleneck(x):
        return F.linear(F.gelu(F.linear(x, down.view(8, 32), down_bias)), up.view(32, 8), up_bias)

    def normed(x):
        return F.layer_norm(x, (32,), scale, shift)

    x = torch.randn(2, 5, 32)
    expected = x + (bottleneck(normed(x)) if norm == "pre" else normed(bottleneck(x)))
    layer = model.base_model.model.transformer.h[1].twa
    torch.testing.assert_close(layer(x), expected)
    while_open = layer(x)
    model.finish_task()
    assert torch.equal(layer(x), while_open)


def test_hidden_states_are_those_after_the_adapter():
    model, seen = tiny.bank_model(), []
    model.base_model.model.transformer.h[0].twa.register_forward_hook(lambda *call: seen.append(call[2]))
    assert torch.equal(model(input_ids=tiny.INPUT_IDS, output_hidden_states=True).hidden_states[1], seen[0])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"layers_to_transform": 1}, ["transformer.h.1"]),
        ({"target_modules": ["mlp"]}, ["transformer.h.0.mlp", "transformer.h.1.mlp"]),
        (
            {"target_modules": ["attn", "mlp"], "layers_to_transform": [0]},
            ["transformer.h.0.attn", "transformer.h.0.mlp"],
        ),
        ({"target_modules": r".*\.h\.0"}, ["transformer.h.0"]),
    ],
)
def test_targets_can_be_chosen(config, expected):
    model = tiny.bank_model(**config)
    assert model.targeted_module_names == expected
    assert not torch.allclose(tiny.logits(model, "hotel"), tiny.logits(model, "taxi"))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"layers_to_transform": [5]}, "blocks 0 to 1"),
        ({"target_modules": ["q_proj"]}, "No module matches"),
        ({"target_modules": ["h"]}, "container"),
        ({"target_modules": ["c_attn"]}, r"shaped \(batch, tokens, 32\)"),
        ({"norm": "middle"}, "norm must be one of"),
        ({"hypernetwork": None}, "hypernetwork must be one of"),
        ({"bottleneck_size": 0}, "bottleneck_size must be"),
        ({"task_type": "SEQ_CLS"}, "needs a new head"),
        ({"sketch_size": 7}, "sketch_size must be"),
    ],
)
def test_bad_settings_name_their_cause(config, message):
    with pytest.raises(ValueError, match=message):
        tiny.fresh_model(**config)(input_ids=tiny.INPUT_IDS)


def test_disable_adapter_and_unload_give_the_base_model():
    before = base_logits(tiny.base_model())
    model = tiny.bank_model()
    adapted = tiny.logits(model, "taxi")
    with model.disable_adapter():
        assert torch.equal(tiny.logits(model, "taxi"), before)
    assert torch.equal(tiny.logits(model, "taxi"), adapted)
    base = model.unload()
    assert torch.equal(base_logits(base), before)
    assert set(base.state_dict()) == set(tiny.base_model().state_dict())


@pytest.mark.parametrize("method", ["merge_and_unload", "merge_adapter"])
def test_merging_is_refused_with_the_reason(method):
    model = tiny.bank_model()
    before = tiny.logits(model, "taxi")
    with pytest.raises(ValueError, match=r"cannot be merged.*non-linear"):
        getattr(model, method)()
    assert torch.equal(tiny.logits(model, "taxi"), before)


@pytest.mark.parametrize(("hypernetwork", "copies", "embedding"), [("affine", 2, 0), ("linear", 3, 1), ("none", 2, 0)])
def test_only_the_open_task_and_the_hypernetwork_are_parameters(hypernetwork, copies, embedding, capsys):
    model = tiny.bank_model(hypernetwork=hypernetwork)
    model.add_task("bus")
    model.print_trainable_parameters()
    assert f"trainable params: {copies * (2 * 8 * 32 + 8 + 3 * 32) + embedding:,d} " in capsys.readouterr().out


def test_a_second_adapter_is_refused_and_the_first_can_be_deleted():
    model = tiny.bank_model()
    with pytest.raises(ValueError, match="add_task"):
        model.add_adapter("other", TWAConfig(task_type="CAUSAL_LM"))
    assert list(model.peft_config) == ["default"]
    assert model.get_model_status().available_adapters == ["default"]
    model.delete_adapter("default")
    assert torch.equal(base_logits(model.base_model.model), base_logits(tiny.base_model()))

    with_lora = get_peft_model(tiny.base_model("llama"), LoraConfig(target_modules=["q_proj"]), adapter_name="lora")
    with pytest.raises(ValueError, match="only adapter"), pytest.warns(UserWarning):
        tiny.fresh_model(with_lora.get_base_model())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_bank(duplicate):
    model = tiny.bank_model()
    twin = duplicate(model)
    twin.delete_task("hotel")
    assert model.task_names == ["hotel", "taxi", "train"]
    assert twin.active_peft_config.tasks == ["taxi", "train"]
    assert torch.equal(tiny.logits(twin, "taxi"), tiny.logits(model, "taxi"))


@pytest.mark.parametrize("enable_first", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_leaves_gradients_equal_even_after_use_task(enable_first, reentrant):
    def gradients(checkpointing):
        base = tiny.base_model()
        if checkpointing and enable_first:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = tiny.bank_model(base=base).train()
        if checkpointing and not enable_first:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.add_task("bus")
        tiny.perturb(model)
        with use_task(model, ["taxi", "bus", "hotel"]):
            loss = model(input_ids=tiny.INPUT_IDS, labels=tiny.INPUT_IDS).loss
        loss.backward()
        return [weight.grad for weight in model.parameters() if weight.requires_grad]

    expected = gradients(False)
    assert all(gradient.any() for gradient in expected)
    torch.testing.assert_close(gradients(True), expected)


def test_a_task_added_to_a_bf16_model_works_without_autocast():
    model = tiny.bank_model(base=tiny.base_model().bfloat16())
    model.add_task("bus")
    output = model(input_ids=tiny.INPUT_IDS, labels=tiny.INPUT_IDS)
    output.loss.backward()
    assert output.logits.dtype == torch.bfloat16
    assert require_bank(model).blocks[0].delta.grad.any()


@pytest.mark.slow
def test_import_loads_nothing_heavy_beyond_what_peft_does():
    heavy = "{'datasets', 'evaluate', 'matplotlib', 'triton'}"
    code = (
        "import sys; from peft import PeftModel; from transformers import PreTrainedModel; before = set(sys.modules); "
        f"import peft_tcl; print(sorted({heavy} & set(sys.modules) - before))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_a_choice_that_checkpointing_would_lose_is_refused():
    model = tiny.bank_model(target_modules=["mlp"]).train()
    model.gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="checkpointing would recompute"), use_task(model, "hotel"):
        model(input_ids=tiny.INPUT_IDS)
