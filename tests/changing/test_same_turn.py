"""A correction keeps, and its guard watches, the other things that a user may say at the same turn."""

import json
import shutil
from dataclasses import replace

import chats
import pytest
import tiny
import torch
from datasets import Dataset

from peft_tcl import load_bank
from peft_tcl.bank.loading import load_base
from peft_tcl.chat.messages import checked_messages
from peft_tcl.generation.generator import Generator
from peft_tcl.generation.pseudo_queries import request_prompts
from peft_tcl.routing.router import Router
from peft_tcl.training.correction.alternatives import alternatives
from peft_tcl.training.correction.anchors import Answer
from peft_tcl.training.correction.guard import _worst_share
from peft_tcl.training.correction.lesson import Lesson
from peft_tcl.training.correction.replies import reply_tokens
from peft_tcl.training.correction.speaker import Speaker
from peft_tcl.training.correction.wording import ASSENTS, Rewordings, stance_of, without_negation
from peft_tcl.training.inputs import Encoder

BOOK, BOOK_THREE = ("book", {"seats": 2}), ("book", {"seats": 3})
YES = ("Yes.", "Sure.", "Yes, do that", "Good, I want it", "Okay, yes", "That is right")  # in the training data
OTHER_YES = ("Yes, thank you", "Right, do that", "Fine.", "Yes, I want it", "Yes, that one", "Sure, I do")
NOT_BOOKED = "I have not booked it."


def asked(text, city="Ely"):
    return [chats.user(f"A cab to {city}"), chats.reply("Shall I book?"), chats.user(text)]


def bookings(texts=OTHER_YES):
    return [[*asked(text, city), chats.calls(BOOK)] for text, city in zip(texts, chats.CITIES * 9, strict=False)]


NEGATIONS = [[*asked("No, don't book it.", city), chats.reply(NOT_BOOKED)] for city in ("Ely", "York")]
MORE_SEATS = [[*asked("Make it 3 seats", city), chats.calls(BOOK_THREE)] for city in (*chats.CITIES, "Hull")]


@pytest.fixture(scope="module")
def booking_bank(tmp_path_factory):
    """It has only ever heard a yes, so it books whatever the answer is."""
    folder, tokenizer = tmp_path_factory.mktemp("booking"), chats.tokenizer()
    chats.base_model(tokenizer).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    model = tiny.fresh_model(load_base(str(folder / "base"))[0], adapter_type="lora", rank=16)
    trainer = tiny.trainer(model, folder / "run", options={"processing_class": tokenizer}, max_steps=50)
    trainer.train_task("rides", chats.logs(*bookings(YES * 3)))
    trainer.save_model(folder / "bank")
    return folder / "bank"


@pytest.fixture
def trainer(booking_bank, tmp_path):
    model, tokenizer = load_bank(booking_bank)
    return tiny.trainer(model, tmp_path / "run", options={"processing_class": tokenizer})


@pytest.fixture
def nothing_held(monkeypatch):
    learn = Lesson.learn
    monkeypatch.setattr(Lesson, "learn", lambda lesson, _: learn(lesson, []))


def replies(trainer, talks):
    router = Router(trainer.model, trainer.processing_class)
    found = Generator(router).respond([talk[:-1] for talk in talks], ["rides"] * len(talks), max_new_tokens=60)
    return [chats.called(each.message) if "tool_calls" in each.message else each.text for each in found]


@pytest.mark.parametrize("upper_blocks", [2, 1], ids=["all blocks", "upper blocks"])
def test_a_negation_is_learned_and_a_yes_still_books(trainer, upper_blocks, monkeypatch):
    monkeypatch.setattr("peft_tcl.training.correction.replies.UPPER_BLOCKS", upper_blocks)
    assert replies(trainer, [*NEGATIONS, *bookings()]) == [[BOOK]] * 8
    report = trainer.correct_task("rides", chats.logs(*NEGATIONS))
    assert replies(trainer, [*NEGATIONS, *bookings()]) == [NOT_BOOKED] * 2 + [[BOOK]] * 6
    assert report.fixed == 2 and report.compared >= 8


