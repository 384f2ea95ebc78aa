import math
import zlib
from collections import Counter

import pytest
import tiny
import torch
from peft import PeftModel
from transformers import GenerationConfig

from peft_tcl import calibrate_threshold, encode_prompts, route_by_loss, score_tasks, use_task
from peft_tcl.bank.tasks import require_bank
from peft_tcl.routing import ngrams
from peft_tcl.routing.shortlist import combine, shortlist

TOKENIZER = tiny.tokenizer()
PROMPTS = ["cab fare", "room", "ticket seat rail rail station", "bed night suite"]
OWNERS = ["taxi", "hotel", "train", "hotel"]


def count(model, task, prompts):
    ngrams.add_to_sketch(require_bank(model), task, TOKENIZER, [[TOKENIZER.encode(prompt)] for prompt in prompts])


def sketched(tasks=tuple(tiny.WORDS), **config):
    model = tiny.bank_model(**config)
    for task in tasks:
        count(model, task, [row["prompt"] for row in tiny.rows(task)])
    return model


def routes(model, prompts=PROMPTS, **options):
    return route_by_loss(model, TOKENIZER, prompts, max_new_tokens=0, **options)


def rows_run(model):
    rows = []
    model.get_input_embeddings().register_forward_hook(lambda *call: rows.append(len(call[2])))
    return rows


def test_exact_routing_is_the_least_loss_whatever_the_sketches_say():
    model = sketched()
    losses, outputs = score_tasks(model, TOKENIZER, PROMPTS), routes(model, exact=True)
    assert [out.task for out in outputs] != OWNERS
    for out, row in zip(outputs, losses, strict=True):
        assert out.scores == out.losses == dict(zip(model.task_names, row.tolist(), strict=True))
        assert (out.task, out.text) == (model.task_names[row.argmin()], "")
        assert out.margin == pytest.approx(row.sort().values.diff()[0].item())
    assert routes(tiny.bank_model(sketch_size=0)) == outputs


def test_clear_prompts_are_routed_without_the_model(tmp_path):
    model = sketched()
    model.save_pretrained(tmp_path)
    rows = rows_run(model)
    outputs = routes(model, shortlist_margin=2)
    assert ([out.task for out in outputs], rows) == (OWNERS, [])
    for out in outputs:
        best, second = sorted(out.scores.values())[:2]
        assert (list(out.scores), out.losses, out.margin) == (model.task_names, {}, pytest.approx(second - best))
    assert routes(PeftModel.from_pretrained(tiny.base_model(), tmp_path), shortlist_margin=2) == outputs


def test_a_close_call_is_decided_by_the_model_among_at_most_max_candidates():
    names = [f"task{index}" for index in range(6)]
    model = tiny.bank_model(names)
    for name in names:
        count(model, name, ["cab fare room", "cab fare bed", "cab fare rail"])
    expected = dict(zip(names, score_tasks(model, TOKENIZER, ["cab fare"])[0].tolist(), strict=True))
    rows = rows_run(model)
    [out] = routes(model, ["cab fare"], max_candidates=4)
    assert rows == [4]
    assert out.losses == pytest.approx({name: expected[name] for name in out.losses})
    assert out.task == min(out.losses, key=out.losses.get) == min(out.scores, key=out.scores.get)


def test_a_task_without_a_sketch_is_always_a_candidate_besides():
    model = sketched(["hotel", "taxi"])
    outputs = routes(model, ["cab fare", "room bed", "cab", "suite"], max_candidates=1)
    assert [set(out.losses) for out in outputs] == [{"taxi", "train"}, {"hotel", "train"}] * 2
    assert all(out.task == min(out.losses, key=out.losses.get) for out in outputs)


def test_shortlist_and_combination_on_a_worked_example():
    nan = math.nan
    costs = torch.tensor([[1.0, 3.0, 9.0], [5.0, 0.0, 9.0], [2.0, 1.0, 0.0]])
    assert shortlist(costs, 2.5, 2).int().tolist() == [[1, 1, 0], [0, 0, 0], [0, 1, 1]]
    losses = torch.tensor([[8.0, 2.0, nan], [nan, nan, nan], [nan, 9.0, 7.0]])
    assert combine(costs, losses, torch.full((3,), 0.1), 0.5).tolist() == [[1, 0, 9], [5, 0, 9], [2, 2, 0]]


def test_a_small_task_is_forgiven_the_loss_of_the_tokens_that_it_never_saw():
    unseen = torch.tensor([0.05, 0.35, torch.nan, 0.35])  # large, small, without a sketch, and small but not run
    costs = torch.tensor([[-1.0, -0.75, torch.nan, 2.0], [-0.75, -1.0, torch.nan, 2.0]])
    losses = torch.tensor([[4.0, 6.0, 7.0, torch.nan]] * 2)
    expected = torch.tensor([[-1.0, -0.75 + 2 - 3, -1.0 + 3, 2.0], [-0.75 - 2 + 3, -1.0, -1.0 + 1, 2.0]])
    torch.testing.assert_close(combine(costs, losses, unseen), expected)


