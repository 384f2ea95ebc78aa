"""Every backend against the plain expression in fp64.

The interpreter's cases exist only where TRITON_INTERPRET=1; `test_interpreter.py` starts such a process.
"""

import importlib.util
import math
import os
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch

from peft_tcl.kernels import IGNORE_INDEX, chunked, functional, linear_cross_entropy
from peft_tcl.kernels.reference import reference_loss
from peft_tcl.kernels.tiling import Tiling

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


class Backend(NamedTuple):
    name: str
    device: str
    emulated: bool = False  # whether the CPU is treated as lacking 16-bit products
    onednn: bool = False  # whether it is treated as AMD's
    shifted: bool = False  # whether Triton finds the gradient of a few tokens as it does that of many

    def __call__(self, *args, **options):
        return linear_cross_entropy(*args, **options, backend=self.name)


needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
if os.environ.get("TRITON_INTERPRET") == "1":
    BACKENDS = [
        pytest.param(Backend("triton", "cpu"), id="interpreter", marks=needs_triton),
        pytest.param(Backend("triton", "cpu", shifted=True), id="interpreter-shifted", marks=needs_triton),
    ]
else:
    BACKENDS = [
        pytest.param(Backend("torch", "cpu"), id="torch-cpu"),
        pytest.param(Backend("torch", "cpu", emulated=True), id="torch-cpu-widened"),
        pytest.param(Backend("torch", "cpu", onednn=True), id="torch-cpu-onednn", marks=needs_onednn),
        pytest.param(Backend("torch", "cuda"), id="torch-gpu", marks=needs_gpu),
        pytest.param(Backend("triton", "cuda"), id="triton-gpu", marks=[needs_gpu, needs_triton]),
        pytest.param(Backend("triton", "cuda", shifted=True), id="triton-gpu-shifted", marks=[needs_gpu, needs_triton]),
    ]


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    monkeypatch.setattr(chunked, "_is_emulated", lambda hidden: request.param.emulated)
    monkeypatch.setattr(chunked, "_prefers_onednn", lambda x: request.param.onednn and x.dtype == torch.float32)
    if request.param.shifted:
        monkeypatch.setattr("peft_tcl.kernels.triton_loss.RESCALED_VALUES", 0)
    torch.manual_seed(0)
    with torch.device(request.param.device):
        yield request.param


def make_inputs(tokens, vocab_size, width, dtype=torch.float32):
    """Logits with a spread of about 3, and targets that include the first and last ids."""
    hidden = torch.randn(tokens, width).to(dtype)
    weight = (torch.randn(vocab_size, width) * 3 / math.sqrt(width)).to(dtype)
    targets = torch.randint(vocab_size, (tokens,))
    targets[:1], targets[-1:] = 0, vocab_size - 1
    return hidden, weight, targets


def run(function, hidden, weight, targets, upstream, autocast=None, **options):
    hidden = hidden.detach().requires_grad_()
    with torch.autocast(hidden.device.type, autocast, enabled=autocast is not None):
        losses = function(hidden, weight, targets, **options)
    return losses.detach(), torch.autograd.grad(losses, hidden, upstream.to(losses.dtype))[0]


