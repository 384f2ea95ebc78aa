"""The time that routing takes, each figure as a ratio within one run.

python benchmarks/routing_speed.py CASE --output FILE ...

  sgd      default routing in a bank of SGD's domains, against the papers' pass for each task
  single   exact routing of one prompt against that loop, on random weights; also on a GPU
  scaling  default routing among 150 and 1,000 tasks, against 10
  growth   how routing, saving, loading and adding a task grow up to thousands of tasks
"""

import sys

from common import run_case

CASES = ("sgd", "single", "scaling", "growth")


def main(argv: list[str]) -> int:
    return run_case(__file__, __doc__, CASES, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
