"""Match a schema's regular expressions in bounded time and memory. Python's `re` cannot be stopped."""

from __future__ import annotations

import re
import time
from functools import lru_cache

import regex

from .budget import MAX_STEPS, spend
from .cache_scope import current_scope

MAX_PATTERN_SIZE = 20_000
MATCH_SECONDS = 0.1

_TOKEN = re.compile(
    r"""
      (?P<escape> \\[pP]\{[\w=]{1,40}\} | \\. )
    | (?P<set> \[\^?\]?(?:\\.|[^\]\\])*+\]? )
    | (?P<flags> \(\?[aimsu]+\) | \(\?P=\w{1,40}\) )
    | (?P<open> \( (?: \?(?: [=!>] | <[=!] | P?<\w{1,40}> | [aimsu]*: ) | (?![?*]) ) )
    | (?P<unknown> \( )
    | (?P<close> \) )
    | (?P<repeat> \+ | \{(?=[0-9,])(?P<least>[0-9]{0,18})(?:,[0-9]{0,18})?\} )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)


def pattern_size(pattern: str) -> int:
    """Its symbols once each repetition is written out as often as it must match, as compiling does."""
    if len(pattern) > MAX_PATTERN_SIZE:
        return len(pattern)
    spend(len(pattern))
    outer: list[int] = []  # the size before each open group
    size = 0
    last = 0  # the size of what a repetition would repeat
    for token in _TOKEN.finditer(pattern):
        if token["open"]:
            outer.append(size)
            size += 1
        elif token["close"] and outer:
            last = size - outer.pop()
        elif token["repeat"]:
            copies = last * int(token["least"] or 1)
            size += copies
            last += copies
        else:
            size += 1
            last = last if token["flags"] else 1
        if size > MAX_PATTERN_SIZE:
            break
    return size


def matches(pattern: str, text: str) -> bool | None:
    """Whether the pattern is found in the text. None if it is in a dialect that cannot be read."""
    compiled = _compiled(pattern, current_scope())
    if compiled is None:
        return None
    start = time.thread_time()
    try:
        # The timeout counts the time of all threads, so they are held back meanwhile.
        found = compiled.search(text, timeout=MATCH_SECONDS, concurrent=False)
    except TimeoutError:
        spend(MAX_STEPS + 1)
        raise
    spend(2 + round(1e6 * min(time.thread_time() - start, MATCH_SECONDS)))
    return found is not None


@lru_cache(maxsize=256)
def _compiled(pattern: str, scope: str) -> regex.Pattern[str] | None:
    size = pattern_size(pattern)
    if size > MAX_PATTERN_SIZE or any(token["unknown"] for token in _TOKEN.finditer(pattern)):
        return None
    spend(100 + size + 15 * len(pattern))
    try:
        return regex.compile(_TOKEN.sub(_plain, pattern), regex.VERSION0, cache_pattern=False)
    except (regex.error, RecursionError, OverflowError, ValueError):
        return None


def _plain(token: re.Match[str]) -> str:
    """Escape what only `regex` takes for syntax, so that it reads the pattern as `pattern_size` does."""
    if token["set"]:
        return "[" + re.sub(r"(\\.)|\[", lambda found: found[1] or r"\[", token[0][1:], flags=re.DOTALL)
    return r"\{" if token[0] == "{" else token[0]
