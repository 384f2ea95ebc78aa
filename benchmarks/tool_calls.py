"""Tool calls of a bank that learns a corpus's services one after another, beside TRL LoRAs and the untrained base.

python examples/sgd_to_logs.py SGD LOGS
python benchmarks/tool_calls.py search peer joint --logs LOGS --work WORK
python benchmarks/tool_calls.py base --logs LOGS --work WORK --changes plain new_tool
python benchmarks/tool_calls.py ours --logs LOGS --work WORK --changes plain renamed strict new_argument new_tool
python benchmarks/tool_calls.py report --logs LOGS --work WORK --sgd SGD

For `--corpus taskmaster4` and `--corpus snips`, the logs come from the other converters in examples/.

  search  chooses the TRL peers' rate on the first service's validation dialogues, for every corpus in WORK
  peer    one TRL LoRA for each service, told the task
  joint   one TRL LoRA on all services at once, for the sum of the steps
  base    the base, untrained
  ours    our bank, which is given all the tools and no task; each --name is a row of its own
  report  scores the rows that exist

All sides have the same base, dialogues and steps. Finished training runs and predictions are kept in WORK, and are not
made again.
"""

import argparse
import sys
from pathlib import Path

from common import describe_run, parser_for
from parts.blocked_attention import use_blocked_attention
from parts.tool_calls.changes import CHANGES, PLAIN
from parts.tool_calls.ours import ours
from parts.tool_calls.peers import base, joint, peer, search
from parts.tool_calls.report import report
from parts.tool_calls.turns import CORPORA

STAGES = {stage.__name__: stage for stage in (search, peer, joint, base, ours, report)}


def build_parser() -> argparse.ArgumentParser:
    parser = parser_for(__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--corpus", choices=CORPORA, default="sgd")
    parser.add_argument("--logs", type=Path, required=True, help="the output of the corpus's converter")
    parser.add_argument("--work", type=Path, required=True, help="where models and predictions are kept")
    parser.add_argument("--sgd", type=Path, help="the corpus, whose annotations `report` needs")
    parser.add_argument("--output", type=Path, help="by default benchmarks/results/tool_calls_<corpus>.json")

    group = parser.add_argument_group("training")
    group.add_argument("--services", nargs="+", help="in order (default: by corpus)")
    group.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    group.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    group.add_argument("--seed", type=int, default=42)
    group.add_argument("--steps", type=int, default=40, help="for each service")
    group.add_argument("--batch-size", type=int, help="dialogues a step (default: 1, or 8 for Snips)")

    group = parser.add_argument_group("the peers")
    group.add_argument("--search-rates", nargs="+", type=float, default=[5e-4, 1e-3, 2e-4], help="the first wins a tie")
    group.add_argument("--search-dialogues", type=int, default=12, help="scored for each rate")
    group.add_argument("--peer-rate", type=float, help="in place of the one that `search` chose")

    group = parser.add_argument_group("our bank")
    group.add_argument("--name", default="ours", help="of this row")
    group.add_argument("--rate", type=float, help="in place of the one that the trainer finds")
    group.add_argument("--no-schemas", action="store_true", help="train and answer with no schemas in the prompt")

    group = parser.add_argument_group("predicting")
    group.add_argument("--split", choices=("validation", "test"), default="test")
    group.add_argument("--dialogues", type=int, help="scored for each service, at most (default: by corpus)")
    group.add_argument("--other-turns", type=int, help="with no gold call, for each service (default: by corpus)")
    group.add_argument("--changes", nargs="+", choices=CHANGES, default=[PLAIN], help="to SGD's tools, after training")
    group.add_argument("--changed-dialogues", type=int, help="for each service and change (default: --dialogues)")
    group.add_argument("--new-tool-dialogues", type=int, default=12, help="for each service that was never trained")
    group.add_argument("--max-new-tokens", type=int, default=160)
    group.add_argument("--other-new-tokens", type=int, default=8, help="enough to see whether a peer begins a call")
    group.add_argument("--generation-batch-size", type=int, default=16)
    return parser


def main(argv: list[str]) -> None:
    parser = build_parser()
    args = parser.parse_args(argv)
    if "report" in args.stages and args.corpus == "sgd" and args.sgd is None:
        parser.error("`report` reads the normal forms of values from the corpus. Pass its folder as --sgd.")
    if args.corpus != "sgd" and args.changes != [PLAIN]:
        parser.error("Changed tools are written for SGD alone. Leave out --changes.")
    if args.name in ("search", "peer", "joint", "base"):
        parser.error(f"--name {args.name} is taken by the peers. Choose another.")
    args.run = describe_run(__file__, argv)
    for name, default in CORPORA[args.corpus].items():
        if getattr(args, name) is None:
            setattr(args, name, default)
    if args.changed_dialogues is None:
        args.changed_dialogues = args.dialogues
    use_blocked_attention()
    for stage in args.stages:
        STAGES[stage](args)


if __name__ == "__main__":
    main(sys.argv[1:])
