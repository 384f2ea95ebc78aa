import random
import re
from statistics import fmean

import pytest
import talk
import torch
from peft import get_peft_model, get_peft_model_state_dict
from transformers import TrainerCallback, set_seed

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, Strategy, TWAConfig
from peft_tcl.assistant import State, train_dialogues
from peft_tcl.dialogue import Call, Dialogue, Turn
from peft_tcl.formats.state_tracking.state import Exchange
from peft_tcl.formats.state_tracking.substitution import Substitution
from peft_tcl.training.examples import as_dataset

TOKENIZER = talk.tokenizer()
TOWNS = ("Ely", "Diss", "Rye", "Wells", "Hove", "Bath")


def said(user, reply="", listed=None, **slots):
    return Exchange(user, State("taxi", "Ride", slots), reply=reply, listed=listed or {})


def retold(exchanges, *others):
    return Substitution([exchanges, *others]).applied_to(exchanges, random.Random(0))


def test_a_value_changes_in_every_turn_and_state_but_not_inside_a_word():
    first = [said("To Ely, Elyse said", "ELY it is.", to="Ely"), said("Go", to="Ely")]
    second = [said(r"Off to St. Ives \1", to=r"St. Ives \1")]
    assert retold(first, second) == [
        said(r"To St. Ives \1, Elyse said", r"St. Ives \1 it is.", to=r"St. Ives \1"),
        said("Go", to=r"St. Ives \1"),
    ]


def test_wordings_of_one_value_change_together_and_the_state_takes_the_same_one():
    def confirmed(user, bot, held):
        return [said(f"On {user}", f"{bot}?", day=user), said("Yes", listed={"day": (user, bot)}, day=held)]

    own = confirmed("the 3rd", "May 3rd", "May 3rd")
    keeps_the_first = confirmed("4th of May", "May 4th", "4th of May")
    assert retold(own, keeps_the_first) == own
    assert retold(own, keeps_the_first, confirmed("today", "May 1st", "May 1st")) == [
        said("On today", "May 1st?", day="today"),
        said("Yes", day="May 1st"),
    ]


def test_an_inferred_value_stays_true():
    paris = [said("To Paris", to="Paris", country="FR")]
    rome = [said("To Rome", to="Rome", country="IT")]
    nice = [said("To Nice", to="Nice", country="FR")]
    assert retold(paris, rome) == paris
    assert retold(paris, rome, nice) == nice


def test_a_value_inside_a_longer_one_leaves_that_whole():
    own = [said("The Ely Inn, in Ely", inn="Ely Inn", to="Ely")]
    assert retold(own, [said("Rye", to="Rye")]) == [said("The Ely Inn, in Rye", inn="Ely Inn", to="Rye")]


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ([said("2.5 kg in 2.5 hours", kg="2.5")], [said("1,000 kg", kg="1,000")]),
        ([said("yes, I need parking", parking="yes")], [said("no parking", parking="no")]),
        ([said("Hi", "Golden Curry or Wok?"), said("The curry one", name="Golden Curry")], [said("Wok2", name="Wok2")]),
        ([said("你好", "北京、上海"), said("我要去北京", to="北京")], [said("广州", to="广州")]),
        (
            [said("In on Monday", day="Monday"), said("Out the next day", day="Monday", out="Tuesday")],
            [said("In on Friday", day="Friday")],
        ),
    ],
)
def test_a_value_stays_if_the_state_has_it_for_another_reason_than_its_words(own, other):
    assert retold(own, other) == own


def test_a_value_that_its_slot_often_takes_unsaid_stays():
    own = [said("A cheap taxi to a cheap inn", price="cheap")]
    dear = [said("Something dear", price="dear")]
    assert retold(own, dear) != own
    assert retold(own, dear, [said("On a budget", price="cheap")]) == own


def test_values_that_overlap_leave_the_dialogue_as_it_was():
    own = [said("New York City Hall", to="New York City", place="City Hall")]
    assert retold(own, [said("Rye", to="Rye")]) == own


def test_two_slots_never_come_to_share_a_value():
    generator = random.Random(0)
    pairs = [generator.sample(TOWNS, 2) for _ in range(40)]
    dialogues = [[said(f"From {start} to {end}", start=start, end=end)] for start, end in pairs]
    substitution = Substitution(dialogues)
    for exchanges in dialogues:
        (new,) = substitution.applied_to(exchanges, generator)
        start, end = new.state.slots.values()
        assert new.user == f"From {start} to {end}" != exchanges[0].user
        assert start != end


def rides(task="taxi"):
    """Each has a mark of its own, and a reply that is true only of its own town."""
    return [
        Dialogue(
            town, task, (Turn("USER", f"{task}#{n} {town}", (Call("Ride", (("to", town),)),)), Turn("SYSTEM", f"${n}"))
        )
        for n, town in enumerate(TOWNS)
    ]


class RecordingTrainer(ContinualTrainer):
    def training_step(self, model, batch, *args, **kwargs):
        rows = zip(batch["input_ids"].tolist(), batch["labels"].tolist(), batch["attention_mask"].sum(1), strict=True)
        self.read += [{"input_ids": ids[:length], "labels": labels} for ids, labels, length in rows]
        return super().training_step(model, batch, *args, **kwargs)


