"""Time the Triton kernel under several tilings, as ratios to the bare matrix product. `kernels/tiling.py` has the best.

python benchmarks/kernel.py tilings --output tilings.json
"""

import argparse
import multiprocessing
from functools import partial
from itertools import product
from unittest.mock import patch

from common import write_results
from parts.kernel.methods import TOLERANCES, expected_output, fused, make_problem, matmul, shape
from triton.testing import do_bench

from peft_tcl.kernels import triton_loss
from peft_tcl.kernels.tiling import Tiling

TILINGS = [
    Tiling(*sizes, tma)
    for tma in (False, True)
    for sizes in (
        *((128, 128, 64, 4, 3), (128, 128, 64, 8, 3), (128, 128, 32, 4, 4), (128, 128, 32, 4, 5), (64, 256, 32, 4, 4)),
        *((128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (64, 128, 64, 4, 3), (64, 128, 64, 4, 4)),
    )
]
SETTINGS = argparse.Namespace(seed=0, device="cuda", dtype="bfloat16")
timed = partial(do_bench, warmup=10, rep=40, return_mode="median")


def under(tiling):
    return patch.object(triton_loss, "_tiling", lambda *_, **__: tiling)


def compile_all(cells, tiling):
    for ((width, vocab_size), mode), limit in product(cells, (0, triton_loss.RESCALED_VALUES)):
        with under(tiling), patch.object(triton_loss, "RESCALED_VALUES", limit):
            fused(make_problem(128, width, vocab_size, mode, SETTINGS))["default"]()


def ratios(problem):
    """The tilings that give the right output, fastest first."""
    (rows, truth), step = expected_output(problem), fused(problem)["default"]
    bare, found = min(map(timed, matmul(problem).values())), {}
    for tiling in TILINGS:
        with under(tiling):
            if (step()[rows] - truth).norm() / truth.norm() < TOLERANCES[SETTINGS.dtype]:
                found["x".join(str(int(each)) for each in tiling)] = round(timed(step) / bare, 3)
    return dict(sorted(found.items(), key=lambda item: item[1]))


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", type=shape, nargs="+", default=[(768, 50257), (4096, 128256)])
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 8192])
    parser.set_defaults(device="cuda")


def run(args: argparse.Namespace) -> None:
    cells = list(product(args.shapes, ("score", "train")))
    with multiprocessing.get_context("spawn").Pool(10) as pool:  # which fills Triton's cache
        pool.map(partial(compile_all, cells), TILINGS, 1)
    results = {
        f"{mode} {tokens}x{width}x{vocab_size}": ratios(make_problem(tokens, width, vocab_size, mode, SETTINGS))
        for ((width, vocab_size), mode), tokens in product(cells, args.tokens)
    }
    write_results(args.output, args.run, results)
