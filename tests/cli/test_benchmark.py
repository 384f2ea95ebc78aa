import json
import os
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from datasets import Dataset
from filelock import FileLock

from peft_tcl.bank.loading import load_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.benchmark import charts
from peft_tcl.benchmark.files import read_record
from peft_tcl.cli import main
from peft_tcl.cli.app import parse
from peft_tcl.cli.benchmark import _entry
from peft_tcl.evaluation.evaluator import evaluate
from peft_tcl.evaluation.prediction import Options
from peft_tcl.generation.generator import Generator
from peft_tcl.methods import METHODS
from peft_tcl.routing.router import Router
from peft_tcl.training import ContinualTrainer

ADAPTERCL = "adaptercl:bottleneck-size=4"
PRESETS = sorted(Path(__file__).parents[2].glob("benchmarks/presets/*.yaml"))


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture(scope="module", autouse=True)
def each_chart_drawn_once():
    """Most runs here end with the same scores, and matplotlib is slow."""
    drawn = {}
    draw = charts.curve_chart

    def curve_chart(runs_by_method, metric):
        scores = repr([metric, [[run["scores"] for run in runs] for runs in runs_by_method.values()]])
        if scores not in drawn:
            drawn[scores] = draw(runs_by_method, metric)
        return drawn[scores]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(charts, "curve_chart", curve_chart)
        yield


@pytest.fixture(scope="module")
def command(base_dir, tmp_path_factory):
    rows = [row for task in tiny.WORDS for row in tiny.rows(task)]
    data = write(tmp_path_factory.mktemp("data") / "tasks.jsonl", rows)
    quick = ["--max-steps", "8", "--bottleneck-size", "8", "--max-new-tokens", "3"]

    def command(folder, *flags, rate="0.03"):
        flags = ("--learning-rate", rate, *flags) if rate else flags
        return main(["benchmark", "--data", data, "--model", base_dir, *quick, "--output-dir", str(folder), *flags])

    return command


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert command(folder, "--method", "tcl", ADAPTERCL, "--orders", "2") == 0
    return folder


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture
def trained(monkeypatch):
    """The tasks that were trained, in order."""
    tasks, train = [], ContinualTrainer.train
    monkeypatch.setattr(ContinualTrainer, "train", lambda self: tasks.append(self.model.task_names[-1]) or train(self))
    return tasks


@pytest.fixture
def computed(monkeypatch):
    """How often each (task, prompt) got a reply, and a loss."""
    replies, losses = Counter(), Counter()
    answer, score = Generator.responses, Router.losses

    def count_replies(generator, requests, *options):
        replies.update((request.task, *request.prompt.ids) for request in requests)
        return answer(generator, requests, *options)

    def count_losses(router, prompts, wanted):
        losses.update((router.tasks.names[task], *prompts[row].ids) for row, task in wanted.nonzero().tolist())
        return score(router, prompts, wanted)

    monkeypatch.setattr(Generator, "responses", count_replies)
    monkeypatch.setattr(Router, "losses", count_losses)
    return replies, losses


def outcome(folder):
    """All of a run that should not depend on when or how it ran."""
    record = read_record(folder / "run.json")
    steps = [(step["task"], step["optimizer_steps"], step["scores"]) for step in record["steps"]]
    return steps, (folder / "predictions.jsonl").read_text(), (folder / "bank/adapter_model.safetensors").read_bytes()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def predictions(folder):
    return [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]


def in_any_batch(rows):
    return [row | {"confidence": pytest.approx(row["confidence"], rel=1e-3)} for row in rows]


