"""Flags for the fields of the training arguments and the tuners' configs, made from those dataclasses."""

from __future__ import annotations

import dataclasses
import json
import logging
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import cache
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

import torch
from peft import PeftConfig
from transformers import get_scheduler

from ..methods import METHODS, Method
from .flags import at_least, boolean

if TYPE_CHECKING:
    from ..training import ContinualTrainingArguments

logger = logging.getLogger(__name__)

# `--help` shows these first, then every method's own. The rest of `TrainingArguments` is under `--help-all`.
COMMON = (
    *("num_train_epochs", "max_steps", "learning_rate", "lr_scheduler_type", "per_device_train_batch_size"),
    *("gradient_accumulation_steps", "max_length", "prompt_loss_weight", "bf16", "activation_checkpointing"),
    *("gradient_checkpointing", "report_to"),
)
OTHER_NAMES = {
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "activation_checkpointing": "gradient_checkpointing",
    "activation_checkpointing_kwargs": "gradient_checkpointing_kwargs",
}
# Fields that a command sets itself, or that mean nothing to one.
NO_FLAG = (
    *("output_dir", "seed", "resume_from_checkpoint", "do_train", "do_eval", "do_predict", "local_rank"),
    *("remove_unused_columns", "label_names", "length_column_name", "parallelism_config", "debug"),
    *("enable_jit_checkpoint", "hub_strategy", "hub_always_push"),  # which would keep or publish a half-trained task
    *PeftConfig.__dataclass_fields__,
)
# `Trainer` takes 0 for these, and then learns nothing or reads it as unset.
ABOVE_ZERO = (
    *("num_train_epochs", "max_steps", "learning_rate", "meta_learning_rate", "save_steps", "logging_steps"),
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "max_length"),
)
META_STAGE = ("memory_", "uncertainty_", "meta_learning", "meta_inner", "meta_directions", "meta_second")


def flag_of(name: str) -> str:
    return "--" + OTHER_NAMES.get(name, name).replace("_", "-")


@dataclasses.dataclass(frozen=True)
class Option:
    """One field as a flag. `types` are those that the field may have."""

    field: dataclasses.Field
    types: tuple[type, ...]
    least: int | None

    @property
    def flags(self) -> list[str]:
        return list(dict.fromkeys([flag_of(self.field.name), "--" + self.field.name.replace("_", "-")]))

    @property
    def item_type(self) -> type | None:
        return next((get_args(kind)[0] for kind in self.types if get_origin(kind) is list), None)

    def read(self, text: str) -> object:
        """One word's value. A dictionary is written in JSON."""
        kind = self.item_type or (str if str in self.types else self.types[0])
        if kind is bool:
            return boolean(text)
        if kind is int and text == "-1" == str(self.field.default):
            return -1
        if self.field.name.endswith("_kwargs"):
            with suppress(ValueError):
                if isinstance(options := json.loads(text), dict):
                    return options
            raise ArgumentTypeError(f'must be a JSON object, such as {{"name": 1}}; got {text}')
        if kind in (int, float):
            is_positive = self.field.name in ABOVE_ZERO
            least = self.least
            return at_least(0 if is_positive else least, kind, exclusive=is_positive)(text)
        if text not in (choices := self.field.metadata.get("choices", [text])):
            raise ArgumentTypeError(f"must be one of {', '.join(choices)}; got {text}")
        return text

    def value(self, given: object) -> object:
        """A list of one regular expression is that expression, as PEFT tells the two apart by type."""
        is_one = isinstance(given, list) and len(given) == 1
        is_pattern = given == ["all-linear"] or (is_one and set(str(given)[2:-2]) & set("*+?|()[]\\"))
        return given[0] if isinstance(given, list) and is_pattern and str in self.types else given

    def add_to(self, add_argument: Callable[..., Action], description: str) -> None:
        shape: dict[str, object] = {"metavar": "N" if self.types[0] in (int, float) else "VALUE"}
        if self.item_type:
            shape = {"nargs": "+", "metavar": "VALUE"}
        elif self.types == (bool,):
            shape = {"nargs": "?", "const": True, "metavar": "true|false"}

        def number(text: str) -> object:  # argparse puts this name in its message for a ValueError
            return self.read(text)

        add_argument(*self.flags, dest=self.field.name, type=number, help=description, **shape)


@cache
def _options(owner: type) -> dict[str, Option]:
    """The fields that describe themselves. The others are bookkeeping."""
    hints = get_type_hints(owner)
    least = getattr(owner, "LEAST", {})
    options = {}
    renamed = [old for name, old in OTHER_NAMES.items() if name in hints]  # Transformers 5.17 has only the old names
    for field in dataclasses.fields(owner):
        hint = hints[field.name]
        types = (hint,) if get_origin(hint) in (None, list) else get_args(hint)
        if field.init and "help" in field.metadata and field.name not in (*NO_FLAG, *renamed):
            options[field.name] = Option(
                field, tuple(kind for kind in types if kind is not NoneType), least.get(field.name)
            )
    return options


