"""Only a flag that a bottleneck alone has turns chat logs away from LoRA tasks."""

from argparse import ArgumentParser

import pytest

from peft_tcl.cli import train


@pytest.mark.parametrize(
    ("flags", "method"),
    [("--task-embedding-dim 2", "tcl-lora"), ("--bottleneck-size 4", "tcl"), ("--hypernetwork linear", "tcl")],
)
def test_the_method_for_chat_logs(flags, method, base_dir, monkeypatch):
    monkeypatch.setattr(train, "has_chat_logs", lambda tasks: True)
    parser = ArgumentParser()
    train.add_arguments(parser)
    args = parser.parse_args(["--data", "logs", "--model", str(base_dir), "--router-encoder", "none", *flags.split()])
    assert train._model(args, None, {})[2] == method
