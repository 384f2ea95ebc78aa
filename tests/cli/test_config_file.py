from pathlib import Path

import pytest

from peft_tcl.cli.app import parse


@pytest.fixture
def read(tmp_path):
    def read(text, *flags):
        (tmp_path / "run.yaml").write_text(f"data: d.csv\noutput-dir: ~/runs\n{text}\n")
        return parse(["benchmark", "--config", str(tmp_path / "run.yaml"), *flags])

    return read


def test_values_mean_what_they_would_in_a_shell(read):
    args = read("tasks: [no, 007]\nexact: yes\nno-routing: Off\nmasks: false\nmethod: tcl")
    assert (args.tasks, args.exact, args.no_routing, args.masks) == (["no", "007"], True, False, False)
    assert (args.method, Path(args.output_dir)) == (["tcl"], Path.home() / "runs")


def test_epochs_on_the_command_line_override_the_files_steps(read):
    assert read("max-steps: 2").max_steps == 2
    assert read("max-steps: 2", "--epochs", "5").max_steps is None


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("model:", "needs a value"),
        ("tasks: []", "needs a value"),
        ("method:\n  tcl: 3", "needs a value"),
        ("output_dir: other", "given twice"),
        ("exakt: false", "no setting"),
        ("exact: maybe", "a switch"),
        ("epochs: [1, 2]", "one value"),
    ],
)
def test_a_mistake_is_named_with_its_line(read, line, cause):
    with pytest.raises(ValueError, match=rf"run\.yaml, line 3: .*{cause}"):
        read(line)
