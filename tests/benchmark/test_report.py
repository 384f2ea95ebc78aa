import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

from peft_tcl.benchmark import charts, tables
from peft_tcl.benchmark.files import read_record
from peft_tcl.benchmark.mistakes import sample_errors
from peft_tcl.benchmark.report import render_report
from peft_tcl.benchmark.summary import summarise

# Written by the first release. Never regenerate these: they are what later releases must still open.
FORMAT_1 = Path(__file__).parent / "format_1"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(attributes)

    def handle_data(self, data):
        self.text += data


@pytest.fixture
def results():
    return read_record(FORMAT_1 / "results.json")


def test_files_of_format_1_still_open(results):
    record = read_record(FORMAT_1 / "run.json")
    assert summarise(record["settings"], results["data"], [record])["methods"] == results["methods"]
    assert "Exact match with the task routed" in render_report(results)


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 2}', "Upgrade"), ("[]", "no format_version"), ('{"form', "damaged")]
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(ValueError, match=rf"run\.json .*{message}"):
        read_record(tmp_path / "run.json")


def test_the_summary_of_two_orders_worked_by_hand(results):
    def run(first, ahead, later, second):
        record = read_record(FORMAT_1 / "run.json")
        for step, scores in zip(record["steps"], [(first, ahead), (later, second)], strict=True):
            step["scores"] = {
                task: {"routed": {"eer": score}, "known": {}}
                for task, score in zip(record["order"], scores, strict=True)
            }
        return record

    summary = summarise(results["settings"], results["data"], [run(10, 80, 20, 40), run(10, 60, 40, 60)])
    assert tables.scores(summary, "routed").rows == [["tcl", "40.00 ± 14.14"]]
    assert tables.transfer(summary, "routed").rows == [
        ["tcl, backward transfer", "20.00 ± 14.14"],
        ["tcl, forward transfer", "70.00 ± 14.14"],
        ["tcl, forgetting", "20.00 ± 14.14"],
    ]
    assert charts.curve([run["scores"]["routed"]["eer"] for run in summary["runs"]]) == [10, 40]


def test_a_chart_has_a_line_for_each_setting_and_takes_missing_scores(results):
    [run] = results["runs"]
    run["scores"]["known"]["exact_match"][0] = [None, None]
    chart = charts.curve_chart({r"$\bad{<b>$": [run]}, "exact_match")
    assert chart == charts.curve_chart({"tcl": [run]}, "exact_match")
    assert len(re.findall(rf'clip-path="[^"]+" style="fill: none;[^"]*stroke: {charts.COLOURS[0]}', chart)) == 2
    assert "tasks learned" in Page(chart).text


def test_routing_shares_pool_the_orders():
    runs = [
        {"confusion": [["a", "a", 2], ["b", "a", 2]]},
        {"confusion": [["a", "a", 1], ["a", None, 1], ["b", "b", 2]]},
    ]
    assert charts.routing_shares(runs, ["a", "b"]) == (["a", "b", None], [[75, None, 25], [50, 50, None]])


def test_a_call_with_its_slots_in_another_order_is_no_error():
    row = {"task": "a", "routed_task": "a", "completion": 'Go(x="1",y="2")'}
    reordered, wrong = ({**row, "routed_prediction": text} for text in ('Go(y="2",x="1")', 'Go(x="1")'))
    lost = {**reordered, "routed_task": None}
    assert sample_errors([reordered, wrong, lost]) == {"misrouted": [lost], "misanswered": [wrong]}


def test_the_sentences_of_a_note_stand_apart(results):
    for method in results["methods"].values():
        method["known"]["completion_loss"] = method["known"]["exact_match"]
    for run in results["runs"]:
        run["scores"]["known"]["completion_loss"] = run["scores"]["known"]["exact_match"]
    notes = re.findall(r'<p class="note">(.*?)</p>', render_report(results), re.DOTALL)
    assert any("The loss is" in note for note in notes)
    assert not [note for note in notes if re.search(r"[a-z]\.[A-Z]", note)]


def test_data_stays_text_and_nothing_is_fetched(results):
    markup = '"><img src=x onerror=alert(1)></style><script>{{ 7 * 7 }}</script>'
    row = dict.fromkeys(("task", "prompt", "completion", "prediction", "routed_prediction"), "taxi")
    results["runs"][0]["errors"]["misrouted"] = [{**row, "routed_task": "taxi2"}]
    page = Page(render_report(json.loads(json.dumps(results).replace("taxi", json.dumps(markup)[1:-1]))))
    assert page.text.count(markup) > 6 and ("title", markup) in page.attributes
    assert not page.tags & {"img", "script", "link", "iframe"}
    assert all(
        value.startswith("#") for name, value in page.attributes if name in ("href", "xlink:href", "src", "onerror")
    )


def test_published_figures_are_labelled_and_the_differences_stated(results):
    assert "Published" not in render_report(results)
    results["data"] |= {"source": "sgd", "max_examples": {"train": 80, "test": None}}
    for holder in (results["methods"]["tcl"], results["runs"][0]["scores"]):
        holder["routed"]["jga"] = holder["routed"]["exact_match"]
    text = Page(render_report(results)).text
    assert "33.45" in text.partition("Published, not run here: GPT-2 on all 37 tasks")[2]
    assert all(part in text for part in ("not the paper's", "2 tasks, not 37", "at most 80 training", "not GPT-2"))
    results["data"]["mode"] = "dst"
    assert "33.45" not in render_report(results)


def test_the_published_state_trackers_stand_beside_the_scores_with_the_task_known(results):
    results["data"] |= {"source": "sgd15", "mode": "stateful"}
    for method in results["methods"].values():
        method["known"]["jga"] = method["known"]["exact_match"]
    for run in results["runs"]:
        run["scores"]["known"]["jga"] = run["scores"]["known"]["exact_match"]
    text = Page(render_report(results)).text
    places = [
        text.index(each) for each in ("With the task known", "T5-small on all 15", "64.00", "With the task routed")
    ]
    assert places == sorted(places) and "not T5-small" in text and "lenient" not in text
