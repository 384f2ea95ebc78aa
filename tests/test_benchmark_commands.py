"""What the commands in benchmarks/ have in common."""

import importlib
import re
from pathlib import Path

import pytest
import soak
from common import without_local_paths

FOLDER = Path(__file__).parents[1] / "benchmarks"
SOURCES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(FOLDER.glob("*.py"))}


def test_the_readme_names_every_command_and_no_missing_file():
    named = set(re.findall(r"`(\w+)\.py`", (FOLDER / "README.md").read_text(encoding="utf-8")))
    commands = {name for name, source in SOURCES.items() if '__name__ == "__main__"' in source}
    assert "tool_calls" in commands
    assert commands <= named <= SOURCES.keys()


@pytest.mark.parametrize("name", [name for name, source in SOURCES.items() if "import run_case" in source])
def test_every_case_has_a_help_with_its_own_command(name, capsys):
    command = importlib.import_module(name)
    for case in command.CASES:
        if case == "tilings":
            pytest.importorskip("triton")
        with pytest.raises(SystemExit, match="0"):
            command.main([case, "--help"])
        assert f"python benchmarks/{name}.py " in capsys.readouterr().out
        assert f"\n  {case} " in command.__doc__


def test_flags_alone_go_to_the_default_case(capsys):
    with pytest.raises(SystemExit, match="2"):
        soak.main(["--requests", "1"])
    assert "soak.py reloads: error: the following arguments are required: --output" in capsys.readouterr().err


def test_a_recorded_command_has_no_local_path(tmp_path):
    argv = [tmp_path / "bank", "--data-dir", tmp_path, f"--output={tmp_path}/out.json", "--model=org/name"]
    expected = ["BANK", "--data-dir", "DATA_DIR", "--output", "out.json", "--model=org/name"]
    assert without_local_paths(list(map(str, argv))) == expected
