"""A bank of format version 1, with a customer's address and rare counts in a task and in its earlier version."""

import json
import shutil
from pathlib import Path

import chats
import pytest
import tiny
import torch

from peft_tcl import load_bank, route_by_loss
from peft_tcl.bank.history import versions_of
from peft_tcl.bank.loading import open_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.serving import export_bank
from peft_tcl.serving.export import open_router

FOLDER = Path(__file__).parent / "9178c5d"
BASE, EMAIL = str(FOLDER / "base"), "ann@example.com"
LOGITS = json.loads((FOLDER / "details.json").read_text())


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(FOLDER / "details", tmp_path / "bank"))


def has_address(folder):
    return any(EMAIL.encode() in path.read_bytes() for path in folder.rglob("*") if path.is_file())


def has_rare_counts(bank):
    return bool(torch.isin(bank.shared.sketch, torch.tensor([1, 2])).any())


def check_answers(model, tokenizer):
    for task, expected in LOGITS.items():
        logits = tiny.logits(model, task, torch.arange(5, 12)[None])
        torch.testing.assert_close(logits[0, -1, :8], torch.tensor(expected), rtol=1e-4, atol=1e-4)
    prompts = ["send the receipt to desk7", chats.ride("Ely")[0]["content"]]
    assert [out.task for out in route_by_loss(model, tokenizer, prompts, max_new_tokens=0)] == list(LOGITS)


def test_it_opens_whole(folder):
    model, tokenizer = load_bank(folder, BASE)
    check_answers(model, tokenizer)
    bank = require_bank(model)
    assert has_rare_counts(bank) and Toolset.of(bank, "receipts").called == {"send": {"to": [EMAIL]}}
    assert Toolset.of(bank, "receipts").unsaid_identifiers({"to": EMAIL}, [chats.user("my receipt")])


@pytest.mark.parametrize("way", ["save_pretrained", "save_model", "without its base", "export_tasks"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_save_sheds_them_once_and_says_so(way, in_place, folder, tmp_path, caplog):
    target = folder if in_place and way != "export_tasks" else tmp_path / "new"

    def save(source, target):
        model, tokenizer = load_bank(source, BASE)
        if way == "save_model":
            tiny.trainer(model, target, options={"processing_class": tokenizer}).save_model()
        elif way == "without its base":
            save_bank(open_bank(source), target)
        else:
            getattr(model, way)(target)

    save(folder, target)
    assert caplog.text.count("['receipts', 'rides'] have shed") == 1
    assert not has_address(target) and not has_rare_counts(open_bank(target).bank)
    assert json.loads((target / "adapter_config.json").read_text())["format_version"] == 2
    check_answers(*load_bank(target, BASE))
    save(target, tmp_path / "again")
    assert caplog.text.count("have shed") == 1


def test_its_versions_are_kept_and_shed_too(folder):
    old, _ = load_bank(folder, BASE)
    old.rollback_task("receipts")
    load_bank(folder, BASE)[0].save_pretrained(folder)
    model, _ = load_bank(folder, BASE)
    versions, now = versions_of(require_bank(model), "receipts")
    assert [(each.number, each.change) for each in versions] == [(1, "train"), (2, "update")] and now == versions[1]
    before = tiny.logits(model, "receipts")
    model.rollback_task("receipts")
    assert torch.equal(tiny.logits(model, "receipts"), tiny.logits(old, "receipts"))
    assert not torch.equal(tiny.logits(model, "receipts"), before)
    assert not has_rare_counts(require_bank(model))


def test_an_update_and_a_bank_saved_over_it_leave_none_behind(folder, tmp_path):
    other = Path(shutil.copytree(folder, tmp_path / "other"))
    model, tokenizer = load_bank(folder, BASE)
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=1, rehearse=False)
    receipt = [chats.user("send it to desk1"), chats.calls(("send", {"to": "desk1"}))]
    trainer.train_task("receipts", chats.logs(receipt), update=True)
    for target in (folder, other):
        trainer.save_model(str(target))
        assert not has_address(target)
        assert [each.change for each in versions_of(open_bank(target).bank, "receipts")[0]] == [
            "train",
            *["update"] * 2,
        ]


def test_an_export_sheds_them_and_leaves_the_bank_alone(folder, tmp_path, caplog):
    export_bank(folder, tmp_path / "export", base_model=BASE)
    assert "have shed" in caplog.text and has_address(folder)
    assert not has_address(tmp_path / "export") and not has_rare_counts(open_router(tmp_path / "export").bank)
