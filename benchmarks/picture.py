"""Draw the docs' picture of benchmarks/results/carry_over.json.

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
STARTS = {"blank": ("A blank adapter", OTHERS), "copy": ("A copy of the last task", "#d98a2b"), "ours": ("Ours", OURS)}
AFTER = (1, 4, 12)
DIALOGUES = (5, 20, 100)


def carry_over() -> Figure:
    cells = json.loads((HERE / "results" / "carry_over.json").read_text())["results"]["summary"]
    figure = Figure(figsize=(7.5, 3.2), layout="constrained")
    figure.suptitle("The loss on a new service, by its start (lower is better)", weight="bold")
    for after, axes in zip(AFTER, figure.subplots(ncols=len(AFTER), sharey=True), strict=True):
        for start, (name, colour) in STARTS.items():
            row = f"{start} after={0 if start == 'blank' else after}"
            losses = [cells[f"{row} dialogues={count}"]["completion_loss"] for count in DIALOGUES]
            axes.plot([str(count) for count in DIALOGUES], losses, "o-", c=colour, label=name)
        axes.set_title(f"After {after} other{'s' * (after > 1)}", size="medium")
        axes.set_xlabel("dialogues")
        axes.grid(axis="y", color="#e4e7ea")
    axes.set_ylim(bottom=0)
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=len(STARTS), frameon=False)
    return figure


if __name__ == "__main__":
    with matplotlib.rc_context(STYLE):
        (HERE.parent / "docs" / "carry-over.svg").write_text(as_svg(carry_over()), encoding="utf-8")
