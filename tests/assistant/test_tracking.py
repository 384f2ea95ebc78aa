"""State tracking as the benchmark scores it."""

import json
from dataclasses import replace

import pytest
import talk
import torch

from peft_tcl import Assistant, load_bank
from peft_tcl.assistant import Schema, State, predict_dialogues, score_dialogues
from peft_tcl.assistant.decoding import Decoder
from peft_tcl.assistant.rereading import contenders, missed_turns
from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tokens import token_ids
from peft_tcl.cli import main
from peft_tcl.dialogue import read_dialogues
from peft_tcl.formats.state_tracking.state import Exchange
from peft_tcl.routing.score_fusion import ScoreFusion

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
    def step(viterbi, turn):
        """Hotel, then taxi."""
        scores = [0.0, 9.0] if hasattr(viterbi, "has_begun") else [lead, 0.0]
        viterbi.has_begun = True
        return torch.tensor(scores)

    monkeypatch.setattr("peft_tcl.routing.viterbi.ViterbiFilter.step", step)
    monkeypatch.setattr(Decoder, "word", lambda _, histories, *__, **___: ["Just you?"] * len(histories))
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


@pytest.mark.slow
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


def test_tasks_whose_users_speak_alike_are_told_apart_by_the_words_of_the_replies(talk_base, tmp_path):
    def record(task, reply, city):
        turns = [{"user": talk.opening("taxi", city), "intent": "Ride", "reply": reply}, {"user": "yes please"}]
        return json.dumps({"task": task, "turns": turns}) + "\n"

    replies, file = {"first": "It is five", "second": "It is nine"}, tmp_path / "dialogues.jsonl"
    cities = (*talk.CITIES, "five Ely", "nine Ely", "Diss Ely")
    file.write_text("".join(record(*each, city) for each in replies.items() for city in cities))
    data = ["--data", file, "--mode", "stateful", "--model", talk_base, "--max-steps", 1, "--learning-rate", 1e-5]
    assert main(list(map(str, ["train", *data, "--output-dir", tmp_path / "bank"]))) == 0
    model, tokenizer = load_bank(tmp_path / "bank")
    costs = ScoreFusion.of(require_bank(model)).reply_costs(tokenizer, token_ids(tokenizer, list(replies.values())))
    assert (costs[0, 1] - costs[0, 0]) > 0.2 < (costs[1, 0] - costs[1, 1])


@pytest.mark.parametrize(("options", "is_routed"), [([], True), (["--threshold", -99], False)])
def test_a_stateful_benchmark_turns_no_turn_away_unless_it_has_a_threshold(
    talk_base, dialogues_file, tmp_path, options, is_routed
):
    odd = {"task": "taxi", "turns": [{"user": "Explain photosynthesis in desert plants", "intent": "Ride"}]}
    (tmp_path / "odd.jsonl").write_text(json.dumps(odd))
    data = ["--data", dialogues_file, "--test-data", tmp_path / "odd.jsonl", "--tasks", "taxi", "--mode", "stateful"]
    recipe = ["--model", talk_base, "--max-steps", 1, "--max-new-tokens", 4, "--output-dir", tmp_path / "runs"]
    assert main(list(map(str, ["benchmark", *data, *recipe, *options]))) == 0
    row = json.loads((tmp_path / "runs/tcl/order-1/predictions.jsonl").read_text())
    assert (row["routed_task"] is not None) == is_routed


def test_the_default_base_of_a_stateful_bank_is_the_chat_model(dialogues_file, tmp_path, monkeypatch, capsys):
    def refuse(name, *_, **__):
        raise ValueError(name)

    monkeypatch.setattr("peft_tcl.cli.train.new_bank", refuse)
    assert main(["train", "--data", str(dialogues_file), "--mode", "stateful", "--output-dir", str(tmp_path)]) == 1
    assert capsys.readouterr().err.endswith("SmolLM2-135M-Instruct\n")
