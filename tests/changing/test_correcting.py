import json
import shlex

import chats
import pytest
import tiny
import torch
from datasets import Dataset
from peft import get_peft_model

from peft_tcl import MaskedAdapterConfig, load_bank, route_by_loss
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.history import corrections_of, versions_of
from peft_tcl.bank.tasks import require_bank
from peft_tcl.baselines import OLoraConfig
from peft_tcl.chat.notes import Notes
from peft_tcl.chat.tools import Toolset
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.router import Router
from peft_tcl.training.conversations import survey

WEIGHTS = "adapter_model.safetensors"
FIX = {"prompt": "room night ticket", "completion": "suite"}
OTHER_FIX = {"prompt": "night bed rail", "completion": "night"}


def answers(model, task, rows):
    prompts = [row["prompt"] for row in rows]
    return Generator(Router(model, tiny.tokenizer())).answer(prompts, [task] * len(rows), max_new_tokens=3)


def right(model, task, rows):
    return sum(text == row["completion"] for text, row in zip(answers(model, task, rows), rows, strict=True))


def correct(trainer, task, *rows, **options):
    return trainer.correct_task(task, Dataset.from_list(list(rows)), **options)


def routed(model, *prompts, **options):
    return [out.task for out in route_by_loss(model, tiny.tokenizer(), list(prompts), max_new_tokens=0, **options)]


def test_a_correction_is_learned_and_the_rest_is_kept_where_a_plain_update_loses_it(trainer, requests):
    model, others = trainer.model, requests["hotel"]
    before, taxi = tiny.logits(model, "hotel"), tiny.logits(model, "taxi")
    assert (right(model, "hotel", [FIX]), right(model, "hotel", others)) == (0, 64)
    report = correct(trainer, "hotel", FIX)
    assert (report.fixed, report.unlearned, right(model, "hotel", [FIX])) == (1, [], 1)
    assert right(model, "hotel", others) >= 61 and report.compared > 10
    assert torch.equal(tiny.logits(model, "taxi"), taxi) and model.open_task is None

    assert model.rollback_task("hotel") == 1
    assert torch.equal(tiny.logits(model, "hotel"), before)
    trainer.args.rehearse, trainer.args.num_train_epochs = False, 20
    trainer.train_task("hotel", Dataset.from_list([FIX]), update=True)
    assert right(model, "hotel", others) <= 40


def test_an_update_of_few_examples_rehearses_and_can_be_held_to_a_limit(trainer, requests):
    model, trainer.args.num_train_epochs, trainer.args.max_damage = trainer.model, 20, 0.25
    output = trainer.train_task("hotel", Dataset.from_list([FIX]), update=True)
    assert right(model, "hotel", [FIX]) == 1 and right(model, "hotel", requests["hotel"]) >= 52
    assert "damage" in output.metrics

    before, trainer.args.max_damage = tiny.logits(model, "taxi"), None
    swapped = [{**row, "completion": "fare"} for row in requests["taxi"][:16:2]]
    with pytest.raises(ValueError, match=r"This update would change \d+ of \d+ other answers of 'taxi'"):
        trainer.train_task("taxi", Dataset.from_list(swapped), Dataset.from_list(requests["taxi"]), update=True)
    assert torch.equal(tiny.logits(model, "taxi"), before)


def test_too_much_damage_leaves_the_task_as_it_was(trainer, requests):
    model, bank = trainer.model, require_bank(trainer.model)
    before, manifest = tiny.logits(model, "hotel"), bank.manifest
    swapped = [{**row, "completion": "suite"} for row in requests["hotel"][:32:2]]
    real = Dataset.from_list(requests["hotel"])
    with pytest.raises(ValueError, match=r"would change \d+ of 48 other answers of 'hotel'.*limit is 10"):
        correct(trainer, "hotel", *swapped, eval_dataset=real)
    assert torch.equal(tiny.logits(model, "hotel"), before) and bank.manifest == manifest
    assert len(versions_of(bank, "hotel")[0]) == 1
    assert correct(trainer, "hotel", *swapped, eval_dataset=real, max_damage=1).damage > 0.1


