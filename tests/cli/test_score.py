import json

import pytest

from peft_tcl.cli import main

ROW = {"task": "taxi", "prompt": "USER: To Ely", "completion": 'Go(to="Ely")'}


def write(folder, *rows):
    path = folder / "predictions.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def scores(capsys, *argv):
    assert main(["score", *argv, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_scorer_and_the_column_can_be_chosen(tmp_path, capsys):
    file = write(
        tmp_path,
        {**ROW, "prediction": 'Go(to="Ely")', "routed_task": "train", "routed_prediction": 'Ride(to="Ely")'},
        {**ROW, "prediction": 'Go(to="Diss")', "routed_task": None, "routed_prediction": ""},
    )
    assert scores(capsys, file) == {"intent_accuracy": 100, "jga": 50, "eer": None, "bleu": None}
    routed = [file, "--prediction-column", "routed_prediction"]
    assert scores(capsys, *routed) == {"intent_accuracy": 0, "jga": 0, "eer": None, "bleu": None}
    assert scores(capsys, *routed, "--scorer", "todcl")["jga"] == 50
    assert main(["score", file]) == 0
    assert ["jga", "50.00"] in [line.split() for line in capsys.readouterr().out.splitlines()]


@pytest.mark.parametrize(
    ("row", "message"), [(ROW, "--prediction-column"), ({**ROW, "prediction": "", "kind": "call"}, "kind='call'")]
)
def test_an_error_names_the_file(tmp_path, capsys, row, message):
    assert main(["score", write(tmp_path, row)]) == 1
    error = capsys.readouterr().err
    assert "predictions.jsonl" in error and message in error


def test_todcl_gives_the_original_scorers_figures(real_data, capsys):
    expected = json.loads((real_data / "reference" / "scored_expected.json").read_text())
    ours = scores(capsys, str(real_data / "reference" / "scored.jsonl"), "--scorer", "todcl")
    assert {metric: round(value, 2) for metric, value in ours.items()} == expected
