"""The papers' figures, and how a run differs from the runs behind them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .tables import counted

COLUMNS = ("intent_accuracy", "jga", "eer", "bleu")


@dataclass(frozen=True)
class Published:
    """`rows` has each method's `columns`, with the task routed or known as `setting` says."""

    stream: str
    source: str
    tasks: int
    runs: int
    rows: dict[str, tuple[float, ...]]
    columns: tuple[str, ...] = COLUMNS
    model: str = "GPT-2"
    setting: str = "routed"

    def cells(self, metrics: list[str]) -> list[list[str]]:
        return [
            [
                method,
                *(f"{row[self.columns.index(metric)]:.2f}" if metric in self.columns else "-" for metric in metrics),
            ]
            for method, row in self.rows.items()
        ]

    def differences(self, results: dict[str, Any]) -> list[str]:
        settings = results["settings"]
        data = results["data"]
        runs = max(method["orders"] for method in results["methods"].values())
        caps = data["max_examples"]
        tasks = len(data["examples"])
        is_todcl = self.columns == COLUMNS
        checks = {
            f"The base model is {settings['model']}, not {self.model}.": not (is_todcl and settings["model"] in _GPT2),
            f"It has {counted(tasks, 'task')}, not {self.tasks}.": tasks != self.tasks,
            f"A task has at most {caps['train']} training examples.": caps["train"] is not None,
            f"A task has at most {caps['test']} test examples.": caps["test"] is not None,
            "It is scored on validation examples.": settings.get("split", "test") != "test",
            f"Each method ran {counted(runs, 'time')}, not {self.runs}.": runs != self.runs,
            f"The scorer is {settings['scorer']}, not the papers' more lenient todcl.": is_todcl
            and settings["scorer"] != "todcl",
        }
        return [
            *(text for text, differs in checks.items() if differs),
            "The papers' exact split of the data cannot be rebuilt, and the training settings are those listed below.",
        ]


_GPT2 = ("gpt2", "openai-community/gpt2")
_TCL = Published(
    "todcl37",
    "Zeng et al. 2025, Tables 1 and 3",
    tasks=37,
    runs=5,
    rows={
        "AdapterCL, bottleneck 300": (90.46, 35.06, 31.78, 16.76),
        "AdapterCL, bottleneck 24": (89.91, 29.47, 32.51, 15.51),
        "TCL, bottleneck 24": (95.22, 33.45, 28.64, 17.85),
        "TCL, bottleneck 48": (95.75, 35.24, 26.10, 17.88),
        "Multi-task (all tasks at once)": (95.45, 48.90, 12.56, 23.61),
    },
)
_DISJOINT = Published(
    "disjoint13",
    "Xu et al. 2023, Table 1",
    tasks=13,
    runs=3,
    rows={
        "Replay": (77.34, 46.90, 37.58, 12.68),
        "AdapterCL": (95.09, 49.46, 42.91, 16.00),
        "MetaLTDS": (95.40, 52.73, 37.42, 18.15),
    },
)
_BLURRY = Published(
    "blurry16",
    "Xu et al. 2023, Table 1",
    tasks=16,
    runs=3,
    rows={
        "Replay": (55.19, 5.53, 18.91, 19.04),
        "AdapterCL": (88.97, 10.29, 20.87, 18.32),
        "MetaLTDS": (89.24, 12.27, 17.84, 19.93),
    },
)
_SGD15 = Published(
    "sgd15",
    "Zhu et al. 2022",
    tasks=15,
    runs=5,
    rows={
        "Fine-tuning in sequence": (14.3,),
        "AdapterCL": (49.8,),
        "Replay": (58.6,),
        "Continual Prompt Tuning, no memory": (59.5,),
        "Continual Prompt Tuning, with memory and backward transfer": (61.2,),
        "Multi-task prompt tuning (all tasks at once)": (64.0,),
    },
    columns=("jga",),
    model="T5-small",
    setting="known",
)
_BY_STREAM = {
    **dict.fromkeys(("todcl37", "sgd", "taskmaster", "multiwoz"), _TCL),
    "disjoint13": _DISJOINT,
    "blurry16": _BLURRY,
}


def published_for(data: dict[str, Any]) -> Published | None:
    """The figures for this stream, or for the one that it is part of."""
    if data["source"] == _SGD15.stream:
        return _SGD15
    return _BY_STREAM.get(data["source"]) if data["mode"] in (None, "e2e") else None
