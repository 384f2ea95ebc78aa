import json
import shutil

import pytest
import tiny
from datasets import Dataset

from peft_tcl import load_bank
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.loading import load_base

LABELS = {"hotel": ("room", "bed"), "taxi": ("cab", "ride")}


def examples(task):
    """Sixty-four requests, whose reply depends on whether they begin with one of the task's first two words."""
    words = tiny.WORDS[task]
    return [
        {"task": task, "prompt": f"{first} {second} {third}", "completion": LABELS[task][index // 2]}
        for index, first in enumerate(words)
        for second in words
        for third in words
    ]


def learn_examples(folder):
    base = tiny.base_model()
    base.transformer.ln_f.weight.data *= 3  # so that it can be sure of a token
    base.save_pretrained(folder / "base")
    tiny.tokenizer().save_pretrained(folder / "base")
    model = tiny.fresh_model(load_base(str(folder / "base"))[0], router_encoder=DEFAULT_ENCODER, bottleneck_size=16)
    trainer = tiny.trainer(model, folder / "run", num_train_epochs=20, learning_rate=2e-2)
    trainer.train_tasks({task: Dataset.from_list(examples(task)) for task in LABELS})
    trainer.save_model(folder / "bank")


@pytest.fixture(scope="session")
def trained(shared_folder):
    """The folder of a bank that has learned `examples`, and routes by meaning. Copy it before a change."""
    return shared_folder(learn_examples) / "bank"


@pytest.fixture
def bank(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "bank")


@pytest.fixture
def trainer(bank, tmp_path):
    return tiny.trainer(load_bank(bank)[0], tmp_path / "run")


@pytest.fixture
def requests():
    return {task: examples(task) for task in LABELS}


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="mistakes.jsonl"):
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write
