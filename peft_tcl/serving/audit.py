"""Notice that a task agrees with the upstream less often than its calibration promised.

Audits count against a version of a task, however often that is calibrated. Only later traffic can answer them.
"""

from __future__ import annotations

import logging
import math
import os
import re
import threading
from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from ..bank.calibration import Calibration
from .record import AUDITS, append, make_private_folder

logger = logging.getLogger(__name__)

RISK = 0.01  # that a task which keeps its promise is ever suspended, however long it runs
DECLINES = np.array([0.02, 0.1, 0.5])  # the shares by which the precision may have fallen
AGREED, DIFFERED = "+", "-"
_AUDIT = re.compile(r"(\d{4}-\d\d-\d\d) (0\.\d+) ([+-])\n")  # its day, the precision then promised, and its result


class DeclineTest:
    """A sequential test, which may be looked at after every audit.

    The evidence is a weighted mean of likelihood ratios, over the size of a decline and the audit at which it began.
    So a long good run hides no later decline. While each audit agrees with at least the chance `promised`, the mean
    is a supermartingale that starts at 1. By Ville's inequality it reaches `1 / RISK` with at most the chance `RISK`.
    """

    def __init__(self) -> None:
        self._evidence = np.full(len(DECLINES), -np.inf)  # as logarithms
        self.audits = 0
        self.has_failed = False

    def add(self, agrees: bool, promised: float) -> None:
        self.audits += 1
        weight = 1 / (self.audits * (self.audits + 1) * len(DECLINES))  # of a decline that begins here. They sum to 1.
        ratios = 1 - DECLINES if agrees else (1 - promised * (1 - DECLINES)) / (1 - promised)
        self._evidence = np.logaddexp(self._evidence, math.log(weight)) + np.log(ratios)
        self.has_failed |= bool(np.logaddexp.reduce(self._evidence) >= -math.log(RISK))


@dataclass
class _Standing:
    """That of one version of a task. After a failure, a new test begins with the next day."""

    test: DeclineTest = field(default_factory=DeclineTest)
    failed_on: str = ""  # the day of the last failure
    read_bytes: int = 0  # of its file

    def add(self, lines: str) -> None:
        for day, promised, result in _AUDIT.findall(lines):
            if day > self.failed_on:
                self.test.add(result == AGREED, float(promised))
            if self.test.has_failed:
                self.failed_on = day
                self.test = DeclineTest()


class Audits:
    """The test of each task's version. All servers that have one `record` share them, also across restarts.

    The files hold no text and do not expire, so that deleting old days brings no suspended task back.
    """

    def __init__(self, record: Path | None) -> None:
        self._folder = record / AUDITS if record else None
        self._standings: dict[str, _Standing] = defaultdict(_Standing)
        self._reported: set[str] = set()
        self._lock = threading.Lock()

    def add(self, task: str, calibration: Calibration, agrees: bool) -> None:
        promised = min(calibration.precision, 1 - 1e-9)
        line = f"{datetime.now(UTC).date()} {promised} {AGREED if agrees else DIFFERED}\n"
        with self._lock:
            standing = self._caught_up(calibration.version)
            if not self._stored(calibration.version, line):
                standing.add(line)
        self.is_suspended(task, calibration)

    def is_suspended(self, task: str, calibration: Calibration) -> bool:
        """Whether this version has failed its audits, and the calibration is not from days after that."""
        with self._lock:
            day = self._caught_up(calibration.version).failed_on
            is_suspended = bool(day) and calibration.recorded_since <= day
            if is_suspended and calibration.id not in self._reported:
                self._reported.add(calibration.id)
                logger.warning(
                    f"Task {task!r} agreed with the upstream on too few of its audited calls, and is suspended. "
                    f"Correct or update it, or calibrate it on a folder with only the record's days after {day}."
                )
        return is_suspended

    def _stored(self, version: str, line: str) -> bool:
        if self._folder is None:
            return False
        try:
            make_private_folder(self._folder)
            append(self._folder / version, line.encode())
        except OSError:  # as on a full disk, which the record reports
            return False
        return True

    def _caught_up(self, version: str) -> _Standing:
        standing = self._standings[version]
        if self._folder is None:
            return standing
        try:
            with (self._folder / version).open("rb") as file:
                if standing.read_bytes > os.fstat(file.fileno()).st_size:  # It was deleted, and begun again.
                    standing.read_bytes = 0
                file.seek(standing.read_bytes)
                unread = file.read()
        except FileNotFoundError:
            standing.read_bytes = 0
        except OSError:
            pass
        else:
            whole = unread[: unread.rfind(b"\n") + 1]  # Another server may be writing.
            standing.read_bytes += len(whole)
            standing.add(whole.decode(errors="replace"))
        return standing
