"""What keeps one request apart from the others: whose cached work it may reuse, and how much work it may cause."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..chat.budget import Budget, bounded
from ..chat.cache_scope import cache_scope
from .settings import ServeSettings

MIN_KEY_CHARACTERS = 16  # A shorter `prompt_cache_key` is more likely a name than a secret.
EVERYONE = ""


@dataclass(frozen=True)
class Sender:
    """Clients share the API key, and `user` can be guessed, so only a secret `prompt_cache_key` tells them apart.

    Attributes:
        scope: Requests share cached work only if they have the same.
        may_return: Whether a later request can have this scope.
    """

    scope: str
    may_return: bool
    budget: Budget = field(default_factory=Budget)

    @classmethod
    def of(cls, prompt_cache_key: str, settings: ServeSettings) -> Sender:
        if settings.shared_cache:
            return cls(EVERYONE, may_return=True)
        if len(prompt_cache_key) >= MIN_KEY_CHARACTERS:
            return cls(hashlib.sha256(prompt_cache_key.encode()).hexdigest(), may_return=True)
        return cls(secrets.token_hex(32), may_return=False)

    @contextmanager
    def at_work(self) -> Iterator[None]:
        with cache_scope(self.scope), bounded(self.budget):
            yield
