"""Learn tasks one after another, and save the bank after each.

peft-tcl train --data logs/ --dry-run
peft-tcl train --data logs/ --output-dir bank
peft-tcl train --data more.csv --from bank
peft-tcl train --data traffic.jsonl --discover-tasks --output-dir bank

If a run is stopped, the same command resumes it.
"""

from __future__ import annotations

import logging
import shutil
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import PartialState
from peft import PeftModel
from transformers import PreTrainedTokenizerBase, set_seed

from ..assistant.training import check_can_route_dialogues
from ..bank.calibration import Calibration
from ..bank.files import TOKENIZER_FILES, check_new_folder, holds_adapter
from ..bank.loading import DEFAULT_BASE_MODEL, new_bank, open_bank, own_tokenizer
from ..bank.prototypes import encoders_of
from ..bank.saving import BANK_FILES
from ..bank.tasks import require_bank
from ..bank.uploading import upload_bank
from ..dialogue.names import STATEFUL, STREAMS
from ..methods import METHODS
from ..tuners.sharding import is_sharded
from ..utils.locks import locked_by_run
from ..utils.options import overridden
from . import devices, discovery, flags, options
from .calibrate import calibration_data, calibration_lines, warn_of_void_thresholds
from .check import warn_of_interference
from .dry_run import Plan, dry_run
from .holdout import Holdout
from .holdout import add_arguments as add_holdout_arguments
from .output import Result, table
from .sources import Tasks, chosen_tasks, has_chat_logs, load_tasks

if TYPE_CHECKING:
    from transformers.trainer_utils import TrainOutput

    from ..data.discovery.api import Discovery
    from ..training import ContinualTrainingArguments
    from ..training.memory import Memory

logger = logging.getLogger(__name__)

CHECKPOINTS = ".checkpoints"
SAVE_STEPS = 200
# It reaches a lower loss from few examples. The streams keep the model that their documented scores come from.
OWN_DATA_MODEL = "HuggingFaceTB/SmolLM2-135M"
DIALOGUE_MODEL = f"{OWN_DATA_MODEL}-Instruct"  # for annotated dialogues
CHAT_MODEL, CHAT_METHOD = "ibm-granite/granite-4.0-350m", "tcl-lora"  # for chat logs. It was trained to call tools.


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "%(prog)s --data SOURCE (--output-dir DIR | --from BANK | --dry-run) [options]"
    methods = "; ".join(f"{name}: {method.description}" for name, method in METHODS.items())
    parser.add_argument("--data", required=True, metavar="SOURCE", help=flags.SOURCE_HELP)
    parser.add_argument("--eval-data", metavar="SOURCE", help="validation examples (a stream brings its own)")
    parser.add_argument("--max-eval-examples", type=flags.at_least(0), metavar="N", help="at most N of them a task")
    parser.add_argument("--output-dir", metavar="DIR", help="where to save the bank (default: that of --from)")
    parser.add_argument("--from", dest="bank", metavar="BANK", help="add the tasks to this bank (a folder or Hub id)")
    parser.add_argument("--update", action="store_true", help="train known tasks further, and do not skip them")
    parser.add_argument("--dry-run", action="store_true", help="show what would be learned, cut and skipped, and stop")
    parser.add_argument("--no-check", action="store_true", help="do not estimate what new tasks take from old ones")
    models = (
        f"{CHAT_MODEL} for chat logs, {OWN_DATA_MODEL} for pairs, its Instruct version for annotated dialogues, "
        f"and {DEFAULT_BASE_MODEL} for a stream"
    )
    parser.add_argument("--model", help=f"the base model's folder or Hub id (default: {models})")
    described = f"{methods} (default: {CHAT_METHOD} for chat logs, and else tcl)"
    parser.add_argument("--method", choices=METHODS, metavar="METHOD", help=described)
    group = parser.add_argument_group("checkpoints and kept examples")
    steps = f"steps between checkpoints (default: {SAVE_STEPS})"
    where = f"BANK/{CHECKPOINTS} and BANK.memory"
    group.add_argument("--save-steps", type=flags.count, default=SAVE_STEPS, metavar="N", help=steps)
    group.add_argument("--checkpoint-dir", metavar="DIR", help=f"where both go (default: {where})")
    group.add_argument(
        "--memory-in-bank", action="store_true", default=None, help="save kept examples in the bank, readable to all"
    )
    devices.add_arguments(parser)
    flags.add_data_options(parser)
    discovery.add_arguments(parser)
    add_holdout_arguments(parser)
    options.add_options(parser, left_out=("save_steps", "memory_in_bank"))


