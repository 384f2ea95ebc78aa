"""Corrections of stateful tasks."""

import copy
import json
import shutil

import pytest
import talk
import tiny

from peft_tcl import Assistant, load_bank
from peft_tcl.assistant import Schema, correct_dialogues, predict_dialogues
from peft_tcl.bank.tasks import require_bank
from peft_tcl.cli import main
from peft_tcl.dialogue import read_dialogues
from peft_tcl.training import CorrectionReport

DISS = talk.opening("taxi", "Diss")


@pytest.fixture
def bank(talk_bank, tmp_path):
    return shutil.copytree(talk_bank, tmp_path / "bank")


@pytest.fixture
def saved(tmp_path):
    def save(*records):
        (tmp_path / "mistakes.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        return tmp_path / "mistakes.jsonl"

    return save


def two_people(**last):
    """In the training data it is one person, and no dialogue has the value `5`."""
    record = copy.deepcopy(talk.records("taxi")[1])
    record["turns"][1:] = [
        {"user": "five people", "intent": "Ride", "slots": {"to_city": "Diss", "people": "5"}, **last}
    ]
    return record


def correct(bank, file, *flags):
    return main(["correct", str(bank), "--data", str(file), "--mode", "stateful", *map(str, flags)])


def states(model, tokenizer, *texts):
    assistant = Assistant(model, tokenizer)
    return [assistant.say(text).state.slots for text in texts]


def predictions(bank, dialogues_file):
    dialogues = [each for own in read_dialogues(dialogues_file).values() for each in own[:2]]
    return [row["prediction"] for row in predict_dialogues(*load_bank(bank), dialogues, replies=False)]


def test_a_state_is_corrected_the_rest_stays_and_a_rollback_undoes_it(bank, saved, dialogues_file, capsys):
    before, old = predictions(bank, dialogues_file), states(*load_bank(bank), DISS, "five people")
    assert old[1].get("people") != "5"
    assert correct(bank, saved(two_people()), "--eval-data", dialogues_file, "--json") == 0
    (report,) = json.loads(capsys.readouterr().out)["tasks"]
    assert (report["fixed"], report["changed"]) == (1, 0) and report["compared"] > 40  # the real turns
    model, tokenizer = load_bank(bank)
    assert states(model, tokenizer, DISS, "five people")[1] == {"to_city": "Diss", "people": "5"}
    assert Schema.of(require_bank(model), "taxi").values["people"] == ["1", "5"]
    assert predictions(bank, dialogues_file) == before
    model.rollback_task("taxi")
    assert states(model, tokenizer, DISS, "five people") == old


def test_the_last_reply_is_learned_and_the_task_writes_dialogues_to_measure_the_damage(bank, saved, tmp_path):
    model, tokenizer = load_bank(bank)
    trainer = tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer})
    dialogues = read_dialogues(saved(two_people(reply="Goodbye.")))["taxi"]
    report = correct_dialogues(trainer, "taxi", dialogues, max_damage=1)
    assert report.fixed == 1 and report.compared > 4
    assistant = Assistant(model, tokenizer)
    assert [assistant.say(text).text for text in (DISS, "five people")] == ["Just you?", "Goodbye."]


def test_a_customers_number_is_replaced_and_one_that_nobody_said_is_refused(bank, saved, capsys, monkeypatch):
    learned = []

    def apply(encoder, task, corrections, *_):
        learned.append(str(corrections[0].request))
        return CorrectionReport(task, len(corrections))

    monkeypatch.setattr("peft_tcl.assistant.correction.apply", apply)
    assert correct(bank, saved(two_people(reply="Ring 415-555-0134."))) == 1
    assert "number that the conversation does not have" in capsys.readouterr().err
    said = saved(two_people(user="five people, 415-555-0134"))
    assert correct(bank, said) == correct(bank, said, "--replace-identifiers", "false") == 0
    assert ["415-555-0134" in request for request in learned] == [False, True]


def test_a_correction_that_contradicts_the_task_is_refused(bank, saved, dialogues_file, capsys):
    record, before = talk.records("taxi")[0], predictions(bank, dialogues_file)
    record["turns"][1:] = [{"user": "yes please", "intent": "Ride", "slots": {"to_city": "Ely"}}]
    assert correct(bank, saved(record), "--eval-data", dialogues_file) == 1
    assert "other answers of 'taxi'" in capsys.readouterr().err
    assert predictions(bank, dialogues_file) == before


@pytest.mark.parametrize("encoder", [{}, {"router_encoder": None}], ids=["by meaning", "by words"])
def test_a_request_is_moved_to_another_task_or_to_none(bank, saved, tmp_path, encoder):
    model, tokenizer = load_bank(bank, **encoder)
    trainer, room = (
        tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer}),
        talk.opening("hotel", "Ely"),
    )
    assert [Assistant(model, tokenizer).say(text).task for text in (DISS, room)] == ["taxi", "hotel"]
    turn = {"user": DISS, "intent": "Stay", "slots": {"near_city": "Diss"}}
    given = read_dialogues(saved({"task": "hotel", "turns": [turn]}, {"task": "none", "turns": [{"user": room}]}))
    assert correct_dialogues(trainer, "hotel", given["hotel"], max_damage=1).rerouted == 1
    assert correct_dialogues(trainer, None, given["none"]).rerouted == 1
    moved, refused = (Assistant(model, tokenizer).say(text) for text in (DISS, room))
    assert (moved.task, moved.state.slots, refused.task) == ("hotel", {"near_city": "Diss"}, None)


@pytest.mark.parametrize(
    ("records", "cause"),
    [
        ([two_people(), two_people(slots={"to_city": "Ely"})], "another state to turn 2 of Dialogue 1"),
        ([two_people() | {"task": "none"}], "belongs to no task"),
        ([two_people() | {"task": "train"}], "Unknown task 'train'"),
        ([two_people(reply="cab " * 200)], "has a line of over"),
    ],
)
def test_a_broken_correction_is_named(bank, saved, records, cause, capsys):
    assert correct(bank, saved(*records)) == 1
    assert cause in capsys.readouterr().err


def test_a_plain_row_can_move_a_request_to_a_stateful_task_but_not_teach_it_a_reply(bank, saved, capsys):
    assert main(["correct", str(bank), "--data", str(saved({"task": "hotel", "prompt": DISS, "completion": "x"}))]) == 1
    assert "--mode stateful" in capsys.readouterr().err
    assert main(["correct", str(bank), "--data", str(saved({"task": "hotel", "prompt": DISS}))]) == 0
    assert Assistant(*load_bank(bank)).say(DISS).task == "hotel"
