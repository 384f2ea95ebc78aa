"""Choosing tokens as on an accelerator, guessing a reply's start, and serving in bfloat16."""

import gc
import json
import weakref
from types import SimpleNamespace

import chats
import pytest
import serving_speed
import torch
from clients import HISTORIES, RIDE, ask, message
from servers import serving

from peft_tcl import load_bank
from peft_tcl.bank.calibration import Calibration, store_calibrations
from peft_tcl.bank.saving import save_bank
from peft_tcl.bank.tasks import require_bank
from peft_tcl.evaluation.validity import calibrations, dtype_of, void_calibrations
from peft_tcl.kernels.products import has_fbgemm
from peft_tcl.serving import reload
from peft_tcl.serving.sampling import Sampler
from peft_tcl.serving.sequence import SequenceState
from peft_tcl.serving.speculation import EarlierReplies, Speculator

REQUESTS = [
    *({"messages": each} for each in HISTORIES),
    {"messages": RIDE[:1], "model": "rides", "tool_choice": "required", "max_tokens": 40},
    {"messages": RIDE[:3], "model": "rides", "tool_choice": "none", "max_tokens": 10},
    {"messages": RIDE[:3], "model": "rides", "response_format": {"type": "json_object"}, "max_tokens": 10},
]


def choose_on_device(monkeypatch):
    init = Sampler.__init__

    def on_device(sampler, sequence):
        init(sampler, sequence)
        sampler._chooses_on_device = True

    monkeypatch.setattr(Sampler, "__init__", on_device)


def test_choosing_along_a_whole_draft_changes_no_reply_and_no_confidence(lenient, monkeypatch):
    expected = [ask(lenient, **request) for request in REQUESTS]
    choose_on_device(monkeypatch)
    found = [ask(lenient, **request) for request in REQUESTS]
    assert list(map(message, found)) == list(map(message, expected))
    assert [each.confidence for each in found] == pytest.approx([each.confidence for each in expected], rel=1e-3)


def test_an_error_further_along_a_draft_only_cuts_it_short(lenient, monkeypatch):
    expected = message(ask(lenient, RIDE[:3]))
    allowed_along = SequenceState.allowed_along
    drafted = []

    def failing_ahead(sequence, guess, size):
        drafted.extend(guess)
        with monkeypatch.context() as patch:
            patch.setattr(SequenceState, "_follow", lambda *_: 1 / 0)
            return allowed_along(sequence, guess, size)

    choose_on_device(monkeypatch)
    monkeypatch.setattr(SequenceState, "allowed_along", failing_ahead)
    assert message(ask(lenient, RIDE[:3])) == expected and drafted


def test_a_reply_is_not_guessed_to_repeat_the_last_one_before_any_of_it_is_written():
    last = list(range(10, 30))
    plan = SimpleNamespace(prompt=SimpleNamespace(ids=[1, *last, 2]), format=None, owner=("task", ""))
    earlier = EarlierReplies()
    for written in ([5, 6], [7, 6], last):
        earlier.keep(plan, written)

    def guess(written):
        speculator = Speculator(plan, earlier)
        speculator.begin(written, pass_tokens=3)
        tokens = []
        while (token := speculator.following(tokens)) is not None:
            tokens.append(token)
        return tokens

    assert len(guess([])) <= 1
    assert guess(last[:6])[:8] == last[6:14]


def test_bfloat16_takes_the_dense_pass_and_has_calibrations_of_its_own(bank, server, tmp_path, monkeypatch):
    monkeypatch.setattr(reload, "check_packing", lambda _: 1 / 0)  # The general pass is neither used nor checked.
    with serving(bank, dtype="bfloat16") as (url, service):
        served = service.reloader.current
        assert served.decoder and dtype_of(served.router.model) == "bfloat16"
        assert message(ask(url, RIDE[:3])) == message(ask(server[0], RIDE[:3]))
    model, _ = load_bank(bank, dtype="bfloat16")
    store_calibrations(require_bank(model), {"rides": Calibration(0.5, 0.95, dtype=dtype_of(model))})
    save_bank(model, tmp_path)
    assert list(calibrations(load_bank(tmp_path, dtype=torch.bfloat16)[0])) == ["rides"]
    assert "made in bfloat16, and the model is in float32" in void_calibrations(load_bank(tmp_path)[0])["rides"]


@pytest.mark.slow
@pytest.mark.skipif(not has_fbgemm(), reason="needs an x86 CPU")
def test_the_benchmark_adds_bfloat16_where_it_is_native_and_keeps_no_model(bank, tmp_path, monkeypatch):
    models = []
    load = reload.Reloader._load

    def watched(reloader):
        served = load(reloader)
        models.append(weakref.ref(served.router.model.get_input_embeddings().weight))
        return served

    monkeypatch.setattr(reload.Reloader, "_load", watched)
    monkeypatch.setattr(serving_speed, "has_native_bf16", lambda on_cpu: True)
    tools = serving_speed.Toolset.of(serving_speed.open_bank(bank).bank, "rides").tools
    (tmp_path / "log.jsonl").write_text(json.dumps({"messages": chats.ride("Ely"), "tools": tools}))
    output = tmp_path / "result.json"
    serving_speed.main(f"one_pass exact --bank {bank} --logs {tmp_path / 'log.jsonl'} --output {output}".split())
    results = json.loads(output.read_text())["results"]
    assert list(results["one_pass"]) == ["default", "int8", "bfloat16"]
    assert results["exact"]["exact"] == {"default": 1, "int8": 1, "bfloat16": 1}
    gc.collect()
    assert len(models) == 6 and all(model() is None for model in models)
