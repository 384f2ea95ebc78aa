import json
import os
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from launching import run_two
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from peft_tcl import load_bank
from peft_tcl.bank import loading
from peft_tcl.methods import METHODS

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("sharded_processes.py")
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """One `accelerate launch` with the example's FSDP config, for all the tests here."""
    inputs, folder = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("two")
    script.save_inputs(inputs)
    run_two("fsdp.yaml", SCRIPT, inputs, folder)
    return SimpleNamespace(inputs=inputs, folder=folder, ranks=[torch.load(folder / f"{rank}.pt") for rank in range(2)])


@pytest.mark.parametrize("case", script.CASES)
def test_two_halves_of_a_base_train_save_and_route_as_a_whole_one_does(case, launched, tmp_path):
    first, second = (result[case] for result in launched.ranks)
    alone = script.library(case, tmp_path, batch_size=8)
    assert (first["held"], second["held"], alone["held"]) == (0.5, 0.5, 1)
    assert first["bank"] == second["bank"]
    assert first["sampled"] == second["sampled"]

    saved = PeftModel.from_pretrained(tiny.base_model(script.CASES[case][0]), launched.folder / case / "bank")
    for task in script.TASKS:
        learned = (alone["logits"][task] - alone["start"][task]).norm()
        assert (first["logits"][task] - alone["logits"][task]).norm() < 1e-4 * learned
        torch.testing.assert_close(tiny.logits(saved, task), first["logits"][task])
    for result in (first, second):
        assert result["loss"] == pytest.approx(alone["loss"], rel=1e-5)
        torch.testing.assert_close(result["scores"], alone["scores"])
        assert result["answers"] == alone["answers"]


def test_a_resumed_run_ends_with_the_same_bank(launched):
    first, second = (result["resuming"] for result in launched.ranks)
    assert first == second
    assert first["unbroken"][1] == 10
    assert first["stopped"] == (first["unbroken"][0], 3)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the one process would not run on the CPU")
def test_the_commands_shard_and_give_what_they_give_on_one_process(launched, tmp_path):
    first = launched.ranks[0]["commands"]
    assert first["held"] == {0.5}
    alone = json.dumps(script.inference(launched.inputs, launched.folder / "bank")["printed"])
    assert list(first["printed"]) == json.loads(alone, parse_float=lambda text: pytest.approx(float(text), rel=1e-4))

    script.training(launched.inputs, tmp_path / "bank", batch_size=8)
    models = [load_bank(folder / "bank")[0] for folder in (launched.folder, tmp_path)]
    for task in script.TASKS:
        two, one = (tiny.logits(model, task) for model in models)
        assert (two - one).norm() < 1e-3 * (one - tiny.logits(models[1], None)).norm()


@pytest.fixture
def launch(monkeypatch):
    """The environment that the example's config gives a process."""
    monkeypatch.setattr(os, "environ", os.environ.copy())
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2", FSDP_AUTO_WRAP_POLICY="TRANSFORMER_BASED_WRAP")
    return os.environ


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FSDP_VERSION", "1", "fsdp_version: 2"),
        ("FSDP_AUTO_WRAP_POLICY", "SIZE_BASED_WRAP", "fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP"),
        ("FSDP_RESHARD_AFTER_FORWARD", "false", "fsdp_reshard_after_forward: true"),
        ("FSDP_OFFLOAD_PARAMS", "true", "fsdp_offload_params: false"),
        ("FSDP_CPU_RAM_EFFICIENT_LOADING", "true", "fsdp_cpu_ram_efficient_loading: false"),
        ("FSDP_ACTIVATION_CHECKPOINTING", "true", "use --gradient-checkpointing"),
        ("FSDP_TRANSFORMER_CLS_TO_WRAP", "GPT2MLP", "no fsdp_transformer_layer_cls_to_wrap"),
        ("FSDP_IGNORED_MODULES", "mlp", "no fsdp_ignored_modules"),
        ("FSDP_VERSION", "2", "FSDP needs several processes"),
    ],
)
def test_a_launch_that_would_not_be_followed_is_refused(name, value, message, launch, tmp_path):
    launch[name] = value
    with pytest.raises(ValueError, match=message):
        tiny.trainer(tiny.fresh_model(), tmp_path)


@pytest.mark.parametrize("method", ["metaltds", "finetune", "olora", "sapt"])
def test_a_method_whose_tasks_share_weights_is_refused(method, launch, tmp_path):
    model = get_peft_model(tiny.base_model(), METHODS[method].make_config())
    with pytest.raises(ValueError, match="shares weights between tasks"):
        tiny.trainer(model, tmp_path)


def test_a_launch_keeps_the_whole_base_off_the_device(launch, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "pick_device", lambda device: torch.device("meta"))
    tiny.base_model().bfloat16().save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    base = loading.load_base(str(tmp_path))[0]
    assert (base.device.type, base.dtype) == ("cpu", torch.bfloat16)
    del launch["ACCELERATE_USE_FSDP"]
    assert loading.load_base(str(tmp_path))[0].device.type == "meta"


def test_a_4_bit_base_is_refused(launch, tmp_path):
    pytest.importorskip("bitsandbytes")
    nf4 = BitsAndBytesConfig(load_in_4bit=True)
    base = AutoModelForCausalLM.from_pretrained(tiny.save_base(tmp_path), quantization_config=nf4, device_map="cpu")
    with pytest.raises(ValueError, match="cannot shard a quantised base"):
        tiny.trainer(tiny.fresh_model(base), tmp_path / "run")


def test_the_arguments_can_ask_for_fsdp_too(launch, tmp_path):
    launch.clear()
    with pytest.raises(ValueError, match="fsdp_offload_params: false"):
        tiny.trainer(tiny.fresh_model(), tmp_path, fsdp=True, fsdp_config={"version": 2, "cpu_offload": True})
    with pytest.raises(ValueError, match="auto_find_batch_size does not work"):
        tiny.trainer(tiny.fresh_model(), tmp_path, fsdp=True, auto_find_batch_size=True)
