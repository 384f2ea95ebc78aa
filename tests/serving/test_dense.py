"""The short way through a Llama-like base, and weights in fewer bits."""

import copy
import shutil

import families
import pytest
import tiny
import torch
from clients import HISTORIES, ask, message
from peft import LoraConfig, get_peft_model
from servers import serving
from torch import nn

from peft_tcl import import_lora, load_bank
from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.quantizing import halve_weights, round_to_int8
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.evaluation.validity import calibrations, dtype_of, void_calibrations
from peft_tcl.generation.feeds import Feed, Past
from peft_tcl.generation.packing import dense_decoder, forward
from peft_tcl.kernels.products import Float16Product, Int8Product, has_fbgemm
from peft_tcl.routing.router import Router
from peft_tcl.serving import ServeSettings

needs_fbgemm = pytest.mark.skipif(not has_fbgemm(), reason="needs an x86 CPU")
GRANITE_4 = families.GRANITE_4 | families.DENSE | {"mamba_n_heads": 4}


def base_model(model_type="llama", **options):
    """With norms and biases that do something."""
    base = tiny.base_model(model_type, num_key_value_heads=1, **options)
    for weight in (each for each in base.parameters() if each.ndim == 1):
        weight.data += 0.3 * torch.randn_like(weight)
    return base


def check_logits(model, batches):
    router = Router(model, tiny.tokenizer())
    decoder = dense_decoder(router)
    assert decoder is not None
    for tasks in batches:
        expected = tiny.logits(model, tasks)
        pasts = [Past() for _ in tasks]
        for ends in ([4, 1, 2], [5, 6, 3], [7, 7, 7]):
            rows = zip(pasts, tiny.INPUT_IDS.tolist(), tasks, ends, strict=True)
            feeds = [Feed(past, ids[past.length : end], task, end - past.length) for past, ids, task, end in rows]
            for found, own, end in zip(forward(router, feeds, decoder), expected, ends, strict=True):
                torch.testing.assert_close(found, own[end - len(found) : end], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": 3}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}),
        ("qwen3", {}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("granite", families.SCALES),
        ("granitemoehybrid", GRANITE_4),
        ("granitemoehybrid", GRANITE_4 | {"position_embedding_type": "nope"}),
    ],
)
def test_it_gives_the_models_own_logits_as_tasks_come_and_go(model_type, options):
    model = tiny.bank_model(base=base_model(model_type, **options), adapter_type="lora")
    batches = [["taxi", None, "hotel"], ["hotel", None, None], ["hotel"] * 3, [None] * 3, ["taxi"] * 3]
    check_logits(model, batches)


def test_tasks_may_differ_in_rank_and_leave_layers_out(tmp_path):
    model = tiny.bank_model(base=base_model(), adapter_type="lora", target_modules=["q_proj", "v_proj", "up_proj"])
    stock = get_peft_model(base_model(), LoraConfig(r=3, target_modules=["v_proj"], init_lora_weights=False))
    stock.save_pretrained(tmp_path)
    import_lora(model, tiny.tokenizer(), "stock", tmp_path, tiny.WORDS["taxi"])
    check_logits(model, [["stock", "taxi", None], ["stock"] * 3])


def test_a_model_that_it_would_get_wrong_does_without():
    models = [tiny.bank_model(base=base_model(), adapter_type=kind) for kind in ("bottleneck", "lora")]
    models[1].get_base_model().model.layers[0].mlp.register_forward_hook(lambda *call: 50 * call[2])
    assert [dense_decoder(Router(model, tiny.tokenizer())) for model in models] == [None, None]


@needs_fbgemm
@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float16, torch.float32])
def test_only_weights_that_lose_nothing_are_halved(saved_in):
    base = base_model(attention_bias=True).to(saved_in).float()
    model = tiny.bank_model(base=base, adapter_type="lora")
    tasks = ["taxi", None, "hotel"]
    expected = tiny.logits(model, tasks)
    halve_weights(base)
    halved = [isinstance(each.forward, Float16Product) for each in base.modules() if isinstance(each, nn.Linear)]
    assert set(halved) == {saved_in != torch.float32} and dtype_of(model) == "float32"
    torch.testing.assert_close(tiny.logits(model, tasks), expected, atol=1e-5, rtol=1e-5)
    check_logits(model, [tasks])


@needs_fbgemm
@torch.no_grad()
def test_int8_bears_outliers_and_no_token_changes_another():
    torch.manual_seed(0)
    linear = nn.Linear(256, 48)
    linear.weight[:, 7] /= 60
    x = torch.randn(5, 256)
    x[:, 7] = 60
    x[3] *= 1000
    x[4] = 0
    product = Int8Product(linear.weight, linear.bias)
    errors = (product(x) - linear(x)).norm(dim=1) / linear(x).norm(dim=1)
    assert 0 < errors.max() < 0.1
    torch.testing.assert_close(product(x[:2]), product(x)[:2])
    assert copy.deepcopy(product) is product


@needs_fbgemm
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_int8_is_close_and_is_not_trained(model_type):
    model = tiny.bank_model(base=tiny.base_model(model_type), adapter_type="lora")
    expected = tiny.logits(model, "taxi")
    round_to_int8(model.get_base_model())
    assert 1e-4 < (tiny.logits(model, "taxi") - expected).norm() / expected.norm() < 0.05
    model.add_task("new")
    with pytest.raises(RuntimeError, match="without `quantize`"):
        model(input_ids=tiny.INPUT_IDS)


@needs_fbgemm
def test_a_server_in_int8_gives_the_same_calls_and_takes_up_a_changed_bank(bank, server, tmp_path):
    shutil.copytree(bank, tmp_path / "bank")
    with serving(tmp_path / "bank", quantize="int8") as (url, service):
        assert dtype_of(service.reloader.current.router.model) == "int8" and service.reloader.current.decoder
        assert [message(ask(url, each)) for each in HISTORIES[:3]] == [
            message(ask(server[0], each)) for each in HISTORIES[:3]
        ]
        assert dtype_of(service.reloader._load().router.model) == "int8"


@needs_fbgemm
def test_a_calibration_holds_only_for_the_rounding_that_it_was_made_with(bank, tmp_path):
    model, _ = load_bank(bank, quantize="int8")
    store_calibrations(require_bank(model), {"rides": Calibration(0.5, 0.95, dtype=dtype_of(model))})
    save_bank(model, tmp_path)
    assert list(calibrations(load_bank(tmp_path, quantize="int8")[0])) == ["rides"]
    assert void_calibrations(load_bank(tmp_path)[0]) == {"rides": "it was made in int8, and the model is in float32"}


def test_what_cannot_be_quantised_is_refused(bank):
    with pytest.raises(ValueError, match="can only be int8"):
        ServeSettings(bank, quantize="int4")
    with pytest.raises(ValueError, match="belongs on its command"):
        ServeSettings(bank, quantize="int8", engine="vllm", engine_url="http://127.0.0.1:1")
    with pytest.raises(ValueError, match="in float32 on an x86 CPU"):
        load_bank(bank, dtype="bfloat16", quantize="int8")
