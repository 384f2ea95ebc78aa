"""Pushing and loading through the real Hub client. `test_hub.py` runs this file, and starts the Hub that it needs."""

import json
import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import tiny
import torch
from huggingface_hub import HfApi, ModelCard, constants, create_repo, hf_hub_download, upload_file, upload_folder
from huggingface_hub.errors import HfHubHTTPError, RevisionNotFoundError
from peft import AutoPeftModelForCausalLM, PeftModel
from transformers import AutoModelForCausalLM, TrainerCallback, pipeline

from peft_tcl import MaskedAdapterConfig
from peft_tcl.bank.loading import load_bank, read_bank
from peft_tcl.bank.saving import BANK_FILES
from peft_tcl.cli import main

ENDPOINT = urlsplit(constants.ENDPOINT)
if ENDPOINT.hostname != "127.0.0.1":
    pytest.skip("these upload, and so run only against the local Hub of test_hub.py", allow_module_level=True)


def only_the_local_hub(event, args):
    address = {"socket.connect": args[1:], "socket.getaddrinfo": [args[:2]]}.get(event)
    if address and address[0] != (ENDPOINT.hostname, ENDPOINT.port):
        pytest.exit(f"A test tried to reach {address[0]}.", returncode=1)


sys.addaudithook(only_the_local_hub)


def base():
    return AutoModelForCausalLM.from_pretrained("team/base")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """team/bank has all three tasks on main, the first on the branch `early`, and two in a subfolder there."""
    tiny.base_model().push_to_hub("team/base")
    tiny.tokenizer().push_to_hub("team/base")
    model, folder = tiny.fresh_model(base()), tmp_path_factory.mktemp("bank")
    trainer = tiny.trainer(model, folder / "run", num_train_epochs=1)
    trainer.train_task("hotel", tiny.dataset("hotel"))
    model.push_to_hub("team/bank", revision="early")
    trainer.train_task("taxi", tiny.dataset("taxi"))
    model.save_pretrained(folder / "two")
    upload_folder(repo_id="team/bank", folder_path=folder / "two", path_in_repo="old/two", revision="early")
    trainer.train_task("train", tiny.dataset("train"))
    model.push_to_hub("team/bank")
    return model


def with_id(revision=None, subfolder=None):
    return "team/bank" + (f"/{subfolder}" if subfolder else "") + (f"@{revision}" if revision else "")


def imported(**place):
    model = tiny.fresh_model(base())
    model.import_tasks(with_id(**place))
    return model


LOADERS = {
    "PeftModel": lambda **place: PeftModel.from_pretrained(base(), "team/bank", **place),
    "AutoPeftModel": lambda **place: AutoPeftModelForCausalLM.from_pretrained("team/bank", **place),
    "AutoModel": lambda **place: AutoModelForCausalLM.from_pretrained("team/bank", adapter_kwargs=place),
    "commands": lambda **place: load_bank(with_id(**place))[0],
    "import_tasks": imported,
}


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(
    ("place", "count"), [({}, 3), ({"revision": "early"}, 1), ({"revision": "early", "subfolder": "old/two"}, 2)]
)
def test_every_loader_restores_every_task_in_order(model, loader, place, count):
    if loader == "AutoPeftModel" and "subfolder" in place:
        with pytest.raises(ValueError, match="team/base"):  # PEFT looks for the base model in that subfolder too
            LOADERS[loader](**place)
        return
    loaded = LOADERS[loader](**place)
    assert loaded.peft_config["default"].tasks == model.task_names[:count]
    for task in model.task_names[:count]:
        assert torch.equal(tiny.logits(loaded, task), tiny.logits(model, task))


def test_the_next_task_trains_as_it_would_have_locally(model, tmp_path):
    loaded = LOADERS["PeftModel"](revision="early", subfolder="old/two")
    tiny.trainer(loaded, tmp_path, num_train_epochs=1).train_task("train", tiny.dataset("train"))
    assert torch.equal(tiny.logits(loaded, "train"), tiny.logits(model, "train"))


def test_a_pipeline_takes_the_id(model):
    generator = pipeline("text-generation", "team/bank", tokenizer="team/base", device="cpu")
    assert torch.equal(tiny.logits(generator.model, "taxi"), tiny.logits(model, "taxi"))


@pytest.mark.parametrize(("revision", "count"), [("main", 3), ("early", 1)])
def test_the_pushed_card_describes_the_bank_and_its_snippet_runs(model, revision, count):
    card = ModelCard.load(hf_hub_download("team/bank", "README.md", revision=revision))
    assert (card.data.library_name, card.data.base_model) == ("peft", "team/base")
    assert re.findall(r"(?m)^\d +(\w+) +16 ", card.text) == model.task_names[:count]
    assert "More Information Needed" not in card.text
    exec(re.search(r"```python\n(.*?)```", card.text, re.DOTALL)[1], names := {})
    assert names["model"].task_names == model.task_names[:count]
    assert names["out"].task in model.task_names


