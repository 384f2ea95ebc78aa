"""`torch.compile`, with backends that run each graph as it is. Tracing is what could lose a task; kernels could not."""

import pytest
import tiny
import torch

from peft_tcl import MaskedAdapterConfig, TWAConfig, route_by_loss, use_task

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def small_base():
    return tiny.base_model("llama", num_hidden_layers=1, use_cache=False)


def test_a_compiled_model_follows_the_task_and_the_bank_without_compiling_again():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    for tuner in (TWAConfig, MaskedAdapterConfig):
        model = tiny.bank_model(base=small_base(), tuner=tuner)
        compiled = torch.compile(model, backend=backend)
        for tasks in ("hotel", "taxi", ["train", "hotel", "taxi"]):
            torch.testing.assert_close(tiny.logits(compiled, tasks), tiny.logits(model, tasks))
        count = len(graphs)
        model.delete_task("hotel")
        model.add_task("bus")
        tiny.perturb(model)
        for tasks in ("taxi", "bus", ["bus", "taxi", "train"]):
            torch.testing.assert_close(tiny.logits(compiled, tasks), tiny.logits(model, tasks))
        assert len(graphs) == count > 0


@torch.no_grad()
@pytest.mark.parametrize("compiled_first", [True, False])
def test_code_compiled_for_a_bare_model_does_not_skip_the_adapters(compiled_first):
    bare, base = small_base().requires_grad_(False), small_base()
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):  # as in a new process
        model = None if compiled_first else tiny.bank_model(base=base)
        bare.compile(backend="eager")
        without = bare(input_ids=tiny.INPUT_IDS).logits
        model = model or tiny.bank_model(base=base)
        expected = tiny.logits(model, "taxi")
        assert not torch.allclose(expected, without)
        base.compile(backend="eager")
        with use_task(model, "taxi"):
            torch.testing.assert_close(base(input_ids=tiny.INPUT_IDS).logits, expected)


def test_the_trainer_compiles_and_learns_the_same_tasks(tmp_path):
    def trained(**options):
        model = tiny.fresh_model(small_base())
        trainer = tiny.trainer(model, tmp_path, max_steps=2, per_device_train_batch_size=16, **options)
        trainer.train_tasks({task: tiny.dataset(task) for task in ("hotel", "taxi")})
        return model

    plain, model = trained(), trained(torch_compile=True, torch_compile_backend="eager")
    for task in plain.task_names:
        torch.testing.assert_close(tiny.logits(model, task), tiny.logits(plain, task), rtol=1e-3, atol=1e-3)
    assert route_by_loss(model, tiny.tokenizer(), "cab fare", max_new_tokens=2)[0].task == "taxi"


def test_a_full_graph_is_refused():
    compiled = torch.compile(tiny.bank_model(base=small_base()), backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="fullgraph=False"):
        tiny.logits(compiled, "taxi")
