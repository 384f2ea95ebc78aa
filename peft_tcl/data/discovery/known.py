"""What a bank's tasks can be recognised by, with none of their old data."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from sklearn.preprocessing import normalize

from peft_tcl.bank.prototypes import TaskPrototypes
from peft_tcl.bank.tasks import Bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.data.discovery.log import ToolIndex
from peft_tcl.data.discovery.words import Floats
from peft_tcl.routing.prototypes import openings_of, turns_of


@dataclass(frozen=True)
class Known:
    """A bank's tasks. Their positions in `names` are the first labels, and new groups get the labels after them.

    Attributes:
        owners: For each tool, the tasks that have learned to call it.
        centres: For each task with prototypes, those of its opening requests, of length 1.
        means: The mean of those requests, of length 1.
    """

    names: list[str] = field(default_factory=list)
    owners: dict[int, list[int]] = field(default_factory=dict)
    centres: dict[int, Floats] = field(default_factory=dict)
    means: dict[int, Floats] = field(default_factory=dict)

    @classmethod
    def of(cls, bank: Bank, tools: ToolIndex, probe: torch.Tensor) -> Known:
        """`probe` is the encoder's. Prototypes that another one made are of no use."""
        names = list(bank.manifest.tasks)
        owners = defaultdict(list)
        centres = {}
        means = {}
        for label, name in enumerate(names):
            toolset = Toolset.of(bank, name) or Toolset()
            for tool in toolset.only(toolset.called).tools:
                owners[tools.position(tool["function"])].append(label)
            prototypes = TaskPrototypes.of(bank.manifest, name)
            if prototypes is not None and prototypes.is_from(probe):
                clusters = openings_of(prototypes) or turns_of(prototypes)
                centres[label] = normalize(clusters.centres.numpy())
                total = (clusters.counts @ clusters.centres).numpy()
                means[label] = total / np.linalg.norm(total)
        return cls(names, dict(owners), centres, means)

    @property
    def unrecognisable(self) -> list[str]:
        with_tools = {label for labels in self.owners.values() for label in labels}
        return [name for label, name in enumerate(self.names) if label not in {*self.centres, *with_tools}]
