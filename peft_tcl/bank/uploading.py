"""Put a saved bank on the Hub, and keep what people have written in its card there."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi, ModelCard
from huggingface_hub.errors import RemoteEntryNotFoundError

from .card import CARD_NAME, merge_into_card, write_card
from .saving import BANK_FILES


def upload_bank(
    folder: str | Path,
    repo_id: str,
    message: str | None,
    token: str | None = None,
    revision: str | None = None,
    files: Sequence[str] = BANK_FILES,
    blocking: bool = True,
    metadata: Mapping[str, object] | None = None,
) -> CommitInfo | Future[CommitInfo]:
    """Upload these `files` of a saved bank as they are now, and nothing else that its folder holds.

    The card that goes up is the Hub's, with what the folder's card and `metadata` add. A missing branch is made.
    """
    api = HfApi(token=token)
    copy = tempfile.TemporaryDirectory()
    for name in files:
        if Path(folder, name).is_file():
            Path(copy.name, name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(Path(folder, name), Path(copy.name, name))

    def upload() -> CommitInfo:
        with copy as staged:
            if revision not in (None, "main") and not str(revision).startswith("refs/pr/"):
                api.create_branch(repo_id, branch=str(revision), exist_ok=True)
            merge_into_card(staged, _card_on_hub(api, repo_id, revision), metadata)
            write_card(staged, repo_id, revision)
            return api.upload_folder(repo_id=repo_id, folder_path=staged, commit_message=message, revision=revision)

    return upload() if blocking else api.run_as_future(upload)


def _card_on_hub(api: HfApi, repo_id: str, revision: str | None) -> ModelCard | None:
    """Never from the cache, which would stand in for a Hub that does not answer."""
    with tempfile.TemporaryDirectory() as cache:
        try:
            return ModelCard.load(Path(api.hf_hub_download(repo_id, CARD_NAME, revision=revision, cache_dir=cache)))
        except RemoteEntryNotFoundError:
            return None
