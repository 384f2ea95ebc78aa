"""Made-up identifiers, in the shape of real ones and alike throughout one conversation."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from random import Random
from typing import TypeVar, cast

from .grounding import as_data
from .identifiers import DIGIT_WORDS, LEAST_NAMED_DIGITS, SPOKEN_MARKS, Identifier, identifiers_in, plain_form

Value = TypeVar("Value")

_CONSONANTS, _VOWELS = "bcdfghklmnprstvz", "aeiou"
_DIGIT = re.compile(rf"\d|\b(?:{'|'.join(DIGIT_WORDS)}|oh)\b", re.IGNORECASE)
_LETTERS = re.compile(r"[^\W\d_]+")
_ALPHANUMERIC = re.compile(r"[^\W_]")
_YEAR = re.compile(r"(?:19|20)\d\d")
_BEFORE_LAST_DIGITS = re.compile(r"\b(?:ending|ends|digits|last four|card|account)\b|[*\u2022]", re.IGNORECASE)
LEAST_RESPELLED = 6  # characters. Fewer would be found by chance.
MOST_RESPELLED = 64
_JSON_SCALAR = re.compile(r'"(?:[^"\\]|\\.)*+"|(?<![\d.eE+-])\d++(?![.eE])')


class Pseudonyms:
    """Replaces the `rare` identifiers of one conversation. Nothing can be undone or repeated without the `secret`.

    A digit's stand-in depends on its place from the right, so a number keeps its pseudonym in any grouping, and with
    or without its country code.
    """

    def __init__(self, rare: Collection[Identifier], secret: str) -> None:
        self._rare = rare
        self._secret = secret
        self._keys = {each.key for each in rare}

    def in_data(self, value: Value) -> Value:
        """A copy of text, or of lists and mappings of it. Text that is JSON stays JSON, in the same layout."""
        if isinstance(value, Mapping):
            return cast(Value, {self.in_data(key): self.in_data(item) for key, item in value.items()})
        if isinstance(value, list | tuple):
            return cast(Value, type(value)(map(self.in_data, value)))
        if isinstance(value, str):
            is_json = as_data(value) is not value
            return cast(Value, _JSON_SCALAR.sub(self._in_json, value) if is_json else self._in_text(value))
        return cast(Value, int(self._in_text(str(value)))) if type(value) is int else value

    def _in_json(self, scalar: re.Match[str]) -> str:
        value = json.loads(scalar[0])
        replaced = self.in_data(value)
        return scalar[0] if replaced == value else json.dumps(replaced, ensure_ascii=scalar[0].isascii())

    def _in_text(self, text: str) -> str:
        parts = []
        end = 0
        for each in identifiers_in(text):
            parts.append(self._in_mentions(text[end : each.start]))
            parts.append(self._made_up(each) if each.key in self._keys else each.text)
            end = each.end
        return "".join(parts) + self._in_mentions(text[end:])

    def _in_mentions(self, text: str) -> str:
        for spelling, made_up in self._spellings:
            text = spelling.sub(partial(_respelled, made_up), text)
        if not self._mentions:
            return text
        pattern = rf"(?<![\w$])(?<!\d[-/:.,])(?:{'|'.join(map(re.escape, self._mentions))})(?!\w|[-/:.,]\d)"
        return re.sub(pattern, self._mention, text, flags=re.IGNORECASE)

    @cached_property
    def _spellings(self) -> list[tuple[re.Pattern[str], str]]:
        """Each identifier in any case and grouping, as `1,234,567` is of `1234567`, and its made-up characters."""
        spellings = {}
        for each in self._rare:
            real = _ALPHANUMERIC.findall(each.text)
            made_up = _ALPHANUMERIC.findall(self._made_up(each))
            if len(real) == len(made_up) and LEAST_RESPELLED <= len(real) <= MOST_RESPELLED:
                pattern = rf"(?<!\w)(?<!\d[.,]){'[ ,.-]?'.join(real)}(?!\w)"
                spellings[re.compile(pattern, re.IGNORECASE)] = "".join(made_up)
        return list(spellings.items())

    def _mention(self, real: re.Match[str]) -> str:
        before = real.string[max(real.start() - 20, 0) : real.start()]
        if _YEAR.fullmatch(real[0]) and not _BEFORE_LAST_DIGITS.search(before):
            return real[0]
        made_up = self._mentions.get(real[0].lower(), real[0])
        return "".join(map(_in_case_of, real[0], made_up.lower()))

    @cached_property
    def _mentions(self) -> dict[str, str]:
        """What is too short to be found by its shape: a card's last digits, a street without its number, a short id."""
        mentions = {}
        for each in self._rare:
            made_up = self._made_up(each)
            if each.kind == "street address" and each.text[0].isdecimal():
                mentions[each.text[each.name[0] :]] = made_up[each.name[0] :]
            elif each.kind == "number":
                mentions[each.key[-LEAST_NAMED_DIGITS:]] = plain_form(made_up)[-LEAST_NAMED_DIGITS:]
            elif each.kind == "code":
                mentions[each.text] = made_up
                runs = zip(re.findall(r"\d+", each.text), re.findall(r"\d+", made_up), strict=True)
                mentions |= {real: new for real, new in runs if len(real) >= LEAST_NAMED_DIGITS}
        return {real.lower(): mentions[real] for real in sorted(mentions, key=len, reverse=True)}

    def _made_up(self, identifier: Identifier) -> str:
        text = identifier.text
        if identifier.kind == "number":
            return self._digits(text, identifier.prefix)
        if identifier.kind == "code":
            return re.sub(r"[A-Za-z]*\d[A-Za-z\d]*", lambda piece: self._code(piece[0]), text)
        text = re.sub(r"\d+", lambda run: self._digits(run[0]), text)
        if identifier.kind == "street address":
            start, end = identifier.name
            return text[:start] + re.sub(r"\b[^\W\d_]+", lambda word: self._word(word[0]), text[start:end]) + text[end:]
        last_label = list(_LETTERS.finditer(text))[-1].start()
        return _LETTERS.sub(lambda word: self._word(word[0]), text[:last_label]) + text[last_label:]

    def _code(self, piece: str) -> str:
        """Letters before a long number say what kind it is, and stay."""
        made_up = re.sub(r"\d+", lambda run: self._digits(run[0]), piece)
        if re.fullmatch(rf"[A-Za-z]*\d{{{LEAST_NAMED_DIGITS},}}", piece):
            return made_up
        random = Random(f"{self._secret} {piece.lower()}")
        letters = "abcdef" if re.fullmatch(r"[a-f\d]+", piece.lower()) else _CONSONANTS + _VOWELS
        return re.sub("[A-Za-z]", lambda letter: _in_case_of(letter[0], random.choice(letters)), made_up)

    def _word(self, word: str) -> str:
        if word.lower() in SPOKEN_MARKS:
            return word
        random = Random(f"{self._secret} {word.lower()}")
        letters = (random.choice(_VOWELS if place % 2 else _CONSONANTS) for place in range(len(word)))
        return "".join(map(_in_case_of, word, letters))

    def _digits(self, text: str, prefix: int = 0) -> str:
        """The first `prefix` digits stay, and so do leading zeros. None is added, since JSON would not allow it."""
        real = [int(plain_form(digit)) for digit in _DIGIT.findall(text)]
        first = next((place for place, digit in enumerate(real) if digit and place >= prefix), len(real))
        new = real[:first]
        for place in range(first, len(real)):
            stand_ins = Random(f"{self._secret} {len(real) - place}").sample(range(10), 10)
            stand_in = stand_ins[real[place]]
            new.append(stand_ins[0] if place == first and not stand_in else stand_in)
        digits = iter(new)
        return _DIGIT.sub(lambda old: _written_as(old[0], next(digits)), text)


def _respelled(made_up: str, real: re.Match[str]) -> str:
    characters = iter(made_up.lower())
    return _ALPHANUMERIC.sub(lambda old: _in_case_of(old[0], next(characters, old[0])), real[0])


def _written_as(old: str, digit: int) -> str:
    return chr(ord(old) - unicodedata.decimal(old) + digit) if old.isdecimal() else DIGIT_WORDS[digit]


def _in_case_of(old: str, letter: str) -> str:
    return letter.upper() if old.isupper() else letter
