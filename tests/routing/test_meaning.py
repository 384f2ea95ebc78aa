"""Prototypes: what they store, and that changing a bank stays exact. The default encoder is a tiny stand-in here."""

import json
import logging
import shutil
from itertools import product

import pytest
import tiny
import torch
from peft import PeftModel

from peft_tcl import TWAConfig, add_prototypes, calibrate_threshold, load_bank, route_by_loss, score_tasks
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.prototypes import TaskPrototypes
from peft_tcl.bank.tasks import require_bank
from peft_tcl.routing import clusters
from peft_tcl.routing.encoder import load_encoder

TOKENIZER = tiny.tokenizer()
PROMPTS = ["cab fare", "room", "ticket seat rail rail station", "bed night suite"]
OWNERS = ["taxi", "hotel", "train", "hotel"]


def requests(task):
    return [" ".join(words) for count in (1, 2, 3) for words in product(tiny.WORDS[task], repeat=count)]


def described(tasks=tuple(tiny.WORDS), encoder=None, **config):
    """A bank whose sketches are empty, so that only meaning can route."""
    model = tiny.bank_model(tasks, **config)
    add_prototypes(model, TOKENIZER, {task: requests(task) for task in tasks}, router_encoder=encoder)
    return model


def routes(model, prompts=PROMPTS, **options):
    return route_by_loss(model, TOKENIZER, prompts, **{"max_new_tokens": 0, "max_candidates": 1, **options})


def scores(model):
    return [out.scores for out in routes(model)]


def stored(model, task):
    return TaskPrototypes.of(require_bank(model).manifest, task)


def test_prototypes_route_without_the_model_and_survive_saving(tmp_path):
    model = described()
    assert [out.task for out in routes(model, exact=True)] != OWNERS
    outputs = routes(model)
    assert [(out.task, out.losses) for out in outputs] == [(task, {}) for task in OWNERS]
    model.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["router_encoder"] == DEFAULT_ENCODER
    assert routes(PeftModel.from_pretrained(tiny.base_model(), tmp_path)) == outputs


def test_exact_routing_ignores_prototypes():
    model = described()
    expected = score_tasks(model, TOKENIZER, PROMPTS).tolist()
    assert [list(out.scores.values()) for out in routes(model, exact=True)] == expected


def test_training_gives_prototypes_by_default_and_none_when_asked(tmp_path):
    assert TWAConfig().router_encoder == DEFAULT_ENCODER
    assert TWAConfig(router_encoder="none").router_encoder is TWAConfig(sketch_size=0).router_encoder is None
    for encoder in (DEFAULT_ENCODER, None):
        model = tiny.fresh_model(router_encoder=encoder)
        tiny.trainer(model, tmp_path / str(bool(encoder)), num_train_epochs=1).train_task("taxi", tiny.dataset("taxi"))
        found = stored(model, "taxi")
        assert (found.counts.sum() == 16) if encoder else (found is None)


def test_the_models_loss_settles_a_close_call():
    model = tiny.bank_model(["a", "b", "c", "far"])
    add_prototypes(model, TOKENIZER, {task: requests("taxi") for task in "abc"} | {"far": requests("hotel")})
    prompts = ["cab fare", "ride", "driver cab", "fare fare ride"]
    winners = ["abc"[index] for index in score_tasks(model, TOKENIZER, prompts)[:, :3].argmin(1)]
    outputs = routes(model, prompts, max_candidates=4)
    assert [(out.task, set(out.losses)) for out in outputs] == [(task, set("abc")) for task in winners]
    assert set(winners) != {"a"}


def test_deleting_importing_and_reordering_give_the_scores_of_a_bank_made_that_way(tmp_path):
    whole, two = described(), described(["hotel", "taxi"])
    expected, without = scores(whole), scores(two)
    assert expected[0]["taxi"] != without[0]["taxi"]
    assert scores(described(["train", "taxi", "hotel"])) == expected
    whole.save_pretrained(tmp_path)
    two.import_tasks(tmp_path, ["train"])
    assert scores(two) == expected
    whole.delete_task("train")
    assert scores(whole) == without


def test_a_tasks_prototypes_depend_on_neither_the_order_nor_the_repeats_of_its_requests():
    model, other = described(["taxi"]), tiny.bank_model(["taxi"])
    add_prototypes(other, TOKENIZER, {"taxi": [*reversed(requests("taxi")), *["cab"] * 50]})
    for name, tensor in vars(stored(model, "taxi")).items():
        assert tensor.equal(getattr(stored(other, "taxi"), name)), name


@pytest.mark.parametrize("count", [3, 4, 7, 20, 200])
def test_no_cluster_is_smaller_than_three_even_with_outliers(count):
    points = torch.randn(count, 12, generator=torch.Generator().manual_seed(count))
    points[0] += 50
    found, squares = clusters.clustered(points)
    assert found.counts.min() >= 3 and found.counts.sum() == count
    assert torch.cdist(found.centres, points).min() > 0.1
    torch.testing.assert_close(found.counts @ found.centres, points.sum(0), atol=1e-3, rtol=0)
    between = found.centres.T @ (found.centres * found.counts[:, None])
    torch.testing.assert_close(squares.float() + between, points.T @ points, atol=0.02, rtol=1e-4)


