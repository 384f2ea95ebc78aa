"""How well `--discover-tasks` sorts logs that have no labels, and what a bank loses by it.

python examples/sgd_to_logs.py SGD TRAFFIC --mixed
python benchmarks/discovery.py grouping months scale calls --traffic TRAFFIC --work WORK
python benchmarks/discovery.py intents --clinc CLINC150 --work WORK
python benchmarks/discovery.py others --logs FILE ... --work WORK

  grouping  SGD's dialogues that change domain, as one file: the share of turns that are grouped with their own domain
  months    the same in three parts with new domains in each, learned with --from and --update
  scale     CPU time and peak memory of `peft-tcl data --discover-tasks`, on copies of those dialogues
  calls     exact calls of a bank on discovered tasks, and of one on the true services
  intents   routed intents on CLINC150, without its domains and with them
  others    the tasks that are found in any logs

Each stage writes benchmarks/results/discovery_<stage>.json. Finished banks and predictions are kept in WORK.
"""

import sys
from pathlib import Path

from common import describe_run, parser_for, write_results
from parts.discovery.learning import calls, intents
from parts.discovery.sorting import grouping, months, others, scale

RESULTS = Path(__file__).parent / "results"
STAGES = {stage.__name__: stage for stage in (grouping, months, scale, calls, intents, others)}


def main(argv: list[str]) -> None:
    parser = parser_for(__doc__)
    parser.add_argument("stages", nargs="+", choices=STAGES)
    parser.add_argument("--traffic", type=Path, help="the output of examples/sgd_to_logs.py --mixed")
    parser.add_argument("--clinc", type=Path, help="the folder with data_full.json and domains.json")
    parser.add_argument("--logs", type=Path, nargs="+", default=[], help="for `others`")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    parser.add_argument("--split", choices=("train", "validation", "test"), default="test")
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--sizes", type=int, nargs="+", default=[10_000, 100_000], help="for `scale`")
    parser.add_argument("--small-model", default="EleutherAI/pythia-31m", help="for `months` and `intents`")
    group = parser.add_argument_group("intents")
    group.add_argument("--per-intent", type=int, default=20, help="training requests, of 100")
    group.add_argument("--tests-per-intent", type=int, default=10, help="of 30")
    group.add_argument("--epochs", type=int, default=3)
    group = parser.add_argument_group("calls")
    group.add_argument("--model", default="ibm-granite/granite-4.0-350m")
    group.add_argument("--dtype", choices=("bfloat16", "float32"), default="float32")
    group.add_argument("--services", nargs="+", default=["Buses_2", "Events_2"])
    group.add_argument("--steps", type=int, default=14, help="for each task, and as many training dialogues")
    group.add_argument("--dialogues", type=int, default=14, help="whose calls are scored")
    parser.set_defaults(batch_size=1, rate=None, no_schemas=False)
    parser.set_defaults(max_new_tokens=160, other_new_tokens=8, generation_batch_size=16)
    args = parser.parse_args(argv)
    args.run = describe_run(__file__, argv)
    for stage in args.stages:
        write_results(args.output / f"discovery_{stage}.json", args.run, STAGES[stage](args))


if __name__ == "__main__":
    main(sys.argv[1:])