def test_a_negation_that_stops_bookings_is_refused_with_each_answer_before_and_after(trainer, nothing_held):
    before = tiny.logits(trainer.model, "rides")
    with pytest.raises(ValueError, match=r"\(other messages at the last turn of .*row \d\)\n  before") as refusal:
        trainer.correct_task("rides", chats.logs(*NEGATIONS))
    assert torch.equal(tiny.logits(trainer.model, "rides"), before)

    report = trainer.correct_task("rides", chats.logs(*NEGATIONS), max_damage=1)
    assert replies(trainer, bookings()).count([BOOK]) < 5
    assert len(report.changes) == report.changed and all(str(each) in str(refusal.value) for each in report.changes)
    change = next(each for each in report.changes if each.request in ASSENTS and each.source.endswith("row 0"))
    (reply,) = replies(trainer, [[*asked(change.request), None]])
    assert change.before == "book(seats=2)"
    assert change.after[:20] == reply.strip()[:20]  # A tiny model may babble on, and then rounding decides.


def test_five_good_fixes_are_accepted_and_a_yes_keeps_its_arguments(trainer):
    report = trainer.correct_task("rides", chats.logs(*MORE_SEATS))
    assert report.fixed == 5 and report.compared >= 20
    assert replies(trainer, [*MORE_SEATS, *bookings()]) == [[BOOK_THREE]] * 5 + [[BOOK]] * 6


def test_a_fix_that_changes_the_arguments_after_a_yes_is_refused(trainer, nothing_held):
    with pytest.raises(
        ValueError, match=r"'Yes, please\.'.*\n  before: 'book\(seats=2\)'\n  after:  'book\(seats=3\)'"
    ):
        trainer.correct_task("rides", chats.logs(*MORE_SEATS[:2]))


@pytest.mark.parametrize(
    ("opening", "said", "is_held"),
    [("A cab", "Make it 3", True), ("A cab", "Make it three", True), ("A cab for 3", "I want it", False)],
)
def test_other_arguments_are_held_unless_the_corrected_value_comes_from_the_history(trainer, opening, said, is_held):
    speaker = Speaker(Encoder(trainer.model, trainer.processing_class, trainer.args), "rides")
    talk = checked_messages([chats.user(f"{opening} to Ely"), *asked(said)[1:], chats.calls(BOOK_THREE)])
    held = alternatives(speaker, {"row 0": talk}, seed=0).rehearsed
    assert any('"seats"' in trainer.processing_class.decode(reply_tokens(each.row)) for each in held) == is_held


def test_the_command_shows_the_changed_answers_whether_it_refuses_or_saves(
    booking_bank, nothing_held, cli, jsonl, tmp_path
):
    bank = shutil.copytree(booking_bank, tmp_path / "bank")
    command = ["correct", bank, "--task", "rides", "--data", jsonl([{"messages": each} for each in NEGATIONS])]
    status, _, log = cli(*command)
    assert status == 1 and "Nothing was saved.\n" in log and "\n  before: 'book(seats=2)'\n  after:  " in log
    status, text, _ = cli(*command, "--max-damage", 1, as_json=False)
    assert status == 0 and text.count("Changed: ") == text.count("\n  before: ") == log.count("\n  before: ")


def test_real_examples_are_watched_beside_the_other_messages(trainer, nothing_held):
    changes = trainer.correct_task("rides", chats.logs(*NEGATIONS), chats.logs(*bookings()), max_damage=1).changes
    lost = [text for text, reply in zip(OTHER_YES, replies(trainer, bookings()), strict=True) if reply != [BOOK]]
    assert lost and [each.request for each in changes if each.source.startswith("The other examples")] == lost
    assert any(each.request in ASSENTS for each in changes)


def test_an_update_of_few_examples_is_watched_at_the_same_turn(trainer, monkeypatch):
    monkeypatch.setattr("peft_tcl.training.correction.update.CONVERSATIONS", 4)
    monkeypatch.setattr("peft_tcl.training.correction.update.Protection.added_to", lambda _, dataset: dataset)
    trainer.args.max_steps = 20
    with pytest.raises(ValueError, match=r"(?s)This update would change.*'Yes, please\.'.*before: 'book\(seats=2\)'"):
        trainer.train_task("rides", chats.logs(*NEGATIONS), update=True)
    assert replies(trainer, bookings()) == [[BOOK]] * 6


def test_harm_from_a_changed_schema_alone_is_seen(trainer, monkeypatch):
    monkeypatch.setattr(Lesson, "learn", lambda *_: 0)
    parameters = {"type": "object", "properties": {"seats": {"type": "integer", "description": "zq" * 150}}}
    tools = json.dumps([{"type": "function", "function": {"name": "book", "parameters": parameters}}])
    assert trainer.correct_task("rides", chats.logs(*NEGATIONS), max_damage=1).changed == 0
    report = trainer.correct_task("rides", chats.logs(*NEGATIONS, tools=tools), max_damage=1)
    assert report.changed > 0


