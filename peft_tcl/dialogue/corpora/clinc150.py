"""CLINC150 (Larson et al., 2019): single requests, each labelled with an intent."""

from collections.abc import Iterator
from pathlib import Path

from .files import Files
from .reading import CorpusError, field, read_json, strings, within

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
    with within(files.paths["domains.json"]):
        domains = {
            intent: domain
            for domain, intents in read_json(files.paths["domains.json"], dict).items()
            for intent in strings(intents, f"the intents of {domain!r}")
        }
    with within(files.paths["data_full.json"]):
        corpus = read_json(files.paths["data_full.json"], dict)
        for split, key in _KEYS.items():
            for index, (request, intent) in enumerate(_requests(corpus, key)):
                if intent not in domains:
                    raise CorpusError(f"expected an intent of domains.json in entry {index} of {key!r}, got {intent!r}")
                yield split, dict(zip(COLUMNS, (domains[intent], request, intent), strict=True))


def read_out_of_scope(files: Files, split: str) -> list[str]:
    """The requests that belong to no domain."""
    with within(files.paths["data_full.json"]):
        corpus = read_json(files.paths["data_full.json"], dict)
        return [request for request, _ in _requests(corpus, f"oos_{_KEYS[split]}")]


def _requests(corpus: dict, key: str) -> list[list[str]]:
    return [
        strings(entry, f"entry {index} of {key!r}", length=2) for index, entry in enumerate(field(corpus, key, list))
    ]
