"""Find the assistant's questions that the user has answered with yes or no, in English."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ...chat.messages import Message

_ANSWER = re.compile(
    r"\W*(?:yes|yeah|yep|yup|sure|ok|okay|correct|right|confirm(?:ed)?|please do|go ahead|no|nope|not|don't|do not)\b",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+")
OPENING_WORDS = 3


def question_before(messages: Sequence[Message], turn: int) -> str | None:
    """The opening words of the question, such as "shall i book", if this turn follows such an answer."""
    if turn < 2:
        return None
    question, answer = messages[turn - 2 : turn]
    if (question["role"], answer["role"]) != ("assistant", "user") or not _ANSWER.match(answer["content"]):
        return None
    sentences = _SENTENCE_END.split(question["content"].strip().lower())
    asking = [sentence for sentence in sentences if sentence.endswith("?") or "confirm" in sentence]
    return " ".join(re.findall(r"[\w']+", asking[-1])[:OPENING_WORDS]) if asking else None
