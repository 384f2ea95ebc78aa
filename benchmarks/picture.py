"""Draw the docs' pictures from benchmarks/results/fair.json and few_dialogues.json.

python benchmarks/picture.py
"""

import json
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
OURS, OTHERS = "#1f6fb2", "#a9b4bf"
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


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(str(words))}</text>'


def write(name, width, height, title, note, parts):
    frame = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        text(16, 24, title, 'font-size="15" font-weight="bold"'),
        text(16, 44, note, 'fill="#555"'),
    ]
    (HERE.parent / "docs" / name).write_text("\n".join([*frame, *parts, "</svg>\n"]))


def methods(left=200, top=62, row=22, scale=5):
    scores = {
        label.partition(":")[0]: each["known"]["jga"]["average"] for label, each in read("fair")["methods"].items()
    }
    parts = []
    for index, (name, score) in enumerate(sorted(scores.items(), key=lambda item: -item[1]["mean"])):
        y, length, colour = top + row * index, score["mean"] * scale, OURS if name == "tcl" else OTHERS
        spread = " (one order)" if score["deviation"] is None else f" ± {score['deviation']:.1f}"
        parts += [
            text(left - 8, y + 13, NAMES[name], 'text-anchor="end"'),
            f'<rect x="{left}" y="{y}" width="{length:.1f}" height="{row - 5}" fill="{colour}"/>',
            text(left + length + 6, y + 13, f"{score['mean']:.1f}{spread}"),
        ]
    title = "Joint goal accuracy after the last task, with the task given (%)"
    note = "SmolLM2-135M-Instruct, four SGD services, 60 steps each"
    write("methods.svg", left + 100 * scale, top + row * len(scores) + 12, title, note, parts)


def few_dialogues(bottom=270, panel=270, scale=2.6):
    runs, parts = read("few_dialogues")["results"]["runs"], []
    counts = sorted({run["dialogues"] for run in runs})
    for level in range(0, 61, 20):
        y = bottom - level * scale
        parts += [f'<path d="M44 {y}H{2 * panel + 40}" stroke="#e4e7ea"/>', text(20, y + 4, level)]
    for number, service in enumerate(dict.fromkeys(run["service"] for run in runs)):
        places = {count: 70 + number * panel + 100 * index for index, count in enumerate(counts)}
        parts += [text(x, bottom + 18, count, 'text-anchor="middle"') for count, x in places.items()]
        parts += [text(places[counts[1]], bottom + 38, f"dialogues of {service}", 'text-anchor="middle"')]
        for start, (_, colour) in STARTS.items():
            own = [run for run in runs if (run["service"], run["start"]) == (service, start)]
            points = [(places[run["dialogues"]], round(bottom - run["jga"] * scale)) for run in own]
            path = " ".join(f"{x},{y}" for x, y in points)
            parts += [f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2"/>']
            parts += [f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points]
    for index, (name, colour) in enumerate(STARTS.values()):
        x = 24 + 180 * index
        parts += [f'<circle cx="{x}" cy="66" r="5" fill="{colour}"/>', text(x + 10, 70, name)]
    title, note = "Joint goal accuracy on a new service, by its start (%)", "After four other services"
    write("few-dialogues.svg", 2 * panel + 60, bottom + 52, title, note, parts)


if __name__ == "__main__":
    methods()
    few_dialogues()
