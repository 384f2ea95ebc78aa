"""All that one finished task is, taken out of its bank and put back."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from .manifest import CALIBRATION, MEMORY_PREFIX, Manifest
from .moving import check_same_format, widest_format
from .prototypes import check_same_encoder
from .tasks import Bank

_MANIFEST = "_bank._extra_state"
_NAME = "task"  # in its own manifest, so that renaming a task makes no version


@dataclass(frozen=True)
class Snapshot:
    """A task's `tensors`, and the `manifest` of a bank with that task alone. A method's kept examples are left out."""

    tensors: dict[str, torch.Tensor]
    manifest: Manifest

    @classmethod
    def of(cls, bank: Bank, name: str) -> Snapshot:
        tensors, info = bank.take_task(name)
        info = {key: value for key, value in info.items() if not key.startswith(MEMORY_PREFIX)}
        manifest = replace(bank.manifest, tasks=[_NAME], open_task=None, task_info={_NAME: info}, info={})
        return cls({key: each.detach().cpu().contiguous() for key, each in tensors.items()}, manifest)

    @classmethod
    def from_bytes(cls, content: bytes, digest: str) -> Snapshot | None:
        """None unless the file has the very task that `digest` stands for."""
        try:
            tensors = load(content)
            found = cls(tensors, Manifest.from_tensor(tensors.pop(_MANIFEST)))
            return found if found.digest == digest else None
        except (SafetensorError, ValueError, KeyError):
            return None

    def to_bytes(self) -> bytes:
        return save({key: each.clone() for key, each in self.tensors.items()} | {_MANIFEST: self.manifest.to_tensor()})

    @property
    def info(self) -> dict[str, object]:
        return self.manifest.task_info[_NAME]

    @cached_property
    def digest(self) -> str:
        """A calibration only describes the task, and so makes no new version of it."""
        info = {key: value for key, value in self.info.items() if key != CALIBRATION}
        digest = hashlib.sha256(json.dumps(info, sort_keys=True).encode())
        for _, tensor in sorted(self.tensors.items()):
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:32]

    def put_into(self, bank: Bank, name: str, position: int) -> None:
        """Make this the task `name`, in the place of any that has the name. If this raises, nothing has changed."""
        bank.check_fits(self.manifest)
        memory = {key: value for key, value in bank.task_info(name).items() if key.startswith(MEMORY_PREFIX)}
        shared = [(weight, weight.detach().clone()) for weight in bank.shared.parameters()]
        with bank.undone_on_error():
            for task in {name, bank.manifest.open_task}.intersection(bank.task_names):
                bank.delete_task(str(task))
            for weight, values in shared:  # which a deletion resets, and no version has changed
                weight.data.copy_(values)
            theirs = replace(self.manifest, tasks=[name], task_info={name: self.info})
            check_same_format(bank.manifest, theirs)
            check_same_encoder(bank.manifest, bank.config.router_encoder, theirs, [name])
            formats = [theirs.prompt_format, *([bank.manifest.prompt_format] if bank.manifest.tasks else [])]
            bank.insert_task(name, min(position, len(bank.manifest.tasks)), self.tensors, self.info | memory)
            bank.update(prompt_format=widest_format(formats))
