import math

import chats
import pytest
import tiny
import torch
from routing.test_meaning import PROMPTS, TOKENIZER, described, requests, routes

from peft_tcl import add_prototypes, encode_prompts, use_task
from peft_tcl.chat.offers import Offer
from peft_tcl.evaluation.coverage import Outcome, confusions, coverage
from peft_tcl.generation.generator import Generator
from peft_tcl.routing.router import Router


def test_tasks_that_cannot_be_told_apart_share_the_chance():
    model = tiny.bank_model(["a", "b", "hotel"])
    add_prototypes(model, TOKENIZER, {"a": requests("taxi"), "b": requests("taxi"), "hotel": requests("hotel")})
    torn, clear = routes(model, ["cab fare", "room bed"])
    assert torn.confidence == pytest.approx(0.5, abs=0.02) and clear.confidence > 0.8


@pytest.mark.parametrize("beams", [1, 2])
def test_a_replys_likelihood_is_the_chance_of_its_tokens(beams):
    model = described()
    responses = Generator(Router(model, TOKENIZER)).respond(PROMPTS, ["taxi"] * 4, max_new_tokens=3, num_beams=beams)
    for prompt, response in zip(PROMPTS, responses, strict=True):
        inputs = encode_prompts(model, TOKENIZER, [prompt])
        with use_task(model, "taxi"), torch.no_grad():
            ids = model.generate(**inputs, max_new_tokens=3, num_beams=beams, pad_token_id=0)
            start = inputs["input_ids"].shape[1]
            chances = model(input_ids=ids).logits[0, start - 1 : -1].softmax(1).gather(1, ids[0, start:, None])
        assert response.likelihood == pytest.approx(math.prod(chances.flatten().tolist()), rel=1e-3)


def test_an_unsure_reply_lowers_the_confidence_and_a_learned_one_does_not(tmp_path):
    guessed = routes(described(), max_new_tokens=4)
    assert max(out.confidence for out in guessed) < 0.3 < min(out.confidence for out in routes(described()))
    model = tiny.fresh_model(bottleneck_size=32)
    tiny.trainer(model, tmp_path, num_train_epochs=60).train_task("taxi", tiny.dataset("taxi"))
    [learned] = routes(model, ["cab fare"], max_new_tokens=4)
    assert learned.text == "taxi" and learned.confidence > 2 * max(out.confidence for out in guessed)


def test_coverage_and_confusions_on_a_worked_example():
    outcomes = [
        Outcome("a", "taxi", "taxi", 0.9, True),
        Outcome("b", "taxi", "taxi", 0.9, False),
        Outcome("c", "taxi", "hotel", 0.5, False),
        Outcome("d", "hotel", None, 0.0, False),
        Outcome("e", "taxi", "hotel", 0.4, False),
    ]
    assert [tuple(row.values()) for row in coverage(outcomes)] == [
        (100, 0, 20),
        (80, 0.4, 25),
        (60, 0.5, pytest.approx(100 / 3)),
    ]
    assert [tuple(row.values()) for row in confusions(outcomes)] == [
        ("taxi", "hotel", 2, ["c", "e"]),
        ("hotel", None, 1, ["d"]),
    ]


def likelihood_of(text, doubted, said="Hi"):
    """Of a reply of which the model was sure, but for an even chance at each token of the `doubted` text."""
    tokenizer = chats.tokenizer("qwen2_5")
    router = Router(tiny.bank_model(["a"], chats.base_model(tokenizer)), tokenizer)
    schema = {"type": "object", "properties": {"body": {"type": "string"}}}
    offer = Offer.unlearned([{"type": "function", "function": {"name": "send", "parameters": schema}}])
    before, _, after = text.partition(doubted)
    parts = [(tokenizer.encode(part), chance) for part, chance in ((before, 1.0), (doubted, 0.5), (after, 1.0))]
    steps = [(token, {token: chance}) for ids, chance in parts for token in ids]
    (prompt,) = router.encode([[chats.user(said)]])
    return Generator(router).format_of("a", offer).read(prompt, [token for token, _ in steps], False, steps).likelihood


def sending(body):
    return f'<tool_call>\n{{"name": "send", "arguments": {{"body": "{body}"}}}}\n</tool_call>'


def test_words_claim_no_more_than_the_chance_of_that_wording():
    assert likelihood_of("Would you like me to book it?", "book it") < 0.3


def test_a_calls_confidence_counts_its_values_and_not_its_free_wording():
    prose = "Your cab will be there at five"
    assert likelihood_of(sending("Ely"), "Ely") <= 0.5 and likelihood_of(sending(prose), "send") <= 0.5
    assert likelihood_of(sending(prose), prose) == likelihood_of(f"One moment.\n{sending('Ely')}", "One moment") == 1
    assert likelihood_of(sending(prose), prose, said=f"Tell her: {prose}") < 0.01