def run(args: Namespace) -> Result:
    from ..training.reporting import report_by_task
    from ..training.resume.progress import Progress

    options.check_reporting(args.report_to)
    holdout = Holdout(args)
    if args.dry_run:
        return dry_run(partial(_planned, args, holdout), args.update)
    output = _output_dir(args)
    checkpoints = Path(args.checkpoint_dir or output / CHECKPOINTS)
    processes = PartialState(cpu=devices.on_cpu(args))
    with locked_by_run(output, processes.is_main_process):
        # A run saves a bank only once it has finished a task, and the trainer refuses one that is not of that run.
        stopped = Progress.saved_in(checkpoints)
        resumes = holds_adapter(output) and stopped is not None and bool(stopped.done)
        if not (resumes or (args.bank and Path(args.bank).resolve() == output.resolve())):
            check_new_folder(output)
        if stopped and not (resumes or args.bank):  # It goes on as it began, whatever the defaults are now.
            begun = open_bank(stopped.folder / stopped.bank).bank
            args.model = args.model or begun.config.base_model_name_or_path
            args.method = args.method or begun.manifest.info.get("method")
        found = discovery.discover(args, args.data, args.eval_data, stopped.folder if stopped else None, holdout)
        tasks = _tasks(args, found, holdout)
        model, tokenizer, method = _model(args, str(output) if resumes else args.bank, tasks)
        arguments = _arguments(args, method, vars(model.active_peft_config), tasks, output, checkpoints)
        if holdout.rows and getattr(model.active_peft_config, "single_model", False):
            raise ValueError(f"All tasks of {method} share one model, with no thresholds. Leave --precision out.")
        saves = []
        known = set(model.task_names if args.update else ())

        def save(task: str | None = None) -> None:
            saves.append(task)
            trainer.accelerator.wait_for_everyone()
            if arguments.should_save:
                trainer.progress.save_copy(model, output, own_tokenizer(tokenizer))

        with _checkpoint_folder(checkpoints, not args.checkpoint_dir, arguments.should_save):
            trainer = METHODS[method].make_trainer(model, arguments, tokenizer)
            report_by_task(trainer, output)
            if found and arguments.should_save:
                found.save(Progress(checkpoints).folder)
            if METHODS[method].keeps_examples:
                _place_memory(trainer.memory, args, output)
            is_saved = holds_adapter(output) and not args.memory_in_bank
            runs = trainer.train_tasks(tasks, update=args.update, after_task=save, resume_from_checkpoint=True)
            calibrated = holdout.calibrate(model, tokenizer, trainer.accelerator) if holdout.rows else {}
            if calibrated or (not saves and (runs or not is_saved)):
                save()
            if arguments.push_to_hub and processes.is_main_process:
                files = [*BANK_FILES, *TOKENIZER_FILES]
                upload_bank(output, trainer.hub_model_id, "End of training", args.hub_token, args.hub_revision, files)
    if (processes.is_main_process or is_sharded(model)) and not args.no_check:
        try:
            warn_of_interference(
                model, tokenizer, [task for task in runs if task not in known and task in model.task_names]
            )
        except (ValueError, FloatingPointError) as error:
            logger.warning(f"The bank is saved, and could not be checked for taken requests: {error}")
    warn_of_void_thresholds(model)
    result = _result(output, method, model.task_names, tasks, runs, calibrated)
    return discovery.with_found_tasks(result, found, args.update)


def _planned(args: Namespace, holdout: Holdout, scratch: str) -> Plan:
    """The tasks as training would get them."""
    from ..training.inputs import Encoder
    from ..training.plan import Request, make_plan

    found = discovery.discover(args, args.data, args.eval_data, holdout=holdout)
    tasks = _tasks(args, found, holdout)
    model, tokenizer, method = _model(args, args.bank, tasks)
    arguments = _arguments(args, method, vars(model.active_peft_config), tasks, Path(scratch), Path(scratch))
    with overridden(arguments, push_to_hub=False, report_to=[]):
        METHODS[method].make_trainer(model, arguments, tokenizer)  # which refuses what the method cannot do
    plan = make_plan(Request(tasks, args.update, False), Encoder(model, tokenizer, arguments), {})
    return Plan(plan.tasks, tokenizer, {task: len(splits["train"]) for task, splits in tasks.items()}, found)


