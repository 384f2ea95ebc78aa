"""Draw the docs' pictures from benchmarks/results/fair.json and few_dialogues.json.

python benchmarks/picture.py
"""

import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from peft_tcl.utils.pages import as_svg

HERE = Path(__file__).parent
OURS = "#1f6fb2"
OTHERS = "#a9b4bf"
STYLE = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}
NAMES = {
    "tcl": "Ours",
    "warmstart": "A copy of the last task",
    "adaptercl": "AdapterCL",
    "tcl-paper": "TCL as published",
    "metaltds": "MetaLTDS (keeps examples)",
    "finetune": "Fine-tuning in sequence",
    "replay": "Replay (keeps examples)",
    "multi": "Multi-task (all data at once)",
}
STARTS = {"blank": ("A blank adapter", OTHERS), "copy": ("A copy of the last task", "#d98a2b"), "ours": ("Ours", OURS)}


def read(name):
    return json.loads((HERE / "results" / f"{name}.json").read_text())


def methods():
    results = read("fair")["methods"]
    scores = {label.partition(":")[0]: result["known"]["jga"]["average"] for label, result in results.items()}
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    figure.suptitle("Joint goal accuracy after the last task, with the task given (%)", weight="bold")
    axes = figure.subplots()
    for name, score in sorted(scores.items(), key=lambda item: item[1]["mean"]):
        bar = axes.barh(NAMES[name], score["mean"], color=OURS if name == "tcl" else OTHERS)
        spread = "(one order)" if score["deviation"] is None else f"± {score['deviation']:.1f}"
        axes.bar_label(bar, [f"{score['mean']:.1f} {spread}"], padding=4)
    axes.set_title("SmolLM2-135M-Instruct, four SGD services, 60 steps each", size="medium")
    axes.set_xlim(0, 100)
    return figure


def few_dialogues():
    runs = read("few_dialogues")["results"]["runs"]
    services = list(dict.fromkeys(run["service"] for run in runs))
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    figure.suptitle("Joint goal accuracy on a new service after four others, by its start (%)", weight="bold")
    for service, axes in zip(services, figure.subplots(ncols=len(services), sharey=True), strict=True):
        for start, (name, colour) in STARTS.items():
            own = [run for run in runs if run["service"] == service and run["start"] == start]
            axes.plot([str(run["dialogues"]) for run in own], [run["jga"] for run in own], "o-", c=colour, label=name)
        axes.set_xlabel(f"dialogues of {service}")
        axes.grid(axis="y", color="#e4e7ea")
    axes.set_ylim(bottom=0)
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=len(STARTS), frameon=False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context(STYLE):
        for name, draw in {"methods.svg": methods, "few-dialogues.svg": few_dialogues}.items():
            (HERE.parent / "docs" / name).write_text(as_svg(draw()), encoding="utf-8")
