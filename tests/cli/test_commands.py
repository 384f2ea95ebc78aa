import io
import json
import shutil
import warnings
from pathlib import Path

import pytest
import tiny
import torch
from datasets import Dataset

from peft_tcl.bank.loading import load_bank, new_bank, read_bank
from peft_tcl.cli import main
from peft_tcl.cli.output import table
from peft_tcl.dialogue.synthetic import synthetic_tasks

RECIPE = ["--epochs", "35", "--learning-rate", "0.01", "--bottleneck-size", "16"]


def write(path, *tasks):
    path.write_text("".join(json.dumps(row) + "\n" for task in tasks for row in tiny.rows(task)))
    return path


def contents(folder):
    return {path.name: contents(path) if path.is_dir() else path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        assert main([str(argument) for argument in arguments]) == status
        out, err = capsys.readouterr()
        if status:
            assert out == ""
            return err
        return json.loads(out) if "--json" in arguments else out

    return run


@pytest.fixture(scope="module")
def trained(base_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    data = write(folder / "data.jsonl", "hotel", "taxi")
    assert main(["train", "--data", str(data), "--model", base_dir, "--output-dir", str(folder / "bank"), *RECIPE]) == 0
    return folder / "bank"


@pytest.fixture
def bank(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "bank")


def test_train_from_adds_tasks_in_place_and_leaves_the_old_ones(run, bank, tmp_path):
    before = tiny.logits(load_bank(bank)[0], "hotel")
    data, held_out = write(tmp_path / "more.jsonl", "taxi", "train"), write(tmp_path / "dev.jsonl", "train")
    result = run("train", "--from", bank, "--data", data, "--eval-data", held_out, "--max-steps", 3, "--json")
    assert (result["tasks"], result["skipped"]) == (["hotel", "taxi", "train"], ["taxi"])
    assert result["trained"]["train"]["steps"] == 3
    assert result["trained"]["train"]["eval_completion_loss"] > 0
    assert set(contents(bank)) == {"adapter_config.json", "adapter_model.safetensors", "README.md", "versions"}
    assert torch.equal(tiny.logits(load_bank(bank)[0], "hotel"), before)

    files = contents(bank)
    assert "learned already" in run("train", "--from", bank, "--data", data)
    run("train", "--from", bank, "--data", data, "--update", "--max-steps", 2, "--output-dir", tmp_path / "new")
    assert contents(bank) == files
    assert read_bank(tmp_path / "new")[1].task_info["taxi"]["examples"] == 32


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--data", "mine.jsonl"], "HuggingFaceTB/SmolLM2-135M"),
        (["--data", "clinc150"], "distilbert/distilgpt2"),
        (["--data", "mine.jsonl", "--model", "my/model"], "my/model"),
    ],
)
def test_the_default_base_model_follows_the_source(run, base_dir, tmp_path, monkeypatch, flags, expected):
    asked = []
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "mine.jsonl", "hotel")
    stream = {"hotel": dict.fromkeys(("train", "validation"), Dataset.from_list(tiny.rows("hotel")))}
    monkeypatch.setattr("peft_tcl.dialogue.load_stream", lambda *_, **__: stream)
    monkeypatch.setattr(
        "peft_tcl.cli.train.new_bank",
        lambda name, *rest, **more: asked.append(name) or new_bank(base_dir, *rest, **more),
    )
    run("train", *flags, "--output-dir", "bank", "--max-steps", 1)
    assert asked == [expected]


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("tcl-paper", {"hypernetwork": "linear", "norm": "post", "activation": "gelu"}),
        ("adaptercl", {"hypernetwork": "none", "norm": "pre", "activation": "relu"}),
    ],
)
def test_published_methods_have_their_settings_and_route_by_loss(method, expected, run, base_dir, tmp_path):
    data, bank = write(tmp_path / "data.jsonl", "hotel", "taxi"), tmp_path / "bank"
    common = ["--data", data, "--eval-data", data, "--model", base_dir, "--epochs", 2]
    run("train", *common, "--method", method, "--output-dir", bank)
    info = run("info", bank, "--json")
    assert (info["method"], expected.items() <= info["config"].items()) == (method, True)
    assert list(run("generate", bank, "cab", "--json")[0]["losses"]) == ["hotel", "taxi"]


