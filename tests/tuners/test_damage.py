"""Saves that are cut short, and files that ask for too much."""

import json
from contextlib import contextmanager

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from peft_tcl import MaskedAdapterConfig, TWAConfig
from peft_tcl.bank.loading import load_bank, read_bank

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
LOADERS = {
    "PeftModel": lambda bank: PeftModel.from_pretrained(tiny.base_model(), bank),
    "AutoPeftModel": AutoPeftModelForCausalLM.from_pretrained,
    "commands": load_bank,
    "AutoModel": AutoModelForCausalLM.from_pretrained,
}


def saved(base_dir, folder, **config):
    model = tiny.bank_model(base=AutoModelForCausalLM.from_pretrained(base_dir), **config)
    model.save_pretrained(folder)
    return model


def edit(folder, config=None, **manifest_changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | (config or {})))
    weights = load_file(folder / WEIGHTS)
    key = next(key for key in weights if key.endswith("_extra_state"))
    manifest = json.loads(weights[key].numpy().tobytes())
    for name, value in manifest_changes.items():
        manifest[name] = manifest[name] | value if isinstance(value, dict) else value
    weights[key] = torch.frombuffer(bytearray(json.dumps(manifest).encode()), dtype=torch.uint8)
    save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})


class NothingLarge(TorchDispatchMode):
    """Fails before a tensor of over a million numbers is made."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ in ("zeros", "empty", "randn", "new_zeros"):
            size = next(arg for arg in args if isinstance(arg, list))
            device = kwargs.get("device") or args[0].device
            assert device.type == "meta" or torch.Size(size).numel() < 10**6, size
        return func(*args, **kwargs)


def sized(**sizes):
    return {"config": sizes, "structure": sizes}


@pytest.mark.parametrize("loader", ["PeftModel", "commands"])
@pytest.mark.parametrize(
    ("tuner", "changes", "message"),
    [
        (TWAConfig, {"config": {"bottleneck_size": 10**6}}, r"saved with \{'bottleneck_size': 8\}"),
        (TWAConfig, sized(bottleneck_size=10**5), r"damaged: the tensor .* and should be"),
        (TWAConfig, sized(task_embedding_dim=10**4), r"damaged: the tensor .* and should be"),
        (TWAConfig, sized(bottleneck_size=10**30), "would take over .* GiB"),
        (TWAConfig, sized(sketch_size=10**15), "would take over .* GiB"),
        (TWAConfig, {"base": {"hidden_size": 10**5}}, r"damaged: the tensor .* and should be"),
        (TWAConfig, {"base": {"hidden_size": -1}}, "base.hidden_size cannot be right"),
        (TWAConfig, {"base": {"blocks": [str(index) for index in range(10**4)]}}, "lists 10,000 blocks"),
        (TWAConfig, {"base": {"blocks": []}}, "base.blocks cannot be right"),
        (TWAConfig, {"tasks": [str(index) for index in range(10**4)]}, r"should be .*\(10000, "),
        (TWAConfig, {"tasks": ["a", "a", "b"]}, "tasks cannot be right"),
        (TWAConfig, {"tasks": "abc"}, "tasks cannot be right"),
        (TWAConfig, {"task_info": {"taxi": 3}}, "task_info cannot be right"),
        (TWAConfig, {"config": {"format_version": "2"}}, "format_version must be a whole number"),
        (TWAConfig, {"config": {"format_version": 3, "new_setting": 1}}, "format version 3.*Upgrade"),
        (MaskedAdapterConfig, sized(bottleneck_size=10**5), r"damaged: the tensor .* and should be"),
        (MaskedAdapterConfig, {"info": {"adapters": 10**12}}, r"should be .*\(1000000000000, "),
        (MaskedAdapterConfig, {"open_task": "bus", "info": {"open_adapter": 9}}, "open task uses the adapter 9"),
    ],
)
def test_wrong_sizes_are_refused_before_they_are_allocated(loader, tuner, changes, message, base_dir, tmp_path):
    saved(base_dir, tmp_path, tuner=tuner)
    edit(tmp_path, **changes)
    with pytest.raises(ValueError, match=message), NothingLarge():
        LOADERS[loader](tmp_path)


@pytest.mark.parametrize("loader", ["AutoModel", "AutoPeftModel"])
@pytest.mark.parametrize("changes", [{"config": {"bottleneck_size": 10**12}}, {"info": {"adapters": 10**12}}])
def test_the_automatic_loaders_refuse_absurd_sizes_too(loader, changes, base_dir, tmp_path):
    saved(base_dir, tmp_path, tuner=MaskedAdapterConfig)
    edit(tmp_path, **changes)
    with pytest.raises(ValueError, match=r"would take over|saved with|should be"), NothingLarge():
        LOADERS[loader](tmp_path)


def test_the_commands_refuse_pickled_weights_and_the_advice_works(base_dir, tmp_path):
    model = tiny.bank_model(base=AutoModelForCausalLM.from_pretrained(base_dir))
    model.save_pretrained(tmp_path, safe_serialization=False)
    for reader in (read_bank, load_bank, tiny.fresh_model().import_tasks):
        with pytest.raises(ValueError, match=r"only as the pickle adapter_model\.bin"):
            reader(tmp_path)
    with pytest.warns(UserWarning, match="loaders read only adapter_model.safetensors"):
        LOADERS["PeftModel"](tmp_path).save_pretrained(tmp_path)
    assert torch.equal(tiny.logits(load_bank(tmp_path)[0], "taxi"), tiny.logits(model, "taxi"))


@contextmanager
def files_end_at(size):
    """As on a full disk, a write past this size fails, in Python and in safetensors alike."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_leaves_the_old_weights_and_the_old_config(base_dir, tmp_path):
    model = saved(base_dir, tmp_path)
    before = {name: (tmp_path / name).read_bytes() for name in (WEIGHTS, CONFIG)}
    model.delete_task("taxi")
    with pytest.raises(SafetensorError), files_end_at(len(before[WEIGHTS]) // 2):
        model.save_pretrained(tmp_path)
    with pytest.raises(OSError), files_end_at(100):
        model.active_peft_config.save_pretrained(tmp_path)
    others = ("README.md", "versions")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir() if path.name not in others} == before
