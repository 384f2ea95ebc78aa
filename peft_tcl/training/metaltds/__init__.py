"""How MetaLTDS (Xu et al., AAAI 2023) trains. Its tuner is `tuners.masked`."""

from ...tuners.masked import MaskedAdapterConfig
from ..strategy import DEFAULT_STRATEGIES
from .arguments import MetaLTDSArguments
from .strategy import MetaLTDS

DEFAULT_STRATEGIES[MaskedAdapterConfig] = MetaLTDS

__all__ = ["MetaLTDS", "MetaLTDSArguments"]
