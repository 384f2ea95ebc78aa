"""All that is said of one evaluation, as data and as an HTML page with no scripts and nothing to fetch."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, NotRequired, TypedDict

from ..dialogue.scoring import TaskScores
from ..utils.grouping import grouped
from ..utils.pages import as_svg, report_template
from .calibration import Handover
from .coverage import Confusion, Coverage, Outcome, confusions, coverage
from .evaluator import Evaluation
from .gate import Comparison
from .mistakes import ArgumentErrors, ToolErrors, call_errors
from .prediction import Row
from .scores import average_over_tasks, column_of, expected_in, gist, intervals_by_task, task_of

SHOWN_MISTAKES = 500
SHOWN_TURNS = 8  # before a wrong answer

Intervals = dict[str, dict[str, tuple[float, float]]]  # by task and metric


class Summary(TypedDict):
    """What `evaluate --json` prints."""

    examples: int
    known: dict[str, float]
    routed: dict[str, float]
    tasks: dict[str, TaskScores]
    intervals: Intervals
    coverage: list[Coverage]
    confusions: list[Confusion]
    errors_by_tool: list[ToolErrors]
    errors_by_argument: list[ArgumentErrors]
    handover: NotRequired[Handover]
    baseline: NotRequired[list[Comparison]]
    faults: NotRequired[list[str]]
    passed: NotRequired[bool]


class Part(NamedTuple):
    text: str
    differs: bool = False


class Mistake(NamedTuple):
    row: Row
    task: str
    request: str
    expected: list[Part]
    found: list[Part]
    earlier: list[str]


def summarise(evaluation: Evaluation, are_dialogues: bool) -> Summary:
    """The metrics of whole dialogues count other things than rows, and so get no intervals."""
    rows = evaluation.rows
    logged = [row for row in rows if "expected" in row and column_of(rows) in row]
    by_tool, by_argument = call_errors(logged, column_of(rows)) if logged else ([], [])
    average = average_over_tasks(evaluation.scores)
    return Summary(
        examples=len(rows),
        known=average["known"],
        routed=average["routed"],
        tasks=evaluation.scores,
        intervals={} if are_dialogues else intervals_by_task(rows, column_of(rows)),
        coverage=coverage(evaluation.outcomes),
        confusions=confusions(evaluation.outcomes),
        errors_by_tool=by_tool,
        errors_by_argument=by_argument,
    )


def render_report(summary: Summary, evaluation: Evaluation, title: str) -> str:
    """All text in the page is escaped."""
    mistakes = _mistakes(evaluation.rows)
    folders = {os.path.dirname(row["place"]) for row in evaluation.rows if "place" in row}
    return report_template("peft_tcl.evaluation").render(
        title=title,
        summary=summary,
        setting="routed" if summary["routed"] else "known",
        chart=_precision_chart(evaluation.outcomes),
        mistakes=mistakes[:SHOWN_MISTAKES],
        mistake_count=len(mistakes),
        folder=os.path.join(*folders, "") if len(folders) == 1 else "",  # which no row needs to repeat
    )


def _mistakes(rows: Sequence[Row]) -> list[Mistake]:
    """The most confident first. A log's reply in words is not one, however else the bank words it."""
    conversations = grouped((row.get("place"), row) for row in rows if "expected" in row)
    mistakes = []
    for row in rows:
        if column_of(rows) not in row or row.get("kind") == "state":
            continue
        expected = expected_in(row)
        found = gist(row[column_of(rows)])
        are_words = "expected" in row and isinstance(expected, str) and isinstance(found, str)
        if expected != found and not are_words:
            request = row["request"] if "expected" in row else row["prompt"]
            earlier = _earlier_turns(row, conversations[row.get("place")]) if "expected" in row else []
            answers = _parts(expected, found), _parts(found, expected)
            mistakes.append(Mistake(row, task_of(row), request, *answers, earlier))
    return sorted(mistakes, key=lambda each: -each.row.get("confidence", 0))


def _earlier_turns(row: Row, conversation: Sequence[Row]) -> list[str]:
    """As the log has those that were tested. "Yes" alone does not show what call was due."""
    turns = []
    request = None
    for each in (each for each in conversation if each["turn"] < row["turn"]):
        if each["request"] != request:
            request = each["request"]
            turns.append(f"user: {request}")
        reply = expected_in(each)
        turns.append("assistant: " + "".join(part.text for part in _parts(reply, reply)).rstrip())
    return turns[-SHOWN_TURNS:]


def _parts(answer: str | list[str], other: str | list[str]) -> list[Part]:
    """An answer as text, in which the tools and arguments that the other one lacks are marked."""
    if isinstance(answer, str):
        return [Part(answer)]
    others = [json.loads(call) for call in other] if isinstance(other, list) else []
    parts = []
    for call in map(json.loads, answer):
        alike = [each["arguments"] for each in others if each["name"] == call["name"]]
        parts += [Part(call["name"], not alike), Part("\n")]
        for name, value in call["arguments"].items():
            is_shared = any(_written(name, value) == _written(name, each.get(name)) for each in alike if name in each)
            parts += [Part("  "), Part(_written(name, value), not is_shared), Part("\n")]
    return parts


def _written(name: str, value: Mapping[str, object] | Sequence[object] | float | None) -> str:
    return f"{name} = {json.dumps(value, ensure_ascii=False)}"


def _precision_chart(outcomes: Sequence[Outcome]) -> str:
    """An SVG element that holds no text of the user's. Empty if no answer has a confidence."""
    from matplotlib.figure import Figure  # It takes a while to import.

    ranked = sorted((each for each in outcomes if each.is_ranked), key=lambda each: -each.confidence)
    if not ranked:
        return ""
    rights = list(accumulate(each.is_right for each in ranked))
    counts = {each.confidence: count for count, each in enumerate(ranked, 1)}.values()  # A threshold splits no tie.
    figure = Figure(figsize=(6, 3.2), layout="constrained")
    axes = figure.subplots()
    shares = [100 * count / len(ranked) for count in counts]
    axes.plot(shares, [100 * rights[count - 1] / count for count in counts], ".-", markersize=5)
    axes.set(xlabel="coverage: the share of answers that is kept (%)", ylabel="precision (%)", xlim=(0, 101))
    axes.set_ylim(top=101)
    axes.grid(color="#e3e7ec")
    axes.spines[["top", "right"]].set_visible(False)
    return as_svg(figure)
