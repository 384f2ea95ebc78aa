"""Predict the answers to test examples, score them, and find from which confidence they are proved right."""

from ..bank.calibration import Calibration
from .calibration import calibrate
from .validity import calibrations

__all__ = ["Calibration", "calibrate", "calibrations"]
