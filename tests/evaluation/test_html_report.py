"""What a reader of the HTML report sees."""

import chats

from peft_tcl.evaluation.evaluator import Evaluation
from peft_tcl.evaluation.prediction import cases_of
from peft_tcl.evaluation.report import render_report, summarise
from peft_tcl.evaluation.scores import outcomes_of, score_by_task

CALL = chats.calls(("book_ride", {"seats": 2}))


def page_of(messages, title="bank", **fields):
    cases = cases_of([{"task": "rides", "place": "/home/ann/logs/rides.jsonl, line 1", "messages": messages}])
    answer = {"routed_task": "rides", "routed_prediction": CALL, "confidence": 0.9961, **fields}
    rows = [case.row | answer for case in cases]
    evaluation = Evaluation(rows=rows, scores=score_by_task(rows), outcomes=outcomes_of(rows))
    return render_report(summarise(evaluation, False), evaluation, title)


def test_a_wrong_answer_comes_with_its_earlier_turns_its_route_and_its_confidence():
    turns = [chats.user("A cab"), chats.reply("For <i>how</i> many?"), chats.user("Five")]
    page = page_of([*turns, chats.calls(("book_ride", {"seats": 5}))], routed_task="hotels")
    assert "<pre>user: A cab</pre><pre>assistant: For &lt;i&gt;how&lt;/i&gt; many?</pre>" in page
    assert "confidence 0.996; routed to hotels" in page and "Requests that went to another task" in page
    assert "rides; rides.jsonl, line 1, turn 4" in page


def test_characters_that_hide_or_reverse_text_are_spelled_out():
    due = chats.calls(("book_ride", {"seats": 2, "to": "\u202eEly\u200b"}))
    page = page_of([chats.user("A \u202ecab \u0645\u06cc\u200c\u062e"), due], title="bank\udcff")
    assert not {"\u202e", "\u200b", "\udcff"} & set(page) and "\u200c" in page
    assert "A \\u202ecab" in page and "\\u202eEly\\u200b" in page


def test_with_no_wrong_answer_there_is_no_empty_table():
    page = page_of([chats.user("A cab"), CALL])
    assert "Wrong answers: 0" in page and '<table class="mistakes">' not in page
