"""The fused linear and cross-entropy loss: a Triton kernel beside its PyTorch twin."""

from .functional import linear_cross_entropy
from .head import IGNORE_INDEX

__all__ = ["IGNORE_INDEX", "linear_cross_entropy"]
