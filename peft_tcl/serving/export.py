"""A bank's tasks as stock adapters, with the template and the router beside them.

An adapter's `alpha` equals its rank. `router.json` has the `adapters` and the bank's `config`. `router.safetensors` is
a weights file whose tasks have no rows. An adapter's hashed name is in its task's info as `exported`, and in a GGUF
file as `adapter.lora.task_name`. A new export replaces an old one in one step, through links in `.replacing/`.
"""

from __future__ import annotations

import hashlib
import json
import logging
import re
import shutil
import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypedDict

from safetensors.torch import save
from transformers import AutoConfig

from ..bank.archive import STAGING
from ..bank.detached import DetachedBank
from ..bank.files import TOKENIZER_FILES, read_weights, save_tokenizer
from ..bank.loading import load_tokenizer, locate, open_bank
from ..bank.manifest import EXPORTED
from ..bank.migrations.tasks import migrate_tasks
from ..chat.prompts import PromptFormat
from ..chat.tokens import SPLIT
from ..chat.tools import Toolset
from ..tuners.twa import TWAConfig
from ..tuners.twa.lora import LoraTasks, ranks_in
from ..tuners.twa.stock import as_lora_tasks, is_forbidden, used_factors, write_lora
from ..utils.files import replace_together, settle, write_whole
from ..utils.locks import LOCK, locked

logger = logging.getLogger(__name__)

ROUTER, ROUTER_WEIGHTS = "router.json", "router.safetensors"
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")


class Adapter(TypedDict):
    """`path` lies in the export's folder. `name` changes with the weights, since engines cache by name."""

    path: str
    name: str
    rank: int


def file_stem(task: str) -> str:
    """The task's name, if that is safe in any path, URL and command line."""
    if _PLAIN.fullmatch(task):
        return task
    letters = "_".join(re.findall("[A-Za-z0-9]+", task))[:48] or "task"
    return f"{letters}-{zlib.crc32(task.encode(errors='replace')):08x}"


def adapter_name(bank: LoraTasks, task: str) -> str:
    name = bank.manifest.task_info.get(task, {}).get(EXPORTED)
    if name:
        return name
    digest = hashlib.sha256()
    for factor in (each for pair in bank.factors_of(task).values() for each in pair):
        digest.update(factor.cpu().numpy().tobytes())
    return f"{file_stem(task)}-{digest.hexdigest()[:10]}"


