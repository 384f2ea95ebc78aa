"""CLINC150 (Larson et al., 2019): single requests, each labelled with an intent."""

from collections.abc import Iterator
from pathlib import Path

from .files import Files
from .reading import corpus_error, read_json

FOLDERS = ("clinc150", "oos-eval")
LAYOUT = "data_full.json and domains.json"

COLUMNS = ("task", "prompt", "completion")
TASKS = (
    *("banking", "credit_cards", "kitchen_and_dining", "home", "auto_and_commute"),
    *("travel", "utility", "work", "small_talk", "meta"),
)
_KEYS = {"train": "train", "validation": "val", "test": "test"}


def find(folder: Path) -> Files:
    """The requests and the domains. Neither is of use alone."""
    for root in (folder, folder / "data"):
        paths = {name: root / name for name in ("data_full.json", "domains.json")}
        if all(path.is_file() for path in paths.values()):
            return Files(paths)
    return Files({})


def read_examples(files: Files) -> Iterator[tuple[str, dict[str, str]]]:
    """`(split, example)` for each request that is in scope. Its task is its intent's domain."""
    intents = read_json(files.paths["domains.json"], dict[str, list[str]])
    domains = {intent: domain for domain in intents for intent in intents[domain]}
    for split, key in _KEYS.items():
        for index, (request, intent) in enumerate(_requests(files, key)):
            if intent not in domains:
                problem = f"expected an intent of domains.json in entry {index} of {key!r}, got {intent!r}"
                raise corpus_error(files.paths["data_full.json"], problem)
            yield split, {"task": domains[intent], "prompt": request, "completion": intent}


def read_out_of_scope(files: Files, split: str) -> list[str]:
    """The requests that belong to no domain."""
    return [request for request, _ in _requests(files, f"oos_{_KEYS[split]}")]


def _requests(files: Files, key: str) -> list[tuple[str, str]]:
    corpus = read_json(files.paths["data_full.json"], dict[str, list[tuple[str, str]]])
    if key not in corpus:
        raise corpus_error(files.paths["data_full.json"], f"expected the key {key!r}")
    return corpus[key]
