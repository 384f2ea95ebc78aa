import random
import time

import pytest

from peft_tcl.dialogue import Call, format_calls, parse_calls

AWKWARD = ['"', "'", ",", "(", ")", "[", "]", "=", "\n", "\r", "\t", " ", "\\", '",', '")', '="', ") ", "a", "é", "東"]


def random_text(generator, longest):
    return "".join(generator.choices(AWKWARD, k=generator.randint(0, longest)))


def random_calls(generator):
    return [
        Call(
            generator.choice(["FindBus", "hotel_inform", "food-order"]),
            tuple((generator.choice(["to", "a_b"]), random_text(generator, 8)) for _ in range(generator.randint(0, 3))),
        )
        for _ in range(generator.randint(0, 3))
    ]


@pytest.mark.parametrize("seed", range(3))
def test_any_values_round_trip(seed):
    generator = random.Random(seed)
    for _ in range(2000):
        calls = random_calls(generator)
        assert parse_calls(format_calls(calls)) == calls


@pytest.mark.parametrize("seed", range(3))
def test_damaged_output_never_raises_and_what_parses_is_stable(seed):
    generator = random.Random(seed)
    parsed = 0
    for _ in range(2000):
        text = format_calls(random_calls(generator))
        start = generator.randint(0, len(text))
        calls = parse_calls(text[:start] + random_text(generator, 3) + text[start + generator.randint(0, 4) :])
        assert parse_calls(format_calls(calls)) == calls
        parsed += bool(calls)
    assert 200 < parsed < 1800


@pytest.mark.parametrize("piece", ["a", " ", '"', "\\", "(", '" ', 'b="c",', "A() ", 'A(b="', "="])
@pytest.mark.parametrize(("start", "end"), [("", "x"), ("A(", ")"), ('A(b="', ""), ('A(b=""', '")')])
def test_a_model_stuck_in_a_loop_does_not_stall_the_parser(start, piece, end):
    text = start + piece * (100_000 // len(piece)) + end
    began = time.process_time()
    parse_calls(text)
    assert time.process_time() - began < 2


def test_bare_quotes_are_written_as_the_benchmark_writes_them():
    calls = [Call("AddAlarm", (("time", '5 o"clock'), ("name", "a\\b")))]
    assert format_calls(calls) == 'AddAlarm(time="5 o"clock",name="a\\b")'


def test_white_space_between_parts_is_ignored():
    assert parse_calls(' A( b = " c " , d="e" )\nF( ) ') == [Call("A", (("b", " c "), ("d", "e"))), Call("F")]


@pytest.mark.parametrize("text", ["", "Hello.", 'A(b="c"', "A(b=c)", 'A(b="c") and', 'Sure: A(b="c")', 'A(b="c",)'])
def test_text_that_is_not_only_calls_gives_none(text):
    assert parse_calls(text) == []
