"""A kill at any moment of a save leaves all that was there, or all that is new."""

import itertools
import json
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import crashes
import pytest
import tiny
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from peft_tcl import TWAConfig, load_bank
from peft_tcl.bank.loading import load_base, open_bank, read_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.cli import main, versions
from peft_tcl.serving import export_bank

pytestmark = pytest.mark.slow

TEXT = "Ask Ada before you change this bank."


def after_each_kill(folder, job):
    """Run `job`, and return a copy of the folder as a kill would leave it at each moment, and as it is at the end."""
    copies, is_copying = folder.with_name("killed"), threading.Lock()
    numbers = itertools.count()

    def copy():
        if is_copying.acquire(blocking=False):
            shutil.copytree(folder, copies / f"{next(numbers):04d}", symlinks=True)
            is_copying.release()

    assert crashes.in_a_fork(lambda: (crashes.at_each_moment(copy), job(), copy())) == 0
    return sorted(copies.iterdir())


def visible_files(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    named = {path.relative_to(folder).as_posix(): path for path in paths}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith(".")}


def history(bank):
    return json.dumps(versions.history(open_bank(bank).bank, []).data)


@pytest.fixture
def loras(base_dir, tmp_path):
    """An export, and its bank, in which one task has since gone, one has changed and one has come."""
    model = tiny.bank_model(["hotel", "taxi"], load_base(base_dir)[0], adapter_type="lora")
    save_bank(model, tmp_path / "loras")
    export_bank(tmp_path / "loras", tmp_path / "out")
    model.delete_task("hotel")
    for task in ("taxi", "train"):
        model.add_task(task, update=task == "taxi")
        tiny.perturb(model)
        model.finish_task()
    save_bank(model, tmp_path / "loras")
    return tmp_path / "loras"


def test_a_killed_export_is_the_old_or_the_new_and_the_next_leaves_nothing_of_it(loras, tmp_path):
    out = tmp_path / "out"
    export_bank(loras, tmp_path / "new")
    for folder in (out, tmp_path / "new"):
        (folder / "notes.txt").write_text(TEXT)
    old, new, found = visible_files(out), visible_files(tmp_path / "new"), []
    for killed in after_each_kill(out, lambda: export_bank(loras, out)):
        found.append([old, new].index(visible_files(killed)))
        export_bank(loras, killed)
        assert visible_files(killed) == new
        assert sorted(os.listdir(killed)) == sorted(os.listdir(tmp_path / "new"))
        assert not any(path.is_symlink() for path in killed.rglob("*"))
    assert found == sorted(found) and set(found) == {0, 1}


def test_an_export_is_replaced_where_there_are_no_links(loras, tmp_path, monkeypatch):
    def unsupported(*args):
        raise PermissionError

    export_bank(loras, tmp_path / "new")
    monkeypatch.setattr(Path, "symlink_to", unsupported)
    export_bank(loras, tmp_path / "out")
    assert visible_files(tmp_path / "out") == visible_files(tmp_path / "new")


def test_a_killed_rename_leaves_the_old_versions_or_the_new(bank, cli):
    cli("tasks", "delete", bank, "taxi")
    found, old = set(), history(bank)
    for killed in after_each_kill(bank, lambda: main(["tasks", "rename", str(bank), "hotel", "taxi"])):
        found.add(seen := history(killed))
        save_bank(open_bank(killed), killed)
        assert history(killed) == seen
        assert cli("tasks", "prune", killed)[1]["removed"] == 1
    assert found == {old, history(bank)} and len(found) == 2


def test_versions_follow_a_task_that_was_renamed_without_them(bank, cli, tmp_path):
    shutil.copytree(bank / "versions", tmp_path / "versions")
    cli("tasks", "rename", bank, "hotel", "inn")
    shutil.copytree(tmp_path / "versions", bank / "versions", dirs_exist_ok=True)
    assert list(cli("tasks", "history", bank)[1]["tasks"]) == ["inn", "taxi"]
    assert cli("tasks", "prune", bank)[0] == 0


@pytest.mark.parametrize("kind", ["loaded", "new", "another shape", "loaded by Transformers"])
def test_a_killed_save_pretrained_leaves_a_whole_bank_and_the_users_text(kind, bank):
    (bank / "README.md").write_text(f"{(bank / 'README.md').read_text()}\n{TEXT}\n")
    config = read_bank(bank)[0]
    if kind == "loaded":
        model = load_bank(bank)[0]
        model.delete_task("hotel")
    elif kind == "loaded by Transformers":
        main(["tasks", "export", str(bank), "taxi", "--output-dir", str(bank.with_name("taxi"))])
        model = AutoModelForCausalLM.from_pretrained(bank.with_name("taxi"))
    else:
        size = config.bottleneck_size if kind == "new" else 4
        model = tiny.bank_model(["taxi"], load_base(config.base_model_name_or_path)[0], bottleneck_size=size)
    found = []
    for killed in after_each_kill(bank, lambda: model.save_pretrained(bank)):
        found.append([["hotel", "taxi"], ["taxi"]].index(read_bank(killed)[1].tasks))
        assert TEXT in (killed / "README.md").read_text()
    assert found == sorted(found) and set(found) == {0, 1}
    assert "hotel" in json.loads(history(bank))["tasks"]


def test_save_pretrained_never_empties_the_card(bank):
    """A file is empty from being opened until it is written, and `after_each_kill` has no moment in between."""

    def job():
        def audit(event, arguments):
            if event == "open" and arguments[2] & os.O_TRUNC and str(arguments[0]) == str(bank / "README.md"):
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(audit)
        model.save_pretrained(bank)

    model = load_bank(bank)[0]
    assert crashes.in_a_fork(job) == 0


def test_a_killed_first_save_leaves_no_weights_without_their_config(tmp_path):
    model, folder, found = get_peft_model(tiny.base_model(), TWAConfig()), tmp_path / "bank", set()
    folder.mkdir()
    for killed in after_each_kill(folder, lambda: model.save_pretrained(folder)):
        found.add(has_weights := (killed / "adapter_model.safetensors").exists())
        assert not has_weights or read_bank(killed)[1].open_task == "default"
    assert found == {False, True}


def test_processes_of_one_run_all_save_and_drop_no_task(bank, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    models = [load_bank(bank)[0] for _ in range(2)]
    models[0].add_task("train")
    tiny.perturb(models[0])
    models[0].finish_task()
    for model in models:
        model.save_pretrained(bank)
    assert load_bank(bank)[0].rollback_task("train") == 1