def test_generate_takes_prompts_from_arguments_a_file_or_standard_input(run, bank, tmp_path, monkeypatch):
    expected = "[taxi] taxi\n[hotel] hotel\n"
    assert run("generate", bank, "cab fare", "--exact", "bed room") == expected
    (tmp_path / "prompts.csv").write_text("Question\ncab fare\nbed room\n")
    assert run("generate", bank, "--data", tmp_path / "prompts.csv", "--prompt-column", "question") == expected
    monkeypatch.setattr("sys.stdin", io.StringIO("cab fare\r\n\nbed room\n"))
    assert run("generate", bank) == expected
    assert run("generate", bank, "cab fare", "--task", "hotel") == "[hotel] hotel\n"
    assert run("generate", bank, "quiz?", "cab fare", "--threshold", 0) == "(no match)\n[taxi] taxi\n"
    [row] = run("generate", bank, "cab fare", "--max-new-tokens", 0, "--json")
    assert (row["task"], row["text"], list(row["scores"])) == ("taxi", "", ["hotel", "taxi"])


def test_evaluate_reports_known_and_routed_scores_apart(run, bank, tmp_path):
    # The last row is filed under taxi and reads like a hotel's: only the router can get it wrong.
    rows = [
        tiny.rows("hotel")[0],
        tiny.rows("taxi")[0],
        {**tiny.rows("hotel")[1], "task": "taxi", "completion": "taxi"},
    ]
    (tmp_path / "test.json").write_text(json.dumps(rows))
    result = run("evaluate", bank, "--data", tmp_path / "test.json", "--output-dir", tmp_path / "out", "--json")
    assert result["known"]["exact_match"] == 100 and 0 < result["known"]["completion_loss"] < 2
    assert result["routed"] == {"exact_match": 75, "routing_accuracy": 75}
    last = json.loads((tmp_path / "out" / "predictions.jsonl").read_text().splitlines()[-1])
    assert (last["prediction"], last["routed_task"], last["routed_prediction"]) == ("taxi", "hotel", "hotel")
    assert "average 3 75.0 75.0" in " ".join(run("evaluate", bank, "--data", tmp_path / "test.json").split())


def test_info_needs_no_base_model_and_a_moved_base_can_be_named(run, bank, base_dir, tmp_path):
    config = json.loads((bank / "adapter_config.json").read_text())
    (tmp_path / "empty").mkdir()
    config["base_model_name_or_path"] = str(tmp_path / "empty")
    (bank / "adapter_config.json").write_text(json.dumps(config))
    info = run("info", bank, "--json")
    assert (info["tasks"], info["format_version"]) == (["hotel", "taxi"], 2)
    assert info["parameters"]["per_task"] == 2 * (2 * 16 * 32 + 16 + 3 * 32)
    assert run("info", bank).splitlines()[-1].split() == ["taxi", "16", "yes", "yes", "-"]
    assert "as --model" in run("generate", bank, "cab fare", status=1)
    assert run("generate", bank, "cab fare", "--model", base_dir) == "[taxi] taxi\n"


def test_a_config_file_gives_flags_that_the_command_line_overrides(run, base_dir, tmp_path):
    data, config = write(tmp_path / "data.jsonl", *tiny.WORDS), tmp_path / "run.yaml"
    config.write_text(f"data: {data}\nmodel: {base_dir}\nmax_steps: 5\njson: true\ntasks: [train, hotel]\n")
    result = json.loads(run("train", "--config", config, "--max-steps", 2, "--output-dir", tmp_path / "bank"))
    assert [(task, entry["steps"]) for task, entry in result["trained"].items()] == [("train", 2), ("hotel", 2)]
    config.write_text(f"data: {data}\nmodel: {base_dir}\nepoch: 5\n")
    assert "line 3: 'epoch' is no setting" in run(
        "train", "--config", config, "--output-dir", tmp_path / "new", status=1
    )