def check(backend, hidden, weight, targets, autocast=None, **options):
    """Require values and gradients as close to fp64 as eager PyTorch's are, within a factor of two and rounding."""
    upstream = torch.randn(targets.shape)  # differs by token, so a gradient that is right only in sum fails
    wide_options = {name: value.double() if torch.is_tensor(value) else value for name, value in options.items()}
    exact = run(reference_loss, hidden.double(), weight.double(), targets, upstream, **wide_options)
    eager = run(reference_loss, hidden, weight, targets, upstream, autocast, **options)
    fused = run(backend, hidden, weight, targets, upstream, autocast, **options)
    for name, ours, theirs, truth in zip(("loss", "gradient"), fused, eager, exact, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        rounding = max(torch.finfo(ours.dtype).eps / 2, 4 * torch.finfo(torch.float32).eps) * truth.abs().max()
        assert (ours - truth).abs().max() <= 2 * (theirs - truth).abs().max() + rounding, name
    return fused


@each_dtype
@pytest.mark.parametrize("shape", [(3, 5, 1), (7, 129, 64), (67, 150, 75)], ids=str)
def test_ragged_sizes(backend, shape, dtype):
    hidden, weight, targets = make_inputs(*shape, dtype)
    targets[5:60] = IGNORE_INDEX
    check(backend, hidden, weight, targets)


def test_gpt2_vocabulary_with_an_all_ignored_row(backend, monkeypatch):
    if backend[:2] == ("triton", "cpu"):  # The interpreter's time goes by the number of programs.
        monkeypatch.setattr("peft_tcl.kernels.triton_loss._tiling", lambda *_, **__: Tiling(16, 4096, 16, 4, 1))
    hidden, weight, targets = make_inputs(15, 50257, 8, torch.bfloat16)
    targets = targets.view(3, 5)
    targets[1] = IGNORE_INDEX
    losses, grads = check(backend, hidden.view(3, 5, 8), weight, targets)
    assert not losses[1].any() and not grads[1].any()


def test_more_tiles_than_are_rescaled_at_a_time(backend):
    check(backend, *make_inputs(6, 17 * 128 + 5, 8, torch.bfloat16))


def test_the_check_at_first_use_reaches_the_gradient_of_many_tokens(backend):
    if backend.name != "triton":
        pytest.skip("only the kernel is checked")
    from peft_tcl.kernels import triton_loss

    with patch.object(triton_loss, "_launch_tiles", wraps=triton_loss._launch_tiles) as launches:
        assert functional._works.__wrapped__(triton_loss.shifted_loss, torch.device(backend.device))
    assert launches.call_count == 2


def test_a_wide_model(backend):
    hidden, weight, targets = make_inputs(65, 260, 2050, torch.bfloat16)
    targets[8:-4] = IGNORE_INDEX
    check(backend, hidden, weight, targets)


@pytest.mark.parametrize(
    ("with_bias", "logit_scale", "softcap", "dtype"),
    [
        (True, 1.0, None, torch.float32),
        (False, 0.3, None, torch.float32),
        (False, 1.0, 30.0, torch.float32),
        *((True, 1.7, 2.5, dtype) for dtype in DTYPES),
    ],
    ids=str,
)
def test_bias_scale_and_cap(backend, with_bias, logit_scale, softcap, dtype):
    bias = torch.randn(150).to(dtype) if with_bias else None
    check(backend, *make_inputs(6, 150, 20, dtype), bias=bias, logit_scale=logit_scale, softcap=softcap)


def test_several_chunks_on_both_axes(backend, monkeypatch):
    if backend.name == "torch":
        monkeypatch.setattr(chunked, "TOKEN_CHUNK", 40)
        monkeypatch.setattr(chunked, "VOCAB_CHUNK", 64)
    else:
        monkeypatch.setattr("peft_tcl.kernels.triton_loss.CHUNK_VALUES", 1)
    hidden, weight, targets = make_inputs(75, 129, 16)  # the last chunk holds only the last token's target
    targets[1:5] = torch.tensor([63, 64, 127, IGNORE_INDEX])
    if backend.name == "triton":  # The interpreter is slow, and here ignored tokens still fill the chunks.
        targets[8:-8] = IGNORE_INDEX
    check(backend, hidden, weight, targets, bias=torch.randn(129), softcap=5.0)


def test_many_tokens_with_long_ignored_runs(backend):
    hidden, weight, targets = make_inputs(580, 70, 16)  # ten token blocks: a whole band of programs and a part
    targets[60:200] = IGNORE_INDEX
    targets[torch.arange(580) % 32 != 1] = IGNORE_INDEX
    check(backend, hidden, weight, targets)


def test_strided_inputs(backend):
    hidden, weight, targets = make_inputs(22, 140, 48)
    transposed = weight.T.contiguous().T
    check(backend, hidden[::2, ::2], transposed[:, ::2], targets[::2], bias=torch.randn(280)[::2])
    check(backend, hidden.view(2, 11, 48)[:, :-1], weight, targets.view(2, 11)[:, 1:])


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["rows", "columns"])
def test_offsets_past_32_bits(backend, strides):
    try:
        storage = torch.empty(2**31 + 16, dtype=torch.float16)  # on a CPU, only the touched pages become real
    except RuntimeError:
        pytest.skip("cannot reserve 4 GiB")
    hidden, weight, targets = make_inputs(3, 3, 3, torch.float16)
    far_hidden = storage.as_strided((3, 3), strides, 0).copy_(hidden)
    far_weight = storage.as_strided((3, 3), strides, 8).copy_(weight)
    torch.testing.assert_close(backend(far_hidden, far_weight, targets), backend(hidden, weight, targets))


@pytest.mark.parametrize(
    ("hidden_dtype", "weight_dtype", "autocast"),
    [
        (torch.float32, torch.float32, torch.bfloat16),
        (torch.float32, torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float32, torch.float16),
        (torch.bfloat16, torch.float16, torch.bfloat16),
    ],
    ids=str,
)
def test_autocast_computes_in_its_dtype(backend, hidden_dtype, weight_dtype, autocast):
    hidden, weight, targets = make_inputs(6, 100, 32)
    hidden, weight = hidden.to(hidden_dtype), weight.to(weight_dtype)
    losses, _ = check(backend, hidden, weight, targets, autocast)
    torch.testing.assert_close(losses, backend(hidden.to(autocast), weight.to(autocast), targets))


