"""Draw the README's picture from benchmarks/results/methods.json.

python benchmarks/picture.py
"""

import json
from html import escape
from pathlib import Path

HERE = Path(__file__).parent
LEFT, TOP, ROW, SCALE = 110, 62, 22, 5  # SCALE is pixels for each percent


def main() -> None:
    results = json.loads((HERE / "results" / "methods.json").read_text())
    scores = {
        label.partition(":")[0]: method["routed"]["intent_accuracy"]["average"]["mean"]
        for label, method in results["methods"].items()
    }
    sizes = list(results["data"]["examples"].values())
    scale = f"distilgpt2, {len(sizes)} CLINC150 domains of {sizes[0]['train']} training examples each"
    width, height = LEFT + 100 * SCALE + 50, TOP + ROW * len(scores) + 12
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="13" fill="#222">',
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        '<text x="16" y="24" font-size="15" font-weight="bold">'
        "Intent accuracy after the last task, with no task given (%)</text>",
        f'<text x="16" y="44" fill="#555">{scale}</text>',
    ]
    for index, (name, score) in enumerate(sorted(scores.items(), key=lambda item: -item[1])):
        y, colour = TOP + ROW * index, "#1f6fb2" if name == "tcl" else "#a9b4bf"
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{score * SCALE:.1f}" height="{ROW - 5}" fill="{colour}"/>',
            f'<text x="{LEFT + score * SCALE + 6:.1f}" y="{y + 13}">{score:.1f}</text>',
        ]
    (HERE.parent / "docs" / "methods.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
