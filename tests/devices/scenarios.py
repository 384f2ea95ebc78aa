"""The product on an accelerator that is watched. `test_devices.py` runs this file, in a process of its own."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import chats
import pytest
import tiny
import torch

if not torch.accelerator.is_available():
    from devices import strict_device as device
else:
    pytest.skip("a process has one accelerator, and this one has a real one", allow_module_level=True)

from accelerate.state import AcceleratorState
from fastapi.testclient import TestClient
from transformers import TrainerCallback

from peft_tcl import load_bank
from peft_tcl.bank.loading import new_bank
from peft_tcl.cli import main
from peft_tcl.kernels import linear_cross_entropy
from peft_tcl.methods import METHODS
from peft_tcl.serving import ServeSettings, local, reload
from peft_tcl.serving.app import create_app
from peft_tcl.serving.sequence import SequenceState
from peft_tcl.training.correction import task as task_module

TASKS = ("hotel", "taxi")


@pytest.fixture(autouse=True)
def needs_nothing_that_mps_lacks():
    for counter in (device.lacking, device.waits, device.operations):
        counter.clear()
    yield
    assert not device.lacking, set(device.lacking)


@pytest.fixture(scope="module")
def base_dir(tmp_path_factory):
    return tiny.save_base(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


def run(*argv):
    assert main([word for each in argv for word in str(each).split()]) == 0


def test_the_watch_sees_what_it_is_there_for():
    matrix = torch.eye(2, device=device.NAME)
    for call in (matrix.double, lambda: torch.linalg.eigh(matrix), matrix.nonzero, matrix.tolist, matrix.sum().item):
        call()
    assert {name for name, _ in device.lacking} == {"float64", "_linalg_eigh"}
    assert {name for name, _ in device.waits} >= {"nonzero", "_to_copy", "_local_scalar_dense"}
    device.uploads.clear()
    torch.ones(2).to(device.NAME, non_blocking=True)
    assert not device.uploads
    for call in (lambda: torch.ones(2).to(device.NAME), lambda: torch.tensor([1], device=device.NAME)):
        call()
    matrix[[1, 0]]
    assert len(device.uploads) >= 2 and device.uploads.total() >= 3
    with pytest.raises(RuntimeError, match="two devices"):
        matrix + torch.eye(2)
    device.lacking.clear()


def test_the_loss_that_never_waits_equals_the_one_that_picks_its_rows():
    hidden, weight, targets = torch.randn(5, 8), torch.randn(30, 8), torch.tensor([3, -100, 29, 0, -100])
    hidden[1], found = torch.nan, []
    for place in ("cpu", device.NAME):
        given = hidden.to(place, copy=True).requires_grad_()
        losses = linear_cross_entropy(given, weight.to(place), targets.to(place))
        found.append([losses.cpu(), torch.autograd.grad(losses.sum(), given)[0].cpu()])
    torch.testing.assert_close(*found)
    outside = torch.tensor([30, -100, -1, 0, 2], device=device.NAME)
    assert linear_cross_entropy(given, weight.to(place), outside).isnan().tolist() == [True, False, True, False, False]


class Waits(TrainerCallback):
    """Ours, from the start of a task's second step to the start of its third. The first step checks the head."""

    found = None

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            device.waits.clear()
        elif state.global_step == 2:
            self.found = [*(self.found or ()), *(each for each in device.waits if each[1].startswith("peft_tcl"))]


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("adaptercl", "finetune")])  # parts of others
def test_every_method_trains_and_no_step_waits_for_the_device(name, base_dir, tmp_path):
    method, waits = METHODS[name], Waits()
    model, tokenizer = new_bank(base_dir, method.make_config())
    steps = {"max_steps": 3, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "disable_tqdm": True}
    trainer = method.make_trainer(model, method.make_arguments(str(tmp_path), False, **steps), tokenizer)
    trainer.add_callback(waits)
    trainer.train_tasks({task: tiny.dataset(task) for task in TASKS})
    assert {weight.device.type for weight in model.parameters()} == {device.NAME}
    assert waits.found == [], set(waits.found)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A base model, and chat logs with tool calls."""
    folder, tokenizer = tmp_path_factory.mktemp("files"), chats.tokenizer()
    chats.base_model(tokenizer, num_hidden_layers=1).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "logs").mkdir()
    for task, make in {"taxi": chats.ride, "hotel": chats.stay}.items():
        lines = (json.dumps({"messages": make(city)}) + "\n" for city in chats.CITIES)
        (folder / "logs" / f"{task}.jsonl").write_text("".join(lines))
    return folder


def train(files, name, flags=""):
    data = f"--data {files / 'logs'} --model {files / 'base'} --output-dir {files / name}"
    run("train", data, "--method tcl-lora --max-steps 2 --save-steps 1 --bf16 false", flags)
    return files / name


@pytest.fixture(scope="module")
def bank(files):
    return train(files, "bank")


def test_the_device_learns_what_the_cpu_does(files, bank):
    device.operations.clear()
    on_cpu = load_bank(train(files, "on-cpu", "--device cpu"), device="cpu")[0]
    assert not device.operations
    model = load_bank(bank)[0]
    for task in TASKS:
        found = tiny.logits(model, task, tiny.INPUT_IDS.to(device.NAME)).cpu()
        assert torch.allclose(found, tiny.logits(on_cpu, task), atol=1e-2)
        assert not torch.allclose(found, tiny.logits(on_cpu, None), atol=1e-2)


COMMANDS = {
    "generate": "generate {bank} cab hotel --max-new-tokens 3",
    "exact routing": "generate {bank} cab hotel --max-new-tokens 2 --exact --num-beams 2 --dtype bfloat16",
    "evaluate": "evaluate {bank} --data {files}/logs --max-new-tokens 2 --max-examples 1",
    "chat": "chat {bank} --max-new-tokens 3",
    "prototypes": "prototypes {bank} --data {files}/logs --output-dir {out}",
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_command_takes_the_accelerator_unless_it_is_told_not_to(command, files, bank, tmp_path, monkeypatch):
    for flag in ("--device cpu", ""):
        AcceleratorState._reset_state(True)
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"I need a cab\ntwo\n")))
        device.operations.clear()
        run(command.format(bank=bank, files=files, out=tmp_path / str(len(flag))), flag)
        assert bool(device.operations) == (not flag)


@pytest.mark.parametrize("flag", ["", "--device cpu"])
def test_so_do_those_that_train(flag, base_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(task_module, "PAIRS", 16)
    data, fixes, bank = tmp_path / "data.jsonl", tmp_path / "fixes.jsonl", tmp_path / "bank"
    data.write_text("".join(json.dumps(row) + "\n" for task in TASKS for row in tiny.rows(task)))
    fixes.write_text(json.dumps({"task": "taxi", "prompt": "cab room", "completion": "fare"}))
    quick = f"--data {data} --model {base_dir} --max-steps 2"
    for command in (
        f"train {quick} --output-dir {bank}",
        f"check {bank} --max-taken 1",
        f"correct {bank} --data {fixes} --max-damage 1 --dry-run",
        f"benchmark {quick} --output-dir {tmp_path / 'runs'} --max-new-tokens 2",
        *[f"demo --model {base_dir} --max-steps 1"] * bool(flag),  # which is slow here, and runs nothing else
    ):
        device.operations.clear()
        run(command, flag)
        assert bool(device.operations) == (not flag), command
        assert flag or command.startswith("check") or any("backward" in name for name in device.operations), command
    (record,) = (tmp_path / "runs").rglob("run.json")
    assert (json.loads(record.read_text())["peak_memory_bytes"] > 0) == bool(flag)  # this device reports none


@pytest.mark.parametrize("place", [None, "cpu"])
def test_and_the_server(place, bank):
    with TestClient(
        create_app(ServeSettings(bank, device=place)), base_url="http://127.0.0.1", client=("127.0.0.1", 1)
    ) as client:
        device.operations.clear()
        request = {"model": "auto", "messages": [chats.user("I need a cab")], "max_tokens": 3}
        assert client.post("/v1/chat/completions", json=request).status_code == 200
    assert bool(device.operations) == (place is None)


@pytest.fixture
def passes(monkeypatch):
    """For each step of the engine: its wanted rows, its waits, and the waits before each reply's masks."""
    seen = []
    step = local.LocalEngine._step
    forward = local.forward
    allowed_along = SequenceState.allowed_along

    def launched(router, feeds, decoder):
        seen[-1].wanted = [feed.wanted for feed in feeds]
        return forward(router, feeds, decoder)

    def masked(sequence, guess, size):
        seen[-1].masks.append((bool(seen[-1].wanted), device.waits.total()))
        return allowed_along(sequence, guess, size)

    def watched(engine, served, runs):
        for record in (device.waits, device.uploads, device.fetched):
            record.clear()
        seen.append(SimpleNamespace(wanted=[], masks=[]))
        step(engine, served, runs)
        seen[-1].waits = [*device.waits.elements(), *device.uploads.elements()]
        seen[-1].bytes = sum(device.fetched)

    monkeypatch.setattr(local, "forward", launched)
    monkeypatch.setattr(SequenceState, "allowed_along", masked)
    monkeypatch.setattr(local.LocalEngine, "_step", watched)
    return seen


