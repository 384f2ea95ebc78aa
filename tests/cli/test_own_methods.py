"""A method from another package, written as CONTRIBUTING.md shows it."""

import json
import re
from pathlib import Path

import pytest
import tiny
import torch

from peft_tcl.bank.loading import read_bank
from peft_tcl.cli import main
from peft_tcl.methods import METHODS, Method, register_method

GUIDE = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text().partition("## Adding a method")[2]


@pytest.fixture(autouse=True)
def own_methods_only():
    ours = set(METHODS)
    yield
    for name in set(METHODS) - ours:
        del METHODS[name]


@pytest.fixture
def installed(tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "my_package-1.dist-info").mkdir(parents=True)
    (site / "my_package.py").write_text(re.search(r"```python\n(.*?)```", GUIDE, re.DOTALL)[1])
    (site / "my_package-1.dist-info" / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    points = "[peft_tcl.methods]\nbroken = no_such_module:METHOD\ndecay = my_package:METHOD\n"
    (site / "my_package-1.dist-info" / "entry_points.txt").write_text(points)
    monkeypatch.syspath_prepend(site)


@pytest.fixture
def flags(base_dir, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for task in ("hotel", "taxi") for row in tiny.rows(task)))
    return ["--data", str(data), "--model", base_dir, "--max-steps", "5", "--router-encoder", "none"]


def test_an_installed_method_trains_with_its_strategy(installed, flags, tmp_path, caplog):
    register_method("plain", Method("the same with no penalty", config={"hypernetwork": "none"}))
    sizes = {}
    for name in ("decay", "plain"):
        assert main(["train", *flags, "--method", name, "--output-dir", str(tmp_path / name), "--no-check"]) == 0
        _, manifest, weights = read_bank(tmp_path / name)
        assert manifest.info["method"] == name
        sizes[name] = torch.cat([each for key, each in weights.items() if key.endswith(".rows")]).norm()
    assert sizes["decay"] < sizes["plain"]
    assert "'broken' of no_such_module cannot be loaded" in caplog.text


def test_it_is_benchmarked_beside_ours(installed, flags, tmp_path):
    options = [
        "--method",
        "tcl",
        "decay",
        "--orders",
        "1",
        "--max-new-tokens",
        "2",
        "--output-dir",
        str(tmp_path / "out"),
    ]
    assert main(["benchmark", *flags, *options]) == 0
    assert len(json.loads((tmp_path / "out" / "results.json").read_text())["methods"]) == 2


def test_a_bank_of_a_method_that_is_gone_says_so(flags, tmp_path, capsys):
    register_method("mine", Method("mine"))
    assert main(["train", *flags, "--method", "mine", "--output-dir", str(tmp_path / "bank"), "--no-check"]) == 0
    del METHODS["mine"]
    assert main(["train", *flags, "--from", str(tmp_path / "bank"), "--update"]) == 1
    assert "the method 'mine'. Install" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["tcl", "../up", "a:b", ""])
def test_a_taken_or_unsafe_name_is_refused(name):
    with pytest.raises(ValueError, match="name"):
        register_method(name, Method("mine"))