def trainer_in(folder, strategy=None, read=None, callbacks=None, **arguments):
    set_seed(0)
    model = get_peft_model(talk.base_model(), TWAConfig(task_type="CAUSAL_LM", router_encoder=None))
    recipe = {"num_train_epochs": 4, "per_device_train_batch_size": 3, "learning_rate": 0.01, "bf16": False}
    args = ContinualTrainingArguments(str(folder), disable_tqdm=True, **recipe, **arguments)
    trainer = RecordingTrainer(model, args, processing_class=TOKENIZER, strategy=strategy, callbacks=callbacks)
    trainer.read = [] if read is None else read
    return trainer


def is_original(row):
    text = TOKENIZER.decode(row["input_ids"])
    return any(f"#{n} {town}\n" in text for n, town in enumerate(TOWNS))


def learned_text(row):
    return TOKENIZER.decode([label for label in row["labels"] if label >= 0])


@pytest.mark.parametrize("substitutes", [True, False])
def test_epochs_after_the_first_have_other_values_and_as_many_steps(tmp_path, substitutes):
    read = []
    trainer = trainer_in(tmp_path, read=read, substitute_values=substitutes)
    assert train_dialogues(trainer, {"taxi": rides()}, replies=False)["taxi"].global_step == 8
    assert list(map(is_original, read)) == [True] * 6 + [not substitutes] * 18
    epochs = {frozenset(tuple(row["input_ids"]) for row in read[first : first + 6]) for first in range(0, 24, 6)}
    assert len(epochs) == (4 if substitutes else 1)


def test_a_reply_is_learned_only_with_the_values_that_it_was_given_for(tmp_path):
    read = []
    train_dialogues(trainer_in(tmp_path, read=read), {"taxi": rides()})
    assert {(is_original(row), "$" in learned_text(row)) for row in read[-18:]} == {(True, True), (False, False)}


def test_copies_of_a_dialogue_keep_their_replies_each_by_itself(tmp_path):
    read = []
    train_dialogues(trainer_in(tmp_path, read=read), {"taxi": rides() * 5})
    assert 0.3 < fmean(map(is_original, read[30:])) < 0.7


def test_a_later_task_that_shares_a_dialogue_lends_no_values(tmp_path):
    read = []
    first, second, *others = rides()
    tasks = {"taxi": [first, second], "hotel": [first, *others]}
    train_dialogues(trainer_in(tmp_path, read=read), tasks, replies=False)
    text = TOKENIZER.decode([token for row in read[:8] for token in row["input_ids"]])
    assert {town for town in TOWNS if town in text} == {"Ely", "Diss"}


def test_joint_training_varies_the_tasks_to_come_and_a_memory_stays_as_it_was(tmp_path):
    class AllTasks(Strategy):
        def preview(self, trainer, datasets):
            self.rows = [row for dataset in datasets.values() for row in dataset]

        def training_data(self, trainer, name, dataset):
            return as_dataset(self.rows)

    read = []
    varied = {}

    def note_last_epoch(name):
        texts = [TOKENIZER.decode(row["input_ids"]) for row in read[-12:] if not is_original(row)]
        varied[name] = {task for task in ("taxi", "hotel") if any(task in text for text in texts)}

    tasks = {"taxi": rides(), "hotel": rides("hotel")}
    train_dialogues(trainer_in(tmp_path, AllTasks(), read), tasks, replies=False, after_task=note_last_epoch)
    assert varied == {"taxi": {"taxi", "hotel"}, "hotel": {"hotel"}}


class Stop(TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 5:
            raise KeyboardInterrupt


def resumed(folder, callbacks=None, **arguments):
    trainer = trainer_in(folder, callbacks=callbacks, save_strategy="steps", save_steps=1, **arguments)
    train_dialogues(trainer, {"taxi": rides()}, replies=False, resume_from_checkpoint=True)
    return trainer


def test_a_run_that_stops_within_a_later_epoch_resumes_to_the_same_weights(tmp_path):
    def weights_after(folder, callbacks=None):
        trainer = resumed(tmp_path / folder, callbacks)
        weights = get_peft_model_state_dict(trainer.model, save_embedding_layers=False)
        return {key: each for key, each in weights.items() if each.is_floating_point()}

    with pytest.raises(KeyboardInterrupt):
        weights_after("stopped", [Stop()])
    torch.testing.assert_close(weights_after("stopped"), weights_after("unbroken"), rtol=0, atol=0)


def test_a_run_that_an_earlier_release_stopped_goes_on_without_substitution(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        resumed(tmp_path, [Stop()], substitute_values=False)
    for path in tmp_path.rglob("*.json"):
        text = path.read_text()
        path.write_text(re.sub(r',\s*"substitute_values": false', "", text))
        assert "substitute_values" not in path.read_text()
    assert list(map(is_original, resumed(tmp_path).read)) == [True] * 9
