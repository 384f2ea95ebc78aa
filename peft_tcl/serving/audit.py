"""Notice that a task agrees with the upstream less often than its calibration promised."""

from __future__ import annotations

import logging
import math
import os
import threading
from pathlib import Path

import numpy as np

from ..bank.calibration import Calibration
from .record import AUDITS, append, make_private_folder

logger = logging.getLogger(__name__)

RISK = 0.01  # that a task which keeps its promise is ever suspended, however long it runs
DECLINES = np.array([0.02, 0.1, 0.5])  # the shares by which the precision may have fallen
AGREED, DIFFERED = b"+", b"-"


class DeclineTest:
    """A sequential test, which may be looked at after every audit.

    The evidence is a weighted mean of likelihood ratios, over the size of a decline and the audit at which it began.
    So a long good run hides no later decline. While each audit agrees with at least the chance `precision`, the mean
    is a supermartingale that starts at 1. By Ville's inequality it reaches `1 / RISK` with at most the chance `RISK`.
    """

    def __init__(self, precision: float) -> None:
        promised = min(precision, 1 - 1e-9)
        self._if_agreed = np.log(1 - DECLINES)
        self._if_differed = np.log((1 - promised * (1 - DECLINES)) / (1 - promised))
        self._evidence = np.full(len(DECLINES), -np.inf)  # as logarithms
        self.audits = 0
        self.has_failed = False

    def add(self, agrees: bool) -> None:
        self.audits += 1
        weight = 1 / (self.audits * (self.audits + 1) * len(DECLINES))  # of a decline that begins here. They sum to 1.
        ratios = self._if_agreed if agrees else self._if_differed
        self._evidence = np.logaddexp(self._evidence, math.log(weight)) + ratios
        self.has_failed |= bool(np.logaddexp.reduce(self._evidence) >= -math.log(RISK))


class Audits:
    """The test of each calibration. All servers that have one `record` share them, also across restarts.

    The files hold no text and do not expire, so that deleting old days brings no suspended task back.
    """

    def __init__(self, record: Path | None) -> None:
        self._folder = record / AUDITS if record else None
        self._tests: dict[str, DeclineTest] = {}
        self._read_bytes: dict[str, int] = {}
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def add(self, task: str, calibration: Calibration, agrees: bool) -> None:
        with self._lock:
            test = self._caught_up(calibration)
            if not self._stored(calibration, agrees):
                test.add(agrees)
        self.is_suspended(task, calibration)

    def is_suspended(self, task: str, calibration: Calibration) -> bool:
        with self._lock:
            has_failed = self._caught_up(calibration).has_failed
            if has_failed and calibration.id not in self._reported:
                self._reported.add(calibration.id)
                logger.warning(
                    f"Task {task!r} agrees with the upstream on less than {calibration.precision:.1%} of its audited "
                    "calls. Its requests go upstream until it is calibrated again."
                )
        return has_failed

    def _stored(self, calibration: Calibration, agrees: bool) -> bool:
        if self._folder is None:
            return False
        try:
            make_private_folder(self._folder)
            append(self._folder / calibration.id, AGREED if agrees else DIFFERED)
        except OSError:  # as on a full disk, which the record reports
            return False
        return True

    def _caught_up(self, calibration: Calibration) -> DeclineTest:
        key = calibration.id
        if key not in self._tests:
            self._tests[key] = DeclineTest(calibration.precision)
        for byte in self._unread(key):
            if byte in AGREED + DIFFERED:
                self._tests[key].add(byte in AGREED)
        return self._tests[key]

    def _unread(self, key: str) -> bytes:
        if self._folder is None:
            return b""
        start = self._read_bytes.get(key, 0)
        try:
            with (self._folder / key).open("rb") as file:
                start = start if start <= os.fstat(file.fileno()).st_size else 0  # It was deleted, and begun again.
                file.seek(start)
                unread = file.read()
        except FileNotFoundError:
            self._read_bytes[key] = 0
            return b""
        except OSError:
            return b""
        self._read_bytes[key] = start + len(unread)
        return unread