def test_the_results_hold_the_matrices_and_what_a_rerun_needs(finished):
    results = read_record(finished / "results.json")
    first, other_method, second, _ = results["runs"]
    assert first["order"] == other_method["order"] == list(tiny.WORDS) != second["order"]
    assert (first["seed"], second["seed"]) == (42, 43) == (first["training"]["seed"], second["training"]["seed"])
    assert (first["config"]["bottleneck_size"], other_method["config"]["bottleneck_size"]) == (8, 4)
    assert len(results["settings"]["data_hash"]) == 64 and "torch" in first["environments"][0]["versions"]
    assert results["data"]["examples"]["taxi"] == {"train": 13, "validation": 0, "test": 3}
    assert "seeded cut of 20%" in (finished / "report.html").read_text()

    def measured(setting, metric):
        return [sum(cell is not None for cell in row) for row in first["scores"][setting][metric]]

    assert measured("known", "exact_match") == measured("routed", "routing_accuracy") == [1, 2, 3]
    assert measured("routed", "exact_match") == [2, 3, 3]
    known = results["methods"]["tcl"]["known"]["exact_match"]
    assert known["average"]["mean"] > 0 and known["forgetting"] == {"mean": 0, "deviation": 0}
    # Two blocks of width 32: two projections with biases, and a norm. Each task also has one embedding number.
    assert other_method["parameters"]["added"] == 3 * (2 * (2 * 32 * 4 + 4 + 3 * 32) + 1)
    assert other_method["parameters"]["base"] == tiny.base_model().num_parameters()


@pytest.mark.parametrize("method", ["tcl", "adaptercl_bottleneck-size=4"])
def test_the_predictions_are_those_of_a_fresh_evaluation(finished, method):
    rows = predictions(finished / method / "order-2")
    examples = [{key: row[key] for key in ("task", "prompt", "completion")} for row in rows]
    router = Router(*load_bank(finished / method / "order-2" / "bank"))
    assert rows == in_any_batch(evaluate(router, examples, Options(max_new_tokens=3)).rows)
    assert len({row["routed_task"] for row in rows}) > 1


def test_the_completion_loss_is_the_trainers(finished, tmp_path):
    folder = finished / "tcl" / "order-1"
    trainer = tiny.trainer(load_bank(folder / "bank")[0], tmp_path)
    for task, scores in read_record(folder / "run.json")["steps"][-1]["scores"].items():
        examples = Dataset.from_list([row for row in predictions(folder) if row["task"] == task])
        expected = trainer.evaluate_task(task, examples)["completion_loss"]
        assert scores["known"]["completion_loss"] == pytest.approx(expected, rel=1e-4)
    loss = read_record(finished / "results.json")["methods"]["tcl"]["known"]["completion_loss"]
    assert loss["backward_transfer"]["mean"] == 0 < loss["average"]["mean"]


@pytest.mark.parametrize("routing", [[], ["--no-routing"]])
def test_a_cheap_run_on_validation_examples(command, tmp_path, computed, capsys, routing):
    rows = [{"task": task, "prompt": f"a {task}", "completion": task * 2} for task in tiny.WORDS]
    validation = ["--split", "validation", "--eval-data", write(tmp_path / "validation.jsonl", rows)]
    cheap = ["--final-only", "--max-new-tokens", "0", *routing]
    assert command(tmp_path, *validation, *cheap, "--exact", "--method", "tcl", "metaltds", "--norm", "pre") == 0
    assert [row["prompt"] for row in predictions(tmp_path / "tcl" / "order-1")] == [row["prompt"] for row in rows]
    assert not computed[0] and bool(computed[1]) != bool(routing)
    method = read_record(tmp_path / "results.json")["methods"]["tcl"]
    assert [*method["known"], *method["routed"]] == ["completion_loss", *([] if routing else ["routing_accuracy"])]
    out = capsys.readouterr().out
    assert f"{method['known']['completion_loss']['average']['mean']:.3f}" in out and "Transfer" not in out
    assert "3 validation examples" in (tmp_path / "report.html").read_text()


def test_a_rerun_matches_and_computes_nothing_twice(command, finished, tmp_path, computed):
    assert command(tmp_path, "--method", ADAPTERCL) == 0
    run = "adaptercl_bottleneck-size=4/order-1"
    assert outcome(tmp_path / run) == outcome(finished / run)
    replies, losses = computed
    assert set(replies.values()) == set(losses.values()) == {1} and len(losses) == 3 * 9


