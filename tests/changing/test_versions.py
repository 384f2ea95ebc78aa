import copy
import shutil
import threading

import crashes
import pytest
import tiny
import torch
from released.runs import RELEASES

from peft_tcl import MaskedAdapterConfig, add_prototypes, load_bank, route_by_loss
from peft_tcl.bank import archive
from peft_tcl.bank.history import versions_of
from peft_tcl.bank.loading import load_base, read_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.serving.export import export_bank
from peft_tcl.serving.reload import Reloader
from peft_tcl.serving.settings import ServeSettings

WEIGHTS = "adapter_model.safetensors"
TUNERS = {"bottleneck": {}, "lora": {"adapter_type": "lora"}, "linear": {"hypernetwork": "linear"}}


def update(model, task):
    model.add_task(task, update=True)
    tiny.perturb(model)
    model.finish_task()
    return tiny.logits(model, task)


def numbers(model, task):
    return [each.number for each in versions_of(require_bank(model), task)[0]]


def all_bytes(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file())


@pytest.mark.parametrize("config", [*TUNERS.values(), {"tuner": MaskedAdapterConfig}], ids=[*TUNERS, "masked"])
def test_a_deleted_task_comes_back_in_its_place_after_a_reload(config, base_dir, tmp_path):
    model = tiny.bank_model(base=load_base(base_dir)[0], **config)
    before = {task: tiny.logits(model, task) for task in model.task_names}
    save_bank(model, tmp_path)
    model.delete_task("taxi")
    model.delete_task("hotel")
    save_bank(model, tmp_path)
    model = load_bank(tmp_path)[0]
    assert [model.rollback_task("hotel"), model.rollback_task("taxi"), model.task_names] == [1, 1, list(before)]
    assert all(torch.equal(tiny.logits(model, task), logits) for task, logits in before.items())


def test_a_rollback_restores_the_whole_file_router_and_all(trainer, bank, cli):
    first = shutil.copytree(bank, bank.with_name("first"))
    prompts = ["rail ticket seat", "room bed night"]
    before = route_by_loss(trainer.model, tiny.tokenizer(), prompts, max_new_tokens=2)
    trainer.train_task("hotel", tiny.dataset("train"), update=True)
    add_prototypes(trainer.model, tiny.tokenizer(), {"hotel": [row["prompt"] for row in tiny.rows("train")]})
    trainer.save_model(bank)
    assert route_by_loss(*load_bank(bank), prompts, max_new_tokens=2)[0].scores != before[0].scores

    history = cli("tasks", "history", bank)[1]["tasks"]["hotel"]
    assert [(each["change"], each["replaced"]) for each in history["versions"]] == [
        *(("train", None), ("update", 1), ("prototypes", 2))
    ]
    trained, updated, _ = history["versions"]
    assert trained["data"] != updated["data"] and updated["date"] >= trained["date"] and updated["scores"]["train_loss"]
    assert [cli("tasks", "rollback", bank, "hotel")[1]["versions"] for _ in range(2)] == [{"hotel": 2}, {"hotel": 1}]
    assert route_by_loss(*load_bank(bank), prompts, max_new_tokens=2) == before
    assert read_bank(bank)[1] == read_bank(first)[1]
    assert all(key.endswith("_extra_state") for key in crashes.differing_tensors(bank, first))
    status, _, log = cli("tasks", "rollback", bank, "hotel")
    assert status == 1 and "no earlier version" in log
    assert cli("tasks", "rollback", bank, "hotel", "--to", 3)[1]["versions"] == {"hotel": 3}
    assert "in use" in next(
        line for line in cli("tasks", "history", bank, as_json=False)[1].splitlines() if "proto" in line
    )


