"""Keep a server's clients out of each other's caches. A hit is quick, and so tells that someone has sent the same."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_scope: ContextVar[str] = ContextVar("peft_tcl_cache_scope", default="")


def current_scope() -> str:
    """Part of the key of every cache that holds something of a request. Empty outside a server."""
    return _scope.get()


@contextmanager
def cache_scope(scope: str) -> Iterator[None]:
    mark = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(mark)
