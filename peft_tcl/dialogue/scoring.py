"""The benchmark's metrics over a set of predictions."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, TypedDict

from sacrebleu import BLEU

from ..formats.state_tracking.calls import parse_calls
from ..utils.grouping import grouped
from .examples import RESULT_MARKER
from .names import SCORERS
from .scorers import RULES, Scorer

METRICS = ("intent_accuracy", "jga", "eer", "bleu")

# Values that a response conveys without saying them.
_UNSPOKEN_VALUES = frozenset({"True", "False", "yes", "no", "?", "none"})


class TaskScores(TypedDict):
    """One task's metrics by name, with the task known and with the task routed."""

    examples: int
    known: dict[str, float]
    routed: dict[str, float]


class _Row(NamedTuple):
    kind: str | None  # "api", "response", or None for a plain label such as a CLINC150 intent.
    prompt: str
    completion: str
    prediction: str


def score_predictions(rows: Iterable[Mapping[str, object]], scorer: str = "strict") -> dict[str, float | None]:
    """Score predicted intents, calls and responses.

    Each metric is computed for each task, then averaged over the tasks that can give it. `intent_accuracy` counts calls
    with the right intent. `jga`, joint goal accuracy, counts calls with every slot and value right; case matters and
    order does not. `eer`, the slot error rate, counts the values of a result that the response omits; case is ignored,
    and values such as `yes`, `True` and `?` are never missing. `bleu` is Moses multi-bleu, cased and unsmoothed.

    Args:
        rows: Examples of `load_stream` with a `prediction` added. `task`, `prompt`, `completion` and `prediction` are
            required. Without `kind`, it is inferred from the prompt and the completion.
        scorer: `"strict"` counts every turn. `"todcl"` is as lenient as the original, for comparison with papers: its
            JGA ignores the intent, it scores the readable part of a broken call, and it leaves out some malformed or
            double calls.

    Returns:
        The four metrics as percentages. Only for `eer` is lower better. A metric is None if no task can give it: rows
        whose completion is an intent's name give only `intent_accuracy`.

    Raises:
        ValueError: The scorer is unknown, there are no rows, or a row lacks one of its strings.

    Example:
        >>> row = {"task": "taxi", "prompt": "USER: To Ely", "completion": 'Go(to="Ely")'}
        >>> score_predictions([{**row, "prediction": 'Go(to="Diss")'}])
        {'intent_accuracy': 100.0, 'jga': 0.0, 'eer': None, 'bleu': None}
    """
    if scorer not in RULES:
        raise ValueError(f"Unknown scorer {scorer!r}. Pass one of {list(SCORERS)}.")
    by_task = grouped(_read_row(number, row) for number, row in enumerate(rows, start=1))
    if not by_task:
        raise ValueError("There are no rows to score. Pass at least one example with its prediction.")
    scores = [_score_task(task_rows, RULES[scorer]) for task_rows in by_task.values()]
    return {metric: _mean(score[metric] for score in scores) for metric in METRICS}


def score_column(rows: Iterable[Mapping[str, object]], column: str, scorer: str) -> dict[str, float]:
    """Those metrics of `score_predictions` that the rows can give, for the predictions in `column`."""
    scores = score_predictions(({**row, "prediction": row[column]} for row in rows), scorer)
    return {name: value for name, value in scores.items() if value is not None}


def score_states(
    listed: Sequence[Mapping[str, Sequence[str]]], predicted: Sequence[Mapping[str, str]]
) -> dict[str, float]:
    """The percentage of turns whose whole state is right, in any case of letters.

    `jga` accepts only each slot's first listed value, as Continual Prompt Tuning does. `jga_any_value` is SGD's rule.

    >>> score_states([{"time": ["6 pm", "six pm"]}, {}], [{"time": "Six PM"}, {}])
    {'jga': 50.0, 'jga_any_value': 100.0}
    """

    def is_right(gold: Mapping[str, Sequence[str]], state: Mapping[str, str], accepted: int | None) -> bool:
        spellings = {slot: {" ".join(each.lower().split()) for each in gold[slot][:accepted]} for slot in gold}
        return gold.keys() == state.keys() and all(value.lower() in spellings[slot] for slot, value in state.items())

    return {
        name: 100 * fmean(is_right(gold, state, accepted) for gold, state in zip(listed, predicted, strict=True))
        for name, accepted in (("jga", 1), ("jga_any_value", None))
    }


