import dataclasses
import re

import pytest
import tiny
from transformers import TrainingArguments
from transformers.integrations import TensorBoardCallback

from peft_tcl import ContinualTrainer, load_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.cli import main
from peft_tcl.cli.app import parse
from peft_tcl.training.reporting import report_by_task


@pytest.fixture
def command(base_dir, tmp_path, capsys):
    """Runs a command on one task, and gives what it said on standard error."""
    tiny.dataset("hotel").to_json(tmp_path / "data.jsonl")
    common = ["--data", tmp_path / "data.jsonl", "--model", base_dir, "--output-dir", tmp_path / "out"]

    def command(name, line, status=0):
        capsys.readouterr()
        assert main([name, *map(str, common), "--max-steps", "2", *line.split()]) == status
        return capsys.readouterr().err

    return command


def test_stock_options_reach_the_trainer(command, monkeypatch):
    trainers, train = [], ContinualTrainer.train
    monkeypatch.setattr(ContinualTrainer, "train", lambda self: trainers.append(self) or train(self))
    stock = "--bf16 --gradient-checkpointing --report-to none --weight_decay=0.25 --per_device_train_batch_size 3"
    command("train", stock + ' --lr-scheduler-type polynomial --lr-scheduler-kwargs {"power":2} --fused-loss false')
    args = trainers[0].args
    assert (args.bf16, args.report_to, args.weight_decay, args.train_batch_size) == (True, [], 0.25, 3)
    assert (args.lr_scheduler_kwargs, args.fused_loss) == ({"power": 2}, False)
    assert trainers[0].model.is_gradient_checkpointing


