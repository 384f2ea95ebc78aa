import math

import numpy as np
import pytest

from peft_tcl.benchmark.transfer import average, backward_transfer, forgetting, forward_transfer

SUMMARIES = (average, backward_transfer, forgetting, forward_transfer)
SCORES = [
    [60, 95, 5],
    [70, 80, 25],
    [40, 74, 90],
]


@pytest.mark.parametrize("scores", [SCORES, np.array(SCORES)])
def test_three_tasks_worked_out_by_hand(scores):
    assert average(scores) == (40 + 74 + 90) / 3
    assert backward_transfer(scores) == ((40 - 60) + (74 - 80)) / 2
    # The first task peaks after the second is learned. The second's 95 came before it was learned.
    assert forgetting(scores) == ((70 - 40) + (80 - 74)) / 2
    assert forward_transfer(scores) == (95 + 25) / 2


def test_a_rising_error_rate_is_forgetting():
    assert forgetting([[20], [10, 30], [25, 31, 5]], higher_is_better=False) == ((25 - 10) + (31 - 30)) / 2


def test_one_task_has_only_an_average():
    assert [summary([[50]]) for summary in SUMMARIES] == [50, None, None, None]


@pytest.mark.parametrize("gap", [None, math.nan])
def test_cells_that_were_not_measured_are_left_out(gap):
    diagonal_and_last_row = [[60, gap, gap], [gap, 80, gap], [40, 74, 90]]
    assert [summary(diagonal_and_last_row) for summary in SUMMARIES] == [68, -13, 13, None]
    last_row = [[gap] * 3, [gap] * 3, [40, gap, 90]]
    assert [summary(last_row) for summary in SUMMARIES] == [65, None, None, None]


@pytest.mark.parametrize("summary", SUMMARIES)
def test_an_empty_matrix_is_refused(summary):
    with pytest.raises(ValueError, match="no rows"):
        summary([])
