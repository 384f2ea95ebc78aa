import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from accelerate.commands import launch
from launching import CONFIGS, free_port, run_two

from peft_tcl.bank.loading import load_bank, read_bank

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).with_name("two_processes.py")
script = SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    """One `accelerate launch` on two processes, for all the tests here."""
    inputs, folder = tmp_path_factory.mktemp("inputs"), tmp_path_factory.mktemp("two")
    tiny.save_base(inputs / "base")
    rows = [*tiny.rows("hotel"), *tiny.rows("taxi")]
    (inputs / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_two("cpu.yaml", SCRIPT, inputs, folder)
    return SimpleNamespace(inputs=inputs, folder=folder, ranks=[torch.load(folder / f"{rank}.pt") for rank in range(2)])


def but_for_rounding(result):
    """The encoder remembers a text's embedding, whose last bits depend on the batch that it was first met in."""
    return json.loads(json.dumps(result), parse_float=lambda text: pytest.approx(float(text), rel=1e-5, abs=1e-5))


def test_two_processes_train_score_and_generate_as_one_does(launched, tmp_path):
    first, second = (result["library"] for result in launched.ranks)
    alone = script.library(tmp_path, batch_size=8)
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
    torch.testing.assert_close(first["weights"], alone["weights"], rtol=1e-4, atol=1e-7)
    for result in (first, second):
        assert result["broadcasts"] is False
        assert result["loss"] == pytest.approx(alone["loss"], rel=1e-5)
        assert torch.equal(result["scores"], alone["scores"])
        assert result["texts"] == alone["texts"]
        assert abs(2 * result["passes"] - alone["passes"]) <= 1


@pytest.mark.skipif(torch.accelerator.is_available(), reason="the one process would not run on the CPU")
@pytest.mark.parametrize("case", script.CASES)
def test_the_commands_and_the_example_give_on_two_processes_what_they_give_on_one(case, launched, tmp_path):
    first, second = (result[case] for result in launched.ranks)
    assert first["fingerprints"] == second["fingerprints"]
    assert (second["evaluate"], second["generate"]) == (None, None)  # only the first process prints
    for name, alone in script.inference(launched.folder / case / "bank", launched.inputs / "data.jsonl").items():
        assert first[name] == but_for_rounding(alone)

    script.training(case, launched.inputs, tmp_path, accumulation=2)
    untrained = tiny.base_model()(tiny.INPUT_IDS).logits
    # The example runs plain SGD, which shows a gradient of the wrong size. Adam magnifies rounding.
    for bank, tolerance in (("example", 1e-3), ("bank", 2e-2)):
        models = [load_bank(folder / bank)[0] for folder in (launched.folder / case, tmp_path)]
        for task in ("hotel", "taxi"):
            two, one = (tiny.logits(model, task) for model in models)
            assert (two - one).norm() < tolerance * (one - untrained).norm()
    if case.startswith("metaltds"):
        two, one = (read_bank(folder / "bank")[1].task_info["taxi"] for folder in (launched.folder / case, tmp_path))
        assert two["metrics"]["meta_after_loss"] == pytest.approx(one["metrics"]["meta_after_loss"], rel=1e-5)
        assert two["metrics"]["meta_after_loss"] < two["metrics"]["meta_before_loss"]


def test_the_gpu_config_is_valid(tmp_path, monkeypatch):
    def start(arguments):
        tiny.trainer(tiny.fresh_model(), tmp_path)
        started.append(arguments.nproc_per_node)

    started, options = [], ["--config_file", str(CONFIGS / "ddp.yaml"), "--main_process_port", free_port(), "script.py"]
    monkeypatch.setattr(launch, "_run_torchrun", start)
    monkeypatch.setattr("sys.argv", ["accelerate", *options])
    launch.main()
    assert started == ["2"]


def test_deepspeed_and_pickles_on_the_hub_are_refused(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="would upload pickles"):
        tiny.trainer(tiny.fresh_model(), tmp_path, push_to_hub=True, hub_strategy="checkpoint")
    trainer = tiny.trainer(tiny.fresh_model(), tmp_path)
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(ValueError, match="DeepSpeed cannot train a bank"):
        type(trainer)(trainer.model, trainer.args)
