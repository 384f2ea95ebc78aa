"""Texts as bags of words, which cost little enough to be made for every turn of a log."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, HashingVectorizer

from peft_tcl.chat.messages import Function

COUNTERS = 1 << 16
OWN_ODDS = 2.0  # that a turn's word is drawn from its group's words, and not from those of all groups
DISCOUNT = 0.75  # taken off every count, so that one turn's rare words do not hold it where it is

# In scripts without spaces, each character is a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff"
_WORD = rf"[{_UNSPACED}]|[^\W\d_{_UNSPACED}]{{2,}}"
_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+")
_PLURAL = re.compile(r"(?<=ss|ch|sh)es$|(?<=x|z)es$|(?<=bus|tus)es$|(?<=\w\w[^sui])s$")
_NO_SUBJECT = ENGLISH_STOP_WORDS - {"bill", "fire", "interest", "system"} | frozenset(
    """add available book browse buy cancel change check create delete details edit fetch good help id info information
    just know let like list look looking lookup make mcp need new okay play query read remove request reserve retrieve
    search send set sure tell thank thanks tool update use user want write yes hello hey""".split()  # noqa: SIM905
)

Floats = NDArray[np.floating]
Embed = Callable[[Sequence[str]], Floats]  # texts as rows of length 1


def word_counts(texts: Iterable[str]) -> csr_matrix:
    """`(texts, COUNTERS)`, with a 1 for each word that a text has."""
    vectorizer = HashingVectorizer(
        token_pattern=_WORD, n_features=COUNTERS, binary=True, norm=None, alternate_sign=False, dtype=np.float32
    )
    return vectorizer.transform(texts)


def word_weights(counts: csr_matrix) -> csr_matrix:
    """From `(groups, COUNTERS)` counts, what each word says for each group in nats, beyond one that it never had."""
    counts = csr_matrix(counts)
    totals = np.asarray(counts.sum(1)).ravel()
    background = np.asarray(counts.sum(0)).ravel() / max(totals.sum(), 1)
    shares = (counts.data - DISCOUNT) / np.repeat(totals, np.diff(counts.indptr))
    weights = np.log1p(OWN_ODDS * shares / background[counts.indices])
    return csr_matrix((weights, counts.indices, counts.indptr), counts.shape)


def incidence(sets: Sequence[Collection[int]], size: int) -> csr_matrix:
    """`(sets, size)`, with a 1 for each member."""
    members = np.fromiter(chain.from_iterable(sets), np.int64)
    return csr_matrix((np.ones(len(members), np.float32), members, np.cumsum([0, *map(len, sets)])), (len(sets), size))


def subject_words(text: str) -> list[str]:
    """The words of a name or a sentence that may tell its subject: of `findBusTimes`, "bus" and "times"."""
    return [word for word in words_of_name(text) if len(word) > 1 and word not in _NO_SUBJECT]


def name_subjects(function: Function) -> set[str]:
    """What a tool's name says that it is about, as stems. The name of its server is no part of that."""
    return set(map(stem, subject_words(function["name"].rpartition("__")[2])))


def described(function: Function) -> str:
    """A tool as a text for the encoder."""
    return f"{' '.join(words_of_name(function['name']))}. {function.get('description', '')}"


def words_of_name(name: str) -> list[str]:
    return [word.casefold() for word in _NAME_WORD.findall(name)]


def stem(word: str) -> str:
    """An English word without its plural ending. It serves to compare words, and need not be one."""
    return _PLURAL.sub("", word)