def test_edits_on_the_hub_survive_a_push_and_a_commit_pins_a_version(model):
    masked = tiny.bank_model(base=base(), tuner=MaskedAdapterConfig)
    first, expected = masked.push_to_hub("team/edited"), tiny.logits(masked, "taxi")
    card = ModelCard.load("team/edited")
    card.data.license, card.text = "mit", f"Ask Ada.\n{card.text}"
    upload_file(repo_id="team/edited", path_or_fileobj=str(card).encode(), path_in_repo="README.md")
    masked.delete_task("taxi")
    masked.push_to_hub("team/edited")
    card = ModelCard.load("team/edited")
    assert card.data.license == "mit" and card.text.startswith("Ask Ada.") and "taxi" not in card.text
    assert read_bank("team/edited")[1].tasks == ["hotel", "train"]
    assert torch.equal(tiny.logits(load_bank(f"team/edited@{first.oid}")[0], "taxi"), expected)


def test_a_private_bank_needs_its_token(model):
    model.push_to_hub("team/private", private=True, token="hf_test")
    with pytest.raises(FileNotFoundError, match="hf auth login"):
        read_bank("team/private")
    assert tiny.fresh_model(base()).import_tasks("team/private", ["taxi"], token="hf_test") == ["taxi"]
    assert PeftModel.from_pretrained(base(), "team/private", token="hf_test").task_names == model.task_names


def test_a_local_base_model_is_not_named_as_one_on_the_hub(base_dir):
    with pytest.warns(UserWarning, match="is not on the Hub"):
        tiny.bank_model(base=AutoModelForCausalLM.from_pretrained(base_dir)).push_to_hub("team/local")
    assert ModelCard.load("team/local").data.base_model is None


