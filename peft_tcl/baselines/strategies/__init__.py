"""How each baseline trains: strategies for `ContinualTrainer`, whose settings are `BaselineArguments`."""

from .arguments import BaselineArguments
from .lamol import LAMOL
from .penalties import EWC, L2, OLoRA
from .rehearsal import AGEM, Replay
from .sapt import SAPT
from .starts import Multi, WarmStart

__all__ = ["AGEM", "EWC", "L2", "LAMOL", "SAPT", "BaselineArguments", "Multi", "OLoRA", "Replay", "WarmStart"]