def training_options() -> dict[str, Option]:
    from ..baselines.strategies import BaselineArguments

    return _options(BaselineArguments)


def tuner_options() -> dict[str, Option]:
    """The settings of all tuners. Where two have one of the same name, the first describes it."""
    options: dict[str, Option] = {}
    for method in METHODS.values():
        tuner: type = method.tuner
        for name, option in _options(tuner).items():
            if method.has_setting(name):
                options.setdefault(name, option)
    return options


def add_options(parser: ArgumentParser, left_out: tuple[str, ...] = ()) -> None:
    """A flag for every option, but those whose names start with one of `left_out`."""
    from transformers import TrainingArguments

    training = {name: option for name, option in training_options().items() if not name.startswith(left_out)}
    stock = {field.name for field in dataclasses.fields(TrainingArguments)}
    groups = {
        "training (default: the method's)": {name: training[name] for name in COMMON if name in training},
        "a new bank's shape": tuner_options(),
        "further training options": {name: each for name, each in training.items() if name not in {*stock, *COMMON}},
    }
    for title, options in groups.items():
        group = parser.add_argument_group(title)
        for name, option in options.items():
            option.add_to(group.add_argument, _readers(name) + option.field.metadata["help"])
    group = parser.add_argument_group("the rest of Transformers' TrainingArguments")
    rest = [option for name, option in training.items() if name in stock and name not in COMMON]
    descriptions = {option.field.name: option.field.metadata["help"] for option in rest}
    for option in rest:
        option.add_to(group.add_argument, SUPPRESS)
    group.add_argument("--help-all", action=_HelpAll, const=descriptions, nargs=0, help="list those flags too")


class _HelpAll(Action):
    def __call__(self, parser: ArgumentParser, *args: object, **kwargs: object) -> None:
        for action in parser._actions:
            action.help = self.const.get(action.dest, action.help)
        parser.print_help()
        parser.exit()


def _readers(name: str) -> str:
    """The methods that an option is for, unless that is most of them."""
    readers = [label for label, method in METHODS.items() if method.reads(name)]
    return f"[{', '.join(readers)}] " if 2 * len(readers) < len(METHODS) else ""


def given(args: Namespace, options: Mapping[str, Option]) -> dict[str, Any]:
    """The values of those `options` that the user set."""
    values = {name: getattr(args, name, None) for name in options}
    return {name: options[name].value(value) for name, value in values.items() if value is not None}


def warn_of_ignored(names: Collection[str], methods: Sequence[tuple[str, Method, Mapping[str, object]]]) -> None:
    """Name each option that none of these methods would read. Each comes with its label and its tuner's settings."""
    for name in names:
        if not any(method.reads(name, settings) for _, method, settings in methods):
            labels = " or ".join(label for label, _, _ in methods)
            logger.warning(f"{flag_of(name)} has no effect with --method {labels}, and is ignored.")


def check_together(method: Method, arguments: ContinualTrainingArguments, given: Collection[str]) -> None:
    """Name the flags that other settings leave without effect, and refuse what would fail only later."""
    evaluates = arguments.eval_strategy != "no"
    has_meta = arguments.meta_steps != 0
    needs = {
        ("load_best_model_at_end", "eval_steps", "eval_delay", "metric_for_best_"): (
            "without --eval-strategy",
            evaluates,
        ),
        ("orthogonal_updates",): ("with this --optim", arguments.optim in ("adamw_torch", "adamw_torch_fused")),
        META_STAGE: ("with --meta-steps 0", has_meta or not method.reads("meta_steps")),
        ("min_steps",): ("with --max-steps", arguments.max_steps <= 0),
        ("hub_",): ("without --push-to-hub", arguments.push_to_hub),
    }
    for starts, (cause, is_met) in needs.items():
        for name in () if is_met else (name for name in given if name.startswith(starts)):
            logger.warning(f"{flag_of(name)} has no effect {cause}, and is ignored.")
    losses = ("loss", "completion_loss", "prompt_loss")
    if (arguments.metric_for_best_model or "loss").removeprefix("eval_") not in losses:
        raise ValueError(f"--metric-for-best-model must be one of {losses}; got {arguments.metric_for_best_model}.")
    if arguments.lr_scheduler_kwargs:
        optimizer = torch.optim.SGD([torch.zeros(1)], arguments.learning_rate or 1.0)
        try:
            get_scheduler(arguments.lr_scheduler_type, optimizer, 1, 2, arguments.lr_scheduler_kwargs)
        except TypeError as error:
            raise ValueError(f"--lr-scheduler-kwargs does not suit --lr-scheduler-type: {error}") from None


def check_reporting(names: Sequence[str] | None) -> None:
    from transformers.integrations import get_available_reporting_integrations

    available = ["none", "all", *get_available_reporting_integrations()]
    missing = [name for name in names or () if name not in available]
    if missing:
        raise ValueError(
            f"--report-to {missing[0]} is unknown or not installed. Install it, or pass one of {available}."
        )
