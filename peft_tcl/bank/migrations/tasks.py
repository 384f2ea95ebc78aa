"""Take out of a task of format version 1 what only a few of its conversations had."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from ...privacy.sharing import LEAST_FOR_COUNTS, is_plain
from ..archive import Archive, Line
from ..manifest import CHAT, DIALOGUE, ENDINGS, FORMAT_VERSION, UNCOUNTED
from ..snapshot import Snapshot
from ..tasks import Bank

logger = logging.getLogger(__name__)

_SKETCH = "0.sketch"  # in a snapshot

LEAST_FOR_DIALOGUES = 9  # A stateful task's sketch counts one opening turn eight times.

Info = dict[str, Any]
Digests = dict[str, str]  # of versions that have shed something, by the ones that they had


def migrate(bank: Bank) -> None:
    """Shed the rare counts and values of version 1, from the tasks and from their earlier versions."""
    if bank.why_inseparable():
        migrate_tasks(bank)
        return
    digests = _shed_versions(bank.archive) if bank.config.format_version < FORMAT_VERSION else {}
    before = {name: Snapshot.of(bank, name).digest for name in _with_rare_details(bank)}
    migrate_tasks(bank)
    digests |= {digest: Snapshot.of(bank, name).digest for name, digest in before.items()}
    if digests:
        bank.archive.lines.update({name: _renamed(line, digests) for name, line in bank.archive.lines.items()})


def migrate_tasks(bank: Bank) -> None:
    """For a copy that has no earlier versions. A bank of any format may have imported a task of version 1."""
    shed = [name for name in bank.manifest.tasks if shed_task(bank, name)]
    if shed:
        logger.warning(
            f"In format version 2, {shed} have shed the rare word counts and values that could reveal a customer's "
            "details. Their weights are unchanged, and may know some until the tasks are trained anew."
        )
    bank.config.format_version = FORMAT_VERSION


def _with_rare_details(bank: Bank) -> list[str]:
    tasks = zip(bank.manifest.tasks, bank.shared.sketch, strict=True)
    return [name for name, sketch in tasks if _without_rare_details(sketch, bank.manifest.task_info.get(name, {}))]


def _shed_versions(archive: Archive) -> Digests:
    digests = {}
    for version in (each for line in archive.lines.values() for each in line.versions):
        old = Snapshot.from_bytes(archive.read(version.file) or b"", version.digest)
        if old and (shed := _without_rare_details(old.tensors[_SKETCH], old.info)):
            sketch, info = shed
            manifest = replace(old.manifest, task_info=dict.fromkeys(old.manifest.task_info, info))
            new = Snapshot(old.tensors | {_SKETCH: sketch}, manifest)
            digests[version.digest] = new.digest
            archive.held[replace(version, digest=new.digest).file] = new.to_bytes()
    return digests


def _renamed(line: Line, digests: Digests) -> Line:
    def new(digest: str | None) -> str | None:
        return digests.get(digest or "", digest)

    versions = (
        replace(each, digest=digests.get(each.digest, each.digest), parent=new(each.parent)) for each in line.versions
    )
    return replace(line, versions=tuple(versions), head=new(line.head))


def _without_rare_details(sketch: torch.Tensor, info: Info) -> tuple[torch.Tensor, Info] | None:
    """A task's sketch and info without rare counts and values, or None if they have none."""
    shed = info | {key: copy.deepcopy(info[key]) for key in (CHAT, DIALOGUE) if key in info}
    _free_arguments(shed.get(CHAT, {}))
    _open_slots(shed.get(DIALOGUE, {}))
    if UNCOUNTED not in info and sketch.any():
        is_rare = sketch < (LEAST_FOR_DIALOGUES if DIALOGUE in info else LEAST_FOR_COUNTS)
        rare = (sketch * is_rare).view(2, -1)
        shed[UNCOUNTED] = [rare.sum(1).tolist(), rare.count_nonzero(dim=1).tolist()]
        sketch = sketch.masked_fill(is_rare, 0)
        if ENDINGS in info:
            counters, counts = torch.tensor(shed.pop(ENDINGS))
            is_kept = sketch.cpu()[counters] > 0
            shed |= {ENDINGS: [counters[is_kept].tolist(), counts[is_kept].tolist()]} if is_kept.any() else {}
    return None if shed == info else (sketch, shed)


def shed_task(bank: Bank, name: str) -> bool:
    """Whether this finished task had any rare details, which it now has not."""
    info = bank.manifest.task_info.get(name, {})
    row = bank.index_of(name)
    shed = _without_rare_details(bank.shared.sketch[row], info)
    if shed is None:
        return False
    bank.shared.put_row("sketch", row, shed[0])
    bank.update(task_info={**bank.manifest.task_info, name: shed[1]})
    return True


def _free_arguments(chat: Info) -> None:
    """An argument that was held to what is said and to some stored values becomes free text. The weights know them."""
    for copied in chat.get("called", {}).values():
        for key in [key for key, values in copied.items() if not _may_be_stored(values, chat)]:
            del copied[key]


def _open_slots(schema: Info) -> None:
    for slot, values in schema.get("values", {}).items():
        if values and not _may_be_stored(values, schema):
            schema["values"][slot] = None


def _may_be_stored(values: Iterable[str], record: Info) -> bool:
    return all(is_plain(value) or value in record.get("shared", ()) for value in values)


def lacks_endings(sketch: torch.Tensor, info: Info) -> bool:
    """Version 1 began without them. Those of an update alone would be too few for the sketch's counts."""
    return ENDINGS not in info and bool(sketch.any())