def test_earlier_corrections_are_rehearsed_after_a_reload_and_are_not_in_the_weights_file(trainer, bank, tmp_path):
    correct(trainer, "hotel", FIX)
    trainer.save_model(bank)
    assert b"input_ids" not in (bank / WEIGHTS).read_bytes()
    later = tiny.trainer(load_bank(bank)[0], tmp_path / "later")
    report = correct(later, "hotel", OTHER_FIX)
    assert (report.earlier_held, report.earlier, right(later.model, "hotel", [FIX, OTHER_FIX])) == (1, 1, 2)

    again = {**FIX, "completion": "bed"}
    assert correct(later, "hotel", again, max_damage=1).earlier == 1
    assert right(later.model, "hotel", [again, OTHER_FIX]) == 2
    later.model.rollback_task("hotel", 1)
    assert correct(later, "hotel", OTHER_FIX).earlier == 0


def test_what_is_right_already_makes_no_version(trainer, requests):
    report = correct(trainer, "hotel", requests["hotel"][5])
    assert (report.fixed, report.steps, report.rerouted) == (0, 0, 0)
    assert len(versions_of(require_bank(trainer.model), "hotel")[0]) == 1


@pytest.mark.parametrize("encoder", [..., None], ids=["by meaning", "by words"])
def test_a_request_can_be_given_to_another_task_or_to_none(encoder, bank, requests, tmp_path):
    model = load_bank(bank, router_encoder=encoder)[0]
    trainer, limit = tiny.trainer(model, tmp_path / "run"), {"threshold": 50.0}
    moved, foreign = "room bed night suite room bed", "cab ride driver fare cab ride"
    weights, others = tiny.logits(model, "taxi"), ["room room room", "cab cab cab"]
    assert routed(model, moved, foreign, *others, **limit) == ["hotel", "taxi", "hotel", "taxi"]

    assert correct(trainer, "taxi", {"prompt": moved}).rerouted == 1
    assert routed(model, moved, f" {moved.upper()}", *others) == ["taxi", "taxi", "hotel", "taxi"]
    assert routed(model, f"{moved} night") == ["hotel" if encoder is None else "taxi"]
    assert torch.equal(tiny.logits(model, "taxi"), weights)
    correct(trainer, "hotel", {"prompt": moved})
    assert routed(model, moved) == ["hotel"]
    model.rollback_task("hotel")
    assert routed(model, moved) == ["taxi"]
    model.rollback_task("taxi")
    assert routed(model, moved) == ["hotel"]

    assert correct(trainer, None, {"prompt": requests["taxi"][27]["prompt"]}).rerouted == 1
    assert routed(model, requests["taxi"][27]["prompt"], *others, **limit) == [None, "hotel", "taxi"]
    model.rollback_task("taxi")
    assert routed(model, requests["taxi"][27]["prompt"], **limit) == ["taxi"]


def test_a_short_answer_is_moved_only_within_its_own_conversation(trainer):
    def talk(opening):
        return [chats.user(opening), chats.reply("which?"), chats.user("yes")]

    assert routed(trainer.model, talk("room bed night"), talk("suite suite bed")) == ["hotel", "hotel"]
    correct(trainer, "taxi", {"messages": talk("room bed night")})
    assert routed(trainer.model, talk("room bed night"), talk("suite suite bed")) == ["taxi", "hotel"]


@pytest.mark.parametrize(
    ("task", "rows", "options", "message"),
    [
        ("hotle", [FIX], {}, "Unknown task 'hotle'"),
        (None, [FIX], {}, "row 0 has a reply, and no task"),
        ("hotel", [FIX, {**FIX, "completion": "bed"}], {}, "row 1 gives another reply to the request of .*row 0"),
        ("hotel", [FIX, {"prompt": "", "completion": "bed"}], {}, "row 1: 'prompt' is empty"),
        ("hotel", [FIX, {"prompt": "room", "completion": "bed " * 99}], {}, "row 1.*leaves no room"),
        ("hotel", [], {}, "is empty"),
        ("hotel", [FIX], {"max_damage": 5}, "from 0 to 1"),
    ],
)
def test_bad_corrections_are_refused_and_none_is_skipped(trainer, task, rows, options, message):
    manifest = require_bank(trainer.model).manifest
    with pytest.raises(ValueError, match=message):
        correct(trainer, task, *rows, **options)
    assert require_bank(trainer.model).manifest == manifest


