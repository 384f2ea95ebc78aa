"""Run the GPU tests and every GPU benchmark, in under ten minutes and with no network, and write one results file.

    python benchmarks/gpu.py --output benchmarks/results/gpu.json
    python benchmarks/gpu.py --rehearse --output rehearsal.json    # the parts that a CPU can run, at small sizes

A part that fails or runs out of time is recorded as that, and the others still run. The status is then 1.
"""

import json
import os
import shlex
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from common import describe_run, parser_for

ROOT = Path(__file__).parents[1]
TESTS = "tests/test_gpu.py tests/kernels/test_numerics.py tests/kernels/test_functional.py"
KERNEL = "benchmarks/kernel.py --output {output} --repeats 10"
SMALL = "--device cpu --dtype float32 --shapes 8x2000 --tokens 16"
ROUTING = "benchmarks/routing_speed.py single --output {output}"


class Part(NamedTuple):
    """Arguments for Python. The part is stopped after its `seconds`."""

    seconds: int
    arguments: str
    rehearsal: str | None


PARTS = {
    "tests": Part(150, *2 * [f"-m pytest -q -n 4 {TESTS} -k 'gpu or cuda'"]),
    "routing": Part(45, f"{ROUTING} --device cuda --repeats 20", f"{ROUTING} --layers 1 --repeats 1"),
    # `torch.compile` and the tuning of Cut Cross-Entropy take long to start, so they come last and by themselves.
    "kernel": Part(
        120,
        f"{KERNEL} --tokens 512 8192 --methods fused matmul eager F.linear_cross_entropy liger",
        f"{KERNEL} {SMALL} --methods fused matmul eager",
    ),
    "tilings": Part(110, "benchmarks/kernel.py tilings --output {output}", None),
    "compiled peers": Part(165, f"{KERNEL} --tokens 8192 --shapes 768x50257 --methods fused matmul compile cce", None),
}


def run_part(arguments: str, seconds: float) -> dict:
    """What it had written when it ended is kept, whatever the end."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
        output, start = Path(folder, "part.json"), time.perf_counter()
        command = [sys.executable, *(word.format(output=output) for word in shlex.split(arguments))]
        places = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        environment = os.environ | {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "PYTHONPATH": places}
        process = psutil.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            status = "failed" if process.wait(seconds) else "ok"
        except psutil.TimeoutExpired:
            status = "out of time"
            for each in (*process.children(recursive=True), process):  # or they would spoil the next part's times
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()
        log.seek(0)
        found = {"status": status, "seconds": round(time.perf_counter() - start), "command": f"python {arguments}"}
        if not output.exists() or status != "ok":
            found["last_lines"] = log.read().splitlines()[-(1 if status == "ok" else 40) :]
        with suppress(OSError, ValueError):
            record = json.loads(output.read_text())
            found["results"] = record.get("results") or record["cells"]
        return found


def main(argv: list[str]) -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--output", type=Path, required=True, help="the JSON file, rewritten after every part")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--rehearse", action="store_true", help="check this script without a GPU")
    args = parser.parse_args(argv)
    if not (args.rehearse or torch.cuda.is_available()):
        parser.error("no GPU was found. --rehearse checks this script without one.")
    record = {**describe_run(__file__, argv, "cpu" if args.rehearse else "cuda"), "parts": {}}
    args.output.parent.mkdir(parents=True, exist_ok=True)
    for name, part in ((name, PARTS[name]) for name in args.parts):
        if arguments := part.rehearsal if args.rehearse else part.arguments:
            found = record["parts"][name] = run_part(arguments, 600 if args.rehearse else part.seconds)
            args.output.write_text(json.dumps(record, indent=2) + "\n")
            print(f"{name}: {found['status']} after {found['seconds']} s", *found.get("last_lines", ()), sep="\n")
    return int(any(part["status"] != "ok" for part in record["parts"].values()))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
