"""What has to be the same for one run to be the continuation of another."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from datasets import Dataset
from peft import PeftModel, get_peft_model_state_dict
from peft.utils import SAFETENSORS_WEIGHTS_NAME

from ...bank.files import read_weights
from ...bank.manifest import Manifest
from ...bank.migrations.generator import has_generator, without_generator
from ...bank.tasks import Bank, require_bank
from ..examples import FEATURES, ROWS_AT_A_TIME
from ..strategy import Learner

# Arguments, by the start of their names, that say where a run writes and how loudly, and not what it learns.
INCIDENTAL = (
    *("output_dir", "run_name", "project", "trackio_", "report_to", "disable_tqdm", "log_", "logging_", "debug"),
    *("save_steps", "save_total_limit", "resume_from_checkpoint", "enable_jit_checkpoint", "max_damage"),
    *("hub_", "push_to_hub", "local_rank", "ddp_", "do_", "skip_memory_metrics", "torch_empty_cache_steps"),
    *("dataloader_num_workers", "dataloader_pin_memory", "dataloader_persistent", "dataloader_prefetch"),
)
PRECISION = ("bf16", "fp16")  # which follows the hardware and the base, so that a run may go on in another


def essential(arguments: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in arguments.items() if not key.startswith(INCIDENTAL)}


def settings_of(trainer: Learner) -> dict[str, object]:
    arguments = {key: value for key, value in essential(trainer.args.to_dict()).items() if key not in PRECISION}
    return _plain({**arguments, "processes": trainer.args.world_size, "strategy": type(trainer.strategy).__name__})


def shape_of(model: PeftModel) -> dict[str, object]:
    """The bank's method, and its config less what only describes it."""
    bank = require_bank(model)
    described = ("tasks", "base_model_name_or_path", "revision", "inference_mode", "peft_version", "auto_mapping")
    config = {key: value for key, value in bank.config.to_dict().items() if key not in (*described, "embedding_rows")}
    del config["format_version"]
    del config["router_encoder"]  # It may have moved. The prototypes tell it from another.
    method = bank.manifest.info.get("method")
    return _plain({**config, **({"method": method} if method else {})})


def _plain(values: dict[str, object]) -> dict[str, object]:
    """As JSON gives them back. Other objects count by their type, since their text may hold an address."""
    return json.loads(json.dumps(values, default=lambda it: sorted(it) if isinstance(it, set) else type(it).__name__))


def differences(saved: Mapping[str, object], ours: Mapping[str, object]) -> str:
    """Only keys of both count, since releases of Transformers add and drop arguments."""
    return ", ".join(f"{key}={was!r} (now {ours[key]!r})" for key, was in saved.items() if ours.get(key, was) != was)


def data_fingerprint(*datasets: Dataset | None) -> str:
    """Of encoded datasets, so it covers the tokenizer and the prompt format too."""
    digest = hashlib.sha256()
    for dataset in datasets:
        digest.update(f"{len(dataset or ())} rows".encode())
        for table in dataset.with_format("arrow").iter(ROWS_AT_A_TIME) if dataset else ():
            for name in FEATURES:
                column = table[name].combine_chunks()
                digest.update((column.flatten() if name in ("input_ids", "labels") else column).to_numpy())
    return digest.hexdigest()


def bank_weights(model: PeftModel) -> dict[str, torch.Tensor]:
    return get_peft_model_state_dict(model, adapter_name=model.active_adapter, save_embedding_layers=False)


def records_fingerprint(bank: Bank) -> str:
    """Of all that a bank has of its tasks beside their weights, such as corrected routes and prototypes."""
    return hashlib.sha256(json.dumps(bank.manifest.task_info, sort_keys=True).encode()).hexdigest()[:32]


def bank_fingerprint(model: PeftModel) -> str:
    """Of the tasks' names and all weights."""
    return _fingerprint(require_bank(model).task_names, bank_weights(model))


def migrated_fingerprints(folders: Iterable[Path]) -> dict[str, str]:
    """For each saved bank whose tensors change as it loads: its fingerprint, by the one that it had."""
    migrated = {}
    for path in filter(Path.is_file, (folder / SAFETENSORS_WEIGHTS_NAME for folder in folders)):
        weights = read_weights(path)
        if has_generator(weights):
            manifest = Manifest.in_weights(weights)
            own = {key: tensor for key, tensor in weights.items() if ".twa_" in key}
            had = _fingerprint(manifest.task_names, own)
            migrated[had] = _fingerprint(manifest.task_names, without_generator(own, manifest))
    return migrated


def _fingerprint(tasks: list[str], weights: Mapping[str, torch.Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(tasks).encode())
    for key, tensor in sorted(weights.items()):
        if not key.endswith("_extra_state"):
            digest.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]
