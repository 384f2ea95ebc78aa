"""The benchmark's streams: ordered tasks, each with training, validation and test examples."""

import json
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any

from ..formats.state_tracking.dialogues import Dialogue, turns_from_json, turns_to_json
from . import examples
from .cache import cached_table
from .corpora import clinc150, multiwoz, sgd, taskmaster
from .corpora.files import Files
from .corpora.splits import Splits, shuffled
from .names import MODES, SPLITS, STATEFUL, STREAMS, WINDOWED_MODES
from .sources import locate

if TYPE_CHECKING:
    from datasets import Dataset, DatasetDict

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Stream:
    readers: dict[str, Callable[[Files], Splits] | None]  # By corpus. None for CLINC150, which has no dialogues.
    tasks: tuple[str, ...]  # In the canonical order.
    modes: tuple[str, ...] = WINDOWED_MODES  # `stateful` takes one annotated state that lasts the dialogue.
    default_mode: str = "e2e"
    caps: dict[str, int] = field(default_factory=dict)
    orders: tuple[tuple[str, ...], ...] = ()  # The published ones. Tasks that they lack are loaded only by name.


_STREAMS = {
    "todcl37": _Stream(
        {"sgd": sgd.read, "taskmaster": taskmaster.read, "multiwoz": multiwoz.read},
        sgd.TASKS + taskmaster.TASKS + multiwoz.TASKS,
    ),
    "sgd": _Stream({"sgd": sgd.read}, sgd.TASKS, MODES),
    "taskmaster": _Stream({"taskmaster": taskmaster.read}, taskmaster.TASKS),
    "multiwoz": _Stream({"multiwoz": multiwoz.read}, multiwoz.TASKS, MODES),
    # The order and the sizes of Table 4 of the MetaLTDS paper.
    "disjoint13": _Stream(
        {"taskmaster": taskmaster.read},
        (
            *("TMB_restaurant", "TMB_food-ordering", "TMA_movie", "TMB_sport", "TMA_coffee", "TMA_pizza", "TMB_movie"),
            *("TMB_hotel", "TMB_flight", "TMA_uber", "TMA_auto", "TMB_music", "TMA_restaurant"),
        ),
        caps={"train": 2000, "validation": 250, "test": 250},
    ),
    "blurry16": _Stream({"sgd": sgd.read_pairs}, sgd.PAIR_TASKS),
    "clinc150": _Stream({"clinc150": None}, clinc150.TASKS, modes=("intent",), default_mode="intent"),
    "sgd15": _Stream(
        {"sgd": sgd.read_services}, sgd.SERVICE_ORDERS[0], (STATEFUL,), STATEFUL, orders=sgd.SERVICE_ORDERS
    ),
}


def published_orders(name: str, tasks: Sequence[str]) -> list[list[str]]:
    """The orders in which a stream's paper learns these tasks. None, unless they come in the first of those."""
    orders = [
        [task for task in order if task in tasks] for order in (_STREAMS[name].orders if name in _STREAMS else ())
    ]
    return orders if orders[:1] == [list(tasks)] else []