def test_bad_input_is_explained_and_overwrites_nothing(run, bank, base_dir, tmp_path):
    data, files = write(tmp_path / "data.jsonl", "train"), contents(bank)
    other_base = tiny.save_base(tmp_path / "other", seed=3)
    (tmp_path / "empty.jsonl").write_text("")
    (tmp_path / "no_answer.jsonl").write_text('{"task": "bus", "prompt": "x"}\n')
    late = [*tiny.rows("train"), {"task": "bus", "prompt": "x", "completion": "y" * 200}]
    (tmp_path / "long.json").write_text(json.dumps(late))
    cut = shutil.copytree(bank, tmp_path / "cut")
    (cut / "adapter_model.safetensors").write_bytes(files["adapter_model.safetensors"][:5000])
    for arguments, message in [
        (["train", "--data", data, "--model", base_dir, "--output-dir", bank], "holds a bank already"),
        (["train", "--data", data, "--model", base_dir], "--output-dir"),
        (["train", "--data", data, "--from", bank, "--model", other_base], "another base model"),
        (["train", "--data", data, "--from", bank, "--method", "adaptercl"], "made with --method tcl"),
        (["train", "--data", data, "--from", bank, "--tasks", "tram"], "Unknown task 'tram'"),
        (["train", "--data", data, "--model", bank, "--output-dir", tmp_path / "new"], "use --from"),
        (["train", "--data", tmp_path / "empty.jsonl", "--from", bank], "empty.jsonl"),
        (["train", "--data", tmp_path / "no_answer.jsonl", "--from", bank], "completion"),
        (["train", "--data", tmp_path / "long.json", "--from", bank], "long.json, line 1: a completion of 202"),
        (["generate", bank, "cab", "--task", "tram"], "Unknown task 'tram'"),
        (["generate", bank, " "], "Prompt 0 is empty"),
        (["evaluate", bank, "--data", write(tmp_path / "mixed.jsonl", "hotel", "train")], "Unknown task 'train'"),
        (["train", "--data", data, "--model", other_base, "--output-dir", other_base], "holds a model"),
        (["demo", "--model", "unread", "--output-dir", data], "data.jsonl"),
        (["info", tmp_path], "is no bank"),
        (["info", cut], "truncated"),
        (["demo", "--output-dir", bank], "holds a bank already"),
    ]:
        assert message in run(*arguments, status=1)
    assert contents(bank) == files


def test_demo_learns_three_synthetic_domains(run, base_dir, tmp_path):
    result = run("demo", "--model", base_dir, "--max-steps", 2, "--output-dir", tmp_path, "--json")
    assert (result["data"], read_bank(tmp_path)[1].tasks) == ("synthetic", result["tasks"])
    assert [[score is not None for score in row] for row in result["scores"]] == torch.ones(3, 3).tril().tolist()
    assert result["routing_accuracy"] > 80


@pytest.mark.parametrize(("steps", "right"), [(1, 0), (70, 100)])
def test_the_demo_is_quiet_and_its_replies_come_from_training(steps, right, base_dir, capsys, monkeypatch):
    def noisy_tasks(seed):
        warnings.warn("of no use to the user", stacklevel=1)
        return {task: {"train": tiny.dataset(task), "test": tiny.dataset(task)} for task in tiny.WORDS}

    monkeypatch.setattr("peft_tcl.cli.demo.synthetic_tasks", noisy_tasks)
    with warnings.catch_warnings(action="error"):
        assert main(["demo", "--model", base_dir, "--max-steps", str(steps)]) == 0
    out, err = capsys.readouterr()
    assert f"100.0% went to the right task and {right}.0% were answered" in out
    assert ("[taxi] taxi\n" in out) == bool(right)
    assert {line.partition(":")[0] for line in err.splitlines() if line} == set(tiny.WORDS)


def test_synthetic_test_requests_are_unseen_and_seeded():
    tasks = synthetic_tasks(seed=1)
    for splits in tasks.values():
        assert not set(splits["test"]["prompt"]) & set(splits["train"]["prompt"])
    first = [synthetic_tasks(seed)["music"]["test"].to_list() for seed in (1, 2)]
    assert first[0] == tasks["music"]["test"].to_list() != first[1]


