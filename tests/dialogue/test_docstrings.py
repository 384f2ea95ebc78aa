import doctest

import pytest

from peft_tcl.benchmark import transfer
from peft_tcl.dialogue import scoring
from peft_tcl.formats.state_tracking import calls


@pytest.mark.parametrize("module", [calls, scoring, transfer])
def test_examples_in_docstrings_hold(module):
    results = doctest.testmod(module)
    assert results.attempted > 0
    assert results.failed == 0
