import json
import re
import runpy
from pathlib import Path

import tiny

from peft_tcl.bank.loading import read_bank
from peft_tcl.chat.notes import Notes
from peft_tcl.dialogue.synthetic import synthetic_logs
from peft_tcl.training.conversations import survey

ROOT = Path(__file__).parents[1]


def run(script, arguments, monkeypatch):
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    runpy.run_path(str(ROOT / script), run_name="__main__")


def test_synthetic_logs_are_seeded_and_every_call_has_a_city_that_was_said():
    logs = synthetic_logs(size=40)
    assert (
        logs["rides"].to_list()
        == synthetic_logs(size=40)["rides"].to_list()
        != synthetic_logs(1, 40)["rides"].to_list()
    )
    toolsets = [survey(dataset, "Logs", None, Notes()) for dataset in logs.values()]
    assert [each.called for each in toolsets] == [{"get_weather": {"city": []}}, {"book_ride": {"city": []}}]


def test_the_readme_shows_the_quick_start():
    """test_snippets.py runs the README's block."""
    shown = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    script = (ROOT / "examples/quick_start.py").read_text()
    assert shown in script.replace("sys.argv[1] if len(sys.argv) > 1 else ", "")


def test_training_script_trains_evaluates_and_extends_a_bank(base_dir, tmp_path, monkeypatch):
    for task, extra in (("hotel", []), ("taxi", ["--bank", tmp_path / "bank"])):
        data = tmp_path / f"{task}.jsonl"
        tiny.dataset(task).to_json(data)
        files = ["--train_file", data, "--validation_file", data, "--output_dir", tmp_path / "bank"]
        run(
            "examples/run_continual.py",
            ["--model_name_or_path", base_dir, *files, "--max_steps", 30, *extra],
            monkeypatch,
        )
    manifest = read_bank(tmp_path / "bank")[1]
    assert manifest.tasks == ["hotel", "taxi"]
    loss = json.loads((tmp_path / "bank" / "eval_results.json").read_text())["taxi/completion_loss"]
    assert loss == manifest.task_info["taxi"]["metrics"]["eval_completion_loss"] < 4


def test_the_benchmarks_loop_and_exact_routing_agree():
    import torch
    from parts.routing_speed.steps import papers_loop

    from peft_tcl import score_tasks

    model, tokenizer, prompts = tiny.bank_model(), tiny.tokenizer(), ["a cab at five", "room", "two seats"]
    expected = score_tasks(model, tokenizer, prompts)
    torch.testing.assert_close(papers_loop(model, tokenizer, prompts, batch_size=2), expected)
