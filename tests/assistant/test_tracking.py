"""State tracking as the benchmark scores it."""

import json
from dataclasses import replace

import pytest
import talk
import torch

from peft_tcl import Assistant
from peft_tcl.assistant import Schema, State, predict_dialogues, score_dialogues
from peft_tcl.assistant.rereading import contenders, missed_turns
from peft_tcl.assistant.state import Exchange
from peft_tcl.cli import main
from peft_tcl.dialogue import read_dialogues

STATES = ({"to_city": "Ely"}, {"to_city": "Ely", "people": "1"}, {"to_city": "Ely", "people": "1"})


def with_listed(dialogue, states):
    listed = iter(tuple((slot, (value,)) for slot, value in state.items()) for state in states)
    turns = tuple(replace(turn, listed=next(listed)) if turn.speaker == "USER" else turn for turn in dialogue.turns)
    return replace(dialogue, turns=turns)


@pytest.fixture
def ride(dialogues_file):
    return with_listed(read_dialogues(dialogues_file)["taxi"][0], STATES)


def test_every_turn_is_scored_and_the_gold_state_changes_no_prediction(learned, ride):
    rows = predict_dialogues(*learned, [ride], replies=False)
    assert [row["prediction"] for row in rows if row["kind"] == "state"] == list(STATES)
    scores = score_dialogues(rows)["taxi"]
    assert (scores["examples"], scores["known"]["jga"], scores["routed"]["jga"]) == (3, 100, 100)

    rows = predict_dialogues(*learned, [with_listed(ride, [{"to_city": "Diss"}, {}, STATES[2]])], replies=False)
    assert [row["routed_prediction"] for row in rows if row["kind"] == "state"] == list(STATES)
    assert score_dialogues(rows)["taxi"]["known"]["jga"] == pytest.approx(100 / 3)


def test_a_task_rereads_only_the_unbroken_run_of_turns_in_which_it_was_close():
    assert contenders({"a": -1.0, "b": -0.5, "c": 0.0}, switch_cost=10) == {"a", "b"}
    earlier = [{"a", "b"}, {"a"}, {"a", "b"}, {"a", "b"}]
    assert [list(missed_turns(*case)) for case in (("b", earlier, 0), ("b", earlier, 3), ("c", earlier, 0))] == [
        [2, 3],
        [3],
        [],
    ]


@pytest.mark.parametrize(("lead", "keeps_city"), [(0.1, True), (9.0, False)])
def test_a_task_that_wins_late_has_the_slots_of_the_turns_that_it_nearly_won(
    learned, ride, monkeypatch, lead, keeps_city
):
    def scores_along(evidence, steps, rule):
        """Taxi, then hotel."""
        return (torch.tensor([0.0, 9.0] if index else [lead, 0.0]) for index in range(len(steps)))

    for module in ("assistant.evaluation", "routing.choice"):
        monkeypatch.setattr(f"peft_tcl.{module}.scores_along", scores_along)
    assistant = Assistant(*learned)
    first, second = assistant.say(talk.opening("taxi", "Ely")), assistant.say("yes please")
    assert (first.task, second.task) == ("hotel", "taxi")
    assert (second.state.slots.get("to_city") == "Ely") == keeps_city
    rows = [row for row in predict_dialogues(*learned, [ride], replies=False) if row["kind"] == "state"]
    assert (rows[1]["routed_prediction"].get("to_city") == "Ely") == keeps_city


@pytest.mark.parametrize(("booked", "slots"), [({"city": "Ely"}, ["city", "stars"]), ({"name": "Inn"}, ["name"])])
def test_an_intent_that_always_took_over_the_slots_of_another_may_hold_all_of_them(booked, slots):
    def dialogue(*states):
        return [Exchange("", State("hotel", intent, values)) for intent, values in states]

    dialogues = [dialogue(("Find", {"city": "Ely"}), ("Book", booked)), dialogue(("Find", {"stars": "3"}))]
    assert Schema.seen_in(dialogues, 128, False).slots["Book"] == slots


def test_a_stateful_benchmark_gives_the_same_scores_in_one_process_and_in_two(talk_base, dialogues_file, tmp_path):
    data = ["--data", dialogues_file, "--test-data", dialogues_file, "--mode", "stateful", "--model", talk_base]
    recipe = ["--max-steps", 60, "--batch-size", 4, "--learning-rate", 0.01, "--bottleneck-size", 64]
    options = ["--method", "tcl", "adaptercl", "--max-test-examples", 4, "--max-new-tokens", 20]
    scores = []
    for jobs in (1, 2):
        arguments = ["benchmark", *data, *recipe, *options, "--jobs", jobs, "--output-dir", tmp_path / str(jobs)]
        assert main(list(map(str, arguments))) == 0
        runs = json.loads((tmp_path / str(jobs) / "results.json").read_text())["runs"]
        scores.append([run["scores"] for run in runs])
    ours, adaptercl = scores[0]
    assert scores[0] == scores[1]
    assert ours["known"]["jga"] == ours["routed"]["jga"] == [[100, None], [100, 100]]
    assert not adaptercl["routed"] and max(adaptercl["known"]["completion_loss"][1]) < 5
