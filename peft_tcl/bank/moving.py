"""Move finished tasks from one bank to another."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from .detached import DetachedBank
from .manifest import END_OF_TOOLS, MEMORY_PREFIX, NATIVE_CALLS, Manifest
from .prototypes import check_same_encoder
from .tasks import DEFAULT_TASK, Bank, check_name

logger = logging.getLogger(__name__)

Names = Sequence[str] | Mapping[str, str] | None


def exported(source: Bank, names: Names = None, memory: bool = False) -> DetachedBank:
    """A new bank with only these tasks. What its tasks share starts afresh, since the old one saw them all."""
    source.check_separable("export")
    detached = DetachedBank(source.config, source.base)
    copy_tasks(detached.bank, source, names, memory)
    method = source.manifest.info.get("method")
    if method:
        detached.bank.update(info={**detached.bank.manifest.info, "method": method})
    return detached


def copy_tasks(target: Bank, source: Bank, names: Names = None, memory: bool = False) -> list[str]:
    """Append tasks of `source` to `target`, and return their names there. If this raises, nothing has changed."""
    for bank in (target, source):
        bank.check_separable("import")
    _check_compatible(target, source)
    renamed = _chosen(source, names)
    check_same_encoder(target.manifest, target.config.router_encoder, source.manifest, list(renamed))
    target.check_all_finished()
    taken = [name for name, count in Counter([*target.manifest.tasks, *renamed.values()]).items() if count > 1]
    if taken:
        raise ValueError(f"The task names {taken} would be there twice. Rename those tasks, or leave them out.")

    had_tasks = bool(target.manifest.tasks)
    with target.undone_on_error():
        if target.manifest.open_task is not None:
            target.delete_task(DEFAULT_TASK)
        target.append_tasks(source, renamed)
        task_info = dict(target.manifest.task_info)
        for name in () if memory else task_info.keys() & renamed.values():
            task_info[name] = {key: info for key, info in task_info[name].items() if not key.startswith(MEMORY_PREFIX)}
        formats = [source.manifest.prompt_format, *([target.manifest.prompt_format] if had_tasks else [])]
        target.update(task_info=task_info, prompt_format=widest_format(formats))
    return list(renamed.values())


def _chosen(source: Bank, names: Names) -> dict[str, str]:
    """Each chosen task's name in the source, and its new one."""
    open_task = source.manifest.open_task
    if names is None:
        names = [task for task in source.manifest.tasks if task != open_task] or source.task_names
        if open_task is not None and open_task not in names:
            logger.warning(f"Task {open_task!r} is still open, and is left out.")
    names = [names] if isinstance(names, str) else names
    renamed = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    if not renamed:
        raise ValueError(f"No task is chosen. The bank has {source.task_names}.")
    for old, new in renamed.items():
        source.index_of(old)
        check_name(new)
        if old == open_task:
            raise ValueError(
                f"Task {old!r} is still open in its bank, and only finished ones travel. Call finish_task()."
            )
    return renamed


def _check_compatible(target: Bank, source: Bank) -> None:
    differing = _differences(source.config.structure(), target.config.structure())
    if differing:
        raise ValueError(f"The banks' settings differ: {differing}. Tasks travel only between banks made alike.")
    source.base.check_same(target.base)
    check_same_format(target.manifest, source.manifest)


def widest_format(formats: Sequence[dict[str, Any] | None]) -> dict[str, Any] | None:
    """Of formats that differ only in whether they render tools, one that does."""
    return max(formats, key=lambda each: len((each or {}).get("chat_template") or ""))


def check_same_format(target: Manifest, source: Manifest) -> None:
    theirs = _without_tools(source)
    ours = _without_tools(target)
    if target.tasks and theirs != ours:
        raise ValueError(
            f"The banks' prompt formats differ: {_differences(theirs, ours)}. A bank has one format, so "
            "train both with the same tokenizer, separator and chat template."
        )
    templates = [(each.prompt_format or {}).get("chat_template") or "" for each in (target, source)]
    if target.tasks and len({NATIVE_CALLS in text for text in templates if END_OF_TOOLS in text}) > 1:
        raise ValueError(
            "One bank's tasks write calls as JSON, and the other's in the chat template's own notation. "
            "A bank has one format, so train the task again in the bank that is to have it."
        )


def _without_tools(manifest: Manifest) -> dict[str, object]:
    """The prompt format, less an addition to its template that changes no prompt without tools."""
    saved = dict(manifest.prompt_format or {})
    return saved | ({"chat_template": text.rpartition(END_OF_TOOLS)[2]} if (text := saved.get("chat_template")) else {})


def _differences(theirs: Mapping[str, object], ours: Mapping[str, object]) -> str:
    keys = [key for key in {**theirs, **ours} if theirs.get(key) != ours.get(key)]
    return "; ".join(f"{key} is {theirs.get(key)!r:.60} there and {ours.get(key)!r:.60} here" for key in keys)
