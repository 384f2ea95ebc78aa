"""Tell whether a bank has been corrected from the record that it is now to be checked against."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from ..bank.history import corrections_of
from ..bank.tasks import Bank
from ..chat.messages import checked_messages
from ..routing.turns import user_turns


def tasks_corrected_from(source: str, bank: Bank, tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """Such a task has learned just the requests that it had wrong, and so would seem to make no mistakes."""
    finished = () if bank.why_inseparable() else bank.manifest.tasks
    files = {task: file for task in finished if (file := corrections_of(bank, task))}
    mistakes = _mistakes_in(source) if files else {}
    tasks = []
    for task, file in files.items():
        kept = tokenizer.batch_decode([row["input_ids"] for row in json.loads(file)])
        requests = mistakes.get(task, set())
        learned = sum(any(all(turn in text for turn in turns) for text in kept) for turns in requests)
        if learned and 2 * learned >= min(len(kept), len(requests)):  # A few mistakes recur by themselves.
            tasks.append(task)
    return tasks


def _mistakes_in(source: str) -> dict[str, set[tuple[str, ...]]]:
    """By task, the user's turns of each exchange that `correct` would take."""
    from ..data.folders import files_at
    from ..data.server_record import exchanges_in, has_record, is_record

    path = Path(source).expanduser()
    mistakes = defaultdict(set)
    for _, exchange in exchanges_in(filter(is_record, files_at(path, None)) if has_record(path) else ()):
        if exchange.get("is_correction") and exchange.get("request"):
            with suppress(ValueError):
                turns = user_turns(checked_messages(exchange["request"]["messages"]))
                mistakes[exchange["task"]].add(tuple(turn.strip() for turn in turns))
    return mistakes
