"""Stock phrases that a user may say at any turn, and whether two messages are wordings of one request.

A task has modelled only how its conversations begin, so it rarely writes a plain "yes". And a sentence encoder puts
"Yes, book it" beside "No, don't book it". Both gaps are filled with lists of words.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from ...routing.encoder import SentenceEncoder
from ...routing.overrides import ALIKE

Stance = Literal["yes", "no"] | None

SAME_WORDS = 0.8  # the overlap from which two messages are wordings of one request

ASSENTS = (
    *("Yes.", "Yes, please.", "Yes, that is correct.", "Sure, go ahead.", "That works for me.", "Yep, do it."),
    *("Sounds good, thank you.", "That's right. How much is it?", "Perfect. Can you tell me where it is?", "Okay."),
    *("I think you have all of that right", "yeah that's great", "Everything looks fine, and I am happy with it."),
    *("Good. And what time was that again?", "yes please"),
)
REFUSALS = (
    "No.",
    "No, thanks.",
    "No, that is wrong.",
    "Not right now.",
    "No, don't do that.",
    "Never mind, cancel that.",
)
REMARKS = (
    *("Thank you.", "What else is there?", "Can you tell me more about it?", "Wait a moment."),
    *("How much does it cost?", "I want to change something.", "That is all, goodbye.", "Is there another option?"),
)
PHRASES = (*ASSENTS, *REFUSALS, *REMARKS)  # in English, which most bases understand within any conversation


def words_of(text: str) -> list[str]:
    return re.findall(r"\w+(?:'\w+)?", text.casefold().replace("\u2019", "'"))


_YES = {
    *("yes", "yeah", "yep", "yup", "sure", "ok", "okay", "alright", "correct", "right", "exactly", "absolutely"),
    *("confirm", "confirmed", "perfect", "great", "good", "fine", "works", "ahead", "proceed"),
    *("ja", "oui", "sí", "sì", "sim", "tak", "evet", "да", "はい", "是的", "好的", "네", "نعم", "हाँ"),
}
_NO = {
    *("no", "nope", "nah", "not", "never", "cancel", "stop", "wrong", "incorrect", "dont"),
    *("nein", "nicht", "non", "não", "nee", "nie", "hayır", "нет", "いいえ", "不", "不要", "아니요", "لا", "नहीं"),  # noqa: RUF001
}
_FILLERS = {"please", "thanks", "thank", "you", "that", "that's", "it", "it's", "is", "sounds", "for", "me", "go", "do"}
_HARMLESS = re.compile(r"\bno (problem|worries)\b|\bwhy not\b", re.IGNORECASE)
_LEADING_NO = re.compile(r"^\W*(no|nope|nah)\b", re.IGNORECASE)
_NEGATION = re.compile(r"\b(don't|don\u2019t|dont|do not|not|never) ", re.IGNORECASE)


def stance_of(text: str) -> Stance:
    """Whether a message agrees or refuses, by the first word that says so."""
    for word in words_of(_HARMLESS.sub("okay", text)):
        if word in _NO or word.endswith("n't"):
            return "no"
        if word in _YES:
            return "yes"
    return None


def is_bare(text: str) -> bool:
    """Whether a message agrees or refuses, and says nothing else."""
    own = _YES if stance_of(text) == "yes" else _NO
    return stance_of(text) is not None and set(words_of(text)) <= own | _FILLERS


def without_negation(text: str) -> str | None:
    """An English refusal as the assent nearest to it: "No, don't book it." becomes "Yes, book it."."""
    if stance_of(text) != "no" or not _NEGATION.search(text):
        return None
    return _NEGATION.sub("", _LEADING_NO.sub("Yes", text))


@dataclass(frozen=True)
class Rewordings:
    """Without an `encoder`, only shared words count."""

    encoder: SentenceEncoder | None = None

    def are_alike(self, first: str, second: str) -> bool:
        if stance_of(first) != stance_of(second):
            return False
        ours = set(words_of(first))
        theirs = set(words_of(second))
        if len(ours & theirs) >= SAME_WORDS * len(ours | theirs) or (is_bare(first) and is_bare(second)):
            return True
        if self.encoder is None:
            return False
        embeddings = self.encoder.embed([first, second])
        return float(embeddings[0] @ embeddings[1]) >= ALIKE
