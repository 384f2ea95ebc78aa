import json

import pytest
import tiny
from datasets import Dataset

from peft_tcl.bank.tasks import require_bank
from peft_tcl.cli import main
from peft_tcl.overlap.blocks import SMALLEST_BLOCK
from peft_tcl.overlap.search import record_learned, warn_of_recorded_overlap

ROWS = [{"prompt": f"room {number}", "completion": "hotel"} for number in range(200)]


def test_validation_examples_that_are_trained_on_are_counted(tmp_path, caplog):
    trainer = tiny.trainer(tiny.fresh_model(), tmp_path, max_steps=1)
    trainer.train_task("hotel", Dataset.from_list(ROWS[:20]), Dataset.from_list(ROWS[20:30]))
    assert "evaluation examples" not in caplog.text
    trainer.train_task("taxi", Dataset.from_list(ROWS[:20]), Dataset.from_list(ROWS[17:27]))
    assert "'taxi' has 3 of its 10 evaluation examples (30%) among its training" in caplog.text


@pytest.mark.parametrize(
    ("trained", "evaluated", "found"),
    [
        (ROWS[:100], ROWS[:100], "100 of its 100"),
        (ROWS[:100], sorted(ROWS[:100], key=lambda row: row["prompt"][::-1]), "100 of its 100"),
        (ROWS[50:150], ROWS, "100 of its 200"),
        (ROWS[:100], ROWS[10:60], "32 of its 50"),
        (ROWS[:100], ROWS[100:], None),
        (ROWS[:100], ROWS[:1] * 100, None),
        (ROWS[:100], ROWS[: SMALLEST_BLOCK - 1], None),
        (ROWS[:3] * 20, ROWS[:3] * 20, None),
    ],
)
def test_a_bank_knows_whole_blocks_of_its_examples_and_never_a_few(trained, evaluated, found, caplog):
    bank = require_bank(tiny.bank_model(["hotel"]))
    record_learned(bank, "hotel", trained)
    warn_of_recorded_overlap(bank, ["hotel"], evaluated)
    assert found in caplog.text if found else not caplog.text


@pytest.mark.parametrize("flags", [[], ["--max-examples", "4"]])
def test_evaluate_warns_of_the_training_file(flags, base_dir, tmp_path, capsys):
    data, bank = tmp_path / "data.jsonl", tmp_path / "bank"
    data.write_text("".join(json.dumps(row) + "\n" for row in tiny.rows("hotel")))
    assert main(["train", "--data", str(data), "--model", base_dir, "--output-dir", str(bank), "--max-steps", "1"]) == 0
    assert main(["evaluate", str(bank), "--data", str(data), *flags]) == 0
    assert "'hotel' has 16 of its 16 evaluation examples" in capsys.readouterr().err
