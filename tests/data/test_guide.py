"""The snippets of docs/data.md print what the page shows."""

import re
from pathlib import Path

from peft_tcl.cli import main

GUIDE = Path(__file__).parents[2] / "docs" / "data.md"


def test_the_snippets_print_what_is_shown(tmp_path, monkeypatch, capsys):
    blocks = re.findall(r"```\w+\n(.*?)```", GUIDE.read_text(encoding="utf-8"), re.DOTALL)
    line, command, printed, _, script, counted = blocks
    monkeypatch.chdir(tmp_path)
    Path("logs").mkdir()
    Path("logs/rides.jsonl").write_text(line)
    main(command.split()[1:])
    assert capsys.readouterr().out == printed
    exec(script, {})
    assert capsys.readouterr().out == counted
