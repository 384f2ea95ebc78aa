"""The time and memory of the fused loss, on random weights.

python benchmarks/kernel.py [CASE] --output FILE ...

  peers    beside PyTorch, Liger, Cut Cross-Entropy and a bare matrix product (the default)
  tilings  the Triton kernel under several tilings, on a GPU
"""

import sys

from common import run_case

CASES = ("peers", "tilings")


def main(argv: list[str]) -> int:
    return run_case(__file__, __doc__, CASES, argv, default="peers")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
