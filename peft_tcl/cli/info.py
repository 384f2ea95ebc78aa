"""Check a bank's files and show what it holds, without loading its base model."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from itertools import count

from ..bank.detached import DetachedBank
from ..bank.files import sketched_tasks, tensors_named
from ..bank.loading import read_bank
from ..bank.manifest import CALIBRATION, ENDINGS, PINS, PROTOTYPES, UNCOUNTED
from ..bank.prototypes import encoders_of
from ..baselines import FullWeightsConfig, LoraBankConfig
from ..evaluation.validity import valid_and_void
from ..tuners.masked import MaskedAdapterConfig
from ..tuners.masked.usage import AdapterUsage, usage
from .calibrate import calibration_data, calibration_lines
from .output import Result, printable, table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bank", metavar="BANK", help="the folder of a saved bank")


def run(args: Namespace) -> Result:
    config, manifest, weights = read_bank(args.bank)
    saved = DetachedBank.of(config, weights)
    weights = saved.weights()
    valid, void = valid_and_void(saved)

    def size(*names: str) -> int:
        return sum(tensor.numel() for tensor in tensors_named(weights, *names))

    sketched = sketched_tasks(manifest, weights)
    details = {task: {**manifest.task_info.get(task, {}), "sketch": task in sketched} for task in manifest.task_names}
    for task, encoder in encoders_of(manifest).items():
        details[task][PROTOTYPES] = {"encoder": encoder}
    for info in details.values():
        info.pop(ENDINGS, None)  # a part of the sketch
        info.pop(UNCOUNTED, None)
        info.pop(CALIBRATION, None)
        info |= {PINS: len(info[PINS])} if PINS in info else {}
    adapters = usage(manifest, weights) if isinstance(config, MaskedAdapterConfig) else None
    if isinstance(config, FullWeightsConfig):
        base = sum(tensor.numel() for tensor in weights.values()) - size("_extra_state", "sketch", "fisher")
        parameters = {"per_task": 0, "base": base, "fisher": size("fisher")}
        counted = "all {base:,} of the base model" + (", and their Fisher information" if size("fisher") else "")
    elif isinstance(config, LoraBankConfig):
        query = size("query_down", "query_up", "query_scale", "query_shift")
        parameters = {"per_task": size("down", "up", "key"), "attention": query}
        counted = "{per_task:,} for each task" + (", {attention:,} in the shared attention" if query else "")
    elif adapters is None:
        parameters = {"per_task": size("delta"), "hypernetwork": size("hyper_weight", "hyper_bias")}
        counted = "{per_task:,} for each task, {hypernetwork:,} in the hypernetwork"
    else:
        parameters = {"per_task": size("gate_embedding"), "adapters": size("adapters")}
        counted = "{per_task:,} in each task's masks, {adapters:,} in the shared adapters"
    data = {
        "base_model": config.base_model_name_or_path,
        "method": manifest.info.get("method"),
        "router_encoder": config.router_encoder,
        "format_version": config.format_version,
        "config": manifest.structure,
        "prompt_format": manifest.prompt_format,
        "parameters": parameters,
        "tasks": manifest.task_names,
        "open_task": manifest.open_task,
        "task_info": details,
        "calibrations": calibration_data(valid),
        "void_calibrations": void,
        **({} if adapters is None else {"adapters": adapters}),
    }
    rows = [
        [
            task + (" (open)" if task == manifest.open_task else ""),
            info.get("examples"),
            "yes" if info["sketch"] else "no",
            "yes" if PROTOTYPES in info else "no",
            info.get("metrics", {}).get("eval_completion_loss"),
        ]
        for task, info in details.items()
    ]
    settings = ", ".join(f"{key}={value}" for key, value in manifest.structure.items())
    facts = [
        f"Base model:  {data['base_model']}",
        f"Method:      {data['method'] or 'not recorded'} ({settings})",
        f"Encoder:     {config.router_encoder or 'none'}",
        f"Parameters:  {counted.format(**parameters)}",
        f"Format:      version {config.format_version}",
    ]
    tasks = table(["task", "examples", "sketch", "prototypes", "validation completion loss"], rows, decimals=3)
    lines = [*map(printable, facts), "", tasks, *map(_capacity, count(1), adapters or ())]
    lines += ["", *calibration_lines(valid)] if valid else []
    lines += [printable(f"The threshold of {task!r} no longer holds: {reason}.") for task, reason in void.items()]
    return Result(data, lines)


def _capacity(number: int, adapter: AdapterUsage) -> str:
    rows = [
        [task, 100 * adapter["own_share"][task], *(100 * share for share in overlap.values())]
        for task, overlap in adapter["overlap"].items()
    ]
    return (
        f"\nAdapter {number}: {adapter['capacity_used']:.1%} of its capacity is used. "
        "Each task's share of it, and the overlap of its units with each other task's (%):\n"
        + table(["task", "share", *adapter["tasks"]], rows)
    )
