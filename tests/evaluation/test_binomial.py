import numpy as np
import pytest
from scipy.stats import binomtest

from peft_tcl.evaluation.binomial import (
    Trial,
    chance_of_losing,
    effective_size,
    interval,
    lower_bound,
    more_needed,
    proved_threshold,
)


def independent(right, wrong=0):
    """The right ones are the more confident."""
    count = right + wrong
    return [Trial(number < right, number, 1 - number / count) for number in range(count)]


@pytest.mark.parametrize(("right", "wrong"), [(4, 13), (0, 5), (9, 0), (143, 28)])
def test_independent_trials_get_the_exact_interval(right, wrong):
    expected = binomtest(right, right + wrong).proportion_ci(0.95, "exact")
    assert interval(independent(right, wrong)) == pytest.approx(tuple(expected))


def test_answers_that_go_wrong_together_count_as_one():
    repeated = [each for each in independent(16, 4) for _ in range(5)]
    assert effective_size(repeated) == pytest.approx(20)
    assert lower_bound(repeated, 0.05) == pytest.approx(lower_bound(independent(16, 4), 0.05))
    assert effective_size([each for each in independent(20) for _ in range(5)]) == pytest.approx(20)
    scattered = [Trial(number % 7 > 0, number // 3) for number in range(600)]
    assert effective_size(scattered) == 600


def test_it_takes_59_right_answers_to_prove_95_percent():
    assert proved_threshold(independent(58), 0.95, 0.05) is None
    assert more_needed(independent(58), 0.95, 0.05) == 1
    assert more_needed([], 0.95, 0.05) == 59
    assert proved_threshold(independent(59), 0.95, 0.05) == pytest.approx(1 / 59)


def test_the_threshold_leaves_out_the_doubtful_answers():
    trials = independent(300, 100)
    threshold = proved_threshold(trials, 0.95, 0.05)
    assert 270 <= sum(each.confidence >= threshold for each in trials) <= 308


def test_a_threshold_does_not_split_answers_of_equal_confidence():
    assert proved_threshold([each._replace(confidence=1.0) for each in independent(300, 100)], 0.95, 0.05) is None


def test_the_examples_that_are_asked_for_are_enough():
    assert 60 <= 40 + more_needed(independent(20, 20), 0.95, 0.05) <= 130
    assert proved_threshold(independent(60, 60), 0.95, 0.05) is not None
    hopeless = [Trial(number % 3 > 0, number, 1 / (number + 1)) for number in range(90)]
    assert more_needed(hopeless, 0.95, 0.05) is None


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize("least_error", [0.0, 0.04, 0.052])
def test_the_promised_precision_holds_as_often_as_is_said(least_error, turns):
    """The errors above a threshold are known here, and lie near the limit, where the promise is hardest to keep."""
    random = np.random.default_rng(0)
    broken = proved = 0
    for _ in range(200):
        confidences = random.random(150)
        are_right = random.random(150) > least_error + 0.1 * (1 - confidences) ** 2
        trials = [Trial(bool(are_right[n]), n, confidences[n]) for n in range(150) for _ in range(turns)]
        threshold = proved_threshold(trials, 0.95, 0.05)
        proved += threshold is not None
        broken += threshold is not None and least_error + 0.1 * (1 - threshold) ** 2 / 3 > 0.05
    assert broken <= 15  # 10 are allowed on average
    assert proved > 100 or least_error


def test_a_conversation_is_one_vote_in_a_comparison():
    before = independent(6)
    after = [each._replace(is_right=False) for each in before]
    assert chance_of_losing(before, after) == pytest.approx(1 / 64)
    assert chance_of_losing([each._replace(conversation=0) for each in before], after) == pytest.approx(1 / 2)
    assert chance_of_losing(before, before) == 1
