"""Run the manual's snippets and the docstrings' examples, with a tiny model in place of the one that they name."""

import dataclasses
import doctest
import importlib
import inspect
import json
import re
import shlex
import shutil
import sys
from contextlib import ExitStack, chdir
from itertools import takewhile
from pathlib import Path

import chats
import pytest
import talk
import torch
from datasets import Dataset
from servers import serving
from transformers import AutoModelForCausalLM

import peft_tcl
from peft_tcl import ContinualTrainer, ContinualTrainingArguments, load_bank
from peft_tcl.assistant import train_dialogues
from peft_tcl.cli import main
from peft_tcl.cli.app import parse
from peft_tcl.dialogue import read_dialogues
from peft_tcl.dialogue.synthetic import synthetic_logs
from peft_tcl.methods import METHODS
from peft_tcl.serving import export_bank
from peft_tcl.tuners.model import BankModel

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BASE = "ibm-granite/granite-4.0-350m"
SERVER = "http://127.0.0.1:8000"
# These outputs take a model that has learned its calls, or in data.md the logs of tests/data/test_guide.py.
OTHER_OUTPUT = {"README.md", "assistant.md", "changing.md", "data.md", "tools.md"}


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A reader's folder after "Getting started". A local folder wins over the Hub's model of the same name."""
    folder = tmp_path_factory.mktemp("project")
    with chdir(folder):
        tokenizer = chats.tokenizer("smollm2")
        chats.base_model(tokenizer, num_hidden_layers=1, max_position_embeddings=2048).save_pretrained(BASE)
        tokenizer.save_pretrained(BASE)
        Path("logs").mkdir()
        for task, logs in synthetic_logs(size=40).items():
            Path("logs", f"{task}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in logs))
        talk.write(Path("dialogues.jsonl"), "taxi")
        assert main(["train", "--data", "logs/", "--output-dir", "bank", "--max-steps", "2", "--no-check"]) == 0
        export_bank("bank", "loras")
    return folder


@pytest.fixture
def in_project(project, tmp_path, monkeypatch):
    """Work in a copy of that folder, where a task with no `max_steps` takes a single step."""
    shutil.copytree(project, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ContinualTrainingArguments, "epochs_for", lambda self, examples: 0.01)
    methods = set(METHODS)
    yield
    for name in set(METHODS) - methods:
        del METHODS[name]


def assumed_names(source):
    """What docs/api.md says that an example may assume, as far as this source needs it."""
    names = {name: getattr(peft_tcl, name) for name in peft_tcl.__all__}
    names |= {"Path": Path, "torch": torch, "read_dialogues": read_dialogues, "train_dialogues": train_dialogues}
    names["homes"] = chats.logs(*map(chats.stay, chats.CITIES))
    if re.search(r"\bbase\b", source):
        names["base"] = AutoModelForCausalLM.from_pretrained(BASE)
    if re.search(r"\b(model|trainer)\b", source):
        model, tokenizer = load_bank("bank")
        args = ContinualTrainingArguments("run")
        trainer = ContinualTrainer(model, args, processing_class=tokenizer)
        names |= {"model": model, "tokenizer": tokenizer, "args": args, "trainer": trainer}
    return names


# The manual.


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.name != "results.md" and "python" in dict(blocks(page))],
    ids=lambda page: page.name,
)
def test_a_page_s_python_runs_and_prints_what_it_shows(page, in_project, capsys):
    found = blocks(page)
    names = {}
    if page.name == "changing.md":  # Its snippet goes on from a trainer whose bank has this task.
        names = assumed_names("trainer") | {"corrections": Dataset.from_list([{"prompt": "I am locked out"}])}
        names["model"].rename_task("rides", "banking")
    with ExitStack() as stack:
        for (language, source), (next_language, shown) in zip(found, [*found[1:], ("", "")], strict=True):
            if language != "python":
                continue
            if SERVER in source:
                url, _ = stack.enter_context(serving("bank", max_tokens=16))
                source = source.replace(SERVER, url)
            capsys.readouterr()
            exec(compile(source, page.name, "exec"), names)
            printed = capsys.readouterr().out
            if next_language == "text" and page.name not in OTHER_OUTPUT:
                assert printed.endswith(shown)
            if page.name == "README.md":  # Each line begins with its task.
                assert re.findall(r"^(\w+) \[", printed, re.MULTILINE) == re.findall(r"^\w+", shown, re.MULTILINE)


def commands(page):
    """The arguments of each `peft-tcl` in a page's shell blocks, up to any pipe or redirection."""
    for language, source in blocks(page):
        if language == "sh":
            for line in re.findall(r"(?:\bpeft-tcl|-m peft_tcl) (.*)", source.replace("\\\n", " ")):
                yield shlex.split(re.split(r" [|>] | && ", line)[0], comments=True)


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "results.md"], ids=lambda page: page.name)
def test_a_page_s_commands_are_accepted(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for arguments in commands(page):
        parse(arguments)


def test_a_wrong_flag_in_a_continued_line_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```sh\npeft-tcl info bank > out  # fine\nlaunch -m peft_tcl info \\\n  bank --loud\n```\n")
    right, wrong = commands(page)
    assert parse(right).bank == "bank"
    with pytest.raises(SystemExit):
        parse(wrong)


# The docstrings.


def public_names():
    """All that docs/api.md lists and that can have a docstring, and the methods that the guides call."""
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    found = {}
    for module, names in re.findall(r"^\| `(peft_tcl[\w.]*)` \| (.*) \|$", page, re.MULTILINE):
        found |= {name: getattr(importlib.import_module(module), name) for name in re.findall(r"`(\w+)`", names)}
    methods = re.findall(r"`(\w+)`", re.search(r"A model with a bank has (.*?)\.\n", page, re.DOTALL)[1])
    found |= {f"model.{name}": getattr(BankModel, name) for name in methods}
    for name in ("train_task", "train_tasks", "correct_task", "evaluate_task"):
        found[f"trainer.{name}"] = getattr(ContinualTrainer, name)
    found["assistant.say"] = peft_tcl.Assistant.say
    return {name: each for name, each in found.items() if callable(each)}


PUBLIC = public_names()


def arguments_of(public):
    """Of a dataclass, the fields that it declares and the options that it inherits from our inner classes."""
    if dataclasses.is_dataclass(public):
        ours = [each for each in public.__mro__ if each.__module__.startswith("peft_tcl")]
        ours = [public, *takewhile(lambda parent: parent not in PUBLIC.values(), ours[1:])]
        declared = {name for each in ours for name in inspect.get_annotations(each)}
        fields = [field for field in dataclasses.fields(public) if field.name in declared]
        return {field.name for field in fields if field.metadata or field.name in inspect.get_annotations(public)}
    function = vars(public).get("__init__") if inspect.isclass(public) else public
    return set(inspect.signature(function).parameters) - {"self"} if function else set()


def listed_in(docstring):
    """The names that begin the entries under `Args:` or `Attributes:`."""
    sections = re.findall(r"^(?:Args|Attributes):\n((?: .*\n)+)", f"{docstring}\n", re.MULTILINE)
    entries = re.findall(r"^    (\S[^:]*):", "".join(sections), re.MULTILINE)
    return {name.lstrip("*") for entry in entries for name in entry.split(", ")}


def test_the_api_page_lists_all_that_the_package_exports():
    assert set(peft_tcl.__all__) <= set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_every_argument_the_result_and_an_example(name):
    public = PUBLIC[name]
    docstring = inspect.cleandoc(public.__doc__)
    assert arguments_of(public) - listed_in(docstring) == set()
    if not inspect.isclass(public):
        assert listed_in(docstring) == arguments_of(public)
        assert "\nReturns:\n" in docstring or inspect.signature(public).return_annotation in (None, "None")
    assert "\nExample:\n    >>> " in docstring


class ShownOutput(doctest.OutputChecker):
    """An example that shows no output may print some, as a trainer does."""

    def check_output(self, want, got, optionflags):
        return not want or super().check_output(want, got, optionflags)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_s_example_runs(name, in_project):
    public = PUBLIC[name]
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, name, None, 0)
    source = "".join(example.source for example in test.examples)
    test.globs = {**vars(sys.modules[public.__module__]), **assumed_names(source)}
    assert doctest.DocTestRunner(ShownOutput(), verbose=False).run(test).failed == 0