@pytest.mark.parametrize(
    ("method", "file", "nth", "retrained", "repeated"),
    [
        ("tcl", "progress/journal.json", 3, ["hotel"], False),  # the first task is trained, and not stored
        ("tcl", "order-1/run.json", 3, [], False),  # the journal has a task that the record lacks
        ("tcl", "bank/adapter_config.json", 1, [], False),  # half of the first bank
        ("tcl", "bank/adapter_model.safetensors", 2, [], False),  # the step is recorded, and the bank lacks it
        (ADAPTERCL, "bank/adapter_config.json", 2, [], False),  # new weights beside the old config
        (ADAPTERCL, "order-1/run.json", 4, [], True),  # the cache is written, and the scores are not
        ("tcl", "progress/journal.json", 4, [], False),  # the scores are written, and the journal does not know
        ("tcl", "order-1/predictions.jsonl", 1, [], True),
    ],
)
def test_a_killed_run_ends_equal_to_an_unbroken_one(
    command, finished, tmp_path, monkeypatch, trained, computed, method, file, nth, retrained, repeated
):
    replace, seen = os.replace, Counter()

    def die(source, target):
        name = "/".join(Path(target).parts[-2:])
        seen[name] += 1
        if (name, seen[file]) == (file, nth):
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", die)
    assert command(tmp_path, "--method", method) == 130
    assert command(tmp_path, "--method", method) == 0
    run = f"{method.replace(':', '_')}/order-1"
    assert outcome(tmp_path / run) == outcome(finished / run)
    assert sorted(trained) == sorted([*tiny.WORDS, *retrained])
    assert max(count for each in computed for count in each.values()) == (2 if repeated else 1)


def test_a_run_stopped_within_a_task_goes_on_from_its_checkpoint(command, finished, tmp_path, monkeypatch):
    steps, step = [], ContinualTrainer.training_step

    def counted(self, *args):
        steps.append((self.model.open_task, self.state.global_step))
        if len(steps) == 8 + 6:
            raise KeyboardInterrupt
        return step(self, *args)

    monkeypatch.setattr(ContinualTrainer, "training_step", counted)
    assert [command(tmp_path, "--save-steps", "4") for _ in range(2)] == [130, 0]
    assert steps[13:15] == [("taxi", 5), ("taxi", 4)]
    assert outcome(tmp_path / "tcl/order-1") == outcome(finished / "tcl/order-1")


@pytest.mark.parametrize("last_step", [6, 8 + 6])
def test_all_orders_take_the_open_arguments_of_the_run_that_stopped(
    command, finished, tmp_path, monkeypatch, last_step
):
    steps, step = [], ContinualTrainer.training_step

    def counted(self, *args):
        steps.append(self.state.global_step)
        if len(steps) == last_step:
            raise KeyboardInterrupt
        return step(self, *args)

    monkeypatch.setattr(ContinualTrainer, "training_step", counted)
    flags = ["--save-steps", "4", "--orders", "2"]
    assert command(tmp_path, *flags, "--max-length", "1024") == 130
    assert command(tmp_path, *flags, rate=None) == 0
    for order in ("tcl/order-1", "tcl/order-2"):
        assert outcome(tmp_path / order) == outcome(finished / order)
        assert read_record(tmp_path / order / "run.json")["training"]["max_length"] == 1024


def test_the_report_shows_the_rate_that_was_found(command, tmp_path):
    assert command(tmp_path, "--tasks", "hotel", rate=None) == 0
    rate = require_bank(load_bank(tmp_path / "tcl/order-1/bank")[0]).task_info("hotel")["learning_rate"]
    assert f"learning_rate={rate}," in (tmp_path / "report.html").read_text()