def test_the_number_kept_is_bounded_and_prune_removes_them_for_good(bank, cli):
    model = load_bank(bank)[0]
    logits = [update(model, "taxi") for _ in range(archive.KEPT_VERSIONS + 3)]
    model.rename_task("hotel", "a secret name")
    model.save_pretrained(bank)
    model.delete_task("a secret name")
    model.save_pretrained(bank)
    assert numbers(load_bank(bank)[0], "taxi") == list(range(4, 15))
    assert b"a secret name" not in (bank / WEIGHTS).read_bytes() and b"a secret name" in all_bytes(bank)

    assert cli("tasks", "prune", bank, "taxi", "--keep", 1)[1]["removed"] == 9
    model = load_bank(bank)[0]
    assert model.rollback_task("taxi") == 13 and torch.equal(tiny.logits(model, "taxi"), logits[-2])
    assert cli("tasks", "prune", bank)[1]["removed"] == 2
    assert [path.name for path in (bank / "versions").iterdir()] == ["history.json"]
    assert b"a secret name" not in all_bytes(bank)
    with pytest.raises(ValueError, match="Unknown task 'a secret name'"):
        load_bank(bank)[0].rollback_task("a secret name")


def test_only_so_many_deleted_tasks_are_kept(monkeypatch, caplog):
    monkeypatch.setattr("peft_tcl.bank.history.KEPT_DELETED", 1)
    model = tiny.bank_model()
    model.delete_task("taxi")
    model.delete_task("hotel")
    assert "'taxi' can no longer be brought back" in caplog.text and len(require_bank(model).archive.held) == 1
    assert model.rollback_task("hotel") == 1


def test_a_deleted_task_does_not_follow_the_bank_to_a_new_folder(trainer, bank, cli, tmp_path):
    update(trainer.model, "hotel")
    trainer.model.delete_task("taxi")
    trainer.save_model(tmp_path / "saved")
    trainer.model.save_pretrained(tmp_path / "plain")
    cli("tasks", "delete", bank, "taxi", "--output-dir", tmp_path / "copied")
    assert not (tmp_path / "plain" / "versions").exists()
    for name in ("saved", "copied"):
        assert list(cli("tasks", "history", tmp_path / name)[1]["tasks"]) == ["hotel"]
    assert len(list((tmp_path / "saved" / "versions").glob("*.safetensors"))) == 1
    assert load_bank(tmp_path / "saved")[0].rollback_task("hotel") == 1


def test_versions_follow_a_rename_and_a_name_that_is_used_again():
    model = tiny.bank_model()
    old_taxi, old_hotel = tiny.logits(model, "taxi"), tiny.logits(model, "hotel")
    update(model, "hotel")
    model.delete_task("taxi")
    model.rename_task("hotel", "taxi")
    for expected in (old_hotel, old_taxi):
        model.rollback_task("taxi")
        assert torch.equal(tiny.logits(model, "taxi"), expected)


