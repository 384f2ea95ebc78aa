"""Finding identifiers, telling rare ones from shared ones, and replacing them."""

import json
import re
from random import Random

import pytest

from peft_tcl.privacy.census import Census, Part
from peft_tcl.privacy.grounding import unsaid_identifiers
from peft_tcl.privacy.identifiers import identifiers_in, identifiers_in_data
from peft_tcl.privacy.sharing import whole_conversations

IDENTIFIERS = [
    *("415-555-0134", "(415) 555-0134", "+1 415.555.0134", "4155550134", "+44 20 7946 0958", "020 7946 0958"),
    *("555-0134", "+45 20 12 34 56", "123-45-6789", "4111 1111 1111 1111", "4111-1111-1111-1111", "00482913"),
    *("DE89 3704 0044 0532 0130 00", "GB29NWBK60161331926819", "192.168.10.254", "\uff10\uff19\uff10\uff11234567"),
    *("Ann.Lee92+shop@mail.example.org", "zoë@example.de", "ann dot lee at example dot com"),
    *("221B Baker Street", "2550 south king road", "350 W. 5th Ave", "Hauptstraße 12", "5 rue de la Paix"),
    *("12 oak lane", "Calle Mayor 5", "06 12 34 56 78"),
    *("W2378156", "mia_li_3668", "ZFA04Y", "ORD-48213", "550e8400-e29b-41d4-a716-446655440000"),
    "four one five five five five oh one three four",
]
OTHERS = [
    *("2019-03-04", "2019-03-04T10:00:00Z", "2019-03-04 10:00", "4/3/2019", "20190304", "2019-2023", "1200-1800"),
    *("3.14159265", "37.774929,-122.419416", "1500000", "1,234,567", "1.500.000", "$1234567", "10am-11am", "1920x1080"),
    *("a 10 minute drive", "2 tickets for Sesame Street", "3 options. Kingston Road", "RTX4090", "march-2019"),
    *("#1E90FF", "03.05.2025-10.05.2025", "12 15 18 21 24"),
]


def replaced(*values):
    """As parts of one conversation."""
    return Census([[Part("user", value) for value in values]]).pseudonyms[0].in_data(list(values))


def shape(text):
    return re.sub(r"[^\W\d_]", "a", re.sub(r"\d", "0", text))


@pytest.mark.parametrize("identifier", IDENTIFIERS)
def test_an_identifier_is_found_whole_and_replaced_by_another_of_its_shape(identifier):
    sentence = f"It is {identifier}, thanks."
    assert [each.text for each in identifiers_in(sentence)] == [identifier]
    (new,) = replaced(sentence)
    assert identifier not in new and re.fullmatch(r"It is .*, thanks\.", new)
    assert shape(new) == shape(sentence) or "five five" in identifier


@pytest.mark.parametrize("text", OTHERS)
def test_dates_amounts_and_plain_words_are_no_identifiers(text):
    assert identifiers_in(f"It is {text}, thanks.") == []


def test_a_number_ends_where_the_next_begins():
    found = identifiers_in("415 555 0134 2 times, or 415-555-0199 415-555-0177x12 or phone-415-555-0166")
    assert [each.key for each in found] == ["4155550134", "4155550199", "4155550177", "4155550166"]


def test_an_arguments_name_says_what_its_digits_are():
    arguments = {"amount": 1234567, "createdAt": "1735689601", "account_id": 4821, "seats": 4821, "to": [41555501]}
    arguments |= {"from": 1746262800, "customer": 1746262801, "value": "4155550134"}
    assert [each.text for each in identifiers_in_data(arguments)] == ["4821", "41555501", "1746262801", "4155550134"]


@pytest.mark.parametrize(
    ("said", "arguments"),
    [
        ("call (415) 555-0134", {"phone": "+14155550134"}),
        ("call 020 7946 0958", {"phone": "+44 20 7946 0958"}),
        ("it's four one five, five five five, oh one three four", {"phone": 4155550134}),
        ("Ann dot Lee at example dot com", {"to": ["ann.lee@example.com"]}),
        ("邮箱ann@example.com谢谢", {"to": "ann@example.com"}),
        ("order 48213", {"order": {"id": "ORD-48213"}}),
        ("booking zfa04y", {"id": "ZFA04Y"}),
        ("a loan of $1,234,567", {"principal": 1234567}),
        ("I live in SW1A 1AA", {"postcode": "SW1A1AA"}),
        ("go to 12 oak drive", {"to": "12 Oak Drive"}),
        ("account 4821", {"account_id": 4821}),
        ("go to 12 oak street", {"to": "12 Oak St"}),
        ('{"note": "call\\n4155550134"}', {"phone": "415-555-0134"}),
    ],
)
def test_a_call_may_write_what_was_said_in_another_form_and_still_may_once_both_are_replaced(said, arguments):
    assert unsaid_identifiers(arguments, [said]) == []
    assert unsaid_identifiers(arguments, ["hello"])
    new_said, new_arguments = replaced(said, arguments)
    assert unsaid_identifiers(new_arguments, [new_said]) == []
    assert unsaid_identifiers(new_arguments, [said]) and unsaid_identifiers(arguments, [new_said])


