import pytest
import talk

from peft_tcl.bank.loading import load_bank
from peft_tcl.cli import main


@pytest.fixture(scope="session")
def talk_base(shared_folder):
    return str(shared_folder(talk.save_base))


@pytest.fixture(scope="session")
def dialogues_file(tmp_path_factory):
    return talk.write(tmp_path_factory.mktemp("dialogues") / "dialogues.jsonl", "taxi", "hotel")


@pytest.fixture(scope="session")
def talk_bank(talk_base, dialogues_file, shared_folder):
    """The folder of a bank that has learned its two tasks' dialogues by heart."""

    def learn_dialogues(folder):
        data = ["--data", str(dialogues_file), "--mode", "stateful", "--model", talk_base]
        recipe = ["--max-steps", "110", "--batch-size", "6", "--learning-rate", "0.01", "--bottleneck-size", "64"]
        assert main(["train", *data, *recipe, "--output-dir", str(folder / "bank")]) == 0

    return shared_folder(learn_dialogues) / "bank"


@pytest.fixture(scope="session")
def learned(talk_bank):
    return load_bank(talk_bank)


@pytest.fixture(scope="session")
def by_words(talk_bank):
    return load_bank(talk_bank, router_encoder=None)
