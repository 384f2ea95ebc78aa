"""The frozen sentence encoder, which places texts of like meaning near each other."""

from __future__ import annotations

import json
import threading
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import patch_environment
from transformers import AutoModel, AutoTokenizer, PretrainedConfig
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

# Older releases of Sentence Transformers save a switch for each mode.
_POOLING_SWITCHES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class SentenceEncoder:
    """A Transformers model and its pooling, read as Sentence Transformers reads them.

    Raises `ValueError` for a model to which that library would do more, such as apply a Dense layer or a prompt.
    """

    def __init__(self, name: str, device: torch.device) -> None:
        # Weights that the file lacks are drawn at random, and FSDP would load any model on its first process alone.
        with torch.random.fork_rng(devices=[]), patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):
            self._model = AutoModel.from_pretrained(name, dtype=torch.float32).to(device).eval()
        if self._model.config.is_encoder_decoder:
            raise ValueError("It is an encoder-decoder.")
        self._tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left", padding_side="right")
        self._pooling = _pooling_of(name, self._model.config)
        settings = _settings(name, "sentence_bert_config.json") or {}
        self._lowers_case = bool(settings.get("do_lower_case"))
        self._limit = min(MAX_TOKENS, settings.get("max_seq_length") or self._tokenizer.model_max_length)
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
        new = [text for text in dict.fromkeys(texts) if text not in found]
        if new:
            embeddings = F.normalize(self._raw(new) - self._origin)
            fresh = {text: row.clone() for text, row in zip(new, embeddings, strict=True)}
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
        texts = [text.lower() if self._lowers_case else text for text in texts]
        with self._lock:  # truncation is a switch on the tokenizer
            encoded = self._tokenizer(texts, truncation=True, max_length=self._limit)["input_ids"]
        padding = self._tokenizer.pad_token_id or 0
        device = self._model.device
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
        if self._pooling == "cls":
            return hidden[:, 0]
        if self._pooling == "lasttoken":
            return hidden[torch.arange(len(hidden)), mask.sum(1) - 1]
        if self._pooling == "max":
            return hidden.masked_fill(~mask[..., None], -torch.inf).amax(1)
        return (hidden * mask[..., None]).sum(1)  # The length of a mean is lost in normalising.


def _pooling_of(name: str, config: PretrainedConfig) -> str:
    """The encoder's pooling mode, once it is clear that Sentence Transformers would do nothing else to it."""
    folder = "1_Pooling"
    for module in _settings(name, "modules.json") or []:
        kind = module["type"].rpartition(".")[2]
        is_stock = module["type"].startswith("sentence_transformers.")
        if not is_stock or kind not in ("Transformer", "Pooling", "Normalize"):
            raise ValueError(f"It has a {module['type']} module, and only a transformer with pooling is supported.")
        if kind == "Pooling":
            folder = module["path"]
    options = _settings(name, "config_sentence_transformers.json") or {}
    if options.get("truncate_dim") or (options.get("prompts") or {}).get(options.get("default_prompt_name")):
        raise ValueError("It has a default prompt or a truncate_dim, and neither is supported.")
    pooling = _settings(name, f"{folder}/config.json")
    if pooling is None:
        is_causal = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
        return "lasttoken" if is_causal else "mean"
    switched_on = [mode for switch, mode in _POOLING_SWITCHES.items() if pooling.get(f"pooling_mode_{switch}")]
    modes = pooling.get("pooling_mode") or switched_on or "mean"
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in ("cls", "lasttoken", "max", "mean", "mean_sqrt_len_tokens"):
        raise ValueError(f"Its pooling is {mode}, and only one of cls, lasttoken, max and mean is supported.")
    return mode


def _settings(name: str, file: str) -> Any:
    """The content of one of the encoder's JSON files, or None if it has no such file."""
    path = cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return json.loads(Path(path).read_bytes()) if path else None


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
