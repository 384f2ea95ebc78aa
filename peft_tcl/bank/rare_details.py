"""Take out of a task what only a few of its conversations had. Tasks of format version 1 kept that."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..privacy.sharing import LEAST_FOR_COUNTS, is_plain
from .manifest import CHAT, DIALOGUE, ENDINGS, UNCOUNTED
from .tasks import Bank

Info = dict[str, Any]

LEAST_FOR_DIALOGUES = 9  # A stateful task's sketch counts one opening turn eight times.


def uncounted_in(info: Mapping[str, Any]) -> list[list[int]]:
    """What a task's sketch leaves out: how many tokens and pairs, and how many different ones of each."""
    return info.get(UNCOUNTED, [[0, 0], [0, 0]])


def with_uncounted(info: Mapping[str, Any], tokens: torch.Tensor, pairs: torch.Tensor) -> list[list[int]]:
    """`uncounted_in`, once tokens and pairs with these counts are left out too."""
    more = [[int(tokens.sum()), int(pairs.sum())], [int(tokens.count_nonzero()), int(pairs.count_nonzero())]]
    return (torch.tensor(uncounted_in(info)) + torch.tensor(more)).tolist()


def without_rare_details(sketch: torch.Tensor, info: Info) -> tuple[torch.Tensor, Info] | None:
    """A task's sketch and info without rare counts and values, or None if they have none."""
    shed = info | {key: copy.deepcopy(info[key]) for key in (CHAT, DIALOGUE) if key in info}
    _free_arguments(shed.get(CHAT, {}))
    _open_slots(shed.get(DIALOGUE, {}))
    if UNCOUNTED not in info and sketch.any():
        is_rare = sketch < (LEAST_FOR_DIALOGUES if DIALOGUE in info else LEAST_FOR_COUNTS)
        shed[UNCOUNTED] = with_uncounted(info, *(sketch * is_rare).view(2, -1))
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
    shed = without_rare_details(bank.shared.sketch[row], info)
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