@pytest.mark.parametrize(("tuner", "message"), [(MaskedAdapterConfig, "share their weights"), (None, "Cannot correct")])
def test_tasks_that_share_weights_cannot_learn_a_reply(tuner, message, tmp_path):
    config = OLoraConfig(task_type="CAUSAL_LM")
    model = tiny.fresh_model(tuner=tuner) if tuner else get_peft_model(tiny.base_model(), config)
    model.add_task("hotel")
    tiny.perturb(model)
    model.finish_task()
    with pytest.raises(ValueError, match=message):
        correct(tiny.trainer(model, tmp_path), "hotel", FIX)


@pytest.mark.parametrize("adapter_type", ["bottleneck", "lora"])
def test_a_call_is_corrected_and_the_words_before_it_are_not_taught(adapter_type, tmp_path):
    tokenizer = chats.tokenizer()
    base = chats.base_model(tokenizer)
    model = tiny.fresh_model(base, adapter_type=adapter_type, bottleneck_size=32, rank=16)
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=60, learning_rate=1e-2)
    trainer.train_task("rides", chats.logs(chats.ride("Ely"), chats.ride("Ely")))

    def reply_to(messages):
        return route_by_loss(model, tokenizer, [messages], max_new_tokens=80)[0].message

    usual, asked = chats.ride("Ely"), [*chats.ride("Ely")[:1], chats.reply("Seats?"), chats.user("three of us")]
    wanted = ("book_ride", {"to": "Ely", "seats": 3, "options": {"shared": False, "stops": ["Ash"]}})
    assert chats.called(reply_to(usual[:3])) == chats.called(usual[3])
    report = trainer.correct_task("rides", chats.logs([*asked, chats.calls(wanted)]), max_damage=1)
    assert (report.fixed, chats.called(reply_to(asked))) == (1, [wanted])
    assert reply_to(usual[:1])["content"] == "How many?"
    assert set(Toolset.of(require_bank(model), "rides").called) == {"book_ride"}


def test_a_correction_that_changes_the_schemas_replaces_an_earlier_one_of_its_request(tmp_path, monkeypatch):
    monkeypatch.setattr("peft_tcl.training.correction.task.rehearsal", lambda *_: [])
    monkeypatch.setattr("peft_tcl.training.correction.fitting.MAX_STEPS", 1)
    tokenizer = chats.tokenizer()
    model = tiny.fresh_model(chats.base_model(tokenizer))
    trainer = tiny.trainer(model, tmp_path, options={"processing_class": tokenizer}, max_steps=2)
    trainer.train_task("rides", chats.logs([chats.user("A cab"), chats.calls(("go", {"to": 1}))]))

    def earlier(request, **arguments):
        logs = chats.logs([chats.user(request), chats.calls(("go", arguments))])
        return trainer.correct_task("rides", logs, max_damage=1).earlier

    assert [earlier("Home", to=2), earlier("Work", to=3), earlier("Home", to=2, via=4)] == [0, 1, 1]
    kept = json.loads(corrections_of(require_bank(model), "rides"))
    assert ['"via": {' in tokenizer.decode(row["input_ids"]) for row in kept] == [True, True]


@pytest.mark.parametrize(("value", "held"), [("any", {"city": ["any"]}), ("New York", {})], ids=["plain", "rare"])
def test_a_value_that_nobody_said_is_allowed_and_a_rare_one_is_not_stored(value, held):
    def log(said, city):
        return [chats.user(f"a room in {said}"), chats.calls(("find", {"city": city}))]

    learned = survey(chats.logs(*(log(f"Town{n}", f"Town{n}") for n in range(20))), "", None, Notes())
    corrected = survey(chats.logs(log("NYC", value)), "", learned, Notes(), are_few=True)
    assert (learned.called, corrected.called) == ({"find": {"city": []}}, {"find": held})


def test_the_command_corrects_replies_and_routes_from_one_file(bank, cli, jsonl):
    moved, foreign = "room bed night suite room bed", "ride driver fare"
    rows = [{"task": "hotel", **FIX}, {"task": "taxi", "prompt": moved}, {"task": None, "prompt": foreign}]
    command, before = ["correct", bank, "--data", jsonl(rows)], (bank / WEIGHTS).read_bytes()
    assert cli(*command, "--dry-run")[1]["tasks"][0]["fixed"] == 1 and (bank / WEIGHTS).read_bytes() == before
    status, text, _ = cli(*command, as_json=False)
    assert status == 0 and "other answers changed" in text and "tasks rollback" in text
    model = load_bank(bank)[0]
    assert right(model, "hotel", [FIX]) == 1 and routed(model, moved, foreign, threshold=50) == ["taxi", None]
    versions = cli("tasks", "history", bank, "hotel")[1]["tasks"]["hotel"]["versions"]
    assert [(each["change"], each["scores"].get("fixed")) for each in versions] == [("train", None), ("correct", 1)]