def test_a_saved_bank_holds_neither_a_request_nor_its_embedding(tmp_path):
    model, secret = tiny.bank_model(["taxi"]), "4417 1234 5678"
    add_prototypes(model, TOKENIZER, {"taxi": [*requests("taxi"), *[secret] * 5]})
    embedding = load_encoder(DEFAULT_ENCODER, torch.device("cpu")).embed([secret])
    assert torch.cosine_similarity(stored(model, "taxi").centres, embedding).max() < 0.95
    model.save_pretrained(tmp_path)
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ({"hotel": ["cab", "fare", "ride"], "taxi": ["cab", "cab", "fare"]}, "fewer than 3 different requests"),
        ({"boat": ["a", "b", "c"]}, "boat"),
        ({"taxi": "cab fare"}, "a list of strings"),
    ],
)
def test_bad_prompts_change_nothing(prompts, message):
    model = described()
    before = scores(model)
    with pytest.raises(ValueError, match=message):
        add_prototypes(model, TOKENIZER, prompts)
    assert scores(model) == before


def test_the_encoder_is_changed_for_all_tasks_or_for_none(tmp_path):
    model, other = described(), tiny.save_encoder(tmp_path / "other", seed=1)
    before = scores(model)
    with pytest.raises(ValueError, match="has other weights"):
        add_prototypes(model, TOKENIZER, {"taxi": requests("taxi")}, router_encoder=other)
    assert (scores(model), model.active_peft_config.router_encoder) == (before, DEFAULT_ENCODER)
    add_prototypes(model, TOKENIZER, {task: requests(task) for task in tiny.WORDS}, router_encoder=other)
    assert scores(model) == scores(described(encoder=other)) != before

    model.save_pretrained(tmp_path / "bank")
    with pytest.raises(ValueError, match="Give one bank the other's encoder"):
        described(["hotel"]).import_tasks(tmp_path / "bank", ["taxi"])


def test_a_missing_encoder_is_named_with_the_ways_on(tmp_path, base_dir):
    encoder, bank = tiny.save_encoder(tmp_path / "encoder", seed=2), tmp_path / "bank"
    model = described(encoder=encoder)
    model.save_pretrained(bank)
    config = json.loads((bank / "adapter_config.json").read_text())
    (bank / "adapter_config.json").write_text(json.dumps(config | {"router_encoder": str(tmp_path / "gone")}))
    with pytest.raises(OSError, match=r"gone' cannot be loaded.*--router-encoder.*`none`"):
        routes(load_bank(bank, base_dir)[0])
    moved = shutil.copytree(encoder, tmp_path / "moved")
    assert scores(load_bank(bank, base_dir, router_encoder=moved)[0]) == [
        pytest.approx(each, abs=1e-5) for each in scores(model)
    ]
    assert scores(load_bank(bank, base_dir, router_encoder=None)[0]) == [
        out.scores for out in routes(model, exact=True)
    ]
    with pytest.raises(ValueError, match="has other weights"):
        routes(load_bank(bank, base_dir, router_encoder=DEFAULT_ENCODER)[0])


def test_a_chosen_encoder_that_is_missing_stops_training_before_it_starts(tmp_path):
    model = tiny.fresh_model(router_encoder="no/encoder")
    trainer = tiny.trainer(model, tmp_path)
    with pytest.raises(OSError, match="'no/encoder' cannot be loaded"):
        trainer.train_task("taxi", tiny.dataset("taxi"))
    assert trainer.state.global_step == 0


def test_a_task_without_prototypes_is_found_by_its_words(tmp_path, caplog):
    model = tiny.fresh_model()
    tiny.trainer(model, tmp_path, num_train_epochs=1).train_tasks({task: tiny.dataset(task) for task in tiny.WORDS})
    add_prototypes(model, TOKENIZER, {task: requests(task) for task in ("hotel", "taxi")})
    with caplog.at_level(logging.WARNING):
        assert [out.task for out in routes(model)] == OWNERS
    assert "Only words tell ['train']" in caplog.text


def test_damaged_prototypes_are_reported():
    model = described()
    require_bank(model).record("taxi", {"prototypes": {"encoder": DEFAULT_ENCODER, "tensors": "AAAA"}})
    with pytest.raises(ValueError, match="prototypes of 'taxi' cannot be read"):
        routes(model)


def test_the_banks_own_threshold_follows_its_tasks():
    model = described()
    assert calibrate_threshold(model, TOKENIZER) == 0 > calibrate_threshold(model, TOKENIZER, keep=0.5)
    assert [out.task for out in routes(model, ["seat rail rail", "?!%"], threshold=0)] == ["train", None]
    model.delete_task("train")
    assert [out.task for out in routes(model, ["seat rail rail", "cab fare"], threshold=0)] == [None, "taxi"]


def test_only_a_bank_with_prototypes_has_a_threshold_of_its_own():
    with pytest.raises(ValueError, match="takes prototypes"):
        routes(tiny.bank_model(), fallback="base")
    with pytest.raises(ValueError, match="takes prototypes"):
        calibrate_threshold(described(), TOKENIZER, exact=True)
    with pytest.raises(ValueError, match="fallback must be"):
        routes(described(), fallback="taxi")


def test_autocast_changes_neither_prototypes_nor_scores():
    with torch.autocast("cpu"):
        model = described()
        inside = scores(model)
    assert inside == scores(model) == scores(described())


def test_one_request_in_several_spellings_counts_once():
    model = tiny.bank_model(["taxi"])
    add_prototypes(model, TOKENIZER, {"taxi": [*requests("taxi"), "cab  fare", " cab fare"]})
    assert stored(model, "taxi").counts.sum() == len(requests("taxi"))


def test_a_task_without_prototypes_passes_the_threshold_by_its_words(tmp_path):
    model = tiny.fresh_model()
    tiny.trainer(model, tmp_path, max_steps=1).train_tasks({task: tiny.dataset(task) for task in tiny.WORDS})
    add_prototypes(model, TOKENIZER, {"hotel": [row["prompt"] for row in tiny.rows("hotel")]})
    prompts = [row["prompt"] for row in tiny.rows("taxi")]
    assert [out.task for out in routes(model, prompts, threshold=0)].count("taxi") >= 12
