"""How much of a large model's traffic a bank takes over, how safely, and at what cost.

python benchmarks/takeover.py [CASE] --output FILE ...

  months      months of SGD's traffic through the server, beside one retrained LoRA (the default)
  guarantee   whether calibration keeps its promise, on the predictions of `peft-tcl evaluate`
  forwarding  the time that the server adds to a request on its way upstream
"""

import sys

from common import run_case

CASES = ("months", "guarantee", "forwarding")


def main(argv: list[str]) -> int:
    return run_case(__file__, __doc__, CASES, argv, default="months")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