def test_sketch_costs_follow_the_documented_formula(monkeypatch):
    monkeypatch.setattr(ngrams, "CELLS_AT_A_TIME", 6)
    model, half = sketched(["hotel", "train"], sketch_size=1 << 20), 1 << 19

    def features(prompt):
        words = prompt.split()
        return words, list(zip([None, *words], words, strict=False))

    prompts = {task: [row["prompt"] for row in tiny.rows(task)] for task in tiny.WORDS}
    prompts["taxi"] += ["cab room"] * 3
    count(model, "taxi", prompts["taxi"])
    queries, expected = ["cab room seat", "hotel"], torch.zeros(2, 3)
    for kind, weight in enumerate([1, 0.5]):
        totals, counts = [], []
        for own in prompts.values():
            different = [each for each in set(own) if not any(other.startswith(f"{each} ") for other in own)]
            having = Counter(item for prompt in different for item in set(features(prompt)[kind]))
            items = [item for prompt in own for item in features(prompt)[kind]]
            totals.append(len(items))
            counts.append(Counter(item for item in items if having[item] >= 3))
        for row, query in enumerate(queries):
            for item in features(query)[kind]:
                mean = sum(own[item] / total for own, total in zip(counts, totals, strict=True)) / 3
                background = 0.7 * mean + 0.3 / half
                for task, own in enumerate(counts):
                    mass = max(own[item] - 0.75, 0) + (0.75 * len(own) + totals[task] - own.total()) * background
                    expected[row, task] -= weight * math.log(mass / totals[task] / background)
    costs = ngrams.NgramSketches.of(require_bank(model)).costs(
        TOKENIZER, [TOKENIZER.encode(query) for query in queries]
    )
    torch.testing.assert_close(costs, expected)


def test_the_hashing_of_saved_sketches_does_not_change():
    prime, cab, fare = 2**31 - 1, zlib.crc32(b"cab"), zlib.crc32(b"fare")
    pairs = [(previous * 1103515245 + current) % prime % 500 + 500 for previous, current in [(1, cab), (cab, fare)]]
    index, _ = ngrams.counters(TOKENIZER, [TOKENIZER.encode("cab fare")], 1000)
    assert index.tolist() == [[cab % prime % 500, fare % prime % 500], pairs]


def test_sketches_follow_their_tasks_when_one_is_deleted():
    model = sketched()
    assert routes(model)[0].task == "taxi"
    model.delete_task("hotel")
    assert [out.task for out in routes(model, ["seat rail", "cab fare"])] == ["train", "taxi"]
    model.delete_task("taxi")
    assert [(out.task, out.margin) for out in routes(model, ["cab"])] == [("train", math.inf)]


def test_a_calibrated_threshold_turns_away_what_matches_no_task():
    model = sketched()
    validation = [row["prompt"] for task in tiny.WORDS for row in tiny.rows(task)]
    threshold = calibrate_threshold(model, TOKENIZER, validation, keep=1)
    assert all(out.task for out in routes(model, validation, threshold=threshold))
    assert calibrate_threshold(model, TOKENIZER, validation, keep=0.5) < threshold

    alien, known = route_by_loss(model, TOKENIZER, ["quiz?", "cab fare"], threshold=threshold, max_new_tokens=3)
    assert (alien.task, alien.text, len(alien.scores)) == (None, "", 3)
    assert known == route_by_loss(model, TOKENIZER, ["cab fare"], max_new_tokens=3)[0]
    with pytest.raises(ValueError, match="keep is a share"):
        calibrate_threshold(model, TOKENIZER, validation, keep=95)


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": 6},
        {"max_new_tokens": 6, "repetition_penalty": 3.0},
        {"max_new_tokens": 6, "num_beams": 3, "num_return_sequences": 2},
        {"generation_config": GenerationConfig(max_new_tokens=4, num_beams=2, return_dict_in_generate=True)},
    ],
)
def test_a_mixed_batch_is_one_generate_call_and_equals_each_row_alone(options, monkeypatch):
    model, calls = sketched(), []
    expected = []
    for prompt, task in zip(PROMPTS, OWNERS, strict=True):
        ids = torch.tensor([[0, *TOKENIZER.encode(prompt)]])
        with use_task(model, task):
            output = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
        sequences = getattr(output, "sequences", output)[:, ids.shape[1] :]
        expected.append(TOKENIZER.batch_decode(sequences, skip_special_tokens=True))

    base, generate = model.get_base_model(), model.get_base_model().generate
    monkeypatch.setattr(base, "generate", lambda **inputs: calls.append(1) or generate(**inputs))
    outputs = route_by_loss(model, TOKENIZER, PROMPTS, **options)
    assert ([out.texts for out in outputs], calls) == (expected, [1])
    assert all(out.text == out.texts[0] != "" for out in outputs)
    assert route_by_loss(model, TOKENIZER, PROMPTS, batch_size=3, **options) == outputs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_candidates": 0}, "at least 1"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 96}, "Lower max_new_tokens"),
        ({"max_new_tokens": 0, "treshold": 1}, "takes .'treshold'."),
        ({"max_length": 20}, "Pass max_new_tokens"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        route_by_loss(sketched(), TOKENIZER, PROMPTS, **options)


def test_a_threshold_is_refused_where_it_would_shut_out_a_task_without_a_sketch():
    model = sketched(["hotel", "taxi"])
    with pytest.raises(ValueError, match="without a sketch"):
        routes(model, threshold=0)
    assert all(out.task for out in routes(model, threshold=99, exact=True))


def test_encode_prompts_gives_generate_the_trained_format(tmp_path):
    model = tiny.fresh_model()
    tiny.trainer(model, tmp_path, max_steps=1).train_task("taxi", tiny.dataset("taxi"))
    batch = encode_prompts(model, TOKENIZER, ["cab", "cab fare"])
    assert TOKENIZER.batch_decode(batch["input_ids"]) == ["<|end|><|end|>cab =>", "<|end|>cab fare =>"]
    assert batch["attention_mask"].tolist() == [[0, 1, 1, 1], [1, 1, 1, 1]]
