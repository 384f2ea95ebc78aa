"""The public function's checks and choice of backend, and what a call costs."""

import doctest
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from peft_tcl.kernels import IGNORE_INDEX, chunked, functional, linear_cross_entropy
from peft_tcl.kernels.reference import reference_loss
from peft_tcl.kernels.tiling import choose_tiling

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def make_inputs(tokens=3, vocab_size=10, width=4):
    torch.manual_seed(0)
    return {
        "hidden": torch.randn(tokens, width),
        "weight": torch.randn(vocab_size, width),
        "targets": torch.randint(vocab_size, (tokens,)),
    }


class Spy(TorchDispatchMode):
    """Pass every operation and its result to a callback."""

    def __init__(self, callback):
        super().__init__()
        self.callback = callback

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.callback(op, args, result)
        return result


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(3, 5)}, r"hidden must have shape \(3, 4\)"),
        ({"targets": torch.zeros(1, 3, dtype=torch.int64)}, r"hidden must have shape \(1, 3, 4\)"),
        ({"weight": torch.zeros(0, 4)}, "non-empty"),
        ({"bias": torch.zeros(1)}, r"bias must have shape \(10,\)"),
        ({"targets": torch.zeros(3)}, "targets must be int64"),
        ({"weight": torch.zeros(10, 4, dtype=torch.uint8)}, "weight must be floating point"),
        ({"weight": torch.zeros(10, 4, dtype=torch.bfloat16)}, "Cast hidden, or use autocast"),
        ({"weight": torch.zeros(10, 4, device="meta")}, "weight is on meta"),
        ({"weight": torch.zeros(10, 4, requires_grad=True)}, "weight requires a gradient"),
        ({"bias": torch.zeros(10, requires_grad=True)}, "bias requires a gradient"),
        ({"logit_scale": float("nan")}, "logit_scale must be finite"),
        ({"softcap": 0}, "softcap must be positive"),
        ({"backend": "cuda"}, "Unknown backend 'cuda'"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        linear_cross_entropy(**make_inputs() | change)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_trainable_head_can_be_scored_without_gradients(mode):
    inputs = make_inputs()
    inputs["weight"].requires_grad_()
    with mode():
        torch.testing.assert_close(linear_cross_entropy(**inputs), reference_loss(**inputs))


def test_fp64_keeps_its_precision_under_autocast():
    hidden, weight, targets = make_inputs().values()
    hidden, weight = hidden.double().requires_grad_(), weight.double()
    with torch.autocast("cpu"):
        losses = linear_cross_entropy(hidden, weight, targets)
    expected = torch.autograd.grad(reference_loss(hidden, weight, targets).sum(), hidden)
    assert losses.dtype == torch.float32
    torch.testing.assert_close(torch.autograd.grad(losses.sum(), hidden), expected, rtol=1e-12, atol=1e-12)


def test_docstring_example():
    assert doctest.testmod(functional) == (0, 1)


@needs_triton
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter takes CPU tensors")
def test_triton_refuses_cpu_tensors():
    with pytest.raises(RuntimeError, match="needs CUDA tensors"):
        linear_cross_entropy(**make_inputs(), backend="triton")


def test_missing_triton_gives_the_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    for name in ("triton_loss", "triton_kernels"):
        monkeypatch.delitem(sys.modules, f"peft_tcl.kernels.{name}", raising=False)
    with pytest.raises(RuntimeError, match="pip install triton"):
        linear_cross_entropy(**make_inputs(), backend="triton")


def test_the_cpu_path_does_not_import_triton():
    # The bare parent package keeps PEFT's own imports out of the question, and the process quick.
    script = f"""
import sys, types, torch
sys.modules["peft_tcl"] = types.ModuleType("peft_tcl")
sys.modules["peft_tcl"].__path__ = {list(sys.modules["peft_tcl"].__path__)!r}
from peft_tcl.kernels import linear_cross_entropy
linear_cross_entropy(torch.zeros(1, 2), torch.zeros(3, 2), torch.tensor([0]))
assert "triton" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def plain_products(monkeypatch):
    """Products by PyTorch's own operators on every processor, so that they can be watched."""
    monkeypatch.setattr(chunked, "_prefers_onednn", lambda hidden: False)


@pytest.mark.usefixtures("plain_products")
@pytest.mark.parametrize(("training", "products"), [(False, 1), (True, 2)])
def test_only_counted_tokens_cost_and_training_takes_two_products(training, products):
    inputs = make_inputs(100, 5000, 8)
    inputs["targets"][40:] = IGNORE_INDEX
    inputs["hidden"].requires_grad_()
    in_place = {torch.ops.aten.addmm_: lambda out, left, right, **_: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter, torch.set_grad_enabled(training):
        losses = linear_cross_entropy(**inputs)
        if training:
            losses.sum().backward()
    assert counter.get_total_flops() == products * 2 * 40 * 5000 * 8


@pytest.mark.parametrize(
    ("tokens", "vocab_size", "width"), [(3000, 5000, 4), (2, 20000, 128)], ids=["logits", "weight"]
)
def test_nothing_as_large_as_the_logits_or_the_weight_is_allocated(tokens, vocab_size, width):
    inputs = make_inputs(tokens, vocab_size, width)
    inputs["hidden"].requires_grad_()
    sizes = []
    with Spy(lambda op, args, out: torch.is_tensor(out) and not op.is_view and sizes.append(out.numel())):
        with torch.autocast("cpu"):
            losses = linear_cross_entropy(**inputs)
        losses.sum().backward()
    assert max(sizes) <= max(min(tokens, chunked.TOKEN_CHUNK), width) * chunked.VOCAB_CHUNK


@pytest.mark.usefixtures("plain_products")
def test_no_denormal_reaches_a_product():
    inputs = make_inputs(40, 500, 8)
    inputs["hidden"].mul_(20).requires_grad_()
    smallest = []
    with Spy(lambda op, args, out: op is torch.ops.aten.addmm_.default and smallest.append(args[1].min())):
        linear_cross_entropy(**inputs)
    assert min(smallest) * inputs["weight"].abs().min() > torch.finfo(torch.float32).tiny


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("width", "vocab_size"), [(768, 50257), (4096, 128256)])
@pytest.mark.parametrize("tokens", [1, 64, 32768])
def test_tiles_fill_a_card_and_keep_under_two_percent_of_the_logits(tokens, width, vocab_size, dtype):
    tiling = choose_tiling(tokens, width, dtype, dtype, shared_bytes=99 * 1024)
    vocab_blocks = -(-vocab_size // tiling.vocab)
    assert vocab_blocks >= 132  # an H100's multiprocessors
    assert 4 * (vocab_blocks + 2) < 0.02 * vocab_size * dtype.itemsize


@needs_gpu
@needs_triton
def test_cuda_default_never_waits_and_keeps_under_two_percent_of_the_logits():
    hidden, weight, targets = (tensor.cuda() for tensor in make_inputs(2048, 50257, 768).values())
    hidden, weight = hidden.half().requires_grad_(), weight.half()
    linear_cross_entropy(hidden, weight, targets).sum().backward()  # compiles
    linear_cross_entropy(hidden.detach(), weight, targets)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        linear_cross_entropy(hidden.detach(), weight, targets)
        scratch = torch.cuda.max_memory_allocated() - before
        linear_cross_entropy(hidden, weight, targets).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert scratch < 0.02 * 2048 * 50257 * 2


def needs_a_compiler(hidden, head, targets):
    raise RuntimeError("Failed to find C compiler")


def wrong_gradient(hidden, head, targets):
    return chunked.chunked_loss(2 * hidden - hidden.detach(), head, targets)


@pytest.mark.parametrize("kernel", [needs_a_compiler, wrong_gradient])
def test_a_kernel_that_fails_its_probe_is_set_aside_with_one_warning(kernel):
    with pytest.warns(UserWarning, match="PyTorch computes the loss") as caught, torch.inference_mode():
        assert not functional._works(kernel, torch.device("cpu"))
        assert not functional._works(kernel, torch.device("cpu"))
        assert functional._works(chunked.chunked_loss, torch.device("cpu"))
    assert len(caught) == 1