def replies(bank, place, **options):
    """Of both tasks and the base, at the same time. A schema forces some tokens, so the passes check drafts."""
    schema = {
        "type": "object",
        "properties": {"passengers": {"enum": ["one adult", "two"]}},
        "required": ["passengers"],
    }
    form = {"type": "json_schema", "json_schema": {"name": "trip", "schema": schema}}
    request = {"messages": [chats.user("I need a cab")], "max_tokens": 24, "response_format": form, **options}
    app = create_app(ServeSettings(bank, device=place))
    with TestClient(app, base_url="http://127.0.0.1", client=("127.0.0.1", 1)) as client, ThreadPoolExecutor() as pool:

        def ask(model):
            return client.post("/v1/chat/completions", json=request | {"model": model}).raise_for_status().json()

        return [answer["choices"][0]["message"] for answer in pool.map(ask, [*TASKS, "base"])]


@pytest.mark.parametrize("is_dense", [True, False], ids=["dense", "general"])
def test_a_pass_waits_once_after_its_masks_are_made_and_fetches_no_logits(is_dense, bank, passes, monkeypatch):
    if not is_dense:
        monkeypatch.setattr(reload, "dense_decoder", lambda _: None)
    expected = replies(bank, "cpu")
    passes.clear()
    assert replies(bank, None) == expected
    answering = [each for each in passes if any(each.wanted)]
    assert max(len(each.wanted) for each in answering) > 1 and max(max(each.wanted) for each in answering) > 1
    for each in answering:
        assert len(each.waits) == 1, each.waits
        assert each.masks == [(True, 0)] * sum(map(bool, each.wanted))
        assert 0 < each.bytes <= 68 * sum(each.wanted)  # a token, and the 8 likeliest with their chances


def test_sampled_replies_fetch_their_logits_in_one_wait_too(bank, passes):
    expected = replies(bank, "cpu", temperature=1, seed=0)
    passes.clear()
    assert replies(bank, None, temperature=1, seed=0) == expected
    assert {len(each.waits) for each in passes if any(each.wanted)} == {1}


def test_a_base_that_is_to_be_sharded_is_never_on_the_device_whole(bank, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    assert load_bank(bank)[0].device.type == "cpu" and not device.operations