def routing_accuracy(tasks: Sequence[str], routed: Sequence[str | None]) -> float:
    """Measure how many prompts were sent to their own task.

    Args:
        tasks: The true task of each prompt.
        routed: The task chosen for each prompt. `None`, for no match, is wrong.

    Returns:
        The percentage, computed for each task and then averaged. The original benchmark averages over prompts instead.

    Example:
        >>> routing_accuracy(["taxi", "taxi", "hotel"], ["taxi", None, "hotel"])
        75.0
    """
    if len(tasks) != len(routed) or len(tasks) == 0:
        raise ValueError(f"Got {len(tasks)} true and {len(routed)} routed tasks. Pass one of each for every prompt.")
    by_task = grouped((task, task == chosen) for task, chosen in zip(tasks, routed, strict=True))
    return 100 * fmean(fmean(hits) for hits in by_task.values())


def _read_row(number: int, row: object) -> tuple[str, _Row]:
    """The row's task, and the row."""
    keys = ["task", "prompt", "completion", "prediction"]
    if not isinstance(row, Mapping):
        raise ValueError(f"Row {number} is {reprlib.repr(row)}. Each row must be a mapping with the keys {keys}.")
    for key in keys:
        if not isinstance(row.get(key), str):
            problem = f"{key}={reprlib.repr(row[key])}" if key in row else f"no {key!r}"
            raise ValueError(f"Row {number} has {problem}. Each row needs a string for each of {keys}.")
    if row.get("kind") not in ("api", "response", None, ""):
        raise ValueError(f"Row {number} has kind={row['kind']!r}. Use 'api' or 'response', or leave it out.")
    kind = row.get("kind") or _infer_kind(row["prompt"], row["completion"])
    return row["task"], _Row(kind, row["prompt"], row["completion"].strip(), row["prediction"].strip())


def _infer_kind(prompt: str, completion: str) -> str | None:
    if parse_calls(completion):
        return "api"
    if RESULT_MARKER in prompt or parse_calls(prompt):
        return "response"
    return "api" if prompt.startswith(("USER: ", "SYSTEM: ")) else None


def _score_task(rows: list[_Row], scorer: Scorer) -> dict[str, float | None]:
    verdicts = [_judge(row, scorer) for row in rows if row.kind != "response"]
    responses = [row for row in rows if row.kind == "response"]
    omitted = [
        value not in _UNSPOKEN_VALUES and value.lower() not in row.prediction.lower()
        for row in responses
        for value in scorer.result_values(row.prompt.rpartition(RESULT_MARKER)[2].strip())
    ]
    return {
        "intent_accuracy": _percentage(intent for intent, _ in verdicts),
        "jga": _percentage(call for _, call in verdicts),
        "eer": _percentage(omitted),
        "bleu": _bleu(responses) if responses else None,
    }


def _judge(row: _Row, scorer: Scorer) -> tuple[bool | None, bool | None]:
    """Whether the intent is right, and whether the whole call is."""
    if row.kind is None:
        return row.prediction == row.completion, None
    if "(" not in row.completion:  # The intent mode, where a turn with two calls has two names.
        return set(row.prediction.split()) == set(row.completion.split()), None
    return scorer.judge_calls(row.prediction, row.completion)


def _bleu(responses: list[_Row]) -> float:
    """Moses multi-bleu: case-sensitive, on words split at white space, with no smoothing."""
    predictions = [row.prediction for row in responses]
    references = [row.completion for row in responses]
    bleu = BLEU(tokenize="none", smooth_method="none", force=True)
    return min(bleu.corpus_score(predictions, [references]).score, 100.0)  # Rounding can put a perfect score above.


def _mean(values: Iterable[float | None]) -> float | None:
    counted = [value for value in values if value is not None]
    return fmean(counted) if counted else None


def _percentage(verdicts: Iterable[bool | None]) -> float | None:
    return _mean(None if verdict is None else 100.0 * verdict for verdict in verdicts)