@pytest.mark.parametrize(
    ("line", "blocks"),
    [
        (
            "--method lora --target-modules all-linear",
            [f"{n}.{name}" for n in "01" for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")],
        ),
        ("--target-modules mlp", ["0.mlp", "1.mlp"]),
        (r"--target-modules .*\.1\.(mlp|ln_1)", ["1.ln_1", "1.mlp"]),
        ("--method lora --target-modules c_fc c_attn --layers-to-transform 1", ["1.attn.c_attn", "1.mlp.c_fc"]),
    ],
)
def test_target_modules_are_names_or_one_pattern(line, blocks, command, tmp_path):
    command("train", line)
    assert require_bank(load_bank(tmp_path / "out")[0]).base.blocks == [f"transformer.h.{name}" for name in blocks]
    command("train", f"{line} --from {tmp_path / 'out'}")
    assert "Leave --target-modules out" in command("train", f"--target-modules ln_2 --from {tmp_path / 'out'}", 1)


@pytest.mark.parametrize(
    ("name", "line", "ignored"),
    [
        ("train", "--meta-steps 0 --memory-in-bank --orthogonal-updates false", ["--memory-in-bank", "--meta-steps"]),
        ("train", "--method ewc --penalty-weight 1 --fisher-examples 1 --memory-size 2", ["--memory-size"]),
        ("train", "--method lora --orthogonal-updates true --rank 2", ["--orthogonal-updates"]),
        (
            "train",
            "--load-best-model-at-end --min-steps 9 --hub-model-id a/b",
            ["--hub-model-id", "--load-best-model-at-end", "--min-steps"],
        ),
        ("train", "--optim sgd --orthogonal-updates true", ["--orthogonal-updates"]),
        ("train", "--method metaltds --meta-steps 0 --memory-size 2 --sparsity-weight 1", ["--memory-size"]),
        ("benchmark", "--method tcl finetune --target-modules mlp --max-new-tokens 1", []),
        ("train", "--hypernetwork none --task-embedding-dim 2", ["--task-embedding-dim"]),
        ("train", "--method metaltds --masks false --sparsity-weight 1 --memory-size 2", ["--sparsity-weight"]),
        (
            "benchmark",
            "--method tcl replay --memory-size 2 --fisher-examples 2 --max-new-tokens 1",
            ["--fisher-examples"],
        ),
        ("benchmark", "--method lora:orthogonal-updates=true --max-new-tokens 1", ["--orthogonal-updates"]),
    ],
)
def test_a_flag_that_the_method_would_ignore_is_named(name, line, ignored, command):
    assert sorted(re.findall(r"^(--\S+) has no effect", command(name, line), re.MULTILINE)) == ignored


def test_the_help_is_short_and_the_long_one_has_every_stock_option(capsys):
    def listed(flag):
        with pytest.raises(SystemExit, match="0"):
            main(["train", flag])
        return re.findall(r"(?:^  |, )(--[\w-]+)", capsys.readouterr().out, re.MULTILINE)

    short, long = listed("--help"), listed("--help-all")
    common = [short.index(flag) for flag in ("--epochs", "--bf16", "--gradient-checkpointing", "--report-to")]
    assert max(common) < short.index("--target-modules") < short.index("--meta-steps")
    assert len(short) < 0.6 * len(long)
    stock = {"--" + field.name.replace("_", "-") for field in dataclasses.fields(TrainingArguments)}
    assert {"--adam-beta1", "--fp16", "--eval-steps"} <= set(long) - set(short) and len(stock - set(long)) < 15


@pytest.mark.parametrize(
    "line",
    [
        "--batch-size 0",
        "--learning-rate nan",
        "--memory-size 0",
        "--bf16 maybe",
        "--max-steps 1.5",
        "--do-eval",
        "--lr-scheduler-kwargs a=1",
        "--train-sampling-strategy any",
    ],
)
def test_a_value_that_cannot_be_meant_is_refused_at_once(line, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse(["train", "--data", "unread", *line.split()])
    assert line.split()[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("train", "--eval-on-start", "eval_on_start is set, but task 'hotel' has no"),
        ("benchmark", "--eval-strategy epoch --max-new-tokens 1", "eval_strategy is set, but task 'hotel' has no"),
        ("train", "--metric-for-best-model accuracy", "must be one of"),
        ("train", '--lr-scheduler-type cosine --lr-scheduler-kwargs {"foo":1}', "does not suit"),
        ("train", "--dataloader-drop-last --batch-size 32", "smaller than a batch"),
    ],
)
def test_stock_options_that_cannot_work_are_explained(name, line, message, command):
    assert message in command(name, line, 1)


def test_a_config_file_takes_trainers_own_spellings(tmp_path):
    text = "lr_scheduler_kwargs: {min_lr: 1e-5}\nchat_template_kwargs: {a: False, b: '1'}\nreport_to: []\nmax_steps: -1"
    (tmp_path / "run.yaml").write_text(text)
    args = parse(["train", "--data", "unread", "--config", str(tmp_path / "run.yaml")])
    assert (args.lr_scheduler_kwargs, args.chat_template_kwargs) == ({"min_lr": 1e-5}, {"a": False, "b": "1"})
    assert (args.report_to, args.max_steps) == (["none"], -1)


def test_a_missing_logger_is_named_before_any_work(command, tmp_path):
    assert "--report-to wnadb is unknown or not installed" in command("train", "--report-to wnadb", 1)
    assert not (tmp_path / "out").exists()


def test_each_task_has_a_tensorboard_run_outside_the_checkpoints(tmp_path, monkeypatch):
    def stock(self):
        self.logging_dir = self.tb_writer = None
        self._SummaryWriter = lambda log_dir: folders.append(log_dir)

    folders = []
    monkeypatch.setattr(TensorBoardCallback, "__init__", stock)
    trainer = tiny.trainer(tiny.fresh_model(), tmp_path / "checkpoints", max_steps=1, report_to="tensorboard")
    report_by_task(trainer, tmp_path)
    trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
    assert set(folders) == {str(tmp_path / "runs" / name) for name in ("task-000-hotel", "task-001-taxi")}


def test_training_shows_a_bar_for_the_task_and_no_raw_logs(command, tmp_path):
    shown = command("train", f"--logging-steps 1 --eval-strategy steps --eval-data {tmp_path / 'data.jsonl'}")
    assert re.findall(r"Step (\d): validation loss \d", shown) == ["1", "2"]
    assert re.search(r"hotel: 100%.* 2/2 .*loss=\d", shown) and "{'" not in shown and "weights" not in shown
