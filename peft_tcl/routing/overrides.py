"""Overrides, stored as `pins`: requests that a correction has given to a task, or to none, whatever the scorers say.

A `key` hashes the user's turns in lower case, with each identifier's kind in its place. Format version 1 hashed the
identifiers too. An `embedding` is the encoder's probe and then the last turn's embedding, in fp16 and base64.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..bank.manifest import PINS, damaged
from ..bank.prototypes import is_same_probe
from ..bank.tasks import Bank, cached_until_changed
from ..privacy.identifiers import masked
from .encoder import SentenceEncoder
from .prototypes import encoder_in_use
from .turns import is_short

NO_TASK = -1
ALIKE = 0.85  # the cosine from which a pin holds for another wording too. Chosen on CLINC150's validation data.


def add_overrides(bank: Bank, holder: str, requests: Sequence[Sequence[str]], belong: bool) -> None:
    """Record with the task `holder` that these requests `belong` to it, or to no task. Each is the user's turns."""
    infos = bank.manifest.task_info
    order = 1 + max((pin["order"] for info in infos.values() for pin in info.get(PINS, ())), default=0)
    encoder = encoder_in_use(bank)
    pins = {pin["key"]: pin for pin in infos.get(holder, {}).get(PINS, ())}
    for turns in requests:
        pin = {"key": key_of(turns), "belongs": belong, "order": order}
        last = masked(turns[-1])
        if encoder and _stands_alone(len(turns) - 1, last):
            vector = torch.cat([encoder.probe, encoder.embed([last])[0]])
            pin["embedding"] = base64.b64encode(vector.half().numpy().tobytes()).decode()
        pins[pin["key"]] = pin
    bank.record(holder, {PINS: list(pins.values())})


@dataclass(frozen=True)
class Overrides:
    """A bank's pins, each with the position of its task or `NO_TASK`. Of two for one request, the later counts."""

    exact: dict[str, int]
    encoder: SentenceEncoder | None
    embeddings: dict[str, torch.Tensor]  # of those that hold for other wordings, under the same keys

    @classmethod
    def of(cls, bank: Bank | None) -> Overrides | None:
        """None if there are none."""
        try:
            return None if bank is None else cls._read(bank)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise damaged(f"its corrected routes cannot be read ({error})") from error

    @staticmethod
    @cached_until_changed
    def _read(bank: Bank) -> Overrides | None:
        infos = bank.manifest.task_info
        found = [(pin, task) for task in bank.manifest.tasks for pin in infos.get(task, {}).get(PINS, ())]
        latest = {pin["key"]: (pin, task) for pin, task in sorted(found, key=lambda each: each[0]["order"])}
        exact = {key: bank.index_of(task) if pin["belongs"] else NO_TASK for key, (pin, task) in latest.items()}
        encoder = encoder_in_use(bank) if exact else None
        embeddings = {}
        for key, (pin, _) in latest.items():
            if encoder and "embedding" in pin:
                vector = torch.frombuffer(bytearray(base64.b64decode(pin["embedding"])), dtype=torch.float16).float()
                if is_same_probe(vector[: len(encoder.probe)], encoder.probe):
                    embeddings[key] = vector[len(encoder.probe) :]
        return Overrides(exact, encoder, embeddings) if exact else None

    def along(self, turns: Sequence[str]) -> list[int | None]:
        """For each of the user's turns of a conversation, where it is pinned, if it is."""
        keys_of_version_1 = _keys(turns)
        turns = list(map(masked, turns))
        both = zip(_keys(turns), keys_of_version_1, strict=True)
        pinned = [self.exact.get(key, self.exact.get(old_key)) for key, old_key in both]
        places = [place for place, text in enumerate(turns) if pinned[place] is None and _stands_alone(place, text)]
        if self.encoder and self.embeddings and places:
            keys = list(self.embeddings)
            embeddings = torch.stack(list(self.embeddings.values()))
            cosines, nearest = (self.encoder.embed([turns[place] for place in places]) @ embeddings.T).max(1)
            for place, cosine, row in zip(places, cosines.tolist(), nearest.tolist(), strict=True):
                pinned[place] = self.exact[keys[row]] if cosine >= ALIKE else None
        return pinned


def _stands_alone(place: int, text: str) -> bool:
    """A short answer within a conversation means nothing without it."""
    return place == 0 or not is_short(text)


def key_of(turns: Sequence[str]) -> str:
    """The same for all the requests that one pin names, whatever their identifiers."""
    return _keys(list(map(masked, turns)))[-1]


def _keys(turns: Sequence[str]) -> list[str]:
    """For each turn, a hash of the conversation so far that ignores case and spacing."""
    digest = hashlib.sha256()
    keys = []
    for text in turns:
        digest.update(f"{' '.join(text.casefold().split())}\n".encode(errors="replace"))
        keys.append(digest.hexdigest()[:24])
    return keys
