"""The keys and values of what prompts begin with, so that tools' schemas and earlier turns are computed once."""

from __future__ import annotations

import inspect
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._compat import cache_argument, is_recurrent
from ..bank.tasks import Bank, cached_until_changed
from ..chat.tokens import EncodedPrompt, shared_length
from ..routing.tasks import Tasks
from ..tuners.sharding import is_sharded
from .feeds import Past

PREAMBLE_BYTES = 512 << 20  # of all that one bank keeps between calls
MAX_PREFIXES = 256


@dataclass(frozen=True, eq=False)
class _Prefix:
    owner: object
    tokens: list[int]
    past: Past
    bytes: int
    is_start: bool

    def covers(self, other: _Prefix) -> bool:
        is_alike = (self.owner, self.is_start) == (other.owner, other.is_start)
        return is_alike and self.tokens[: len(other.tokens)] == other.tokens


class PrefixStore:
    """The sequences that were kept last. Each serves only the owner that it was kept for. Threads may share it.

    The starts that many prompts share outlast conversations, for as long as they take at most half of the room.
    """

    def __init__(self, max_bytes: float, max_prefixes: int = MAX_PREFIXES) -> None:
        self._max_bytes = max_bytes
        self._max_prefixes = max_prefixes
        self._prefixes: list[_Prefix] = []  # the last kept comes last
        self._lock = threading.Lock()
        self.version = object()  # tells it from a later store, and holds no memory

    def longest(self, owners: Sequence[object], tokens: list[int]) -> Past:
        """As much of `tokens` as was computed before. Its tensors are the store's, so extend only its `head`."""
        own = [each for each in reversed(self._prefixes) if each.owner in owners]
        found = [Past(each.past.layers, shared_length(each.tokens, tokens)) for each in own]
        return max([Past(), *found], key=lambda past: past.length)

    def keep(self, owner: object, tokens: list[int], past: Past, is_start: bool = False) -> None:
        """Take over a `past`, in place of any that it goes on from."""
        new = _Prefix(owner, tokens[: past.length], past, past.bytes, is_start)
        if not new.tokens or new.bytes > self._max_bytes:
            return
        with self._lock:
            kept = [*(old for old in self._prefixes if not new.covers(old)), new]
            while self._load(kept) > 1:
                starts = [each for each in kept if each.is_start]
                others = [each for each in kept if not each.is_start]
                kept.remove(starts[0] if self._load(starts) > 0.5 else others[0])
            if new in kept:  # Else the others would have gone for nothing.
                self._prefixes = kept

    def _load(self, prefixes: Sequence[_Prefix]) -> float:
        """The share of the room that they take."""
        return max(sum(each.bytes for each in prefixes) / self._max_bytes, len(prefixes) / self._max_prefixes)

    def keep_start(self, owner: object, tokens: list[int], past: Past) -> None:
        """Keep a copy of a `past`'s first `tokens`, and nothing of the conversation that follows them."""
        known = (each.past for each in self._prefixes if (each.owner, each.tokens) == (owner, tokens))
        self.keep(owner, tokens, next(known, None) or past.head(len(tokens)), is_start=True)


@cached_until_changed
def _preambles_of(bank: Bank) -> PrefixStore:
    return PrefixStore(PREAMBLE_BYTES)


class PrefixCache:
    """For `generate`. It keeps its last sequence, and preambles stay with the bank for every call and thread."""

    def __init__(self, model: PreTrainedModel, tasks: Tasks) -> None:
        self._model = model
        self._tasks = tasks
        self._last = PrefixStore(math.inf, max_prefixes=1)

    def is_exact(self, tasks: Sequence[str | None], options: Mapping[str, Any]) -> bool:
        """Whether `generate`, with these options, gives from a cache what it would from the whole prompts."""
        model = self._model
        bank = self._tasks.bank
        config = options["generation_config"]
        # SAPT mixes its LoRAs by the whole prompt, and an open task's weights may change at any time.
        if bank is None or self._tasks.takes_prompt_mask or bank.manifest.open_task in {*tasks} - {None}:
            return False
        layers = DynamicCache(config=model.config).layers
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        return (
            all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
            and not (is_recurrent(model) or is_sharded(model))
            and rope.get("rope_type") not in ("dynamic", "longrope")
            and config.use_cache
            and max(config.num_beams or 1, config.num_return_sequences or 1) == 1
            and not (config.cache_implementation or config.prompt_lookup_num_tokens)
            and options.keys().isdisjoint(("cache", "past_key_values", "assistant_model"))
        )

    def filled(self, prompts: Sequence[EncodedPrompt], tasks: Sequence[str | None]) -> DynamicCache:
        """A cache for the prompts padded on the left. Their last tokens are left out, to give the first logits."""
        return _as_cache([self._computed(prompt, task) for prompt, task in zip(prompts, tasks, strict=True)])

    def keep(self, task: str | None, tokens: list[int], cache: DynamicCache) -> Past:
        """Remember one sequence, as far as the cache has it."""
        layers = {index: [layer.keys, layer.values] for index, layer in enumerate(cache.layers)}
        past = Past(layers, cache.get_seq_length())
        self._last.keep(self._owner(task), tokens, past)
        return past

    def _computed(self, prompt: EncodedPrompt, task: str | None) -> Past:
        model = self._model
        wanted = prompt.ids[:-1]
        owner = self._owner(task)
        found = [store.longest([owner], wanted) for store in (self._last, self._preambles)]
        known = max(found, key=lambda past: past.length)
        cache = _as_cache([known])
        if known.length < len(wanted):
            ids = torch.tensor([wanted[known.length :]], device=model.device)
            options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
            with self._tasks.run_as([task]):
                model(input_ids=ids, use_cache=True, **cache_argument(model, cache), **options)
        past = self.keep(task, wanted, cache)
        if prompt.preamble:
            self._preambles.keep_start(owner, wanted[: prompt.preamble], past)
        return past

    @property
    def _preambles(self) -> PrefixStore:
        assert self._tasks.bank is not None
        return _preambles_of(self._tasks.bank)

    def _owner(self, task: str | None) -> object:
        """A prefix holds for one task of an unchanged bank, at one precision and on one device."""
        device = self._model.device
        return task, self._preambles.version, device, self._model.dtype, torch.is_autocast_enabled(device.type)


def _as_cache(pasts: Sequence[Past]) -> DynamicCache:
    """Padded on the left. Each layer keeps all its past, so that it can be cut back. The mask still holds a window."""
    width = max(past.length for past in pasts)

    def padded(past: Past, layer: int, part: int) -> torch.Tensor:
        return F.pad(past.layers[layer][part][:, :, : past.length], (0, 0, width - past.length, 0))

    cache = DynamicCache()
    for layer in pasts[0].layers:
        keys, values = (torch.cat([padded(past, layer, part) for past in pasts]) for part in (0, 1))
        cache.update(keys, values, layer)
    return cache
