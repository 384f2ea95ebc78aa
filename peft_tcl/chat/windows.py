"""Find the request whose turns another repeats only in part, because its client keeps a window of the last turns."""

from collections import defaultdict
from collections.abc import Hashable, Sequence

KEY_TURNS = 4  # Requests are looked up by their last few turns, and then compared whole.
LEAST_TURNS = 2  # One turn alone may be a greeting that opens every conversation.
MAX_CANDIDATES = 8

Turns = tuple[Hashable, ...]


def window_sources(answered: Sequence[Turns], repeated: Sequence[Turns]) -> list[tuple[int, int]]:
    """Each request that surely continues another, with that other, which comes earlier in the list or not at all.

    Args:
        answered: The turns of each request with its response. There are none if it has no response.
        repeated: The turns of each request's history, as far as its last assistant turn.

    Example:
        >>> window_sources([("a", "A", "b", "B"), ("b", "B", "c", "C")], [("a", "A"), ("b", "B")])
        [(1, 0)]
    """
    endings: dict[Turns, dict[Turns, int]] = defaultdict(dict)
    for number, turns in enumerate(answered):
        for length in range(LEAST_TURNS, min(len(turns), KEY_TURNS) + 1):
            endings[turns[-length:]].setdefault(turns, number)
    followers: dict[int, list[int]] = defaultdict(list)
    ready = []
    for number, turns in enumerate(repeated):
        candidates = endings.get(turns[-KEY_TURNS:], {})
        is_telling = len(turns) >= LEAST_TURNS and len(candidates) <= MAX_CANDIDATES
        fitting = [each for each in candidates if each[-len(turns) :] == turns] if is_telling else []
        if len(fitting) == 1:
            followers[candidates[fitting[0]]].append(number)
        else:
            ready.append(number)
    pairs = []
    while ready:
        source = ready.pop()
        pairs += [(number, source) for number in followers[source]]
        ready += followers[source]
    return pairs
