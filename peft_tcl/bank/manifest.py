"""The manifest: what a weights file says about itself. It, and not the config, is the authority for the task list.

`structure` has the settings that give the tensors their meaning, and `base` identifies the base model. `prompt_format`
has the start and end ids, the separator, the chat template, and a fixed sentence's ids that identify the tokenizer.
`info` has the method, a masked bank's `adapters` and `open_adapter`, and `fisher_size`.

A task's info has its `examples` and `metrics`, a masked task's `adapter`, SAPT's `attention`, and the keys that are
named below. `data_blocks` maps digests of blocks of at least 16 different training examples to their sizes; a digest is
the SHA-256 of the sum of the examples' own. `record_lines` maps a digest of the name of each file of a server's record
to the last line that was learned. Format version 1 lacks `uncounted`, and the schemas' `shared`.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from .base_model import BaseModelInfo

FORMAT_VERSION = 2
# The keys of a task's info that start so refer to, or hold, examples of its training data.
MEMORY_PREFIX, MEMORY_EXAMPLES, MEMORY_DIGEST = "memory_", "memory_examples", "memory_digest"
DIALOGUE = "dialogue"  # the key of a task's info that has the schema of a stateful task
TOOLS, CHAT = "tools", "chat"  # those of a task learned from conversations: its schemas, and how it calls them
PROTOTYPES = "prototypes"  # the key of what a task keeps for routing by meaning
RATE = "learning_rate"  # that of the highest rate at which a task has been trained
ENDINGS = "endings"  # that of the counts of its prompts' last tokens
UNCOUNTED = "uncounted"  # that of how much its sketch leaves out as rare
PINS = "pins"  # that of the requests which corrections gave to the task, or took from it
CALIBRATION = "calibration"  # that of the confidence from which its answers are proved right
STOCK_LORA = "stock_lora"  # that of a task which was imported from a LoRA folder, with its rank
EXPORTED = "exported"  # in an export's router, the name of the adapter that has the task's weights
# In a saved chat template, what comes before this only adds tools to the template that follows.
END_OF_TOOLS = "{# end of peft_tcl's tools #}"
NATIVE_CALLS = "{# calls are learned in this template's own notation #}"


@dataclass(frozen=True)
class Manifest:
    """The bank's state apart from its tensors. It is replaced on every change, never edited.

    `tasks` are the finished tasks, one for each stored row. `open_task` is the task in training; it is also in
    `tasks` while a finished task is being updated. `info` and `task_info` hold JSON data about the bank and
    about each task; keys that this release does not know are kept.
    """

    structure: dict[str, Any]
    base: BaseModelInfo
    tasks: list[str] = field(default_factory=list)
    open_task: str | None = None
    task_info: dict[str, dict[str, Any]] = field(default_factory=dict)
    prompt_format: dict[str, Any] | None = None
    info: dict[str, Any] = field(default_factory=dict)

    @property
    def has_new_task(self) -> bool:
        """Whether a task is in training for the first time."""
        return self.open_task not in (None, *self.tasks)

    @property
    def task_names(self) -> list[str]:
        return [*self.tasks, str(self.open_task)] if self.has_new_task else [*self.tasks]

    def to_tensor(self) -> torch.Tensor:
        """UTF-8 JSON as a uint8 tensor, because PEFT lets a tuner put nothing but tensors in the file."""
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(self)})
        return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)

    @classmethod
    def in_weights(cls, weights: Mapping[str, torch.Tensor]) -> Manifest:
        found = [tensor for key, tensor in weights.items() if key.endswith("_bank._extra_state")]
        if len(found) != 1:
            raise damaged("its manifest (the tensor named _extra_state) is missing")
        return cls.from_tensor(found[0])

    @classmethod
    def from_tensor(cls, tensor: torch.Tensor) -> Manifest:
        try:
            fields = json.loads(tensor.cpu().numpy().tobytes())
            version = fields.pop("format_version")
            if version <= FORMAT_VERSION:
                manifest = cls(**{**fields, "base": BaseModelInfo(**fields["base"])})
                manifest._check_fields()
                return manifest
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise damaged(f"its manifest cannot be read ({error})") from error
        raise newer_format(version)

    def _check_fields(self) -> None:
        base = self.base
        sound = {
            "structure": isinstance(self.structure, dict) and "peft_type" in self.structure,
            "base.hidden_size": type(base.hidden_size) is int and base.hidden_size > 0,
            "base.blocks": _are_names(base.blocks) and bool(base.blocks),
            "base.probe": all(isinstance(value, int | float) for value in base.probe or ()),
            "tasks": _are_names(self.tasks),
            "open_task": isinstance(self.open_task, str | None),
            "task_info": all(isinstance(info, dict) for info in self.task_info.values()),
            "prompt_format": isinstance(self.prompt_format, dict | None),
            "info": isinstance(self.info, dict),
        }
        unsound = [name for name, is_sound in sound.items() if not is_sound]
        if unsound:
            raise ValueError(f"{', '.join(unsound)} cannot be right")


def _are_names(names: object) -> bool:
    return isinstance(names, list) and all(isinstance(name, str) for name in names) and len({*names}) == len(names)


def damaged(cause: str) -> ValueError:
    return ValueError(f"The bank's weights file is damaged: {cause}. Restore it from a copy, or save the bank again.")


def newer_format(version: int) -> ValueError:
    return ValueError(
        f"This bank has format version {version}, and this peft_tcl reads up to {FORMAT_VERSION}. Upgrade peft_tcl."
    )
