"""The keys and values of a conversation, kept so that a turn computes only what is new."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .._compat import is_recurrent
from ..chat.tokens import shared_length
from ..routing.router import Router


class PrefixCache:
    """They hold for one task of an unchanged bank, and for as far as the next prompt has the same tokens."""

    def __init__(self, router: Router) -> None:
        self.router = router
        self._kept: tuple[str, object, list[int], DynamicCache] | None = None

    @contextmanager
    def reused(self, task: str, prompt: list[int]) -> Iterator[tuple[DynamicCache | None, list[int]]]:
        """A cache for `generate`, and a list to which the caller adds the new tokens. An error leaves nothing kept."""
        bank, model = self.router.tasks.bank, self.router.model
        kept, self._kept = self._kept, None
        tokens, layers = list(prompt), DynamicCache(config=model.config).layers
        is_plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        # SAPT mixes its LoRAs by the whole prompt, and a recurrent model has a state of its own.
        if bank is None or self.router.tasks.takes_prompt_mask or not is_plain or is_recurrent(model):
            yield None, tokens
            return
        # Each layer keeps all of its past, so that it can be cut back; the attention mask still holds a window.
        cache = DynamicCache()
        if kept is not None and kept[0] == task and kept[1] is bank.manifest and task != bank.manifest.open_task:
            shared = min(kept[3].get_seq_length(), shared_length(kept[2], prompt[:-1]))
            if shared:
                cache = kept[3]
                if excess := cache.get_seq_length() - shared:
                    cache.crop(-excess)
        yield cache, tokens
        self._kept = task, bank.manifest, tokens, cache