def test_the_commands_that_it_prints_undo_it_where_a_task_changed_twice_or_was_never_named(bank, cli, jsonl):
    rows = [{"task": "hotel", **FIX}, *({"task": "none", "prompt": each} for each in ("bed bed night", "cab fare cab"))]
    before = (bank / WEIGHTS).read_bytes()
    text = cli("correct", bank, "--data", jsonl(rows), as_json=False)[1]
    undo = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  peft-tcl")]
    assert len(versions_of(require_bank(load_bank(bank)[0]), "hotel")[0]) == 3
    assert [(words[3], cli(*words)[0]) for words in undo] == [("hotel", 0), ("taxi", 0)]
    assert (bank / WEIGHTS).read_bytes() == before


def test_the_command_that_it_prints_undoes_it_for_a_task_whose_name_looks_like_a_flag(bank, cli, jsonl):
    assert cli("tasks", "rename", "--", bank, "taxi", "-x", as_json=False)[0] == 0
    before = (bank / WEIGHTS).read_bytes()
    text = cli("correct", bank, "--data", jsonl([{"task": "-x", "prompt": "room bed night"}]), as_json=False)[1]
    assert (bank / WEIGHTS).read_bytes() != before
    assert cli(*shlex.split(text.splitlines()[-1])[1:], as_json=False)[0] == 0
    assert (bank / WEIGHTS).read_bytes() == before


def test_the_command_refuses_a_reply_with_an_unsaid_identifier_unless_told_to_keep_it(bank, cli, jsonl):
    data = jsonl([{"task": "hotel", "prompt": "room night ticket", "completion": "suite 415-555-0134"}])
    status, _, log = cli("correct", bank, "--data", data)
    assert status == 1 and "line 1: its reply gives" in log and "--replace-identifiers false" in log
    assert cli("correct", bank, "--data", data, "--replace-identifiers", "false", "--max-damage", 1)[0] == 0


def test_the_command_warns_if_the_other_examples_are_the_training_data(bank, cli, jsonl, requests):
    data, real = jsonl([{"task": "hotel", **FIX}]), jsonl(requests["hotel"], "real.jsonl")
    assert "64 of its 64 evaluation examples" in cli("correct", bank, "--data", data, "--eval-data", real)[2]


def test_the_bank_keeps_its_encoder_after_a_correction_without_it(bank, cli, jsonl):
    data = jsonl([{"task": "taxi", "prompt": "room bed night"}])
    assert cli("correct", bank, "--data", data, "--router-encoder", "none")[1]["replaced"] == {"taxi": 1}
    assert json.loads((bank / "adapter_config.json").read_bytes())["router_encoder"] == DEFAULT_ENCODER


def test_more_corrections_than_one_step_takes_are_all_learned(trainer, monkeypatch):
    monkeypatch.setattr("peft_tcl.training.correction.fitting.IN_HAND", 1)
    rows = [FIX, OTHER_FIX, {"prompt": "suite rail cab", "completion": "suite"}]
    assert correct(trainer, "hotel", *rows, max_damage=1).fixed == right(trainer.model, "hotel", rows) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mistakes.csv", f"prompt,completion\n{FIX['prompt']},suite\n"),
        ("hotel.json", json.dumps([{"instruction": FIX["prompt"], "output": "suite"}])),
        ("chat.jsonl", json.dumps({"prompt": [chats.user(FIX["prompt"])], "completion": [chats.reply("suite")]})),
        ("log.jsonl", json.dumps({"messages": [chats.user(FIX["prompt"]), chats.reply("suite")]})),
        ("nlu.yml", f"nlu:\n- intent: suite\n  examples: |\n    - {FIX['prompt']}\n"),
    ],
)
def test_the_command_takes_the_layouts_of_train_and_finds_a_task_that_is_not_named(name, text, bank, cli, tmp_path):
    (tmp_path / name).write_text(text)
    words = ["--data", tmp_path / name, "--output-dir", tmp_path / "new"]
    status, result, log = cli("correct", bank, *words)
    assert status == 0, log
    assert [(each["task"], each["fixed"]) for each in result["tasks"]] == [("hotel", 1)]
    assert [right(load_bank(folder)[0], "hotel", [FIX]) for folder in (bank, tmp_path / "new")] == [0, 1]


