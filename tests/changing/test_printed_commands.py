import subprocess

import pytest

from peft_tcl.bank.loading import read_bank
from peft_tcl.utils.shell import command_line

NAMES = ["-x", "--to", 'it\'s "a" $b `c`', "two\nlines\\ é\x1b1"]


def words_of(line):
    """As a shell hands them to `peft-tcl`."""
    script = "peft-tcl() { printf '%s\\0' \"$@\"; }\n" + line
    return subprocess.run(["bash", "-c", script], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize("name", NAMES)
def test_a_printed_command_runs(name, bank, cli, monkeypatch):
    monkeypatch.chdir(bank.parent)
    bank = bank.rename("-my bank")
    assert cli("tasks", "rename", "--", bank, "hotel", name, as_json=False)[0] == 0
    delete = words_of(command_line("tasks delete", bank, name))
    printed = cli(*delete, as_json=False)[1].splitlines()[-1]
    for undo in (printed, command_line("tasks rollback", bank, name, to=1)):
        assert undo.isprintable() and read_bank(bank)[1].tasks == ["taxi"]
        assert cli(*words_of(undo), as_json=False)[0] == 0
        assert read_bank(bank)[1].tasks == [name, "taxi"]
        cli(*delete, as_json=False)
