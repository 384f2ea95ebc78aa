"""Name a group of turns after its tools, or else after words that many of its users share."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import chain, count

from peft_tcl.bank.tasks import DEFAULT_TASK
from peft_tcl.chat.messages import Function
from peft_tcl.data.columns import fold
from peft_tcl.data.discovery.words import stem, subject_words
from peft_tcl.privacy.sharing import LEAST_FOR_TEXT
from peft_tcl.routing.turns import UNSPACED
from peft_tcl.utils.grouping import grouped

LONGEST_WORD = 20
COMMON_SHARE = 0.1  # of a group's conversations, for a word to name it. A regular customer has fewer.
UNNAMED = "task"
_RESERVED = (DEFAULT_TASK, "auto", "base", "none", "con", "prn", "aux", "nul")  # The last are no folders on Windows.
_PUNCTUATION = ".,;:!?\"'()"


def words_of_tools(functions: Iterable[Function]) -> list[str]:
    """The words of the tools' names, those first that most names and descriptions have. No user wrote them."""
    scores: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    functions = sorted(functions, key=lambda function: function["name"])
    for function in functions:
        words = subject_words(function["name"].rpartition("__")[2])
        for word in words:
            spellings[stem(word)] = min(word, spellings.get(stem(word), word), key=len)
        scores.update(dict.fromkeys(map(stem, words), 2))
    for function in functions:
        scores.update(scores.keys() & map(stem, subject_words(function.get("description", ""))))
    return [spellings[word] for word, _ in scores.most_common()]


def words_of_requests(requests: Mapping[int, Sequence[str]]) -> dict[int, list[str]]:
    """For each group, given one request of each conversation, the words that tell it best from the others.

    A word must be common in the group. None is taken from an address or a code, or is mostly written as a proper name.
    """
    counts: dict[int, Counter[str]] = defaultdict(Counter)
    proper: Counter[str] = Counter()
    for group, texts in requests.items():
        for text in texts:
            words = [word.strip(_PUNCTUATION) for word in text.split()]
            plain = [word for word in words if word.isalpha() and not UNSPACED.search(word)]
            proper.update({word.casefold() for word in plain if word[0].isupper()})
            counts[group].update({each for word in plain if word.islower() for each in subject_words(word)})
    totals = sum(counts.values(), Counter[str]())
    found = {}
    for group, texts in requests.items():
        least = max(LEAST_FOR_TEXT, COMMON_SHARE * len(texts))
        common = {word: times for word, times in counts[group].items() if times >= least and times > proper[word]}
        scores = {word: times * times / totals[word] for word, times in sorted(common.items())}
        ranked = sorted(scores, key=scores.__getitem__, reverse=True)
        found[group] = [words[0] for words in _by_stem(ranked)]
    return found


def unique_name(words: Sequence[str], length: int, taken: Collection[str]) -> str:
    """The first `length` words or, if that is taken in any spelling, one word more, and then a number."""
    words = [word for word in words if len(word) <= LONGEST_WORD and word.isalpha()] or [UNNAMED]
    short = "_".join(words[:length])
    names = chain([short, "_".join(words[: length + 1])], (f"{short}_{number}" for number in count(2)))
    spellings = {stem(fold(name)) for name in (*taken, *_RESERVED)}
    return next(name for name in names if stem(fold(name)) not in spellings)


def _by_stem(words: Iterable[str]) -> Iterable[list[str]]:
    return grouped((stem(word), word) for word in words).values()