def test_the_command_saves_nothing_if_one_task_is_refused(bank, cli, jsonl, requests):
    swapped = [{**row, "completion": "fare"} for row in requests["taxi"][::3]]
    data, real = (
        jsonl([{"task": "hotel", **FIX}, *swapped]),
        jsonl([*requests["hotel"], *requests["taxi"]], "real.jsonl"),
    )
    before = (bank / WEIGHTS).read_bytes()
    status, _, log = cli("correct", bank, "--data", data, "--eval-data", real)
    assert status == 1 and "other answers of 'taxi'" in log and "Nothing was saved" in log
    for rows, message in (([{"task": "hotle", **FIX}], "Unknown task 'hotle'"), ([{"prompt": "room"}], "neither")):
        status, _, log = cli("correct", bank, "--data", jsonl(rows))
        assert status == 1 and message in log
    assert (bank / WEIGHTS).read_bytes() == before


@pytest.mark.parametrize(("count", "rehearse"), [(32, True), (8, False)], ids=["large", "not rehearsed"])
def test_a_limit_holds_for_an_update_that_rehearses_nothing(count, rehearse, trainer, requests):
    before, args = tiny.logits(trainer.model, "hotel"), trainer.args
    args.max_damage, args.rehearse, args.num_train_epochs = 0.1, rehearse, 20
    swapped = Dataset.from_list([{**row, "completion": "suite"} for row in requests["hotel"][: 2 * count : 2]])
    real = Dataset.from_list(requests["hotel"]) if rehearse else None  # since all that it writes would reword one
    with pytest.raises(ValueError, match="This update would change"):
        trainer.train_task("hotel", swapped, real, update=True)
    assert torch.equal(tiny.logits(trainer.model, "hotel"), before)


def test_a_limit_that_cannot_be_measured_is_refused(trainer):
    trainer.args.max_damage = 0.1
    with pytest.raises(ValueError, match="damage to 'hotel' cannot be measured"):
        trainer.train_task("hotel", Dataset.from_list([{"input_ids": [3, 4, 5]}]), update=True)


@pytest.mark.parametrize("prompt", [FIX["prompt"], "room night night"], ids=["answered anew", "undone"])
def test_a_correction_that_an_update_has_replaced_does_not_come_back(prompt, trainer):
    correct(trainer, "hotel", FIX)
    trainer.args.rehearse, trainer.args.num_train_epochs = False, 40
    trainer.train_task("hotel", Dataset.from_list([{"prompt": prompt, "completion": "bed"}]), update=True)
    assert right(trainer.model, "hotel", [FIX]) == 0
    assert correct(trainer, "hotel", OTHER_FIX, max_damage=1).earlier == 0


@pytest.mark.parametrize("other", ["taxi", "none"])
def test_a_pin_does_not_take_a_like_request_that_the_file_gives_to_another_task(other, bank, cli, jsonl):
    stays, moves = "room bed night suite room bed", "room bed night suite room bed night"
    rows = [{"task": "hotel", "prompt": stays}, {"task": other, "prompt": moves}]
    assert cli("correct", bank, "--data", jsonl(rows))[0] == 0
    assert routed(load_bank(bank)[0], stays, moves, threshold=50) == ["hotel", None if other == "none" else other]


def test_the_command_refuses_one_request_for_two_tasks(bank, cli, jsonl):
    rows = [{"task": "taxi", "prompt": "room bed"}, {"task": "none", "prompt": "Room  bed"}]
    status, _, log = cli("correct", bank, "--data", jsonl(rows))
    assert status == 1 and "is given to 'taxi' and to no task" in log


def test_the_command_counts_rows_without_a_reply_and_names_the_other_examples_by_its_flag(bank, cli, jsonl, requests):
    real = jsonl([{"prompt": row["prompt"], "completion": row["completion"]} for row in requests["hotel"]], "ev.jsonl")
    data = jsonl([FIX, {"prompt": "bed bed", "completon": "suite"}])
    status, text, _ = cli("correct", bank, "--data", data, "--task", "hotel", "--eval-data", real, as_json=False)
    assert status == 0 and " of 64" in text and "1 row(s) do not end in a reply" in text
