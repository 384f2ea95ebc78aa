"""Group examples by task."""

from collections import defaultdict

from datasets import Dataset


def split_by_task(dataset: Dataset) -> dict[str, Dataset]:
    """Split a dataset by its `task` column. Tasks come in order of first appearance, and rows keep their order.

    Example:
        >>> tasks = split_by_task(Dataset.from_dict({"task": ["taxi", "hotel", "taxi"], "prompt": ["a", "b", "c"]}))
        >>> {name: list(rows["prompt"]) for name, rows in tasks.items()}
        {'taxi': ['a', 'c'], 'hotel': ['b']}
    """
    if "task" not in dataset.column_names:
        raise ValueError(f"Cannot split by task: the dataset has no 'task' column, only {dataset.column_names}.")
    indices: dict[str, list[int]] = defaultdict(list)
    for index, task in enumerate(dataset["task"][:]):
        indices[task].append(index)
    return {task: dataset.select(rows) for task, rows in indices.items()}
