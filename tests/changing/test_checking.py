import re

import pytest
import tiny
import torch

from peft_tcl import load_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.evaluation.interference import Routes
from peft_tcl.generation.pseudo_queries import pseudo_queries
from peft_tcl.routing.router import Router

QUICK = ("--epochs", 20, "--learning-rate", 2e-2, "--bf16", "false")


def thief(requests):
    """A new task with requests of its own, and many like those of `hotel` that begin with one word."""
    taken = [row["prompt"] for row in requests["hotel"] if row["prompt"].startswith("suite")]
    prompts = [*taken * 4, *(row["prompt"] for row in tiny.rows("train"))]
    return [{"task": "spa", "prompt": prompt, "completion": "seat"} for prompt in prompts]


def test_a_task_writes_requests_like_its_own_and_ends_them(bank):
    model, tokenizer = load_bank(bank)
    state = torch.get_rng_state()
    written = pseudo_queries(Router(model, tokenizer), "taxi", [[]] * 60, seed=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert sum(bool(re.fullmatch("( ?(cab|ride|driver|fare))+", text)) for text in written) > 50
    assert len(set(written)) > 20 and sum(len(text.split()) == 3 for text in written) > 20
    assert written == pseudo_queries(Router(model, tokenizer), "taxi", [[]] * 60, seed=1)


@pytest.mark.parametrize("encoder", [[], ["--router-encoder", "none"]], ids=["by meaning", "by words"])
def test_a_new_task_that_takes_requests_is_found_with_and_without_data(encoder, bank, cli, jsonl, requests):
    def check(*words, **options):
        return cli("check", bank, *encoder, *words, **options)

    real = jsonl(
        [{key: row[key] for key in ("task", "prompt")} for rows in requests.values() for row in rows], "real.jsonl"
    )
    for words in ([], ["--data", real]):
        status, result, _ = check(*words)
        assert (status, [each["lost"] < 0.02 for each in result["tasks"].values()]) == (0, [True, True])

    status, _, log = cli("train", "--from", bank, "--data", jsonl(thief(requests), "spa.jsonl"), *QUICK, *encoder)
    assert (
        status == 0 and "'spa' takes" in log and "of the requests of 'hotel'" in log and "requests of 'taxi'" not in log
    )
    (status, estimate, _), (measured_status, measured, _) = check(), check("--data", real)
    assert (status, measured_status, measured["unchecked"]) == (1, 1, ["spa"])
    shares = [result["tasks"]["hotel"]["taken"]["spa"] for result in (estimate, measured)]
    assert shares[1] > 0.1 and shares[1] / 2 < shares[0] < shares[1] * 2
    assert bool(estimate["tasks"]["hotel"]["examples"]) == bool(encoder)  # which only written requests give
    assert estimate["tasks"]["taxi"]["lost"] < 0.02 and "suite" in measured["tasks"]["hotel"]["examples"]["spa"]
    assert check("--data", real, "--max-taken", "90%", "--max-lost", 0.9)[0] == 0
    assert "'spa' takes" in check("--tasks", "hotel", as_json=False)[1]


def test_a_new_task_of_its_own_gets_no_warning(bank, cli, jsonl):
    status, _, log = cli("train", "--from", bank, "--data", jsonl(tiny.rows("train")), *QUICK)
    assert status == 0 and "Checking whether" in log and " takes " not in log


def test_many_small_losses_add_up():
    routes = Routes(100, dict.fromkeys("abcdef", 0.02), {})
    assert routes.faults("x") == ["'x' loses 12.0% of its requests."] and routes.faults("x", max_lost=0.2) == []


def test_a_task_that_cannot_write_its_requests_is_named_and_never_passed_in_silence(bank, cli, jsonl):
    model = load_bank(bank)[0]
    model.add_task("made by hand")
    tiny.perturb(model)
    model.finish_task()
    model.save_pretrained(bank)
    assert "examples" not in require_bank(model).task_info("made by hand")
    assert cli("check", bank)[1]["unchecked"] == ["made by hand"]
    status, _, log = cli("check", bank, "--tasks", "made by hand")
    assert status == 1 and "no requests to check" in log
    status, _, log = cli("check", bank, "--data", jsonl([{"task": "hotle", "prompt": "room"}]))
    assert status == 1 and "Unknown task 'hotle'" in log