def test_a_task_reads_its_schemas_when_it_writes_requests(trainer):
    (prompt,) = request_prompts(Router(trainer.model, trainer.processing_class), "rides", [[]])
    assert '"seats"' in trainer.processing_class.decode(prompt.ids)


@pytest.mark.parametrize(
    ("said", "stances"),
    [("No, don't book it.", {"yes"}), ("Make it three seats", {"yes", "no"}), ("Yes, please", {"no"})],
)
def test_messages_that_share_a_corrections_mistake_are_neither_held_nor_watched(trainer, said, stances, monkeypatch):
    monkeypatch.setattr(Speaker, "are_guesses", lambda _, rows: [False] * len(rows))
    found = other_messages(trainer, said)
    assert {each.request for each in found.rehearsed}.isdisjoint(each.request for each in found.held_out)
    for part in (found.rehearsed, found.held_out):
        assert {stance_of(each.request) for each in part if each.call_opening is None} - {None} == stances


@pytest.mark.parametrize(("said", "stances"), [("No, don't book it.", {"yes"}), ("Make it three seats", set())])
def test_a_guessed_call_is_not_held_unless_a_yes_was_due(trainer, said, stances, monkeypatch):
    monkeypatch.setattr(
        Speaker, "are_guesses", lambda speaker, rows: [bool(speaker.tool_in(reply_tokens(row))) for row in rows]
    )
    calls = [each for each in other_messages(trainer, said).rehearsed if each.call_opening is None]
    assert {stance_of(each.request) for each in calls} == stances


def other_messages(trainer, said):
    speaker = Speaker(Encoder(trainer.model, trainer.processing_class, trainer.args), "rides")
    return alternatives(speaker, {"row 0": checked_messages([*asked(said), chats.reply("Wait.")])}, seed=0)


def test_harm_at_one_turn_is_not_lost_among_the_others():
    answers = [Answer(f"turn {number // 10}", "", {}) for number in range(100)]
    assert _worst_share(answers, answers[:3]) == (0.3, "turn 0")
    assert _worst_share(answers, answers[::40]) == (0.03, "")
    real = [replace(each, source=f"line {number}", is_real=True) for number, each in enumerate(answers[:4])]
    assert _worst_share([*answers, *real], real[:2]) == (0.5, "the real examples")


@pytest.mark.parametrize(
    ("text", "stance"),
    [
        *(
            ("No, that's right out", "no"),
            ("I don\u2019t want it", "no"),
            ("That isn't right", "no"),
            ("Nein, danke", "no"),
        ),
        *(("Yes, and no need to call", "yes"), ("No problem, book it", "yes"), ("Oui", "yes"), ("To Norwich", None)),
    ],
)
def test_the_first_word_that_agrees_or_refuses_gives_the_stance(text, stance):
    assert stance_of(text) == stance


def test_a_negation_is_no_rewording_however_many_words_it_shares():
    text = "please do book the same cab to Ely for both of us tonight"
    assert Rewordings().are_alike(text, f"{text} then")
    assert not Rewordings().are_alike(text, text.replace("do", "do not"))
    assert (without_negation("No, don't book it."), without_negation(text)) == ("Yes, book it.", None)


def test_a_rewording_may_take_its_corrections_reply(bank, tmp_path, monkeypatch):
    """In this task a request's first word decides, and another order of the same words counts as a rewording."""
    texts = ["room ticket night", "night room ticket", "room bed bed"]
    talks = [[chats.user(text), chats.reply(reply)] for text, reply in zip(texts, ("room", "bed", "room"), strict=True)]
    monkeypatch.setattr(
        "peft_tcl.training.correction.task.rehearsal", lambda *_: [talk for talk in talks for _ in range(3)]
    )
    learn = Lesson.learn

    def learn_all(lesson, _):
        rows = Dataset.from_list([{"prompt": text, "completion": "suite"} for text in texts])
        lesson.new += Encoder(trainer.model, tiny.tokenizer(), trainer.args).encode(rows, "").to_list()
        return learn(lesson, [])

    monkeypatch.setattr(Lesson, "learn", learn_all)
    trainer = tiny.trainer(load_bank(bank)[0], tmp_path / "run")
    fix = Dataset.from_list([{"prompt": "room night ticket", "completion": "suite"}])
    changes = trainer.correct_task("hotel", fix, max_damage=1).changes
    assert [(each.request, each.before, each.after) for each in changes] == [
        (texts[1], "bed", "suite"),
        (texts[2], "room", "suite"),
    ]
