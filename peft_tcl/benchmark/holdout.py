"""Cut test examples off data that brings none."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..chat.notes import Notes
from ..chat.records import conversation_of
from ..dialogue.corpora.splits import shuffled
from ..formats.state_tracking.dialogues import Dialogue, DialogueSet
from ..privacy.sharing import whole_conversations
from ..routing.turns import user_turns

if TYPE_CHECKING:
    from datasets import Dataset


def request_of(example: Mapping[str, Any] | Dialogue) -> str:
    """A prompt, or what the user says in a conversation, a turn a line."""
    if isinstance(example, Dialogue):
        return "".join(f"{user.text}\n" for user, _ in example.exchanges())
    if not example.get("messages"):
        return example["prompt"]
    return "".join(f"{text}\n" for text in user_turns(conversation_of(example, Notes(), "").messages))


def hold_out(
    task: str, dataset: Dataset | DialogueSet, share: float, seed: int, caps: Mapping[str, int | None]
) -> dict[str, Dataset]:
    """A seeded `train` and `test` split of one task, each then sampled down to its cap.

    The cut is between conversations, or between different prompts, so that neither a later turn nor a copy of a test
    example is trained on. Each side gets at least one.
    """
    if not 0 < share < 1:
        raise ValueError(f"--test-share must be above 0 and below 1; got {share}.")
    keys = _conversation_keys(dataset)
    groups = list(dict.fromkeys(keys))
    if len(groups) < 2:
        raise ValueError(
            f"Task {task!r} has only one dialogue or prompt, so none can be held out. Add more, or pass --test-data."
        )
    size = min(max(round(share * len(groups)), 1), len(groups) - 1)
    held_out = set(shuffled(groups, f"{seed}/{task}/cut")[:size])

    splits = {}
    for split in ("train", "test"):
        rows = [row for row, key in enumerate(keys) if (key in held_out) == (split == "test")]
        kept = sorted(shuffled(rows, f"{seed}/{task}/{split}")[: caps.get(split)])
        splits[split] = DialogueSet(dataset[row] for row in kept) if isinstance(dataset, list) else dataset.select(kept)
    return splits


def _conversation_keys(dataset: Dataset | DialogueSet) -> list[str]:
    """Rows of one conversation get the same key. A log may have a row for each request, with the turns before it."""
    requests = [request_of(example) for example in dataset]
    if isinstance(dataset, list):
        return requests
    if "messages" in dataset.column_names:
        requests = [requests[row] for row in whole_conversations(requests)]
    return [row.get("dialogue_id") or request for row, request in zip(dataset, requests, strict=True)]
