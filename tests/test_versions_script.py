"""The script that tests the oldest and the newest libraries, which CI does not run."""

import runpy
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
CORE = runpy.run_path(str(TESTS.parent / "scripts" / "versions.py"))["CORE"]


@pytest.mark.parametrize("name", CORE)
def test_each_core_test_exists(name):
    file, _, function = name.partition("::")
    assert f"def {function or 'test_'}" in (TESTS / file).read_text(encoding="utf-8")