def load_stream(
    name: str,
    data_dir: str | os.PathLike[str] | None = None,
    *,
    mode: str | None = None,
    tasks: Sequence[str] | None = None,
    order: int | None = None,
    max_examples: int | Mapping[str, int | None] | None = None,
    seed: int = 42,
) -> "dict[str, DatasetDict]":
    """Load a stream of tasks: task name -> its `train`, `validation` and `test` examples.

    The columns are `task`, `prompt` and `completion`. Dialogues add `dialogue_id`, and `kind` (`api` or `response`).
    In the `stateful` mode a row is a whole dialogue, with its `turns` as JSON; `load_dialogues` reads those.
    A partial corpus gives the tasks that it has, some perhaps with an empty split, and logs what is missing.

    MultiWOZ and CLINC150 have their official splits. Each SGD service, or pair of domains, is cut 7:1:2, and each
    Taskmaster domain 8:1:1. A domain has only the dialogues that stay within it, and a validation or test dialogue is
    dropped if no training dialogue has its intent. The papers' exact SGD split cannot be rebuilt, because it depends on
    a file system's order, and samples and shuffles are our own. For Taskmaster, the original scripts take slot names
    for intents and usually skip one repeated dialogue; we do neither.

    Args:
        name: One of `STREAMS`.
        data_dir: The corpus's folder, or a folder that holds several corpora. `None` downloads the official files.
            Archives such as `sgd.tar.xz` are unpacked into `peft_tcl/` in the cache of `datasets`, which is safe to
            delete between runs.
        mode: One of `MODES`. The default is `e2e` for dialogues; CLINC150 has only `intent`, and `sgd15`
            only `stateful`.
        tasks: The tasks to load, in the order wanted. The default is all of them, in the canonical order.
        order: A seed that shuffles the tasks. For `sgd15`, 1 to 5 are the published orders.
        max_examples: The most examples in each split of each task, or a mapping from split to its cap. The sample
            keeps the corpus's order, does not depend on `tasks` or `order`, and is part of any larger cap's sample.
        seed: The seed of that sample.

    Returns:
        For each task, in order, a `DatasetDict`.

    Raises:
        ValueError: An argument is unknown or out of range, or a corpus file is malformed.
        OSError: The corpus is not in `data_dir`, or its download failed.

    Example:
        >>> tasks = load_stream("clinc150", tasks=["banking", "travel"], max_examples=100)  # doctest: +SKIP
    """
    from datasets import DatasetDict

    if name not in _STREAMS:
        raise ValueError(f"Unknown stream {name!r}. Pass one of {list(STREAMS)}.")
    stream = _STREAMS[name]
    mode = stream.default_mode if mode is None else mode
    if mode not in stream.modes:
        stateful = " That mode is for sgd, sgd15 and multiwoz, which annotate the state." if mode == STATEFUL else ""
        raise ValueError(f"The stream {name!r} has no mode {mode!r}. Pass one of {list(stream.modes)}.{stateful}")
    caps = _caps(max_examples, stream.caps)

    tables: dict[str, Dataset] = {}
    positions: dict[tuple[str, str], list[int]] = defaultdict(list)
    for corpus, files in locate(list(stream.readers), data_dir).items():
        table = _table(corpus, files, stream.readers[corpus], mode)
        keys = list(zip(table["task"][:], table["split"][:], strict=True))
        for position, key in enumerate(keys):
            positions[key].append(position)
        tables.update(dict.fromkeys((task for task, _ in keys), table.remove_columns("split")))

    chosen = _choose_tasks(name, list(tables), tasks)
    if order is not None:
        published = dict(enumerate(published_orders(name, chosen), start=1))
        chosen = published.get(order) or shuffled(chosen, f"order/{order}")
    empty = [f"{task} ({split})" for task in chosen for split in SPLITS if not positions[task, split]]
    if empty:
        logger.warning("The data has no %s examples for: %s.", mode, ", ".join(empty))

    def sample(task: str, split: str) -> "Dataset":
        rows = positions[task, split]
        if split in caps:
            rows = sorted(shuffled(rows, f"{seed}/{task}/{split}")[: caps[split]])
        return tables[task].select(rows)

    return {task: DatasetDict({split: sample(task, split) for split in SPLITS}) for task in chosen}


def load_dialogues(
    name: str, data_dir: str | os.PathLike[str] | None = None, **options: Any
) -> dict[str, dict[str, list[Dialogue]]]:
    """Load a stream's whole dialogues, with their annotated states.

    Args:
        name: `sgd`, `sgd15` or `multiwoz`.
        data_dir: As in `load_stream`.
        **options: Those of `load_stream`. `max_examples` counts dialogues.

    Returns:
        For each task and each of its splits, a list of dialogues.

    Example:
        >>> tasks = load_dialogues("sgd15", max_examples=50)  # doctest: +SKIP
    """
    return {
        task: {
            split: [Dialogue(row["dialogue_id"], task, turns_from_json(row["turns"])) for row in rows.to_list()]
            for split, rows in splits.items()
        }
        for task, splits in load_stream(name, data_dir, mode=STATEFUL, **options).items()
    }


