"""How often the router picks the right task, and refuses what belongs to none.

python benchmarks/routing_quality.py CASE --output FILE ...

  requests       a bank that has learned CLINC150, beside a classifier that is trained on all domains at once
  tuning         a trained bank on validation data, under a grid of the router's constants
  conversations  SGD's dialogues and made-up chats, turn by turn
  services       the dialogues of `sgd15`, among stateful tasks
  dispatch       turns that need two domains, or a tool that no task knows

The last three run no language model, and so need no trained bank.
"""

import sys

from common import run_case

CASES = ("requests", "tuning", "conversations", "services", "dispatch")


def main(argv: list[str]) -> int:
    return run_case(__file__, __doc__, CASES, argv)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
