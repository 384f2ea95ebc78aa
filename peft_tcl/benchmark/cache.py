"""What a run's evaluations have computed, kept on disk so that a resumed run need not compute it again."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from ..evaluation.prediction import Cache
from .files import read_record, write_record


class StoredCache:
    """A file for each step. `keys` are those of all the run's test cases, which the files refer to by position."""

    def __init__(self, folder: Path, keys: Iterable[str], finished_steps: int) -> None:
        self.cache = Cache()
        self._folder = folder
        self._positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
        keys = list(self._positions)
        for path in filter(Path.exists, map(self._path, range(1, finished_steps + 1))):
            record = read_record(path)
            for kind, values in vars(self.cache).items():
                for task, position, *rest, value in record.get(kind, ()):
                    values[task, keys[position], *rest] = value
        self._saved = self._sizes()

    def save(self, step: int) -> None:
        """Write what is new since the last step."""
        record = {}
        for kind, values in vars(self.cache).items():
            new = islice(values.items(), self._saved[kind], None)
            record[kind] = [[task, self._positions[key], *rest, value] for (task, key, *rest), value in new]
        write_record(self._path(step), record, indent=None)
        self._saved = self._sizes()

    def _sizes(self) -> dict[str, int]:
        return {kind: len(values) for kind, values in vars(self.cache).items()}

    def _path(self, step: int) -> Path:
        return self._folder / f"{step}.json"