def export_bank(
    source: str | Path, folder: str | Path, format: Literal["peft", "gguf"] = "peft", base_model: str | None = None
) -> dict[str, Adapter]:
    """Write each task of a saved bank of LoRA tasks as a stock adapter.

    Args:
        source: The bank's folder or Hub id.
        folder: A new or empty folder, or an earlier export, which a kill leaves whole or replaced. Where the file
            system has no links, as on Windows, the old files go first, and a killed export has to be run again.
        format: `"peft"` for PEFT and vLLM, or `"gguf"` for llama.cpp. GGUF is written for Granite 3, 4 and 4-H,
            Gemma 3, LFM2, Llama, Mistral, Qwen 2, 3 and 3.5, and SmolLM3.
        base_model: Where the base model is, if no longer where the bank has it. Its weights are not read.

    Returns:
        For each task, its adapter's `path` in the folder, its `rank`, and the `name` that an engine must know it by.

    Example:
        >>> export_bank("bank", "loras")["rides"]["path"]
        'rides'
    """
    if format not in ("peft", "gguf"):
        raise ValueError(f"format must be 'peft' or 'gguf'; got {format!r}.")
    found = locate(source)
    folder = Path(folder)
    bank = as_lora_tasks(open_bank(found).bank, "be exported")
    if bank.manifest.open_task is not None or not bank.manifest.tasks:
        raise ValueError("Only finished tasks can be exported, and this bank has none or an open one. Finish it first.")
    migrate_tasks(bank)
    if base_model:
        bank.config.base_model_name_or_path = base_model
        bank.config.revision = None
    base = bank.config.base_model_name_or_path
    revision = bank.config.revision
    tokenizer = load_tokenizer(found, base, revision)
    suffix = ".gguf" if format == "gguf" else ""
    adapters = {
        task: Adapter(path=file_stem(task) + suffix, name=adapter_name(bank, task), rank=rank)
        for task, rank in zip(bank.task_names, ranks_in(bank.manifest), strict=True)
    }
    alike = [path for path, n in Counter(each["path"].lower() for each in adapters.values()).items() if n > 1]
    if alike:
        raise ValueError(f"Several tasks would be written to {alike[0]!r} where case is ignored. Rename one.")
    if format == "gguf":
        from .gguf_file import GgufLora

        gguf = GgufLora(AutoConfig.from_pretrained(base, revision=revision), bank.base.blocks)
    elif any(is_forbidden(bank.base.model_type, module) for module in bank.base.blocks):
        logger.warning(
            "These tasks adapt out_proj, which PEFT forbids on this base, so PEFT will not load them. "
            "A new bank with the default target_modules leaves it out."
        )
    form = PromptFormat.saved_in(bank, tokenizer)
    if form:
        template = form.syntax(tokenizer).template
        toolsets = (Toolset.of(bank, task) for task in bank.task_names)
        source_text = template.listing_source if any(each and each.in_prompt for each in toolsets) else template.source
        tokenizer.chat_template = source_text.replace(repr(SPLIT), "''")

    with locked(folder):
        settle(folder)
        staging = folder / STAGING
        shutil.rmtree(staging, ignore_errors=True)  # of an export that was killed
        earlier = _earlier_files(folder)
        staging.mkdir()
        try:
            for task, adapter in adapters.items():
                if format == "gguf":
                    gguf.write(staging / adapter["path"], used_factors(bank, task), adapter["name"])
                else:
                    write_lora(staging / adapter["path"], bank, used_factors(bank, task))
            save_tokenizer(tokenizer, staging)
            _write_router(staging, bank, adapters)
            replace_together(folder, staging, earlier)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return adapters


def _earlier_files(folder: Path) -> list[str]:
    """Those of the export in the folder, with the one that lists the others last."""
    if not any(path.is_file() and path.name != LOCK for path in folder.rglob("*")):
        return []
    try:
        paths = [each["path"] for each in json.loads((folder / ROUTER).read_bytes())["adapters"].values()]
        adapters = [folder / path for path in paths if _PLAIN.fullmatch(path.removesuffix(".gguf"))]
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{folder} is neither empty nor an earlier export. Pass another --output-dir.") from None
    within = [path for adapter in adapters for path in (adapter, *adapter.rglob("*"))]
    files = [folder / ROUTER_WEIGHTS, *within, *(folder / name for name in TOKENIZER_FILES), folder / ROUTER]
    return [path.relative_to(folder).as_posix() for path in files if path.is_file()]


def _write_router(folder: Path, bank: LoraTasks, adapters: dict[str, Adapter]) -> None:
    router = _router(bank, adapters)
    settings = {"adapters": adapters, "config": router.bank.config.to_dict()}
    write_whole(folder / ROUTER, [json.dumps(settings, indent=2, default=list)])
    write_whole(folder / ROUTER_WEIGHTS, save(router.weights()))


def _router(bank: LoraTasks, adapters: dict[str, Adapter]) -> DetachedBank:
    """The bank with all that routes and formats, and no task's weights."""
    config = replace(bank.config, rank=1, hypernetwork="none")
    router = DetachedBank(config, bank.base)
    for name in bank.shared.per_task:
        router.bank.shared.append_rows(name, bank.shared.get_buffer(name))
    task_info = {task: {**bank.task_info(task), EXPORTED: each["name"]} for task, each in adapters.items()}
    router.bank.clear_open_weights()
    router.bank.update(**vars(bank.manifest) | {"structure": config.structure(), "task_info": task_info})
    return router


def is_export(folder: str | Path) -> bool:
    return Path(folder, ROUTER_WEIGHTS).is_file()


def open_router(folder: Path) -> DetachedBank:
    try:
        config = TWAConfig(**json.loads((folder / ROUTER).read_bytes())["config"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{ROUTER} cannot be read ({error!r}). Export the bank again.") from error
    return DetachedBank.of(config, read_weights(folder / ROUTER_WEIGHTS))
