"""Time the Triton kernel under several tilings, as ratios to the bare matrix product. `kernels/tiling.py` has the best.

python benchmarks/tune_kernel.py --output tilings.json
"""

import argparse
import multiprocessing
from functools import partial
from itertools import product
from pathlib import Path
from unittest.mock import patch

import torch
from kernel import expected_output, fused, make_problem, matmul, shape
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


def step_under(tiling, problem):
    with patch.object(triton_loss, "_tiling", lambda *_, **__: tiling):
        return fused(problem)["default"]()


def compile_all(cells, tiling):
    for (width, vocab_size), mode in cells:
        step_under(tiling, make_problem(128, width, vocab_size, mode, SETTINGS))


def main():
    import json

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--shapes", type=shape, nargs="+", default=[(768, 50257), (4096, 128256)])
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 8192])
    parser.add_argument("--compile-only", action="store_true")
    args = parser.parse_args()
    cells = list(product(args.shapes, ("score", "train")))
    if args.compile_only:
        with multiprocessing.get_context("spawn").Pool(10) as pool:
            return pool.map(partial(compile_all, cells), TILINGS, 1)
    timed, results = partial(do_bench, warmup=10, rep=50, return_mode="median"), {}
    for ((width, vocab_size), mode), tokens in product(cells, args.tokens):
        problem = make_problem(tokens, width, vocab_size, mode, SETTINGS)
        rows, truth = expected_output(problem)
        bare, ratios = min(map(timed, matmul(problem).values())), {}
        for tiling in TILINGS:
            error = float((step_under(tiling, problem)[rows] - truth).norm() / truth.norm())
            with patch.object(triton_loss, "_tiling", lambda *_, chosen=tiling, **__: chosen):
                ratios["x".join(str(int(each)) for each in tiling)] = (
                    round(timed(fused(problem)["default"]) / bare, 3) if error < 2e-2 else 99
                )
        results[name := f"{mode} {tokens}x{width}x{vocab_size}"] = dict(
            sorted(ratios.items(), key=lambda item: item[1])
        )
        print(name, f"{bare:.3f} ms", *list(results[name].items())[:9], flush=True)
        if mode == "train" and tokens > 512:
            for values in (2**26, 2**27, 2**28, 2**29):
                with patch.object(triton_loss, "CHUNK_VALUES", values):
                    print(values, round(timed(fused(problem)["default"]) / bare, 3))
            with torch.profiler.profile() as prof:
                fused(problem)["default"]()
                torch.cuda.synchronize()
            print(
                [
                    (e.key[:40], e.count, round(e.self_device_time_total))
                    for e in prof.key_averages()
                    if e.self_device_time_total > 15
                ]
            )
    args.output.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
