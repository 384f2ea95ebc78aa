"""The frozen sentence encoder, which places texts of like meaning near each other."""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment
from transformers import AutoModel, AutoTokenizer
from transformers.utils import cached_file

from ..chat.cache_scope import current_scope
from .batching import by_length

MAX_TOKENS = 128  # of a text's end, where a window of dialogue has its last turn
BATCH_TOKENS = 2048
REMEMBERED = 16_384  # embeddings, so that each turn of a conversation is encoded once
PROBE_WIDTH = 32
# These, and the use made of them, are part of the saved format. They have nothing in common but being sentences.
UNRELATED = (
    *("The next train leaves at a quarter to eleven.", "how do i grow tomatoes", "Please reset my password"),
    *("Who painted that ceiling?", "my knee has been hurting since monday", "Turn the volume down."),
    *("What does this error message mean?", "I would like a refund for these shoes", "tell me about black holes"),
    *("Is it going to snow tomorrow?", "She scored twice in the second half.", "convert three cups to litres"),
    *("The contract ends in March.", "find a song with a saxophone solo", "Our dog ate a sock!", "interest rates"),
)


class SentenceEncoder:
    """A Transformers model with the pooling that Sentence Transformers gives it, or else the mean of its tokens."""

    def __init__(self, name: str, device: torch.device) -> None:
        # Weights that the file lacks are drawn at random, and FSDP would load any model on its first process alone.
        with torch.random.fork_rng(devices=[]), patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            self._model = AutoModel.from_pretrained(name, dtype=torch.float32).to(device).eval()
        if self._model.config.is_encoder_decoder:
            raise ValueError("it is an encoder-decoder")
        self._tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left", padding_side="right")
        path = cached_file(name, "1_Pooling/config.json", _raise_exceptions_for_missing_entries=False)
        pooling = json.loads(Path(path).read_bytes()) if path else {}
        self._pooling = next(
            (mode for mode in ("cls_token", "lasttoken") if pooling.get(f"pooling_mode_{mode}")),
            pooling.get("pooling_mode", "mean"),
        )
        self._limit = min(MAX_TOKENS, self._tokenizer.model_max_length)
        self._lock = threading.Lock()
        self._known: OrderedDict[tuple[str, str], torch.Tensor] = OrderedDict()

        # Some encoders, such as E5, put all texts in a narrow cone. Only those are centred.
        unrelated = self._raw(UNRELATED)
        cosine = ((unrelated @ unrelated.T).sum() - len(unrelated)) / (len(unrelated) * (len(unrelated) - 1))
        self._origin = unrelated.mean(0) * ((cosine - 0.2) / 0.3).clamp(0, 1)
        self.probe = unrelated[0, :PROBE_WIDTH].clone()

    def embed(self, texts: Sequence[str]) -> torch.Tensor:
        """`(texts, width)` on the CPU, each row of length 1."""
        scope = current_scope()
        with self._lock:
            found = {text: self._known[scope, text] for text in texts if (scope, text) in self._known}
            for text in found:
                self._known.move_to_end((scope, text))
        if new := [text for text in dict.fromkeys(texts) if text not in found]:
            fresh = {
                text: row.clone() for text, row in zip(new, F.normalize(self._raw(new) - self._origin), strict=True)
            }
            found |= fresh
            with self._lock:
                self._known.update({(scope, text): row for text, row in fresh.items()})
                while len(self._known) > REMEMBERED:
                    self._known.popitem(last=False)
        return torch.stack([found[text] for text in texts]) if texts else torch.zeros(0, len(self._origin))

    def forget(self) -> None:
        with self._lock:
            self._known.clear()

    @torch.no_grad()
    def _raw(self, texts: Sequence[str]) -> torch.Tensor:
        with self._lock:  # truncation is a switch on the tokenizer
            encoded = self._tokenizer(list(texts), truncation=True, max_length=self._limit)["input_ids"]
        padding, device = self._tokenizer.pad_token_id or 0, self._model.device
        embeddings: dict[int, torch.Tensor] = {}
        rows = [torch.tensor(ids or [padding]) for ids in encoded]
        for batch in by_length([len(row) for row in rows], BATCH_TOKENS, len(rows)):
            ids = torch.nn.utils.rnn.pad_sequence([rows[index] for index in batch], True, padding).to(device)
            lengths = torch.tensor([len(rows[index]) for index in batch], device=device)
            mask = torch.arange(ids.shape[1], device=device) < lengths[:, None]
            with torch.autocast(device.type, enabled=False):
                hidden = self._model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
            embeddings.update(zip(batch, self._pooled(hidden, mask).cpu(), strict=True))
        return F.normalize(torch.stack([embeddings[index] for index in range(len(rows))]))

    def _pooled(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        if self._pooling in ("cls", "cls_token"):
            return hidden[:, 0]
        if self._pooling == "lasttoken":
            return hidden[torch.arange(len(hidden)), mask.sum(1) - 1]
        return (hidden * mask[..., None]).sum(1)


_loading = threading.Lock()


def load_encoder(name: str, device: torch.device) -> SentenceEncoder:
    """The process's one copy of an encoder, given by its folder or Hub id."""
    try:
        with _loading:
            return _loaded(name, device)
    except (OSError, ValueError) as error:
        raise OSError(
            f"The router's encoder {name!r} cannot be loaded. Pass its folder or id as --router-encoder (in Python, "
            f"router_encoder of load_bank or of a new config), or `none` to route without one. {error}"
        ) from error


_loaded = lru_cache(maxsize=4)(SentenceEncoder)
