"""Task-wrapped adapters (Zeng et al., Findings of NAACL 2025)."""

from ..._compat import TunerType, register_tuner
from .config import TWAConfig
from .model import TWAModel

register_tuner(TunerType.TWA, TWAConfig, TWAModel)

__all__ = ["TWAConfig"]