def test_huge_and_banned_logits(backend):
    hidden, weight, targets = make_inputs(8, 1100, 16)
    bias = torch.zeros(1100)
    bias[:1030] = -math.inf  # whole chunks and tiles
    hidden, targets, upstream = hidden * 100, targets.clamp(min=1030), torch.ones(8)
    exact = run(reference_loss, hidden.double(), weight.double(), targets, upstream, bias=bias.double())
    # Logits near 1,000 are rounded by about 1e-4 in fp32, and a probability carries that as its relative error.
    fused = run(backend, hidden, weight, targets, upstream, bias=bias)
    torch.testing.assert_close(fused, exact, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_confident_tokens_keep_their_small_loss_and_gradient(backend, dtype):
    weight = torch.eye(16, dtype=dtype)
    losses, grads = run(backend, 25 * weight[:4], weight, torch.arange(4), torch.ones(4))
    rival = math.exp(-25)
    torch.testing.assert_close(losses, torch.full((4,), 15 * rival), rtol=1e-5, atol=0)
    torch.testing.assert_close(grads, rival * (1 - 16 * weight[:4]), rtol=max(torch.finfo(dtype).eps, 1e-5), atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_rivals_far_above_and_below_the_target_in_one_batch(backend, dtype):
    weight, gaps = torch.eye(16, dtype=dtype), torch.tensor([-200.0, -56, -44, 0, 44, 56, 200])
    hidden, targets = (gaps[:, None] * weight[:7] + torch.randn(7, 16)).to(dtype), torch.arange(7)
    exact = run(reference_loss, hidden.double(), weight.double(), targets, torch.ones(7))
    losses, grads = run(backend, hidden, weight, targets, torch.ones(7))
    rtol = max(2 * torch.finfo(dtype).eps, 1e-4)
    torch.testing.assert_close((losses, grads), exact, rtol=rtol, atol=1e-15, check_dtype=False)


def test_fp16_loss_scaling_rescues_tiny_gradients(backend):
    weight = torch.eye(16, dtype=torch.float16)
    _, grads = run(backend, 20 * weight[:1], weight, torch.arange(1), torch.full((1,), 2.0**20))
    expected = 2**20 * math.exp(-20) * (1 - 16 * weight[:1])
    torch.testing.assert_close(grads, expected, rtol=2e-3, atol=0)


def test_a_vocabulary_of_one_has_no_loss(backend):
    losses, grads = run(backend, *make_inputs(3, 1, 4), torch.ones(3))
    assert not losses.any() and not grads.any()


@pytest.mark.parametrize("shape", [(0,), (2, 0), (2, 3), ()], ids=str)
def test_no_counted_tokens(backend, shape):
    targets = torch.full(shape, IGNORE_INDEX)
    losses, grads = run(backend, torch.randn(*shape, 8), torch.randn(20, 8), targets, torch.ones(shape))
    assert torch.equal(losses, torch.zeros(shape))
    assert torch.equal(grads, torch.zeros(*shape, 8))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy, in the interpreter
def test_nan_shows_only_in_its_own_counted_token(backend):
    hidden, weight, targets = make_inputs(3, 100, 8)
    hidden[:2], targets[0] = math.nan, IGNORE_INDEX
    losses, grads = run(backend, hidden, weight, targets, torch.tensor([math.nan, 1, 1]))
    assert losses[0] == 0 and not grads[0].any()
    assert losses[1].isnan() and grads[1].isnan().all()
    assert losses[2].isfinite() and grads[2].isfinite().all()
    weight[50] = math.nan  # a rival, not the target
    assert backend(hidden, weight, targets)[2].isnan()


@pytest.mark.parametrize("target", [-1, 20, 2**32])
def test_a_target_outside_the_vocabulary_is_never_scored(backend, target):
    hidden, weight, targets = make_inputs(2, 20, 8)
    targets[0] = target
    if backend.name == "torch":
        with pytest.raises(ValueError, match=f"Target {target} is outside the vocabulary of 20"):
            backend(hidden, weight, targets)
    else:
        assert backend(hidden, weight, targets).isnan().tolist() == [True, False]


def test_backward_can_be_repeated_after_the_losses_change_in_place(backend):
    hidden, weight, targets = make_inputs(4, 30, 8)
    _, expected = run(reference_loss, hidden, weight, targets, torch.full((4,), 2.0))
    total = backend(hidden.requires_grad_(), weight, targets).mul_(2).sum()
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(total, hidden, retain_graph=True)[0], expected)


def test_second_order_raises(backend):
    hidden, weight, targets = make_inputs(4, 30, 8)
    total = backend(hidden.requires_grad_(), weight, targets).sum()
    with pytest.raises(RuntimeError, match="no second-order gradient"):
        torch.autograd.grad(total, hidden, create_graph=True)