def test_tables_show_names_as_typed_and_on_one_line():
    lines = table(["task", "n"], [["007", 1], ["1.50", 2], ["a\nb\x1b[2J", 3]]).splitlines()
    assert [line.split()[0] for line in lines[2:]] == ["007", "1.50", r"a\nb\x1b[2J"]


@pytest.mark.parametrize(
    ("stream", "tasks", "metric"),
    [("sgd", ["sgd_alarm", "sgd_banks"], "jga"), ("clinc150", ["travel", "work"], "intent_accuracy")],
)
def test_train_then_evaluate_on_a_real_stream(stream, tasks, metric, run, real_data, sgd_dir, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    base = tiny.save_base(tmp_path / "base", max_position_embeddings=512)
    data = ["--data", stream, "--data-dir", sgd_dir if stream == "sgd" else real_data / "data"]
    sizes = ["--max-examples", 200, "--max-eval-examples", 2, "--max-steps", 1]
    run("train", *data, *sizes, "--tasks", *tasks, "--model", base, "--output-dir", tmp_path / "bank")
    result = run("evaluate", tmp_path / "bank", *data, "--max-examples", 20, "--max-new-tokens", 2, "--json")
    assert (result["examples"], set(result["tasks"])) == (40, set(tasks))
    assert metric in result["known"]
    assert result["routed"]["routing_accuracy"] > 70


def test_evaluate_shows_coverage_and_confusions(run, trained, tmp_path):
    rows = [*tiny.rows("hotel"), {"task": "hotel", "prompt": "cab fare fare", "completion": "hotel"}]
    (data := tmp_path / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    result = run("evaluate", trained, "--data", data, "--json")
    assert result["confusions"] == [{"task": "hotel", "routed_task": "taxi", "count": 1, "examples": ["cab fare fare"]}]
    assert (result["coverage"][0]["answered"], result["coverage"][0]["accuracy"]) == (100, pytest.approx(1600 / 17))
    text = run("evaluate", trained, "--data", data)
    assert "confidence of at least" in text and "hotel -> taxi\n         cab fare fare" in text


def test_generate_falls_back_to_the_base(run, trained):
    lines = run("generate", trained, "cab fare", "%x? 8!", "--fallback", "base", "--max-new-tokens", 3).splitlines()
    assert lines[0] == "[taxi] taxi" and lines[1].startswith("(no match) ")


def test_prototypes_adds_meaning_to_a_released_bank_and_changes_no_weight(run, tmp_path):
    fixtures = Path(tiny.__file__).parent / "released" / "early"
    old, base = shutil.copytree(fixtures / "twa-v1", tmp_path / "old"), str(fixtures / "base")
    tiny.tokenizer().save_pretrained(old)
    model, _ = load_bank(old, base)
    tasks, files = model.task_names, contents(old)
    assert model.active_peft_config.router_encoder is None
    data = write(tmp_path / "sample.jsonl", *tasks)

    result = run("prototypes", old, "--data", data, "--output-dir", tmp_path / "new", "--json")
    assert (result["tasks"], result["lacking"], contents(old)) == (tasks, [], files)
    new, _ = load_bank(tmp_path / "new", base)
    assert all(torch.equal(tiny.logits(new, task), tiny.logits(model, task)) for task in tasks)
    assert run("info", tmp_path / "new", "--json")["router_encoder"] == result["router_encoder"] is not None

    def scores(bank, *flags):
        return run("generate", bank, "cab fare", "--model", base, "--max-new-tokens", 0, "--json", *flags)

    by_words = scores(tmp_path / "new", "--router-encoder", "none")
    assert by_words[0]["task"] == scores(old)[0]["task"] and by_words != scores(tmp_path / "new")
    run("prototypes", old, "--data", data)
    assert scores(old) == scores(tmp_path / "new")


def test_prototypes_refuses_an_unknown_task_and_leaves_the_bank(run, bank, tmp_path):
    files = contents(bank)
    assert "Unknown task 'train'" in run("prototypes", bank, "--data", write(tmp_path / "a.jsonl", "train"), status=1)
    assert contents(bank) == files
