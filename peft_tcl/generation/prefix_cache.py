"""The keys and values of what prompts begin with, so that tools' schemas and earlier turns are computed once."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from transformers import PreTrainedModel
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._compat import cache_argument, is_recurrent
from ..bank.manifest import Manifest
from ..bank.tasks import Bank
from ..chat.tokens import EncodedPrompt, shared_length
from ..routing.tasks import Tasks
from ..tuners.sharding import is_sharded

PREAMBLE_BYTES = 512 << 20  # of all that one bank keeps between calls

Layers = list[tuple[torch.Tensor, torch.Tensor]]  # keys and values, each `(1, heads, tokens, width)`


@dataclass(frozen=True, eq=False)
class _Prefix:
    """It holds for one task of an unchanged bank, at one precision and on one device."""

    task: str | None
    manifest: Manifest
    setting: object
    tokens: Sequence[int]
    layers: Layers

    @property
    def bytes(self) -> int:
        return sum(keys.nbytes + values.nbytes for keys, values in self.layers)


_lock = threading.Lock()
_preambles: WeakKeyDictionary[Bank, list[_Prefix]] = WeakKeyDictionary()  # the last used comes last


class PrefixCache:
    """Keeps the last sequence that it has seen. Preambles stay with the bank, and serve every call and thread."""

    def __init__(self, model: PreTrainedModel, tasks: Tasks) -> None:
        self._model = model
        self._tasks = tasks
        self._last: _Prefix | None = None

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
        rows = [self._computed(prompt, task) for prompt, task in zip(prompts, tasks, strict=True)]
        width = max(len(prompt.ids) for prompt in prompts) - 1
        cache = DynamicCache()
        for index, layer in enumerate(zip(*rows, strict=True)):
            keys, values = (torch.cat([_padded(row, width) for row in part]) for part in zip(*layer, strict=True))
            cache.update(keys, values, index)
        return cache

    def keep(self, task: str | None, tokens: Sequence[int], cache: DynamicCache) -> None:
        """Remember one sequence, as far as the cache has it."""
        self._last = self._prefix(task, tokens[: cache.get_seq_length()], _layers(cache))

    def _computed(self, prompt: EncodedPrompt, task: str | None) -> Layers:
        wanted = prompt.ids[:-1]
        known, length = self._longest(task, wanted)
        # Each layer keeps all of its past, so that it can be cut back. The attention mask still holds a window.
        cache = DynamicCache()
        for index, (keys, values) in enumerate(_head(known.layers, length) if known else ()):
            cache.update(keys, values, index)
        if length < len(wanted):
            model = self._model
            ids = torch.tensor([wanted[length:]], device=model.device)
            options = {"logits_to_keep": 1} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
            with self._tasks.run_as([task]):
                model(input_ids=ids, use_cache=True, **cache_argument(model, cache), **options)
        self.keep(task, wanted, cache)
        if prompt.preamble:
            self._share(task, wanted[: prompt.preamble], _layers(cache))
        return _layers(cache)

    def _longest(self, task: str | None, tokens: Sequence[int]) -> tuple[_Prefix | None, int]:
        with _lock:
            kept = [self._last, *_preambles.get(self._bank, ())]
        usable = [each for each in kept if each and self._holds(each) and each.task == task]
        lengths = {each: shared_length(each.tokens, tokens) for each in usable}
        best = max(lengths, key=lengths.__getitem__, default=None)
        return (best, lengths[best]) if best and lengths[best] else (None, 0)

    def _share(self, task: str | None, tokens: Sequence[int], layers: Layers) -> None:
        with _lock:
            kept = [each for each in _preambles.get(self._bank, ()) if self._holds(each)]
            found = next((each for each in kept if (each.task, each.tokens) == (task, tokens)), None)
            if found is None:  # Copies, since a view would keep the whole conversation.
                copies = [(keys.clone(), values.clone()) for keys, values in _head(layers, len(tokens))]
                found = self._prefix(task, tokens, copies)
            kept = [*(each for each in kept if each is not found), found]
            while sum(each.bytes for each in kept) > PREAMBLE_BYTES:
                kept.pop(0)
            _preambles[self._bank] = kept

    def _prefix(self, task: str | None, tokens: Sequence[int], layers: Layers) -> _Prefix:
        return _Prefix(task, self._bank.manifest, self._setting, tokens, layers)

    def _holds(self, prefix: _Prefix) -> bool:
        return prefix.manifest is self._bank.manifest and prefix.setting == self._setting

    @property
    def _bank(self) -> Bank:
        assert self._tasks.bank is not None
        return self._tasks.bank

    @property
    def _setting(self) -> object:
        device = self._model.device
        return device, self._model.dtype, torch.is_autocast_enabled(device.type)


def _layers(cache: DynamicCache) -> Layers:
    return [(layer.keys, layer.values) for layer in cache.layers]


def _head(layers: Layers, length: int) -> Layers:
    return [(keys[:, :, :length], values[:, :, :length]) for keys, values in layers]


def _padded(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return F.pad(tensor, (0, 0, width - tensor.shape[2], 0))
