"""Bring what an earlier release stored up to date. docs/format.md says what each version changed."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace

from .archive import Archive, Line
from .manifest import FORMAT_VERSION
from .rare_details import shed_task, without_rare_details
from .snapshot import Snapshot
from .tasks import Bank

logger = logging.getLogger(__name__)

_SKETCH = "0.sketch"  # in a snapshot

Digests = dict[str, str]  # of versions that have shed something, by the ones that they had


def migrate_arguments(saved: Mapping[str, object]) -> dict[str, object]:
    """The training arguments of a checkpoint or a benchmark's run, with what version 1 did and did not record."""
    return {**saved, **{name: False for name in ("schemas_in_prompt", "replace_identifiers") if name not in saved}}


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
    return [name for name, sketch in tasks if without_rare_details(sketch, bank.manifest.task_info.get(name, {}))]


def _shed_versions(archive: Archive) -> Digests:
    digests = {}
    for version in (each for line in archive.lines.values() for each in line.versions):
        old = Snapshot.from_bytes(archive.read(version.file) or b"", version.digest)
        if old and (shed := without_rare_details(old.tensors[_SKETCH], old.info)):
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
