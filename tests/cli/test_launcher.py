"""The launcher says what the real parser would, without importing the libraries."""

import subprocess
import sys

import pytest

import peft_tcl_launcher
from peft_tcl.cli import main
from peft_tcl.cli.app import COMMANDS
from peft_tcl_launcher.__main__ import described_flags

MISTAKES = [
    [],
    ["trian"],
    ["train"],
    ["train", "--data", "a", "--lerning_rate", "1"],
    ["train", "--data", "a", "--method", "tlc"],
    ["train", "--data", "a", "--epochs", "many"],
    ["tasks", "undo", "bank"],
]
ACCEPTED = [
    ["train", "--data", "a", "--learning_rate=1e-3", "--bf16", "--max-steps", "-1", "--report-to", "none"],
    ["train", "--config", "flags.yaml"],
    ["generate", "bank", "--json", "--", "--not_a_flag"],
    ["check", "bank", "--max-taken", "5%"],
]
IS_DESCRIBED = f'"transformers": "{peft_tcl_launcher.library_versions()["transformers"]}"'
pytestmark = pytest.mark.skipif(
    IS_DESCRIBED not in peft_tcl_launcher.FLAGS_FILE.read_text(), reason="flags.json is for another Transformers"
)


def outcome(run, argv, capsys):
    with pytest.raises(SystemExit) as stop:
        run(argv)
    return stop.value.code, *capsys.readouterr()


def test_the_stored_flags_are_those_of_the_real_parsers():
    assert peft_tcl_launcher.FLAGS_FILE.read_text() == described_flags(), "Run `python -m peft_tcl_launcher`."


@pytest.mark.parametrize("argv", [["--help"], ["--version"], *([name, "--help"] for name in COMMANDS), *MISTAKES])
def test_help_and_mistakes_are_answered_as_by_the_real_parser(argv, capsys):
    assert outcome(peft_tcl_launcher.check, argv, capsys) == outcome(main, argv, capsys)


@pytest.mark.parametrize("argv", ACCEPTED)
def test_a_right_command_is_handed_on(argv):
    assert peft_tcl_launcher.check(argv) is None


def test_the_flags_of_another_transformers_are_left_to_the_real_parser(monkeypatch):
    monkeypatch.setattr("peft_tcl_launcher.version", lambda name: "99.0.0")
    assert peft_tcl_launcher.check(["train", "--data", "a", "--a-new-flag", "1"]) is None


def test_a_mistake_imports_no_library():
    script = """
import sys, peft_tcl_launcher
sys.argv = ["peft-tcl", "train", "--oops"]
try:
    peft_tcl_launcher.main()
except SystemExit as stop:
    assert stop.code == 2 and not {"peft_tcl", "torch", "transformers"} & set(sys.modules)
else:
    raise AssertionError
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0