def _arguments(
    args: Namespace, method: str, settings: dict[str, object], tasks: Tasks, output: Path, checkpoints: Path
) -> ContinualTrainingArguments:
    if args.mode == STATEFUL:
        check_can_route_dialogues(settings.get("sketch_size"))
    given = options.given(args, options.training_options())
    shape = options.given(args, options.tuner_options())
    own = {"seed": args.seed, "save_total_limit": 2, "save_only_model": False}
    hub = {"hub_model_id": output.resolve().name, "hub_strategy": "end"} if args.push_to_hub else {}
    validated = all(len(splits.get("validation", ())) for splits in tasks.values())
    arguments = METHODS[method].make_arguments(
        str(checkpoints), validated, **own | hub | devices.training_options(args, given)
    )
    options.warn_of_ignored([*given, *shape], [(method, METHODS[method], settings)])
    options.check_together(METHODS[method], arguments, given)
    if args.update and args.hypernetwork_learning_rate is not None:
        logger.warning("--hypernetwork-learning-rate has no effect on the tasks that --update trains further.")
    return arguments


def _result(
    output: Path,
    method: str,
    learned: list[str],
    tasks: Tasks,
    runs: dict[str, TrainOutput],
    calibrated: dict[str, Calibration],
) -> Result:
    trained = {
        task: {"examples": len(tasks[task]["train"]), "steps": run.global_step, **run.metrics}
        for task, run in runs.items()
    }
    skipped = [task for task in tasks if task not in runs]
    data = {"bank": str(output), "method": method, "tasks": learned, "trained": trained, "skipped": skipped}
    keys = ("examples", "steps", "train_runtime", "train_loss", "eval_completion_loss")
    header = ["task", "examples", "steps", "seconds", "training loss", "validation completion loss"]
    summary = table(header, [[task, *map(entry.get, keys)] for task, entry in trained.items()], decimals=3)
    if not runs:
        summary = "Every task in the data is learned already. Pass --update to train them further."
    lines = [summary, *(["", *calibration_lines(calibrated)] if calibrated else [])]
    thresholds = {"calibrations": calibration_data(calibrated)} if calibrated else {}
    return Result(data | thresholds, [*lines, f"\nThe bank in {output} has {len(learned)} task(s)."])


def _output_dir(args: Namespace) -> Path:
    if not (args.output_dir or args.bank):
        raise ValueError("There is nowhere to save the bank. Pass --output-dir, or --from to extend a bank in place.")
    if not (args.output_dir or Path(args.bank).is_dir()):
        raise ValueError(f"{args.bank} is no folder to extend in place. If it is a Hub id, pass --output-dir too.")
    return Path(args.output_dir or args.bank)


@contextmanager
def _checkpoint_folder(folder: Path, is_scratch: bool, writes: bool) -> Iterator[None]:
    """Hold the folder, and clear it afterwards unless it has a run that the same command would resume."""
    from ..training.resume.progress import Progress

    with locked_by_run(folder, writes):
        is_over = False
        try:
            yield
            is_over = True
        except FloatingPointError:
            is_over = True
            raise
        finally:
            progress = Progress.saved_in(folder) if writes else None
            if progress and (progress.pending or not is_over):
                logger.info(f"The run is not finished. {folder} has what it needs to resume.")
            elif writes:
                (progress or Progress(folder)).remove()
                if is_scratch:
                    shutil.rmtree(folder, ignore_errors=True)


