"""Masked adapters, the tuner of MetaLTDS (Xu et al., AAAI 2023)."""

from ..._compat import TunerType, register_tuner
from .config import MaskedAdapterConfig
from .model import MaskedAdapterModel

register_tuner(TunerType.MASKED_ADAPTER, MaskedAdapterConfig, MaskedAdapterModel)

__all__ = ["MaskedAdapterConfig"]
