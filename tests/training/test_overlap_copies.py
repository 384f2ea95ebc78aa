"""Which copies of its training data a bank knows, and that it still tells nothing of one example."""

import hashlib
import json
import random
from datetime import date

import chats
import pytest
import tiny

from peft_tcl.bank.tasks import require_bank
from peft_tcl.chat.tools import Toolset
from peft_tcl.data.server_record import file_name
from peft_tcl.overlap import search
from peft_tcl.overlap.blocks import SMALLEST_BLOCK
from peft_tcl.overlap.fingerprints import HELD_OUT, is_held_out
from peft_tcl.overlap.search import record_learned, recorded_overlap, tasks_with_held_out

PAIRS = [{"prompt": f"Caf\u00e9 room {number}", "completion": "Booked."} for number in range(400)]


def ride(number, text="A cab for {}", arguments='{{"seats": {}, "to": "Ely"}}', call_id="c1"):
    call = {"id": call_id, "type": "function", "function": {"name": "ride", "arguments": arguments.format(number)}}
    return {"messages": [chats.user(text.format(number)), {"role": "assistant", "tool_calls": [call]}]}


def rewritten_ride(number):
    turns = ride(number, " A cab  for\r\n{}", '{{"to":"Ely","pets":null,"seats":{}.0}}', "call_9")["messages"]
    return {"messages": json.dumps([{"role": "system", "content": "Be brief."}, *turns], indent=1), "rating": 5}


def shuffled(rows):
    return random.Random(0).sample(rows, len(rows))


@pytest.fixture
def bank():
    bank = require_bank(tiny.bank_model(["hotel", "taxi"]))
    bank.record("taxi", Toolset([], {"ride": {}}).as_info())
    return bank


FORMS = {
    "more columns": lambda row: {**row, "source": "web"},
    "spacing and accents": lambda row: {**row, "prompt": row["prompt"].replace("\u00e9 ", "e\u0301\u00a0") + "\n"},
    "messages": lambda row: {"messages": [chats.user(row["prompt"]), chats.reply(row["completion"])]},
    "alpaca": lambda row: {"instruction": row["prompt"], "output": row["completion"]},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_a_shuffled_copy_in_another_form_is_found_and_is_split_alike(bank, form):
    record_learned(bank, "hotel", PAIRS[:200])
    edited = shuffled([form(row) for row in PAIRS[5:205]])
    assert recorded_overlap(bank, ["hotel"], edited)["hotel"].learned >= SMALLEST_BLOCK
    assert not recorded_overlap(bank, ["hotel"], map(form, PAIRS[200:]))
    assert [is_held_out(form(row), 0.2) for row in PAIRS] == [is_held_out(row, 0.2) for row in PAIRS]


@pytest.mark.parametrize("label", [None, "hotel"])
def test_rewritten_calls_are_found_among_other_rows_under_any_label(bank, label):
    record_learned(bank, "taxi", map(ride, range(100)))
    rows = shuffled([{**row, "task": label} for row in (*map(rewritten_ride, range(3, 103)), *PAIRS)])
    assert list(recorded_overlap(bank, bank.task_names, rows)) == ["taxi"]


def test_a_shuffled_file_whose_tasks_have_other_names_is_found(bank):
    record_learned(bank, "hotel", PAIRS[:100])
    rows = shuffled([{**row, "task": f"new {number // 100}"} for number, row in enumerate(PAIRS)])
    assert recorded_overlap(bank, ["hotel"], rows)["hotel"].learned == 100


@pytest.mark.parametrize("share", [0.2, 0.35, 1 / 8, 0.7])
def test_the_file_that_rows_were_held_out_of_is_found_and_they_are_not(bank, share):
    learned = [row for row in PAIRS if not is_held_out(row, share)]
    record_learned(bank, "hotel", learned)
    assert recorded_overlap(bank, ["hotel"], shuffled(PAIRS))["hotel"] == (len(learned), len(PAIRS))
    assert not recorded_overlap(bank, ["hotel"], [row for row in PAIRS if row not in learned])
    assert tasks_with_held_out(bank, PAIRS, share) == set()
    assert tasks_with_held_out(bank, PAIRS, share + 0.1) == {"hotel"}


def test_any_sample_of_a_record_is_found_by_its_lines_and_later_lines_are_not(bank):
    def lines(numbers, writer="0123abcd"):
        name = file_name(date(2026, 5, 2), writer)
        return [{**ride(number), "place": f"traffic/, {name}, line {number}"} for number in numbers]

    record_learned(bank, "taxi", lines(range(1, 101)))
    assert recorded_overlap(bank, ["taxi"], lines([7, 100, 101])) == {"taxi": (2, 3)}
    assert not recorded_overlap(bank, ["taxi"], [*lines([101]), *lines([7], "ffffffff")])
    assert not recorded_overlap(bank, ["taxi"], [{**row, HELD_OUT: True} for row in lines([7])])
    assert "2026" not in json.dumps([*bank.task_info("taxi")["record_lines"]])


@pytest.mark.parametrize(("count", "size"), [(40, 16), (2000, 63)])
def test_a_block_is_as_large_in_either_order_so_a_few_examples_confirm_no_other(bank, count, size):
    rows = [{"prompt": str(number), "completion": "Yes"} for number in range(count)]
    record_learned(bank, "hotel", rows)
    assert set(bank.task_info("hotel")["data_blocks"].values()) == {size, count}
    by_hash = sorted(rows, key=lambda row: search.fingerprint(row).whole)
    for order in (rows, by_hash):
        assert recorded_overlap(bank, ["hotel"], order[:size])
        assert not recorded_overlap(bank, ["hotel"], order[: size - 1])


def test_the_blocks_of_stored_banks_are_still_found(bank):
    bank.record("hotel", {"data_blocks": {"a69e68ff4bba36f0": 16}})
    bank.record("taxi", {"data_blocks": {"de1c9e8bae49378e": 32}})
    rides = [{"messages": json.dumps(ride(number)["messages"])} for number in range(40)]
    assert list(recorded_overlap(bank, ["hotel"], PAIRS[:40])) == ["hotel"]
    assert list(recorded_overlap(bank, ["taxi"], rides)) == ["taxi"]


def test_so_are_those_of_the_cells_own_text(bank):
    pairs = [{"prompt": f"Room\n{number}", "completion": "Booked."} for number in range(20)]
    texts = (json.dumps(pair, sort_keys=True).encode() for pair in pairs)
    total = sum(int.from_bytes(hashlib.sha256(text).digest()) for text in texts)
    bank.record("hotel", {"data_blocks": {hashlib.sha256(hex(total).encode()).hexdigest()[:16]: 20}})
    assert recorded_overlap(bank, ["hotel"], pairs) == {"hotel": (20, 20)}


def test_only_a_task_with_no_digests_is_named_as_unchecked(bank, caplog):
    record_learned(bank, "hotel", PAIRS[:20])
    search.warn_of_unknown_data(bank, bank.task_names)
    assert "no digests of what 'taxi' learned" in caplog.text


def test_the_examples_are_parsed_once_for_all_tasks(bank, monkeypatch):
    for task in bank.task_names:
        record_learned(bank, task, map(ride, range(20)))
    parsed = []
    parse = search.fingerprint
    monkeypatch.setattr(search, "fingerprint", lambda row: parsed.append(row) or parse(row))
    assert len(recorded_overlap(bank, bank.task_names, map(ride, range(20)))) == 2
    assert len(parsed) == 20
