"""Compile the kernels for real cards with no GPU, from the arguments that the launch code really passes."""

import functools
import os
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from peft_tcl.kernels.head import Head

triton = pytest.importorskip("triton")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter cannot compile"),
]

# The most shared memory that one block may use, by compute capability.
SHARED_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class Case(NamedTuple):
    tokens: int
    width: int
    vocab_size: int
    dtype: torch.dtype
    weight_dtype: torch.dtype
    capped: bool = False  # with a bias, a scale and a cap
    backward: bool = False


# One case for each tiling, and for each way to a gradient.
CASES = {
    "short": Case(20, 768, 50257, torch.float16, torch.float16),
    "backward": Case(4096, 768, 50257, torch.bfloat16, torch.bfloat16, backward=True),
    "rescaled": Case(512, 768, 50257, torch.bfloat16, torch.bfloat16, backward=True),
    "wide": Case(4096, 4096, 128256, torch.bfloat16, torch.bfloat16),
    "unaligned": Case(4096, 2050, 1000, torch.bfloat16, torch.bfloat16),
    "autocast": Case(4096, 768, 50257, torch.bfloat16, torch.float32),
    "fp32": Case(100, 75, 1000, torch.float32, torch.float32, capped=True),
}


@pytest.fixture
def compile_for(monkeypatch):
    """Return a function that runs the backend on meta tensors and returns one kernel's launches, compiled."""
    from triton.backends.compiler import GPUTarget

    from peft_tcl.kernels import triton_loss

    def compile_for(capability, case, name):
        tokens, width, vocab_size, dtype, weight_dtype, capped, backward = case
        compiled = []

        def compile_only(kernel, *args, grid, warmup, **kwargs):
            if kernel is getattr(triton_loss, name):
                compiled.append(type(kernel).run(kernel, *args, grid=grid, warmup=True, **kwargs))

        card = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: None,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", card)
        monkeypatch.setattr(triton_loss, "_shared_bytes", lambda device: SHARED_BYTES[capability])
        monkeypatch.setattr(triton_loss, "_is_hopper", lambda device: capability == 90)
        for kernel in (triton_loss.tile_kernel, triton_loss.token_kernel, triton_loss.backward_kernel):
            monkeypatch.setitem(vars(kernel), "run", functools.partial(compile_only, kernel))
        with torch.device("meta"):
            hidden, targets = torch.empty(tokens, width, dtype=dtype), torch.empty(tokens, dtype=torch.int64)
            weight = torch.empty(vocab_size, width, dtype=weight_dtype)
            head = Head(weight, torch.empty(vocab_size), 0.5, 30.0) if capped else Head(weight, None, 1.0, None)
            losses = triton_loss.triton_loss(hidden.requires_grad_(backward), head, targets)
            if backward:
                losses.sum().backward()
        return compiled

    return compile_for


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_tiles_fit_the_card(compile_for, capability, case):
    tile = compile_for(capability, case, "tile_kernel")[0]
    assert 0 < tile.metadata.shared <= SHARED_BYTES[capability]
    # 16-bit products use the card's tensor cores. fp32 ones must not, since that means tf32.
    assert ({80: "mma.sync", 90: "wgmma"}[capability] in tile.asm["ptx"]) == (case.dtype != torch.float32)
    takes_tma = capability == 90 and case in (CASES["backward"], CASES["rescaled"], CASES["wide"])
    assert ("cp.async.bulk.tensor" in tile.asm["ptx"]) == takes_tma


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(
    ("case", "name", "launches"),
    [
        (CASES["fp32"], "token_kernel", 1),
        (CASES["backward"], "token_kernel", 2),
        (CASES["backward"], "backward_kernel", 1),
        (CASES["rescaled"], "token_kernel", 1),
    ],
)
def test_the_kernels_for_single_tokens_compile(compile_for, capability, case, name, launches):
    assert [bool(each.asm["cubin"]) for each in compile_for(capability, case, name)] == [True] * launches


def test_only_many_tokens_may_have_their_tiles_built_again(compile_for):
    assert [len(compile_for(90, CASES[name], "tile_kernel")) for name in ("rescaled", "backward")] == [1, 2]


def test_blocks_shrink_for_a_card_with_less_shared_memory(compile_for):
    (tile,) = compile_for(89, CASES["autocast"]._replace(tokens=20), "tile_kernel")
    assert tile.metadata.shared <= SHARED_BYTES[89]


def test_fp32_drops_to_tf32_when_torch_allows_it(compile_for):
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert "tf32" in compile_for(90, Case(1, 16, 16, torch.float32, torch.float32), "tile_kernel")[0].asm["ptx"]
    finally:
        matmul.fp32_precision = before
