"""Run methods over several orders of the tasks, and write a report. Run it again to resume.

peft-tcl benchmark --data clinc150 --method tcl adaptercl --orders 3 --output-dir runs/clinc150
peft-tcl benchmark --data tasks.csv --method tcl tcl:bottleneck-size=48,epochs=5 --output-dir runs/mine
"""

from __future__ import annotations

import logging
import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from functools import partial
from pathlib import Path

from ..bank.loading import DEFAULT_BASE_MODEL
from ..benchmark import tables
from ..benchmark.holdout import hold_out, request_of
from ..benchmark.plan import SHUFFLES, Benchmark, Entry
from ..dialogue.names import STREAMS
from ..dialogue.streams import published_orders
from ..methods import METHODS, Method
from . import devices, flags, options
from .output import Result, table
from .sources import Tasks, has_chat_logs, load_tasks
from .train import CHAT_MODEL

logger = logging.getLogger(__name__)

DEFAULT_TEST_SHARE = 0.2
NO_FLAGS = ("hub_", "push_to_hub")  # its banks are many, and are not for publishing


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --data SOURCE --output-dir DIR [--method METHOD ...] [options]"
    parser.add_argument("--data", required=True, metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--output-dir", required=True, metavar="DIR", help="where to keep the runs and the report")
    parser.add_argument(
        "--model", help=f"the base model (default: {CHAT_MODEL} for chat logs, else {DEFAULT_BASE_MODEL})"
    )
    parser.add_argument(
        "--method",
        nargs="+",
        default=["tcl"],
        metavar="METHOD",
        help=f"of {', '.join(METHODS)} (default: tcl), each with any training and shape flags of its own, as in "
        "adaptercl:bottleneck-size=300,epochs=5",
    )
    parser.add_argument("--orders", type=flags.count, default=1, metavar="N", help="runs of each method (default: 1)")
    parser.add_argument(
        "--shuffle",
        choices=SHUFFLES,
        default="later",
        help="which orders shuffle the tasks: all but the first (later, the default), all, or none",
    )
    parser.add_argument(
        "--jobs", type=flags.count, default=1, metavar="N", help="runs at a time, each in its own process (default: 1)"
    )
    flags.add_scorer(parser)
    parser.add_argument("--final-only", action="store_true", help="evaluate after the last task only: no transfer")
    parser.add_argument("--no-routing", action="store_true", help="evaluate with the task known only")
    group = parser.add_argument_group("test and validation examples (a stream brings its own)")
    group.add_argument(
        "--split", choices=("validation", "test"), default="test", help="score on these; tune settings on validation"
    )
    group.add_argument("--test-data", metavar="SOURCE", help="test examples for your own data")
    group.add_argument(
        "--test-share",
        type=flags.positive,
        metavar="SHARE",
        help=f"without --test-data, hold out this share of each task (default: {DEFAULT_TEST_SHARE})",
    )
    group.add_argument("--max-test-examples", type=flags.count, metavar="N", help="score at most N a task")
    group.add_argument("--eval-data", metavar="SOURCE", help="validation examples, to keep the best epoch by")
    group.add_argument("--max-eval-examples", type=flags.at_least(0), metavar="N", help="at most N of them a task")
    devices.add_arguments(parser)
    flags.add_data_options(parser)
    flags.add_generation(parser)
    options.add_options(parser, left_out=NO_FLAGS)


def run(args: Namespace) -> Result:
    from ..benchmark.suite import REPORT, run_benchmark

    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise ValueError("A benchmark runs in one process. Start it without `accelerate launch` or `torchrun`.")
    entries = [_entry(text, args) for text in args.method]
    shape, training = (options.given(args, each) for each in (options.tuner_options(), options.training_options()))
    for name in shape:
        if not any(entry.method.has_setting(name) for entry in entries):
            raise ValueError(f"None of the methods {args.method} has {name}. Leave {options.flag_of(name)} out.")
    options.warn_of_ignored([*training, *shape], [(entry.label, entry.method, entry.config) for entry in entries])
    tasks, test_source = _tasks(args)
    model = args.model or (CHAT_MODEL if has_chat_logs(tasks) else DEFAULT_BASE_MODEL)
    caps = {"train": args.max_examples, "validation": args.max_eval_examples, "test": _scored_cap(args)}
    benchmark = Benchmark(
        tasks=tasks,
        origin={"source": args.data, "mode": args.mode, "test": test_source, "max_examples": caps},
        model=str(Path(model).resolve()) if Path(model).is_dir() else model,
        entries=entries,
        orders=args.orders,
        shuffle=args.shuffle,
        seed=args.seed,
        scorer=flags.scorer_for(args, next(iter(tasks.values()))["test"][0]),
        routing=flags.routing_options(args),
        generation={"max_new_tokens": args.max_new_tokens, "num_beams": args.num_beams},
        resolve_generation=partial(flags.generation_options, args),
        split=args.split,
        final_only=args.final_only,
        routed=not args.no_routing,
        first_orders=published_orders(args.data, list(tasks)),
        **devices.placement(args),
    )
    for entry in entries:
        arguments = entry.method.make_arguments(args.output_dir, benchmark.has_validation, **entry.training)
        options.check_together(entry.method, arguments, entry.training)
    results = run_benchmark(benchmark, args.output_dir, args.jobs)

    report = Path(args.output_dir, REPORT)
    lines = [tables.scale(results), ""]
    for shown in tables.all_tables(results):
        lines += [shown.title, table(shown.header, shown.rows), ""]
    data = {key: value for key, value in results.items() if key != "runs"}
    return Result({**data, "report": str(report)}, [*lines, f"The report is {report}"])


def _entry(text: str, args: Namespace) -> Entry:
    """`name`, or `name:flag=value,flag=value`. Those flags come before the command's own.

    Of the command's shape flags, a method takes those that its tuner has.
    """
    name, _, settings = text.partition(":")
    if name not in METHODS:
        raise ValueError(f"Unknown method {name!r}. Pass some of {list(METHODS)} to --method.")
    method = METHODS[name]
    own = {}
    tuner = options.tuner_options()
    training = options.training_options()
    known = {
        flag: each for key, each in (tuner | training).items() if not key.startswith(NO_FLAGS) for flag in each.flags
    }
    for setting in settings.split(",") if settings else ():
        key, _, value = setting.partition("=")
        flag = "--" + key.strip().replace("_", "-")
        if flag not in known:
            raise ValueError(f"--method {text} sets {key!r}. Write {name}:FLAG=VALUE, with a training or shape flag.")
        option = known[flag]
        field = known[flag].field.name
        readers = [each for each in METHODS if field in METHODS[each].strategy_class.options]
        if readers and name not in readers:
            raise ValueError(f"--method {text} sets {flag}, which only {readers} have. Leave it out.")
        try:
            own[field] = list(map(option.read, value.split())) if option.item_type else option.read(value.strip())
        except (ValueError, ArgumentTypeError) as error:
            raise ValueError(f"--method {text} needs another value for {flag}: {error}.") from error
    merged = Namespace(**vars(args) | ({"max_steps": None} if "num_train_epochs" in own else {}) | own)
    shape = {key: value for key, value in options.given(merged, tuner).items() if key in own or _takes(method, key)}
    options.check_reporting(merged.report_to)
    options.warn_of_ignored([key for key in own if key in training or method.has_setting(key)], [(text, method, shape)])
    return Entry(text, method, shape, devices.training_options(merged, options.given(merged, training)))


def _takes(method: Method, setting: str) -> bool:
    is_target = setting in ("target_modules", "layers_to_transform")
    return method.reads(setting) if is_target else method.has_setting(setting)


def _scored_cap(args: Namespace) -> int | None:
    """The most examples of a task to score."""
    return args.max_test_examples or (args.max_eval_examples if args.split == "validation" else None) or None


def _tasks(args: Namespace) -> tuple[Tasks, str]:
    """Each task's splits, and a phrase that says where the examples to score, under `test`, are from."""
    if args.data in STREAMS:
        return _stream_tasks(args), f"the stream's {args.split} split"

    if args.split == "validation" and not args.eval_data:
        raise ValueError("--split validation needs validation examples. Pass them as --eval-data.")
    if args.test_data and args.test_share:
        raise ValueError("There are both --test-data and --test-share. Pass one of the two.")
    if args.test_data:
        tasks = load_tasks(args.data, args, {"train": args.max_examples})
        _add_split(tasks, "test", "--test-data", load_tasks(args.test_data, args, {"test": args.max_test_examples}))
        test_source = args.test_data
    else:
        share = args.test_share or DEFAULT_TEST_SHARE
        caps = {"train": args.max_examples, "test": args.max_test_examples}
        whole = load_tasks(args.data, args, {"train": None})
        tasks = {task: hold_out(task, splits["train"], share, args.seed, caps) for task, splits in whole.items()}
        test_source = f"a seeded cut of {100 * share:g}% of each task"
    if args.eval_data:
        validation = load_tasks(args.eval_data, args, {"validation": args.max_eval_examples})
        _add_split(tasks, "validation", "--eval-data", validation)
    if args.split == "validation":
        for task, splits in load_tasks(args.eval_data, args, {"validation": _scored_cap(args)}).items():
            tasks[task]["test"] = splits["validation"]
        test_source = args.eval_data
    return tasks, test_source


def _stream_tasks(args: Namespace) -> Tasks:
    if args.test_data or args.test_share or args.eval_data:
        raise ValueError(f"{args.data} has its own splits. Leave out --test-data, --test-share and --eval-data.")
    caps = {"train": args.max_examples, "validation": args.max_eval_examples}
    if args.split == "test":
        tasks = load_tasks(args.data, args, {**caps, "test": args.max_test_examples})
    else:
        tasks = load_tasks(args.data, args, caps)
        scored = load_tasks(args.data, args, {**caps, "validation": _scored_cap(args)})
        tasks = {task: {**splits, "test": scored[task]["validation"]} for task, splits in tasks.items()}
    lacking = [task for task, splits in tasks.items() if not (len(splits["train"]) and len(splits["test"]))]
    if lacking and (args.tasks or len(lacking) == len(tasks)):
        raise ValueError(
            f"The data lacks training or {args.split} examples of {lacking}. Pass more of it as --data-dir."
        )
    if lacking:
        logger.warning(f"Leaving out the tasks that lack training or {args.split} examples: {lacking}.")
    return {task: splits for task, splits in tasks.items() if task not in lacking}


def _add_split(tasks: Tasks, split: str, flag: str, more: Tasks) -> None:
    if set(more) != set(tasks):
        raise ValueError(
            f"{flag} has the tasks {list(more)}, and --data has {list(tasks)}. Give both the same tasks, or choose "
            "with --tasks."
        )
    for task, splits in tasks.items():
        splits[split] = more[task][split]
        trained = set(map(request_of, splits["train"]))
        repeated = sum(request_of(example) in trained for example in splits[split])
        if repeated:
            logger.warning(f"{repeated} of the {len(splits[split])} {split} prompts of {task!r} are also in --data.")
