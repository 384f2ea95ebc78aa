"""Find identifiers by their shape: e-mail and street addresses, and phone, card, account and reference numbers."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import phonenumbers

Kind = Literal["e-mail address", "street address", "number", "code"]

DIGIT_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SPOKEN_MARKS = ("at", "dot", "dash", "underscore")
LEAST_DIGITS = 7  # of a number that stands alone
LEAST_GROUPED_DIGITS = 9  # Fewer in groups are mostly a range, as 1200-1800 is.
LEAST_NAMED_DIGITS = 4  # under a key such as `account_id`
REGION = "US"  # by whose rules a phone number with no country code is read. Others are found as groups of digits.

_DIGIT_WORD = "|".join([*DIGIT_WORDS, "oh"])
_SMALL_WORD = "a|am|an|and|at|by|down|for|from|in|is|near|of|off|on|or|pm|the|to|with"
_STREET = "street|st|avenue|ave|road|rd|boulevard|blvd|highway|hwy|parkway|pkwy|lane|crescent|terrace"
_CAPITAL_STREET = "Alley|Circle|Close|Court|Ct|Dr|Drive|Ln|Place|Plaza|Square|Trail|Way"
_ORDINAL = r"\d{1,3}(?:st|nd|rd|th)"
_CAPITAL_NAME = rf"(?:(?:[A-Z][a-z]?\.|[^\W\d_a-z][\w'-]{{0,30}}|de|del|la|{_ORDINAL}) ){{1,4}}?"
_ANY_NAME = rf"(?:(?!(?i:{_SMALL_WORD})\b)(?:[^\W\d_][\w'-]{{0,30}}|{_ORDINAL}) ){{1,3}}?"
_HOUSE = r"(?<![\w:.$-])\d{1,6}[A-Za-z]?,? "
_YEAR = r"(?:19|20)\d\d"
_MONTH_AND_DAY = r"(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])"

_LETTER = r"A-Za-z\u00c0-\u024f\u0370-\u052f"  # not those of scripts that would run on into an address with no space
_EMAIL = re.compile(
    rf"[{_LETTER}\d_][{_LETTER}\d_.+%'-]{{0,63}}+@(?:[{_LETTER}\d-]{{1,63}}\.){{1,8}}[{_LETTER}]{{2,24}}"
)
_SPOKEN_EMAIL = re.compile(
    r"\b(?:\w{1,40} (?:dot|dash|underscore) ){0,4}\w{1,40} at (?:\w{1,40} dot ){1,3}[a-z]{2,4}\b", re.IGNORECASE
)
_ADDRESSES = (
    re.compile(rf"{_HOUSE}(?P<name>{_CAPITAL_NAME})(?:(?i:{_STREET})|{_CAPITAL_STREET})\b"),
    re.compile(rf"{_HOUSE}(?P<name>{_ANY_NAME})(?:{_STREET})\b"),
    re.compile(r"\b(?P<name>[^\W\d_]{2,30}?)-?(?i:straße|strasse|str\.|gasse|platz|straat|gatan|vägen) \d{1,4}\b"),
    re.compile(r"\b\d{1,4},? (?i:rue|allée|chemin|impasse) (?:d[eu]s? )?(?:l[ae] )?(?P<name>[^\W\d_][\w'-]{1,30})"),
    re.compile(r"\b(?:Calle|Avenida|Rua|Viale|Piazza) (?:del? )?(?P<name>[^\W\d_a-z][\w'-]{1,30}),? \d{1,4}\b"),
)
_DOTTED_DATE = rf"\d\d?\.\d\d?\.{_YEAR}"
_DATE_OR_TIME = re.compile(
    rf"(?<![\d.-])(?:{_YEAR}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2{_YEAR}|{_YEAR}{_MONTH_AND_DAY}(?:T\d{{4,6}}Z?)?)"
    r"(?!\d|[-.]\d)T?|(?<!\d)\d\d?:\d\d(?::\d\d(?:\.\d+)?)?Z?"
    rf"|(?<![\d.-]){_DOTTED_DATE}-{_DOTTED_DATE}(?!\d)"
)
_COLOUR = re.compile(r"#[\dA-Fa-f]{6}\b")
_UNIX_TIME = re.compile(r"1[4-9]\d{8}(?:\d{3})?")  # in seconds or milliseconds, from 2014 to 2033
_IBAN = re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z]{4})?(?: ?\d{4}){2,7}(?: ?\d{1,3})?\b")
_DIGITS = re.compile(r"(?<![\d$€£¥])(?<!\d\.)\+?\(?\d++(?:(?:\)[ -]?| ?\(|[ .-])\d++){0,40}+")
_NO_IDENTIFIER = re.compile(
    r"\d+\.\d+|\d{1,3}([. ])\d{3}(?:\1\d{3})*\1[0]{3}|\d{1,3}(\.\d{3}){2}|\d{1,4}0{3,}"  # decimals and round numbers
    r"|(?=.*\d\d)[1-9]\d?(?: [1-9]\d?)+"  # a list of small numbers
)
# A space beside a number that is whole by itself. What comes before a phone number may be its country or area code.
_NEXT_NUMBER = re.compile(r"(?<=[\d.-]{7}) | (?=[\d.-]{13}|\d{11}|\d+\.\d+(?![\d.]))")
_LOCAL_PHONE = re.compile(r"[2-9]\d\d-\d\d(?!00)\d\d")
_SPOKEN_DIGITS = re.compile(rf"\b(?:(?:{_DIGIT_WORD}),?[ -]){{{LEAST_DIGITS - 1},}}(?:{_DIGIT_WORD})\b", re.IGNORECASE)
_WORD_WITH_DIGIT = re.compile(r"(?<![A-Za-z\d_-])(?=[A-Za-z_-]*+\d)[A-Za-z\d_-]++")
_CODE = re.compile(
    r"[A-Za-z][_-]?\d{5}|\d{7}"  # W2378156
    rf"|[A-Za-z]{{2}}[_-](?!{_YEAR}$)\d{{4}}$"  # mia_li_3668
    r"|(?<![A-Za-z\d])(?=[A-Z\d]{6})[A-Z\d]*?[A-Z]\d+[A-Z]"  # ZFA04Y
    r"|^(?=[a-f\d-]{16})[a-f\d-]*?\d[a-f]+\d[a-f\d-]*$"  # a UUID or a hash
)
_ANY_SIGN = re.compile(rf"[\d@]| dot |(?:{_DIGIT_WORD}),?[ -](?:{_DIGIT_WORD})", re.IGNORECASE)

# The words of an argument's name that say that its number identifies nobody, and that even a short one does.
_MEASURES = {
    *("amount", "balance", "budget", "bytes", "cents", "cost", "count", "limit", "max", "min", "price", "quantity"),
    *("salary", "size", "sum", "total", "after", "at", "before", "date", "end", "epoch", "ms", "since"),
    *("start", "time", "timestamp", "until"),
}
_PERSONAL = {"account", "card", "customer", "iban", "member", "passport", "patient", "phone", "pin", "ssn", "user"}


@dataclass(frozen=True)
class Identifier:
    """`text` stands at `start`. Its `key` is the same however it is written."""

    kind: Kind
    text: str
    start: int
    key: str
    name: tuple[int, int] = (0, 0)  # in `text`, a street's name
    prefix: int = 0  # the leading digits of a phone number that are its country code

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def identifiers_in(text: str) -> list[Identifier]:
    """In order, and none within another. Dates, times, decimals and round numbers are none."""
    if not _ANY_SIGN.search(text):
        return []
    found = list(_email_addresses(text))
    text = _without(text, found)
    for harmless in (_DATE_OR_TIME, _COLOUR):
        text = harmless.sub(lambda match: "\0" * len(match[0]), text)
    for finder in (_street_addresses, _ibans, _codes, _numbers, _spoken_numbers):
        new = list(finder(text))
        text = _without(text, new)
        found += new
    return sorted(found, key=lambda each: each.start)


def identifiers_in_data(value: object, name: str = "") -> Iterator[Identifier]:
    """Those of a call's arguments or other JSON data. The `name` that a value stands under says what its digits are."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from identifiers_in(str(key))
            yield from identifiers_in_data(item, str(key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from identifiers_in_data(item, name)
    elif isinstance(value, str | int):
        text = str(value)
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
        if text.isdecimal() and words & _MEASURES:
            return
        if name and _UNIX_TIME.fullmatch(text) and not words & {*_PERSONAL, "id", "number"}:
            return
        found = identifiers_in(text)
        is_named = words & _PERSONAL and not words & _MEASURES and re.fullmatch(r"[A-Za-z]*\d+", text)
        if is_named and not found and sum(map(str.isdecimal, text)) >= LEAST_NAMED_DIGITS:
            found = [Identifier("code", text, 0, plain_form(text))]
        yield from found


def masked(text: str) -> str:
    """With each identifier's kind in its place."""
    for each in reversed(identifiers_in(text)):
        text = text[: each.start] + each.kind + text[each.end :]
    return text


def plain_form(text: str) -> str:
    """Letters and digits alone, so that "ann at x dot org" and "Ann@x.org" are the same."""
    spoken = {word: str(digit) for digit, word in enumerate(DIGIT_WORDS)} | dict.fromkeys(SPOKEN_MARKS, "")
    words = re.findall(r"[^\W_]+", text.casefold())
    joined = "".join("0" if word == "oh" else spoken.get(word, word) for word in words)
    return re.sub(r"[^\D0-9]", lambda digit: str(unicodedata.decimal(digit[0])), joined)


def _without(text: str, found: list[Identifier]) -> str:
    """With their places blanked."""
    parts = []
    end = 0
    for each in found:
        parts += [text[end : each.start], "\0" * len(each.text)]
        end = each.end
    return "".join(parts) + text[end:]


def _email_addresses(text: str) -> list[Identifier]:
    written = _EMAIL.finditer(text) if "@" in text else ()
    found = [Identifier("e-mail address", each[0], each.start(), plain_form(each[0])) for each in written]
    for each in _SPOKEN_EMAIL.finditer(_without(text, found)) if " dot " in text.lower() else ():
        found.append(Identifier("e-mail address", each[0], each.start(), plain_form(each[0])))
    return sorted(found, key=lambda each: each.start)


def _street_addresses(text: str) -> list[Identifier]:
    found: list[Identifier] = []
    for pattern in _ADDRESSES:
        for each in pattern.finditer(_without(text, found)):
            start, end = (place - each.start() for place in each.span("name"))
            is_number_first = each[0][0].isdecimal()
            key = plain_form(each[0][:end] if is_number_first else each[0])  # "St" and "Street" are one
            found.append(Identifier("street address", each[0], each.start(), key, name=(start, end)))
        found.sort(key=lambda each: each.start)
    return found


def _ibans(text: str) -> Iterator[Identifier]:
    for each in _IBAN.finditer(text):
        yield Identifier("number", each[0], each.start(), plain_form(each[0]))


def _codes(text: str) -> Iterator[Identifier]:
    for each in _WORD_WITH_DIGIT.finditer(text):
        if re.search("[A-Za-z]", each[0]) and _CODE.search(each[0][:200]):
            yield Identifier("code", each[0], each.start(), plain_form(each[0]))


def _numbers(text: str) -> Iterator[Identifier]:
    for row in _DIGITS.finditer(text):
        start = row.start()
        for written in _NEXT_NUMBER.split(row[0]):
            number = _number(written, start)
            if number:
                yield number
            start += len(written) + 1


def _number(text: str, start: int) -> Identifier | None:
    digits = plain_form(text)
    if len(digits) < LEAST_DIGITS or _NO_IDENTIFIER.fullmatch(text):
        return None
    # A short last group may be another number, as in "415 555 0134 2 times".
    for written in (text, re.sub(r" \d\d?$", "", text)):
        national = _national_number(written)
        if national:
            return Identifier("number", written, start, national, prefix=len(plain_form(written)) - len(national))
    if text.isdecimal() or len(digits) >= LEAST_GROUPED_DIGITS or _LOCAL_PHONE.fullmatch(text):
        return Identifier("number", text, start, digits.lstrip("0") or digits)
    return None


def _national_number(text: str) -> str | None:
    """A phone number's digits after its country code, if `text` has the length of one."""
    try:
        phone = phonenumbers.parse(text, REGION)
    except phonenumbers.NumberParseException:
        return None
    is_whole = phonenumbers.is_possible_number_with_reason(phone) == phonenumbers.ValidationResult.IS_POSSIBLE
    return phonenumbers.national_significant_number(phone).lstrip("0") if is_whole else None


def _spoken_numbers(text: str) -> Iterator[Identifier]:
    for each in _SPOKEN_DIGITS.finditer(text):
        digits = plain_form(each[0])
        yield Identifier("number", each[0], each.start(), digits.lstrip("0") or digits)