def test_the_commands_take_an_id(model, tmp_path, capsys):
    def run(*argv):
        capsys.readouterr()
        assert main([*map(str, argv), "--json"]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    data = tmp_path / "taxi.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("taxi")))
    assert json.loads(run("info", "team/bank/old/two@early"))["tasks"] == ["hotel", "taxi"]
    assert re.search(r'"task": "taxi"', run("generate", "team/bank", "cab fare", "--max-new-tokens", 2))
    assert "taxi" in run("evaluate", "team/bank", "--data", data, "--max-new-tokens", 2)
    run("train", "--from", "team/bank@early", "--data", data, "--output-dir", tmp_path / "bank", "--epochs", 1)
    assert read_bank(tmp_path / "bank")[1].tasks == ["hotel", "taxi"]


def test_a_folder_outranks_an_id(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.export_tasks("team/bank", ["taxi"])
    assert read_bank("team/bank")[1].tasks == ["taxi"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("team/nothing", "no folder here, and cannot be fetched from the Hub"),
        ("team/bank@late", "cannot be fetched from the Hub"),
        ("team/bank/old/three@early", "no bank: it has no adapter_config.json"),
        ("team/base", "no bank"),
    ],
)
def test_a_wrong_id_is_explained(model, source, message):
    with pytest.raises(FileNotFoundError, match=f"{source} .*{message}"):
        read_bank(source)


def test_a_pickle_on_the_hub_is_refused_and_not_fetched(model, tmp_path):
    model.save_pretrained(tmp_path, safe_serialization=False)
    upload_folder(repo_id=create_repo("team/pickled").repo_id, folder_path=tmp_path)
    with pytest.raises(ValueError, match=r"team/pickled has its weights only as the pickle adapter_model\.bin"):
        read_bank("team/pickled")
    assert not list(Path(constants.HF_HUB_CACHE).rglob("*.bin"))


def test_a_config_on_the_hub_is_checked_against_its_weights(model):
    model.push_to_hub("team/wrong")
    config = json.loads(Path(hf_hub_download("team/wrong", "adapter_config.json")).read_text())
    content = json.dumps(config | {"bottleneck_size": 10**12}).encode()
    upload_file(repo_id="team/wrong", path_or_fileobj=content, path_in_repo="adapter_config.json")
    with pytest.raises(ValueError, match="saved with"):
        PeftModel.from_pretrained(base(), "team/wrong")


def test_this_hub_refuses_what_the_real_one_is_documented_to():
    repo = create_repo("team/rules").repo_id

    def commit(header="{}", **options):
        content = f"---\n{header}\n---\n".encode()
        return upload_file(repo_id=repo, path_or_fileobj=content, path_in_repo="README.md", **options)

    for header in ("base_model: /models/base", "base_model: ./base", "base_model: ''", "license: Mine", "tags: [1]"):
        with pytest.raises(ValueError, match="Invalid metadata"):
            commit(header)
    for revision in ("missing", commit().oid):
        with pytest.raises(RevisionNotFoundError):
            commit("license: mit", revision=revision)
    for status, call in (
        (401, lambda: commit("license: mit", token=False)),
        (409, lambda: create_repo(repo)),
        (409, lambda: HfApi().create_branch(repo, branch="main")),
        (400, lambda: HfApi().create_branch(repo, branch="refs/pr/5")),
    ):
        with pytest.raises(HfHubHTTPError) as caught:
            call()
        assert caught.value.response.status_code == status


@pytest.mark.parametrize("place", ["absolute", "relative and gone", "nowhere"])
def test_the_trainer_pushes_a_bank_whose_base_is_not_on_the_hub(place, base_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(Path(base_dir).parent)
    name = {"absolute": base_dir, "relative and gone": f"./{Path(base_dir).name}"}.get(place)
    model = tiny.bank_model(base=name and AutoModelForCausalLM.from_pretrained(name))
    monkeypatch.chdir(tmp_path)
    with pytest.warns(UserWarning, match="is not on the Hub"):
        tiny.trainer(model, tmp_path / "own").push_to_hub()
    card = ModelCard.load("me/own")
    assert card.data.base_model is None and not any(":" in tag for tag in card.data.tags)


def test_the_trainer_pushes_again_and_keeps_every_edit_to_the_card(model, tmp_path):
    trainer = tiny.trainer(tiny.bank_model(base=base()), tmp_path, hub_model_id="team/again")
    trainer.create_model_card(language="en", tags="local")
    trainer.push_to_hub(tags=["first"], dataset_tags="team/logs")
    card = ModelCard.load("team/again")
    card.data.license, card.text = "mit", f"Ask Ada.\n{card.text}"
    upload_file(repo_id="team/again", path_or_fileobj=str(card).encode(), path_in_repo="README.md")
    with (tmp_path / "README.md").open("a") as local:
        local.write("\n\nOr ask Bo.\n")
    trainer.model.delete_task("taxi")
    for _ in range(2):
        trainer.push_to_hub(tags="second")
    card = ModelCard.load("team/again")
    assert (card.data.license, card.data.language, card.data.datasets) == ("mit", "en", ["team/logs"])
    assert {"local", "first", "second", "peft_tcl"} <= set(card.data.tags) and card.data.base_model == "team/base"
    assert (card.text.count("Ask Ada."), card.text.count("Or ask Bo."), card.text.count("taxi")) == (1, 1, 0)
    with pytest.raises(TypeError, match="licence"):
        trainer.push_to_hub(licence="mit")

    trainer.model.delete_task("hotel")
    pushed = trainer.push_to_hub(revision="v2", blocking=False)
    trainer.model.rename_task("train", "later")
    trainer.save_model()
    pushed.result()
    assert [read_bank(f"team/again@{each}")[1].tasks for each in ("main", "v2")] == [["hotel", "train"], ["train"]]
    text = Path(hf_hub_download("team/again", "README.md", revision="v2")).read_text()
    assert "'team/again', revision='v2'" in text and "Ask Ada." in text


def test_every_save_publishes_finished_tasks_and_outlasts_a_hub_that_fails(model, tmp_path, caplog):
    seen = []

    class Look(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            if model.open_task == "hotel":
                seen.append(HfApi().list_repo_files("team/steps"))
            else:
                seen.append(read_bank("team/steps")[1].task_names)
                upload_file(repo_id="team/steps", path_or_fileobj=b"", path_in_repo="FAIL")

    hub = {"push_to_hub": True, "hub_model_id": "team/steps", "save_strategy": "steps", "max_steps": 1}
    trainer = tiny.trainer(tiny.fresh_model(base()), tmp_path, options={"callbacks": [Look()]}, **hub)
    trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    assert seen == [[], ["hotel"]] and trainer.model.task_names == ["hotel", "taxi"]
    assert "'taxi' could not be pushed" in caplog.text and "500" in caplog.text
    assert torch.equal(tiny.logits(load_bank("team/steps")[0], "hotel"), tiny.logits(trainer.model, "hotel"))


def test_the_train_command_pushes_the_finished_bank_to_a_new_branch(model, tmp_path):
    data = tmp_path / "taxi.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("taxi")))
    flags = "--model team/base --router-encoder none --max-steps 2 --save-steps 1 --push-to-hub --hub-revision v1"
    assert main(["train", "--data", str(data), "--output-dir", str(tmp_path / "out"), *flags.split()]) == 0
    assert HfApi().list_repo_files("me/out") == []
    assert set(HfApi().list_repo_files("me/out", revision="v1")) == set(BANK_FILES)
    assert read_bank("me/out@v1")[1].tasks == ["taxi"]