def test_a_copy_of_a_model_has_its_versions_and_saves_itself(bank, tmp_path):
    model = load_bank(bank)[0]
    update(model, "taxi")
    twin = copy.deepcopy(model)
    twin.rollback_task("taxi")
    twin.save_pretrained(tmp_path / "twin")
    assert torch.equal(*(tiny.logits(load_bank(each)[0], "taxi") for each in (bank, tmp_path / "twin")))
    assert not torch.equal(tiny.logits(model, "taxi"), tiny.logits(twin, "taxi"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_released_bank_gets_its_first_version_when_it_changes(release, cli, tmp_path):
    bank = shutil.copytree(release / "banks" / "tcl" / "bank", tmp_path / "bank")
    task = read_bank(bank)[1].tasks[0]
    (entry,) = cli("tasks", "history", bank, task)[1]["tasks"][task]["versions"]
    assert (entry["change"], entry["date"]) == ("unknown", None) and not (bank / "versions").exists()
    assert cli("tasks", "delete", bank, task)[0] == cli("tasks", "rollback", bank, task)[0] == 0
    save_bank(load_bank(release / "banks" / "tcl" / "bank", release / "inputs" / "base")[0], tmp_path / "migrated")
    theirs, ours = read_bank(tmp_path / "migrated"), read_bank(bank)
    assert (ours[1].tasks, ours[1].task_info) == (theirs[1].tasks, theirs[1].task_info)
    assert all(torch.equal(ours[2][key], each) for key, each in theirs[2].items() if key.endswith(("rows", "sketch")))


def test_a_version_that_does_not_fit_or_is_damaged_is_refused(bank, cli, tmp_path):
    model = load_bank(bank)[0]
    prompts = {task: [row["prompt"] for row in tiny.rows(task)] for task in model.task_names}
    add_prototypes(model, tiny.tokenizer(), prompts, router_encoder=tiny.save_encoder(tmp_path / "other", seed=1))
    manifest = require_bank(model).manifest
    with pytest.raises(ValueError, match="has prototypes from the encoder"):
        model.rollback_task("taxi")
    assert require_bank(model).manifest == manifest
    model.add_task("open")
    with pytest.raises(ValueError, match="'open' is still open"):
        model.rollback_task("taxi")

    cli("tasks", "delete", bank, "taxi")
    (path,) = (bank / "versions").glob("*.safetensors")
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 1
    path.write_bytes(content)
    status, _, log = cli("tasks", "rollback", bank, "taxi")
    assert status == 1 and "Version 1 of 'taxi' is damaged" in log


@pytest.mark.parametrize("edit", [lambda text: text[:40], lambda text: text.replace('"digest": "', '"digest": "../')])
def test_a_damaged_history_stops_changes_and_not_serving(edit, bank, cli):
    index = bank / "versions" / "history.json"
    index.write_text(edit(index.read_text()))
    assert route_by_loss(*load_bank(bank), ["cab ride fare"], max_new_tokens=0)[0].task == "taxi"
    status, _, log = cli("tasks", "delete", bank, "taxi")
    assert status == 1 and "history.json cannot be read" in log
    shutil.rmtree(index.parent)
    assert cli("tasks", "delete", bank, "taxi")[0] == 0


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rollback"], "takes the names"),
        (["rollback", "hotel", "taxi", "--to", 1], "takes the names"),
        (["rollback", "hotel", "--to", 7], "no version 7"),
        (["delete", "hotel", "--keep", 1], "--keep is for `prune`"),
        (["prune", "hotle"], "Unknown task 'hotle'"),
    ],
)
def test_a_mistaken_command_changes_nothing(words, message, bank, cli):
    before = all_bytes(bank)
    status, _, log = cli("tasks", words[0], bank, *words[1:])
    assert status == 1 and message in log and all_bytes(bank) == before


def test_a_server_follows_and_each_version_has_a_name_of_its_own(base_dir, cli, tmp_path):
    model, bank = tiny.bank_model(["hotel"], load_base(base_dir)[0], adapter_type="lora"), tmp_path / "bank"
    save_bank(model, bank)
    first = tiny.logits(model, "hotel")
    editions = Reloader(ServeSettings(str(bank), reload_seconds=0.01), lambda _: editions.close())

    def after(change):
        change()
        editions._stop.clear()
        (giving_up := threading.Timer(30, editions.close)).start()
        editions.watch()
        giving_up.cancel()
        return tiny.logits(editions.current.router.model, "hotel"), export_bank(bank, tmp_path / "out")["hotel"]["name"]

    name = export_bank(bank, tmp_path / "out")["hotel"]["name"]
    second = update(model, "hotel")
    (updated, new_name), (restored, old_name) = map(
        after, [lambda: save_bank(model, bank), lambda: cli("tasks", "rollback", bank, "hotel")]
    )
    assert torch.allclose(updated, second, atol=1e-5) and torch.allclose(restored, first, atol=1e-5)
    assert name == old_name != new_name


def test_tasks_that_come_back_together_have_their_old_order(bank, cli):
    cli("tasks", "delete", bank, "hotel", "taxi")
    assert cli("tasks", "rollback", bank, "hotel", "taxi")[1]["tasks"] == ["hotel", "taxi"]
