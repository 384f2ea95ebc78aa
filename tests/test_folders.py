import itertools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import crashes
import pytest
import tiny
from huggingface_hub import HfApi
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoModelForCausalLM

from peft_tcl import MaskedAdapterConfig
from peft_tcl.bank.files import check_new_folder, holds_adapter
from peft_tcl.bank.loading import read_bank
from peft_tcl.bank.saving import save_bank
from peft_tcl.cli import main

BANK_FILES = {"adapter_config.json", "adapter_model.safetensors", "README.md"}


def names(folder):
    return {path.name for path in folder.iterdir()}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("old", [[], ["hotel"]])
@pytest.mark.slow
def test_a_kill_at_any_moment_of_a_save_leaves_the_old_bank_or_the_new(old, tmp_path):
    model, found = tiny.bank_model(["hotel", "taxi"]), []
    (tmp_path / "old").mkdir()
    if old:
        save_bank(tiny.bank_model(old), tmp_path / "old")
    save_bank(model, tmp_path / "new")
    for moment in itertools.count():
        folder = shutil.copytree(tmp_path / "old", tmp_path / str(moment))
        if not crashes.kill_at(moment, lambda folder=folder: save_bank(model, folder)):
            break
        found.append(read_bank(folder)[1].tasks if holds_adapter(folder) else [])
        if found[-1]:
            assert not crashes.differing_tensors(folder, tmp_path / ("old" if found[-1] == old else "new"))
        else:
            check_new_folder(folder)
        save_bank(model, folder)
        assert names(folder) == BANK_FILES | {"versions"}
        assert not [name for name in names(folder / "versions") if name.startswith(".")]
    assert [tasks for tasks, _ in itertools.groupby(found)] == [old, ["hotel", "taxi"]]


@pytest.mark.parametrize("size", [0, 200, 20_000])
def test_a_full_disk_leaves_the_folder_as_it_was(size, tmp_path):
    tiny.trainer(tiny.bank_model(["hotel"]), tmp_path).save_model()
    before, trainer = contents(tmp_path), tiny.trainer(tiny.bank_model(), tmp_path)
    with crashes.files_limited_to(size), pytest.raises(OSError, match="nothing there is lost"):
        trainer.save_model()
    assert contents(tmp_path) == before


def test_the_trainer_saves_no_pickle_and_keeps_the_users_own_words_in_the_card(tmp_path):
    trainer = tiny.trainer(tiny.bank_model(), tmp_path)
    trainer.save_model()
    with (tmp_path / "README.md").open("a") as card:
        card.write("\nAsk Ana about this bank.\n")
    trainer.save_model()
    assert names(tmp_path) == BANK_FILES | {"versions", "tokenizer.json", "tokenizer_config.json"}
    assert "Ask Ana about this bank." in (tmp_path / "README.md").read_text()
    assert ".saving" not in (tmp_path / "README.md").read_text()


def test_a_bank_of_another_shape_is_not_replaced(tmp_path):
    save_bank(tiny.bank_model(["hotel"]), tmp_path)
    with pytest.raises(ValueError, match=r"another bank, made with .'bottleneck_size': 8"):
        save_bank(tiny.bank_model(bottleneck_size=4), tmp_path)
    assert (read_bank(tmp_path)[1].tasks, names(tmp_path)) == (["hotel"], BANK_FILES | {"versions"})


@pytest.fixture
def uploads(monkeypatch):
    """The files of each upload, chosen by the Hub client's own filter and sent nowhere."""
    commits = []

    def upload_folder(api, *, repo_id, folder_path, allow_patterns=None, ignore_patterns=None, **options):
        found = [path.relative_to(folder_path).as_posix() for path in Path(folder_path).rglob("*") if path.is_file()]
        chosen = filter_repo_objects(found, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        commits.append({name: Path(folder_path, name).read_bytes() for name in chosen})

    monkeypatch.setattr(HfApi, "create_repo", lambda api, name, **options: SimpleNamespace(repo_id=name))
    monkeypatch.setattr(HfApi, "upload_folder", upload_folder)
    monkeypatch.setattr("peft_tcl.bank.uploading._card_on_hub", lambda *place: None)
    return commits


@pytest.mark.filterwarnings("ignore:This bank's base model")
@pytest.mark.parametrize("in_bank", [False, True])
def test_the_trainer_uploads_the_bank_alone_and_examples_only_if_asked(in_bank, uploads, tmp_path):
    model = tiny.fresh_model(tuner=MaskedAdapterConfig, capacity_limit=0.99)
    hub = {"push_to_hub": True, "hub_model_id": "team/bank", "memory_in_bank": in_bank}
    trainer = tiny.trainer(model, tmp_path, max_steps=2, save_strategy="steps", **hub)
    trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    trainer.push_to_hub()
    assert [set(files) for files in uploads] == [BANK_FILES | {"tokenizer.json", "tokenizer_config.json"}] * 3
    assert (tmp_path / "memory").is_dir()
    assert any(b'"prompt_length"' in content for files in uploads for content in files.values()) == in_bank
    assert b"team/bank" in uploads[-1]["README.md"]


@pytest.mark.parametrize("command", ["save", "export", "evaluate"])
def test_a_write_that_fails_says_so_in_one_line_and_leaves_no_half_file(command, base_dir, tmp_path, capsys):
    resource = pytest.importorskip("resource")
    bank, out, data = tmp_path / "bank", tmp_path / "out", tmp_path / "data.jsonl"
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([f"word{number}" for number in range(3000)])  # so that its file is the largest
    model = tiny.bank_model(["taxi"], AutoModelForCausalLM.from_pretrained(base_dir), adapter_type="lora", rank=1)
    save_bank(model, bank, tokenizer)
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("taxi")))
    file, limit, argv = {
        "save": ("tokenizer.json", 200_000, ["tasks", "rename", bank, "taxi", "cab"]),
        "export": ("tokenizer.json", 200_000, ["export", bank]),
        "evaluate": ("predictions.jsonl", 2000, ["evaluate", bank, "--data", data, "--max-new-tokens", 1]),
    }[command]
    argv, limits = [*map(str, argv), "--output-dir", str(out)], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]))
    try:
        status = main(argv)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    error = capsys.readouterr().err.splitlines()[-1]
    assert status == 1 and error.startswith("peft-tcl: error:") and file.partition(".")[0] in error
    assert not list(out.rglob(f"*{file}*"))
    assert main(argv) == 0 and (out / file).stat().st_size > limit
