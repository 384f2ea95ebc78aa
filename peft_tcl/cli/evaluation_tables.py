"""What `evaluate` prints."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from ..evaluation.report import Summary
from ..evaluation.scores import ALL
from .output import printable, table

SHOWN, WIDTH = 8, 100


def evaluation_lines(summary: Summary, ranks_all: bool) -> list[str]:
    """`ranks_all` says that every reply has a confidence that means something, and not only the calls."""
    sections = [
        _scores(summary, "known", summary["known"]),
        _scores(summary, "routed", summary["routed"]),
        _errors("Errors by tool", summary["errors_by_tool"]),
        _errors("Errors by argument", summary["errors_by_argument"]),
        _coverage(summary, ranks_all),
        _handover(summary),
        _confusions(summary),
        _comparisons(summary),
        _verdict(summary),
    ]
    return [line for section in map(list, sections) if section for line in (*section, "")][:-1]


def _scores(summary: Summary, setting: str, average: Mapping[str, float]) -> Iterator[str]:
    if not average:
        return
    has_intervals = bool(summary["intervals"]) and setting == ("routed" if summary["routed"] else "known")
    decimals = 3 if "completion_loss" in average else 1
    body: list[list[object]] = []
    for task, entry in summary["tasks"].items():
        scores = entry["known"] if setting == "known" else entry["routed"]
        intervals = summary["intervals"].get(task, {}) if has_intervals else {}
        cells = [_with_interval(scores.get(metric), intervals.get(metric)) for metric in average]
        body.append([task, entry["examples"], *cells])
    body.append(["average", summary["examples"], *average.values()])
    units = ["%", *["the loss in nats"] * ("completion_loss" in average), *["95% intervals"] * has_intervals]
    yield f"With the task {setting} ({'; '.join(units)})"
    yield table(["task", "examples", *average], body, decimals)


def _with_interval(score: float | None, interval: tuple[float, float] | None) -> float | str | None:
    return score if score is None or interval is None else f"{score:.1f} [{interval[0]:.0f}, {interval[1]:.0f}]"


def _errors(title: str, errors: Sequence[Mapping[str, object]]) -> Iterator[str]:
    if errors:
        yield title
        yield table([key.replace("_", " ") for key in errors[0]], [[*each.values()] for each in errors[:SHOWN]])
    if len(errors) > SHOWN:
        yield f"--json has {len(errors) - SHOWN} more."


def _coverage(summary: Summary, ranks_all: bool) -> Iterator[str]:
    body = [[f"{each['least_confidence']:.4g}", each["answered"], each["accuracy"]] for each in summary["coverage"]]
    if body:
        yield f"If only the confident {'requests are answered' if ranks_all else 'calls are made'} (%)"
        yield table(["confidence of at least", "answered", "right"], body)


def _handover(summary: Summary) -> Iterator[str]:
    found = summary.get("handover")
    if found is None or found["local_share"] is None:
        return
    yield f"With its thresholds, the bank takes over {found['local_share']:.1f}% of the {found['due']} answers due."
    if found["interval"]:
        precision = _with_interval(found["local_precision"], found["interval"])
        yield f"Of the {found['accepted']} that it gives, the share that is right is {precision}."


def _confusions(summary: Summary) -> Iterator[str]:
    confused = summary["confusions"]
    if confused:
        yield "Requests that went to another task"
    for each in confused[:SHOWN]:
        yield printable(f"{each['count']:>5}  {each['task']} -> {each['routed_task'] or '(no match)'}")
        yield from (printable(f"         {'...' * (len(text) > WIDTH)}{text[-WIDTH:]}") for text in each["examples"])
    if len(confused) > SHOWN:
        yield f"--json has {len(confused) - SHOWN} more pair(s) of tasks."


def _comparisons(summary: Summary) -> Iterator[str]:
    if "baseline" not in summary:
        return
    body = [
        [
            "all" if each["task"] == ALL else each["task"],
            *(each["metric"], each["baseline"], each["candidate"], each["won"], each["lost"]),
            f"{each['p_value']:.2g}",
        ]
        for each in summary["baseline"]
        if each["won"] or each["lost"]
    ]
    if not body:
        yield "This bank and the baseline get the same examples right."
        return
    yield "Where this bank and the baseline differ (%)"
    yield table(["task", "metric", "baseline", "this bank", "won", "lost", "p-value"], body)


def _verdict(summary: Summary) -> Iterator[str]:
    if "passed" in summary:
        yield "The bank passes." if summary["passed"] else "The bank fails."
        yield from map(printable, summary["faults"])
