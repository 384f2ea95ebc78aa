"""What a task keeps of the meaning of its requests.

In the manifest that is the `encoder`'s name, and as `tensors` a safetensors file in base64.
"""

from __future__ import annotations

import base64
from collections.abc import Sequence
from dataclasses import dataclass, fields

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save

from .manifest import PROTOTYPES, Manifest, damaged

PROBE_TOLERANCE = 0.02


@dataclass(frozen=True)
class TaskPrototypes:
    """A summary of the embeddings of one task's requests. It depends on no other task.

    Attributes:
        centres, counts: The clusters of all the user's turns, `(clusters, width)`, and their sizes.
        opening_centres, opening_counts: The same for the turns that open a conversation. Empty for single requests.
        directions, variances: The scatter within clusters, as `directions.T @ directions + diag(variances)`.
        held_out: For some openings, each left out of the clustering: its closeness and its tokens, `(openings, 2)`.
        probe: The start of a fixed sentence's embedding, which tells the encoder from others.
    """

    centres: torch.Tensor
    counts: torch.Tensor
    opening_centres: torch.Tensor
    opening_counts: torch.Tensor
    directions: torch.Tensor
    variances: torch.Tensor
    held_out: torch.Tensor
    probe: torch.Tensor

    def as_info(self, encoder: str) -> dict[str, object]:
        halved = ("centres", "opening_centres", "directions")
        tensors = {name: each.half() if name in halved else each.float() for name, each in vars(self).items()}
        text = base64.b64encode(save({name: each.contiguous() for name, each in tensors.items()})).decode()
        return {PROTOTYPES: {"encoder": encoder, "tensors": text}}

    @classmethod
    def of(cls, manifest: Manifest, task: str) -> TaskPrototypes | None:
        record = manifest.task_info.get(task, {}).get(PROTOTYPES)
        if record is None:
            return None
        try:
            tensors = load(base64.b64decode(record["tensors"]))
            found = cls(**{field.name: tensors[field.name].float() for field in fields(cls)})
            found._check()
        except (SafetensorError, ValueError, TypeError, KeyError) as error:
            raise damaged(f"the prototypes of {task!r} cannot be read ({error})") from error
        return found

    def _check(self) -> None:
        width = len(self.variances)
        shapes = (self.centres.shape, self.opening_centres.shape, self.directions.shape[1:], self.held_out.shape[1:])
        if shapes != ((len(self.counts), width), (len(self.opening_counts), width), (width,), (2,)):
            raise ValueError("their shapes do not fit")
        if not (len(self.counts) and len(self.held_out) and all(each.isfinite().all() for each in vars(self).values())):
            raise ValueError("they are empty or not finite")

    def is_from(self, probe: torch.Tensor) -> bool:
        """Whether the encoder that gives this probe made them."""
        return is_same_probe(self.probe, probe)


def is_same_probe(kept: torch.Tensor, probe: torch.Tensor) -> bool:
    return probe.shape == kept.shape and bool((probe - kept).norm() <= PROBE_TOLERANCE * probe.norm())


def encoders_of(manifest: Manifest) -> dict[str, str]:
    """For each task that has prototypes, the name of the encoder that made them."""
    records = {task: manifest.task_info.get(task, {}).get(PROTOTYPES) for task in manifest.task_names}
    return {task: str(record.get("encoder")) for task, record in records.items() if isinstance(record, dict)}


def check_same_encoder(target: Manifest, encoder: str | None, source: Manifest, tasks: Sequence[str]) -> None:
    """Raise unless a bank that routes with `encoder` could use the prototypes of these tasks of `source`."""
    ours = next(filter(None, (TaskPrototypes.of(target, task) for task in target.tasks)), None)
    names = encoders_of(source)
    for task in tasks if encoder else ():
        theirs = TaskPrototypes.of(source, task)
        if theirs and not (theirs.is_from(ours.probe) if ours else names[task] == encoder):
            raise ValueError(
                f"Task {task!r} has prototypes from the encoder {names[task]!r}, and this bank uses {encoder!r}. "
                "Give one bank the other's encoder first, with `peft-tcl prototypes --router-encoder`."
            )
