"""The report on a task's logs, and the calls that it keeps from being learned."""

import json
from random import Random

import chats
import pytest
import tiny
from chats import calls, reply, result, user
from datasets import Dataset
from peft import get_peft_model

from peft_tcl import TWAConfig
from peft_tcl.chat.tools import Toolset
from peft_tcl.cli.dry_run import Plan, dry_run
from peft_tcl.kernels.losses import IGNORE
from peft_tcl.training.inputs import Encoder
from peft_tcl.training.screening.failures import is_error
from peft_tcl.training.screening.screen import screen

TOKENIZER = chats.tokenizer("smollm2")
TOWNS = ["Ely", "Diss", "York", "Bath", "Leeds", "Hull", "Derby", "Truro", "Wells", "Ripon", "Stoke", "Luton"]
DAYS = ["today", "tomorrow", "soon", "tonight", "later"]


def tool(name, description="", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {"name": name, "description": description, "parameters": parameters}


CITY = {"type": "string", "description": "Where to"}
RIDE = tool("ride", "Book a ride", city=CITY, seats={"type": "integer"}, car={"enum": ["small", "large"]})
RAIN = tool("rain", "Get the forecast", place={"type": "string"})


def row(messages, *tools):
    return {"messages": json.dumps(messages), "tools": json.dumps(tools)}


def rides(count=40, first=0, name="ride", tools=(RIDE, RAIN), request="A cab to", **changes):
    rows = []
    for number in range(first, first + count):
        town = TOWNS[number % len(TOWNS)]
        arguments = {"city": town, "seats": 2, "car": ("small", "large")[number % 2]} | changes
        arguments = {key: value for key, value in arguments.items() if value is not None}
        asked = user(f"{request} {town} {DAYS[number % len(DAYS)]}")
        rows.append(row([asked, calls((name, arguments)), result("done"), reply("Booked.")], *tools))
    return rows


def screened(rows, earlier=None):
    return screen(Dataset.from_list(rows), "Logs", earlier)


def found(rows):
    return {each.kind: (each.count, each.place) for each in screened(rows).findings}


@pytest.fixture(scope="module")
def task_of(tmp_path_factory):
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", router_encoder=None)
    model = get_peft_model(chats.base_model(TOKENIZER, max_position_embeddings=4096), config)

    def task_of(rows, validation=None, **arguments):
        options = {"processing_class": TOKENIZER}
        trainer = tiny.trainer(model, tmp_path_factory.mktemp("run"), options=options, **arguments)
        data = {"cabs": Dataset.from_list(rows)}
        validation = validation and Dataset.from_list(validation)
        return Encoder(model, TOKENIZER, trainer.args).tasks(data, {"cabs": False}, validation)[0]

    return task_of


def texts(dataset, number):
    """All of a sequence, and its learned replies."""
    example = dataset[number]
    learned = [label for label in example["labels"][example["prompt_length"] :] if label != IGNORE]
    return TOKENIZER.decode(example["input_ids"]), TOKENIZER.decode(learned)


def test_clean_logs_get_no_report_and_are_not_rewritten():
    screening = screened(rides())
    assert not screening.findings and not screening.changes_rows


WRONG = {
    "'city' is a required property": {"city": None},
    "'tip' was unexpected": {"tip": 1},
    "'2' is not of type 'integer'": {"seats": "2"},
    "'bus' is not one of": {"car": "bus"},
    "in 'book', no row lists such a tool": {"name": "book"},
    "in 'rain', 'place' is a required": {"name": "rain"},
    "'city' is 'Truro'": {"city": "Truro"},
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_call_is_named_and_left_out(cause):
    screening = screened([*rides(), *rides(3, first=40, **WRONG[cause])])
    line = screening.findings[0].line()
    assert screening.muted == {40: {1}, 41: {1}, 42: {1}}
    assert line.startswith("3 calls") and "First at Logs, row 40" in line and cause in line and "--screen-calls" in line
    assert screening.own == ["ride"]


def test_a_failed_call_stays_in_the_history_and_its_recovery_is_learned(task_of):
    failed = [user("A cab to Elly"), calls(("ride", {"city": "Elly"})), result({"error": "no such town"})]
    rows = [row([*failed, calls(("ride", {"city": "Ely"}), first=1), result("done", 1)], RIDE)]
    task = task_of(rows)
    whole, learned = texts(task.train, 0)
    assert '"Elly"' in whole and '"Elly"' not in learned and '"Ely"' in learned
    assert "Task 'cabs': 1 failed call of 'ride', not learned" in task.notes.lines()[0]
    task = task_of(rows, screen_calls=False)
    assert '"Elly"' in texts(task.train, 0)[1] and "learned as they are" in task.notes.lines()[0]


def test_a_call_that_worked_when_repeated_was_right():
    again = [calls(("ride", {"city": "Ely"})), result("Error: timed out"), calls(("ride", {"city": "Ely"})), result(1)]
    assert not screened([row([user("To Ely"), *again], RIDE)]).muted
    assert screened([row([user("To Ely"), *again[:2], *again[:2]], RIDE)]).muted == {0: {1, 3}}


ERRORS = [
    *("Error: no seats", "ERROR - bad id", "ValueError: bad", "requests.HTTPError(404)", "Error executing tool ride"),
    *("Traceback (most recent call last):", "<tool_use_error>No</tool_use_error>", "1 validation error for Ride"),
    *("An error occurred while running the tool.", '{"error": {"code": 400}}', '{"error": "unknown", "city": "Elly"}'),
    *('{"status": "error", "message": "no"}', '{"isError": true, "content": [1]}', '{"ok": false, "error": "no"}'),
]
RESULTS = [
    *("", "[]", "{}", "No flights found", "Error rate is 3%", "Errors: 0", "Terror: a novel", "No error: all is well"),
    *('{"error": null, "fare": 5}', '{"errors": []}', '{"error": "none"}', '{"success": false}', '["Error: a log"]'),
    *('{"job": 7, "status": "error", "error": "out of memory"}', '{"status": "failed"}', '{"error": 0.03, "mean": 2}'),
]


def test_errors_are_told_from_results():
    assert [text for text in (*ERRORS, *RESULTS) if is_error(text)] == ERRORS


def test_rows_with_nothing_left_to_learn_are_no_broken_rows(task_of):
    rows = [row([user(f"To {town}"), calls(("ride", {"city": town}))], RIDE) for town in TOWNS[:8]]
    wrong = [row([user(f"To {town}"), calls(("ride", {"city": [town]}))], RIDE) for town in TOWNS[8:]]
    broken = {"messages": json.dumps([user("Hello")]), "tools": "[]"}
    task = task_of([*wrong, *rows, broken])
    assert (len(task.train), task.notes.skipped) == (8, 1) and "row 12" in task.notes.lines()[0]
    with pytest.raises(ValueError, match=r"nothing to learn.*--screen-calls false"):
        task_of(wrong[:1])


def test_a_tool_whose_calls_all_failed_is_still_the_tasks_own(task_of):
    failed = [user("Rain in Ely?"), calls(("rain", {"place": "Ely"})), result("Error: down"), reply("Sorry.")]
    assert set(task_of([*rides(2), row(failed, RIDE, RAIN)]).toolset.called) == {"ride", "rain"}


def test_another_tasks_turns_are_not_judged():
    other = [user("Rain?"), calls(("rain", {"where": 1}), weight=0), result("Error: no"), user("Thanks"), reply("Bye")]
    screening = screened([*rides(), row(other, RIDE, RAIN)])
    assert not screening.findings and screening.own == ["ride"]


def test_a_schema_that_most_calls_break_is_widened(task_of):
    rows = [*rides(6, tip=1, car="van"), *rides(2, first=6), *rides(1, first=8, city=None)]
    task = task_of(rows)
    assert {each.kind: each.count for each in task.findings} == {"schema": 1, "stale_schema": 6}
    assert '"tip"' in texts(task.train, 0)[1] and "ride" not in texts(task.train, 8)[1]
    faults = [task.toolset.fault_of({"name": "ride", "arguments": each}, True) for each in ({"tip": 1}, {"x": 1})]
    assert faults[0] == "'city' is a required property" and faults[1]
    assert not task.toolset.fault_of({"name": "ride", "arguments": {"city": "Ely", "tip": 1, "car": "van"}}, True)
    assert "van" not in json.dumps(task.info)


def test_a_call_is_judged_by_the_schema_of_its_own_row():
    later = tool("ride", "Book a ride", zone={"type": "integer"})
    assert not screened([*rides(30), row([user("Zone 3"), calls(("ride", {"zone": 3}))], later)]).muted


def test_the_strict_form_may_give_its_nulls_or_not():
    strict = tool("ride", city=CITY, seats={"type": ["integer", "null"]})
    strict["parameters"]["required"] = ["city", "seats"]
    both = ({"city": "Ely"}, {"city": "Ely", "seats": None})
    assert not screened([row([user("To Ely"), calls(("ride", each))], strict) for each in both]).muted


def test_an_update_is_judged_by_the_learned_schemas():
    earlier = Toolset([{"type": "function", "function": RIDE}], {"ride": {}})
    screening = screened([*rides(3, tools=()), *rides(1, first=3, tools=(), seats="two")], earlier)
    assert screening.muted == {3: {1}} and [each.kind for each in screening.findings] == ["schema"]


def test_an_update_is_told_of_a_tool_that_it_knows_by_another_name():
    earlier = Toolset([{"type": "function", "function": RIDE | {"name": "cab"}}], {"cab": {}})
    (finding,) = screened(rides(), earlier).findings
    assert finding.kind == "renamed_since" and "'cab' is now 'ride'" in finding.line()


def test_a_common_tool_that_no_row_lists_is_learned():
    rows = [row([user(f"Eat in {town}"), calls(("eat", {"near": town}))], RIDE) for town in TOWNS]
    assert not screened([*rides(), *rows]).muted


@pytest.mark.parametrize(
    ("said", "value"),
    [("NYC", "New York"), ("San Fran", "San Francisco"), ("Edinbrugh", "Edinburgh"), ("Zürich", "zurich")],
)
def test_the_full_form_of_what_was_said_is_no_wrong_value(said, value):
    messages = [user(f"From Ely to {said}"), calls(("ride", {"city": value}))]
    assert not screened([*rides(), row(messages, RIDE)]).muted


def test_a_misspelling_that_another_call_has_copied_is_no_rival():
    rows = [row([user("To Edinburg"), calls(("ride", {"city": city}))], RIDE) for city in ("Edinburg", "Edinburgh")]
    assert not screened([*rides(), *rows]).muted


def test_an_argument_that_is_often_not_copied_is_left_alone():
    assert not screened([*rides(20), *rides(20, first=20, city="Home")]).muted


def test_a_renamed_tool_is_learned_as_if_it_always_had_its_name(task_of):
    old = tool("cab", "Book a ride", town=CITY, seats={"type": "integer"}, car={"enum": ["small", "large"]})
    early = [{key: text.replace('\\"city\\"', '\\"town\\"') for key, text in each.items()} for each in rides(3)]
    early = [row(json.loads(each["messages"].replace('"ride"', '"cab"')), old, RAIN) for each in early]
    task = task_of([*early, *rides(3, first=3)], validation=early)
    clean = task_of(rides(6))
    assert task.train.to_list() == clean.train.to_list() and task.info == clean.info
    assert task.validation.to_list() == clean.train.to_list()[:3]
    assert "3 calls with an earlier name" in task.notes.lines()[0] and "'cab' is now 'ride'" in task.notes.lines()[0]
    assert set(task_of([*early, *rides(3, first=3)], screen_calls=False).toolset.called) == {"cab", "ride"}


CAB = RIDE | {"name": "cab", "description": "Order a taxi"}
EARLY_TOOLS = {"a new description too": (CAB, RAIN), "no schemas": (), "today's schemas in every row": (RIDE, RAIN)}


@pytest.mark.parametrize("case", EARLY_TOOLS)
def test_a_renaming_is_told_by_the_requests(case):
    early = rides(24, name="cab", tools=EARLY_TOOLS[case])
    screening = screened([*early, *rides(24, first=24, tools=(RIDE, RAIN) if EARLY_TOOLS[case] else ())])
    assert screening.renames.names == {"cab": "ride"} and not screening.muted


def test_a_tool_that_was_renamed_twice_gets_its_last_name():
    versions = [RIDE | {"name": name} for name in ("cab", "taxi", "ride")]
    rows = [each for at, one in enumerate(versions) for each in rides(2, 2 * at, one["name"], (one, RAIN))]
    assert screened(rows).renames.names == {"cab": "ride", "taxi": "ride"}


@pytest.mark.parametrize("lists", ["none", "its own", "one description", "both"])
def test_two_tools_with_the_same_arguments_stay_two(lists):
    cancel = RIDE | {"name": "cancel_ride"} | ({} if lists == "one description" else {"description": "Cancel a ride"})
    first, second = {"none": ((), ()), "both": [(RIDE, cancel)] * 2}.get(lists, ((RIDE,), (cancel,)))
    rows = [*rides(24, tools=first), *rides(24, 24, "cancel_ride", second, "Call off the cab to")]
    assert not screened(rows).findings


@pytest.mark.parametrize("description", ["TODO", "Get the forecast"])
def test_a_placeholder_for_a_description_is_no_sign_of_a_renaming(description):
    first, second = (RIDE | {"name": name, "description": description} for name in ("book", "cancel"))
    rows = [*rides(2, 0, "book", (first, RAIN)), *rides(2, 2, "cancel", (second, RAIN))]
    assert not screened(rows).changes_rows


def test_tools_that_a_task_has_learned_as_two_stay_two():
    cab = RIDE | {"name": "cab"}
    earlier = Toolset.given([{"type": "function", "function": each} for each in (RIDE, cab)])
    rows = [*rides(2, 0, "cab", (cab,)), *rides(2, 2, "ride", (RIDE,))]
    assert screened(rows).changes_rows and not screened(rows, earlier).changes_rows


def test_a_doubtful_renaming_is_only_reported():
    screening = screened([*rides(4, name="cab", tools=(CAB, RAIN)), *rides(4, first=4)])
    assert not screening.changes_rows and "'cab' gives way to 'ride'" in screening.findings[0].line()


def test_conflicts_duplicates_and_rare_tools_are_reported_and_learned():
    rain = row([user("Rain in Ely?"), calls(("rain", {"place": "Ely"}))], RIDE, RAIN)
    rows = [*rides(), *rides(3, first=5), *rides(1, first=2, seats=3), rain]
    assert found(rows) == {
        "conflicts": (1, "Logs, row 2"),
        "duplicates": (3, "Logs, row 40"),
        "few_examples": (1, "Logs, row 44"),
    }
    assert not screened(rows).changes_rows


def test_only_the_completions_of_pairs_conflict_in_words():
    assert found([{"prompt": "Hi", "completion": text} for text in "ab"]) == {"conflicts": (1, "Logs, row 0")}
    assert not found([row([user("Hi"), reply(text)], RIDE) for text in "ab"])


@pytest.mark.parametrize(("refusals", "is_reported"), [(3, True), (10, False)])
def test_a_question_that_is_nearly_always_answered_one_way(refusals, is_reported):
    rows = []
    for number in range(20 + refusals):
        opening = [user(f"Cab {number} to Ely"), reply("It costs 5. Shall I book?")]
        booked = [user("Yes, please."), calls(("ride", {"city": "Ely"}))]
        rows.append(row([*opening, *(booked if number < 20 else [user("No."), reply("Fine.")])], RIDE))
    lines = [each.line() for each in screened(rows).findings]
    assert ["20 of 23 answers to 'shall i book ...?' lead to 'ride'" in line for line in lines] == [True] * is_reported


def test_an_option_that_is_nearly_always_the_same():
    (finding,) = screened(rides(car="small")).findings
    assert "'car' is 'small' in 40 of 40 calls of 'ride'" in finding.line()


def test_a_dry_run_shows_the_report_as_text(task_of):
    failed = [user("To Ely"), calls(("ride", {"city": "Ely"})), result({"error": 1}) | {"content": "Error: \x1b[2J"}]
    rows = [*rides(10), row([*failed, reply("No.")], RIDE)]
    shown = dry_run(lambda _: Plan([task_of(rows)], TOKENIZER, {"cabs": 11}))
    place = "The dataset of task 'cabs', row 10"
    assert shown.data["findings"] == [{"task": "cabs", "kind": "failed", "count": 1, "place": place}]
    assert "- Task 'cabs': 1 failed call" in "\n".join(shown.lines) and "\x1b" not in "".join(shown.lines)


def test_no_seeded_mix_of_faults_leaves_a_right_call_out():
    random = Random(0)
    faults = {number: random.choice(list(WRONG.values())[:-1]) for number in random.sample(range(60), 12)}
    rows = [rides(1, number, **faults.get(number, {}))[0] for number in range(60)]
    assert screened(rows).muted.keys() == faults.keys()