def _place_memory(memory: Memory, args: Namespace, output: Path) -> None:
    """Keep a method's examples where a later `--from` finds them, and out of the folder that people share."""
    if not (args.checkpoint_dir or args.memory_in_bank):
        memory.folder = _memory_beside(output)
    if not args.memory_in_bank:
        if memory.folder.resolve().is_relative_to(output.resolve()):
            raise ValueError("Your examples would lie in the bank's folder. Pass a --checkpoint-dir outside it.")
        try:
            memory.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise OSError(f"The kept examples have no place: {error}. Pass a --checkpoint-dir.") from error
    place = "the bank, for all who have it to read" if args.memory_in_bank else f"{memory.folder}; keep it to learn on"
    logger.info(f"This method keeps some of your examples. They are in {place}.")
    if args.bank:
        memory.fetch(memory_folders(Path(args.bank)))


def memory_folders(bank: Path) -> list[Path]:
    """A trainer in Python has its memory in its `output_dir`, which may be where the bank was saved."""
    return [_memory_beside(bank), bank / "memory"]


def _memory_beside(bank: Path) -> Path:
    return Path(f"{bank.resolve()}.memory")


def _tasks(args: Namespace, found: Discovery | None, holdout: Holdout) -> Tasks:
    caps = {"train": args.max_examples, "validation": args.max_eval_examples}
    if found:
        holdout.announce()
        return chosen_tasks(found.tasks(), args.data, args, caps)
    tasks = load_tasks(args.data, args, caps)
    for splits in tasks.values():
        splits["train"] = holdout.rest_of(splits["train"])
    holdout.announce()
    if not args.tasks:  # a partial corpus has said which tasks it has no training examples for
        tasks = {task: splits for task, splits in tasks.items() if len(splits["train"])}
    if not tasks:
        raise ValueError(f"{args.data} has no training examples. Pass more of the corpus as --data-dir.")
    if args.eval_data:
        unset = ["tasks"]  # of the flags that describe --data
        if args.eval_data not in STREAMS:
            unset += ["data_dir"] if args.mode == STATEFUL else ["data_dir", "mode"]
        flagged = Namespace(**vars(args) | dict.fromkeys(unset))
        for task, splits in load_tasks(args.eval_data, flagged, {"validation": args.max_eval_examples}).items():
            if task in tasks:
                tasks[task].update(splits)
            elif not args.tasks:
                raise ValueError(f"--eval-data has the task {task!r}, and --data has only {list(tasks)}.")
    return tasks


def _model(args: Namespace, source: str | None, tasks: Tasks) -> tuple[PeftModel, PreTrainedTokenizerBase, str]:
    from ..data import warn_of_similar_tasks

    shape = options.given(args, options.tuner_options())
    set_seed(args.seed)
    if not source:
        has_logs = has_chat_logs(tasks)
        plain = DEFAULT_BASE_MODEL if args.data in STREAMS else OWN_DATA_MODEL
        base = args.model or (CHAT_MODEL if has_logs else DIALOGUE_MODEL if args.mode == STATEFUL else plain)
        # Flags that only a bottleneck has ask for one.
        needs_bottleneck = any(METHODS["tcl"].reads(name) and not METHODS[CHAT_METHOD].reads(name) for name in shape)
        suits_lora = not needs_bottleneck and "adapter_type" not in shape
        method = args.method or (CHAT_METHOD if has_logs and suits_lora and args.hypernetwork != "linear" else "tcl")
        return *new_bank(base, METHODS[method].make_config(**shape), method, **devices.placement(args)), method

    model, tokenizer = flags.load(source, args)
    manifest = require_bank(model).manifest
    warn_of_similar_tasks(tasks, manifest.tasks, args.data)
    if model.active_peft_config.router_encoder is None and encoders_of(manifest):
        logger.warning("This bank will route by words alone, until `peft-tcl prototypes` is run for its new tasks.")
    # A bank made in Python records no method, and takes any method's training recipe.
    usual = next(name for name, method in METHODS.items() if isinstance(model.active_peft_config, method.tuner))
    saved = {"method": manifest.info.get("method") or args.method or usual, **vars(model.active_peft_config)}
    for key, value in {"method": args.method, **shape}.items():
        if key != "router_encoder" and value not in (None, saved.get(key), [saved.get(key)]):
            flag = options.flag_of(key)
            raise ValueError(f"The bank was made with {flag} {saved.get(key)}, which cannot change. Leave {flag} out.")
    if saved["method"] not in METHODS:
        raise ValueError(f"The bank was made with the method {saved['method']!r}. Install the package that has it.")
    return model, tokenizer, saved["method"]