def test_a_method_that_changes_old_tasks_is_evaluated_afresh(command, finished, tmp_path, monkeypatch, computed):
    monkeypatch.setitem(METHODS, "adaptercl", replace(METHODS["adaptercl"], changes_old_tasks=True))
    assert command(tmp_path, "--method", ADAPTERCL) == 0
    assert max(computed[0].values()) == 3
    run = "adaptercl_bottleneck-size=4/order-1"
    assert outcome(tmp_path / run)[::2] == outcome(finished / run)[::2]
    assert predictions(tmp_path / run) == in_any_batch(predictions(finished / run))


def test_test_labels_do_not_reach_routing_or_generation(command, finished, tmp_path, capsys):
    run = "adaptercl_bottleneck-size=4/order-1"
    honest = predictions(finished / run)
    held_out = {row["prompt"] for row in honest}
    train = [row for task in tiny.WORDS for row in tiny.rows(task) if row["prompt"] not in held_out]
    wrong = {"hotel": "taxi", "taxi": "train", "train": "hotel"}
    test = [{"task": wrong[row["task"]], "prompt": row["prompt"], "completion": "x"} for row in honest]
    sources = ["--data", write(tmp_path / "train.jsonl", train), "--test-data", write(tmp_path / "test.jsonl", test)]
    assert command(tmp_path, "--method", ADAPTERCL, *sources, "--json") == 0

    def routed(rows):
        return {row["prompt"]: (row["routed_task"], row["routed_prediction"]) for row in rows}

    assert routed(predictions(tmp_path / run)) == routed(honest)
    assert json.loads(capsys.readouterr().out)["data"]["test"].endswith("test.jsonl")


def test_a_finished_benchmark_is_only_reported(command, copy, trained, computed, capsys):
    before = contents(copy)
    assert command(copy, "--method", "tcl", ADAPTERCL, "--orders", "2") == 0
    assert not trained and not any(computed) and contents(copy) == before
    out = capsys.readouterr().out
    assert "With the task routed" in out and "With the task known" in out and "±" in out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--max-steps", "9"], "max_steps=8 (now 9)"),
        (["--bottleneck-size", "6"], "bottleneck_size=8 (now 6)"),
        (["--exact", "--method", "tcl-paper"], "exact=False (now True)"),
        (["--max-examples", "5"], "other data"),
        (["--method", "tcl-paper", "tcl", "--learning-rate", "1"], "learning_rate=0.03 (now 1.0)"),
        (["--method", "dora"], "Unknown method 'dora'"),
        (["--method", "tcl", "tcl"], "given twice"),
        (["--method", "tcl:width=3"], "sets 'width'"),
        (["--method", "tcl:epochs=0"], "must be above 0"),
        (["--method", "tcl-paper", "tcl:norm=mid"], "norm must be one of"),
        (["--masks", "false"], "Leave --masks out"),
        (["--split", "validation"], "Pass them as --eval-data"),
        (["--final-only"], "final_only=False (now True)"),
        (["--test-share", "1"], "below 1"),
        (["--data", "sgd", "--test-share", "0.1"], "has its own splits"),
    ],
)
def test_a_mistake_is_refused_before_any_training(command, copy, trained, capsys, flags, message):
    before = contents(copy)
    assert command(copy, *flags) == 1
    assert message in capsys.readouterr().err
    assert not trained and contents(copy) == before


def test_a_start_that_fails_leaves_the_folder_free(command, tmp_path, trained, capsys):
    assert command(tmp_path, "--max-new-tokens", "96") == 1
    assert "--max-new-tokens" in capsys.readouterr().err and not trained and not contents(tmp_path)