def load_topic_changes(
    data_dir: str | os.PathLike[str] | None = None, split: str = "test", replies: bool = False
) -> list[list[list[str]]]:
    """SGD's dialogues with several services, as `[the user's text, its task]` for each turn.

    `replies` adds the system's reply to each as a third item.
    None of them is for training: `test` has those of SGD's test folder, and `validation` the others.
    """
    _check_split(split)
    files = locate(["sgd"], data_dir)["sgd"]
    rows = ({"split": part, "turns": json.dumps(turns)} for part, turns in sgd.read_topic_changes(files, replies))
    table = cached_table("sgd-topic-changes" + "-replies" * replies, files, ("split", "turns"), rows)
    return [json.loads(row["turns"]) for row in table.to_list() if row["split"] == split]


def load_out_of_scope(data_dir: str | os.PathLike[str] | None = None, split: str = "test") -> list[str]:
    """Load CLINC150's requests that belong to none of its domains.

    Args:
        data_dir: As in `load_stream`.
        split: `train`, `validation` or `test`.

    Returns:
        The requests.

    Example:
        >>> requests = load_out_of_scope(split="validation")  # doctest: +SKIP
    """
    _check_split(split)
    return clinc150.read_out_of_scope(locate(["clinc150"], data_dir)["clinc150"], split)


def _table(corpus: str, files: Files, reader: Callable[[Files], Splits] | None, mode: str) -> "Dataset":
    """All the examples of one corpus, with a `split` column."""
    if reader is None:
        rows = ({**example, "split": split} for split, example in clinc150.read_examples(files))
        return cached_table(corpus, files, (*clinc150.COLUMNS, "split"), rows)
    label = f"{corpus}-{reader.__name__}-{mode}"
    columns = ("task", "dialogue_id", "turns") if mode == STATEFUL else examples.COLUMNS
    return cached_table(label, files, (*columns, "split"), _dialogue_rows(reader, files, mode))


def _dialogue_rows(reader: Callable[[Files], Splits], files: Files, mode: str) -> Iterator[dict[str, str]]:
    for split, dialogues in reader(files).items():
        for dialogue in dialogues:
            if mode == STATEFUL:
                turns = turns_to_json(dialogue.turns)
                yield {"task": dialogue.task, "dialogue_id": dialogue.id, "turns": turns, "split": split}
            else:
                yield from ({**example, "split": split} for example in examples.dialogue_examples(dialogue, mode))


def _choose_tasks(name: str, found: list[str], wanted: Sequence[str] | None) -> list[str]:
    official = _STREAMS[name].tasks
    available = [task for task in official if task in found] + [task for task in found if task not in official]
    if not available:
        raise ValueError(f"The data holds no example of any task of {name!r}. Pass more of the corpus as data_dir.")
    if wanted is None:
        absent = [task for task in official if task not in found]
        if absent:
            logger.warning("The data lacks %d of the tasks of %s: %s.", len(absent), name, ", ".join(absent))
        return [task for task in available if task in official] if _STREAMS[name].orders else available
    chosen = [wanted] if isinstance(wanted, str) else list(wanted)
    if not chosen or len(set(chosen)) < len(chosen):
        raise ValueError(f"tasks must name at least one task and none twice, got {chosen}. Omit it to load all.")
    for task in chosen:
        if task not in available:
            problem = f"The data has no examples of {task!r}" if task in official else f"Unknown task {task!r}"
            raise ValueError(f"{problem}. The tasks of {name!r} in this data are {available}. Pass some of these.")
    return chosen


def _check_split(split: str) -> None:
    if split not in SPLITS:
        raise ValueError(f"Unknown split {split!r}. Pass one of {list(SPLITS)}.")


def _caps(max_examples: int | Mapping[str, int | None] | None, own: dict[str, int]) -> dict[str, int]:
    """The lower of the caller's cap and the stream's own, for each split that has either."""
    caps = dict(own)
    asked = max_examples if isinstance(max_examples, Mapping) else dict.fromkeys(SPLITS, max_examples)
    for split, cap in asked.items():
        _check_split(split)
        if cap is None:
            continue
        if isinstance(cap, bool) or not isinstance(cap, Integral) or cap < 0:
            raise ValueError(f"max_examples must be a whole number, 0 or more, got {cap!r}. Omit it to keep all.")
        caps[split] = min(int(cap), caps.get(split, int(cap)))
    return caps