def test_short_mentions_follow_their_identifier():
    card, last = replaced("card 4111 2222 3333 2019, at 12 Oak Street", "ending in 2019, on Oak Street, on 2019-03-04")
    digits, street = re.fullmatch(r"card .* (\d{4}), at \d\d (.*)", card).groups()
    assert (digits, street) != ("2019", "Oak Street")
    assert last == f"ending in {digits}, on {street}, on 2019-03-04"


def test_a_year_is_not_taken_for_a_numbers_last_digits():
    assert replaced("I am 415 555 2025", "Book it for May 3 2025")[1] == "Book it for May 3 2025"


def test_json_text_keeps_its_layout_and_its_types():
    random = Random(0)
    for _ in range(200):
        number = random.randrange(10**8, 10**12) * 10 + 1
        inner = json.dumps({"id": number, "text": f"caf\u00e9\n{number}", "share": 1.23456789012})
        text = json.dumps({"arguments": inner}, indent=1)
        (new,) = replaced(text if random.random() < 0.5 else inner)
        data = json.loads(new)
        data = json.loads(data["arguments"]) if "arguments" in data else data
        assert shape(new) in (shape(text), shape(inner)) and str(number) not in new
        assert data == {"id": data["id"], "text": f"caf\u00e9\n{data['id']}", "share": 1.23456789012}


def talk(number, said="", reply="", tools=""):
    return [Part("tools", tools), Part("user", f"request {number}. {said}"), Part("assistant", reply)]


def test_what_many_conversations_share_stays_and_a_regular_customers_does_not():
    logs = [talk(number) for number in range(200)]
    logs[0:5] = [talk(number, reply="Call us on 800-555-0101.") for number in range(5)]
    logs[5:14] = [talk(number, said="I am 415-555-0134") for number in range(5, 14)]
    logs[14:24] = [talk(number, said="I want SKU-88213") for number in range(14, 24)]
    logs[24:28] = [talk(number, reply="Sent to ann@example.com.") for number in range(24, 28)]
    census = Census(logs)
    assert list(census.pseudonyms) == [*range(5, 14), *range(24, 28)]
    assert census.unlearnable == dict.fromkeys(range(24, 28), "e-mail address")
    assert len({census.pseudonyms[row].in_data("415-555-0134") for row in range(5, 14)}) == 9


@pytest.mark.parametrize(
    ("value", "count", "stays"), [("ann@home.org", 9, False), ("desk@firm.org", 30, True), ("MUG-10442", 5, True)]
)
def test_an_unsaid_address_in_calls_is_a_customers_unless_half_the_conversations_have_it(value, count, stays):
    logs = [talk(number, reply={"to": value} if number < count else "") for number in range(60)]
    assert len(Census(logs).pseudonyms) == (0 if stays else count)


def test_a_value_of_the_schemas_or_one_known_to_be_shared_stays():
    assert not Census([talk(0, reply="SKU-88213", tools={"enum": ["SKU-88213"]})]).pseudonyms
    assert not Census([talk(0, reply="+1 800 555 0101")], known_shared=["800-555-0101"]).pseudonyms
    assert Census([talk(0, tools={"enum": ["ACC-88213"]}), talk(1, tools={"enum": ["ACC-10577"]})]).pseudonyms


def test_rows_that_repeat_a_conversation_count_once_and_get_one_pseudonym():
    turns = [Part("user", f"I am 415-555-0134, turn {number}") for number in range(8)]
    census = Census([turns[:end] for end in (3, 1, 8, 8, 2, 4, 5, 6, 7)])
    assert len(census.pseudonyms) == 9
    assert len({each.in_data("415-555-0134") for each in census.pseudonyms.values()}) == 1
    assert whole_conversations(["ab", "b", "abc", "ab", "ac"]) == [2, 1, 2, 2, 4]


def test_a_pseudonym_is_the_same_for_the_same_logs_and_cannot_be_worked_out_from_one_conversation():
    own = talk(0, said="415-555-0134")
    made = [Census([own, talk(other)]).pseudonyms[0].in_data("415-555-0134") for other in (1, 1, 2)]
    assert made[0] == made[1] != made[2]


def test_random_text_is_replaced_without_error_and_loses_each_identifier():
    random = Random(0)
    pieces = [
        *IDENTIFIERS,
        *OTHERS,
        *' .-+(),@\n\\"{}[]:',
        "0",
        "007",
        "one",
        "İ",
        "ß",
        "\u0661\u0662",
        "²",
        "at",
        "St",
    ]
    for _ in range(500):
        text = "".join(random.choices([*pieces, *" " * 30], k=12))
        if pseudonyms := Census([[Part("user", text)]]).pseudonyms:
            new = pseudonyms[0].in_data(text)
            assert all(new.count(each.text) < text.count(each.text) for each in identifiers_in(text)), text