def test_a_folder_in_other_use_is_refused(command, tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert command(tmp_path) == 1
    assert "Another run is writing" in capsys.readouterr().err
    (tmp_path / "report.html").write_text("mine")
    assert command(tmp_path) == 1
    assert contents(tmp_path) == {tmp_path / "report.html": b"mine"}


def test_one_task_with_the_best_epoch_and_no_match(command, tmp_path, capsys):
    validation = write(tmp_path / "validation.jsonl", tiny.rows("taxi")[:2])
    flags = ["--tasks", "taxi", "--method", "tcl-paper:epochs=2", "--eval-data", validation, "--threshold", "0"]
    assert command(tmp_path, *flags, "--json") == 0
    routed = json.loads(capsys.readouterr().out)["methods"]["tcl-paper:epochs=2"]["routed"]
    assert routed["routing_accuracy"]["average"] == {"mean": 0, "deviation": None}
    assert routed["exact_match"]["forgetting"]["mean"] is None
    (run,) = read_record(tmp_path / "results.json")["runs"]
    assert run["training"]["load_best_model_at_end"] and run["optimizer_steps"] == 2
    assert "no match" in (tmp_path / "report.html").read_text()


def test_a_stream_is_scored_as_the_score_command_scores_it(command, real_data, tmp_path, capsys):
    stream = ["--data", "taskmaster", "--data-dir", str(real_data / "data" / "taskmaster")]
    small = [
        "--tasks",
        "TMB_hotel",
        "TMB_flight",
        "--max-examples",
        "4",
        "--max-test-examples",
        "6",
        "--max-steps",
        "1",
    ]
    model = tiny.save_base(tmp_path / "base", max_position_embeddings=512)  # it spells real text out
    assert command(tmp_path, *stream, *small, "--model", model, "--mode", "nlg", "--json") == 0
    routed = json.loads(capsys.readouterr().out)["methods"]["tcl"]["routed"]
    file = str(tmp_path / "tcl" / "order-1" / "predictions.jsonl")
    assert main(["score", file, "--prediction-column", "routed_prediction", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["eer"] == pytest.approx(routed["eer"]["average"]["mean"]) and scores["eer"] > 0


@pytest.mark.parametrize("preset", PRESETS, ids=lambda path: path.stem)
def test_a_preset_opens_with_its_command_and_is_valid(preset, tmp_path):
    command = "train" if preset.stem == "stateful-sgd" else "benchmark"
    assert preset.read_text().startswith(f"# peft-tcl {command} --config benchmarks/presets/{preset.name}\n")
    args = parse([command, "--config", str(preset)])
    args.method = [args.method or "tcl"] if command == "train" else args.method
    for entry in (_entry(text, args) for text in args.method):
        entry.method.make_config(**entry.config)
        made = entry.method.make_arguments(str(tmp_path), True, **entry.training)
        assert args.num_train_epochs in (None, made.num_train_epochs) and args.max_steps in (None, made.max_steps)


def test_a_method_that_diverges_leaves_a_report_of_the_others(command, tmp_path, capsys):
    assert command(tmp_path, "--method", "finetune:learning-rate=1e30", "tcl", "--final-only") == 1
    assert "finetune:learning-rate=1e30: " in capsys.readouterr().err
    assert list(read_record(tmp_path / "results.json")["methods"]) == ["tcl"]


def test_a_resume_with_another_capacity_limit_is_refused(command, tmp_path, capsys):
    flags = ["--method", "metaltds:meta-steps=0", "--final-only", "--capacity-limit"]
    assert (command(tmp_path, *flags, "0.99"), command(tmp_path, *flags, "0.1")) == (0, 1)
    assert "capacity_limit=0.99" in capsys.readouterr().err


def test_a_setting_that_the_method_would_ignore_is_refused(command, tmp_path, capsys):
    assert command(tmp_path, "--method", "tcl:meta-steps=5") == 1
    assert "only ['metaltds']" in capsys.readouterr().err


def test_joint_training_has_no_forward_transfer(command, tmp_path):
    assert command(tmp_path, "--method", "multi", "tcl") == 0
    methods = read_record(tmp_path / "results.json")["methods"].values()
    assert [each["routed"]["exact_match"]["forward_transfer"]["mean"] is None for each in methods] == [True, False]
