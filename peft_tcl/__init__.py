"""Continual learning for PEFT: new tasks with no old data, no forgetting and no task id.

Importing this package registers its tuners with PEFT, which every loader of a saved bank needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from . import baselines  # noqa: F401
from .bank.loading import load_bank
from .generation.api import calibrate_threshold, encode_prompts, route_by_loss
from .routing.api import add_prototypes, score_tasks
from .routing.importing import import_lora
from .routing.router import RoutedOutput
from .tuners.masked import MaskedAdapterConfig
from .tuners.selection import use_task
from .tuners.twa import TWAConfig

if TYPE_CHECKING:
    from .assistant import Assistant
    from .training import ContinualTrainer, ContinualTrainingArguments, Strategy

__version__ = "0.2.0"

__all__ = [
    "Assistant",
    "ContinualTrainer",
    "ContinualTrainingArguments",
    "MaskedAdapterConfig",
    "RoutedOutput",
    "Strategy",
    "TWAConfig",
    "add_prototypes",
    "calibrate_threshold",
    "encode_prompts",
    "import_lora",
    "load_bank",
    "route_by_loss",
    "score_tasks",
    "use_task",
]


def __getattr__(name: str) -> object:
    # `Trainer` imports `datasets`, which inference has no use for.
    if name in __all__:
        return getattr(import_module(".assistant" if name == "Assistant" else ".training", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
