"""Send a server many requests while things go wrong around it, and check every answer.

python benchmarks/soak.py [CASE] --output FILE ...

  reloads   its bank changes or is damaged, and clients drop streams or send bad bodies (the default)
  upstream  its upstream is slow, fails and drops streams
"""

import sys

from common import run_case

CASES = ("reloads", "upstream")


def main(argv: list[str]) -> int:
    return run_case(__file__, __doc__, CASES, argv, default="reloads")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
