"""How one prediction is judged: strictly, or as the original benchmark does it."""

from collections.abc import Callable
from dataclasses import dataclass

from ..formats.state_tracking.calls import parse_calls


@dataclass(frozen=True)
class Scorer:
    """The rules that differ between scorers.

    Attributes:
        judge_calls: `(prediction, gold)` -> whether the intent is right, and whether the whole call is. `None` leaves
            the turn out of that metric.
        result_values: An API result -> the value of each of its slots.
    """

    judge_calls: Callable[[str, str], tuple[bool | None, bool | None]]
    result_values: Callable[[str], list[str]]


def _strict_judge(prediction: str, gold: str) -> tuple[bool, bool]:
    predicted, expected = (
        {(call.name, frozenset(call.slots)) for call in parse_calls(text)} for text in (prediction, gold)
    )
    if not expected:  # The turn still counts, and only the same text can be right.
        return prediction == gold, prediction == gold
    return {name for name, _ in predicted} == {name for name, _ in expected}, predicted == expected


def _strict_values(result: str) -> list[str]:
    return [value for call in parse_calls(result) for _, value in call.slots]


def _todcl_parse(text: str) -> dict[str, dict[str, str]]:
    """Read calls with the original's faults, which its scores depend on.

    It cuts at punctuation with no regard for quoting, so a bracket or `=` in a value loses or garbles the call. A call
    without slots counts only if it comes first, and then it has the slot `none`.
    """
    calls: dict[str, dict[str, str]] = {}
    for piece in f"{text} ".split(") "):
        if piece.count("(") != 1:
            continue
        name, _, arguments = piece.partition("(")
        parts = [part for side in arguments.split("=") for part in side.split('",')]
        for slot, value in zip(parts[::2], parts[1::2], strict=False):
            calls.setdefault(name, {})[slot] = value.replace('"', "")
        if not calls:
            calls[name] = {"none": "none"}
    return calls


def _todcl_judge(prediction: str, gold: str) -> tuple[bool | None, bool | None]:
    if "(" not in prediction:
        return False, False
    predicted = _todcl_parse(prediction)
    expected = _todcl_parse(gold)
    if len(expected) != 1:
        return None, None
    if len(predicted) != 1:
        return None, False
    (predicted_slots,), (expected_slots,) = predicted.values(), expected.values()
    predicted_slots.pop("none", None)
    expected_slots.pop("none", None)
    return predicted.keys() == expected.keys(), predicted_slots == expected_slots


def _todcl_values(result: str) -> list[str]:
    return [value for slots in _todcl_parse(result).values() for value in slots.values()]


RULES = {"strict": Scorer(_strict_judge, _strict_values), "todcl": Scorer(_todcl_judge, _todcl_values)}
