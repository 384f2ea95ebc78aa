import pytest

from peft_tcl.dialogue import routing_accuracy, score_predictions
from peft_tcl.dialogue.metric import DialogueMetrics

GOLD = 'Ride(to="Ely",at="5")'


def row(prediction, completion=GOLD, prompt="USER: To Ely at 5.", task="taxi", **more):
    return {"task": task, "prompt": prompt, "completion": completion, "prediction": prediction, **more}


def response(prediction, result, completion="It leaves Ely at five."):
    return row(prediction, completion, f"USER: When? API-OUT: {result}".strip())


@pytest.mark.parametrize(
    ("prediction", "gold", "strict", "todcl"),
    [
        (' Ride(at="5",to="Ely")\n', GOLD, (100, 100), (100, 100)),
        ('Ride(to="ely",at="5")', GOLD, (100, 0), (100, 0)),
        ('Ride(to="Ely")', GOLD, (100, 0), (100, 0)),
        ('Walk(to="Ely",at="5")', GOLD, (0, 0), (0, 100)),
        (f'{GOLD} Pay(by="card")', GOLD, (0, 0), (None, 0)),
        ('Ride(to="Ely",at="5', GOLD, (0, 0), (100, 0)),
        ("((", GOLD, (0, 0), (None, 0)),
        ("", GOLD, (0, 0), (0, 0)),
        ("Ride()", "Ride()", (100, 100), (100, 100)),
        (f'Pay(by="card") {GOLD}', f'{GOLD} Pay(by="card")', (100, 100), (None, None)),
        (GOLD, f'{GOLD} Pay(by="card")', (0, 0), (None, None)),
        ('Ride(to="Ely (UK)")', 'Ride(to="Ely (UK)")', (100, 100), (None, None)),
        ("Other((", "Ride((", (0, 0), (None, None)),
    ],
)
def test_how_each_scorer_judges_a_call(prediction, gold, strict, todcl):
    for scorer, expected in (("strict", strict), ("todcl", todcl)):
        scores = score_predictions([row(prediction, gold)], scorer)
        assert scores == {"intent_accuracy": expected[0], "jga": expected[1], "eer": None, "bleu": None}


def test_tasks_weigh_the_same_and_those_without_a_metric_are_left_out_of_it():
    rows = [row(GOLD), row(GOLD), row(GOLD), row("", task="bus"), row("pin", "pin", "new pin", "bank")]
    scores = score_predictions(iter(rows))
    assert (scores["intent_accuracy"], scores["jga"]) == (pytest.approx(200 / 3), 50)


def test_eer_ignores_case_and_keeps_unspoken_values_in_the_denominator():
    rows = [response("From ELY.", 'OFFER(from="Ely",at="5") INFORM(wifi="True",fare="?")'), response("Bye.", "")]
    assert score_predictions(rows)["eer"] == score_predictions(rows, "todcl")["eer"] == 25


def test_only_the_original_eer_merges_repeated_slots_and_counts_a_bare_act():
    rows = [response("South.", 'select(area="north",area="south")')]
    assert (score_predictions(rows)["eer"], score_predictions(rows, "todcl")["eer"]) == (50, 0)
    rows = [response("Done.", 'NOTIFY_SUCCESS() INFORM(at="5")')]
    assert (score_predictions(rows)["eer"], score_predictions(rows, "todcl")["eer"]) == (100, 50)


def test_bleu_is_case_sensitive_and_unsmoothed():
    four_of_five = 100 * (4 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    assert score_predictions([response("it leaves Ely at five.", "")])["bleu"] == pytest.approx(four_of_five)
    assert score_predictions([response("It leaves Diss at five.", "")])["bleu"] == 0


@pytest.mark.parametrize("scorer", ["strict", "todcl"])
def test_a_newline_in_a_response_does_not_shift_bleu(scorer):
    rows = [response("It leaves\nEly at five.", ""), response("See you there very soon", "", "See you there very soon")]
    assert score_predictions(rows, scorer)["bleu"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("example", "metrics"),
    [
        (row("x", "balance", "am i rich"), {"intent_accuracy"}),
        (row("x", "ride"), {"intent_accuracy"}),
        (row("x", "ride", kind="api"), {"intent_accuracy"}),
        (row("x", GOLD, "USER: What does API-OUT: mean?"), {"intent_accuracy", "jga"}),
        (row("x", "At 5.", 'OFFER(at="5")'), {"eer", "bleu"}),
        (row("x", "Bye (for now).", "USER: Bye. API-OUT:"), {"bleu"}),
        (row("x", "Hello.", "Hi.", kind="response"), {"bleu"}),
    ],
)
def test_a_row_gives_only_the_metrics_of_its_kind(example, metrics):
    assert {name for name, score in score_predictions([example]).items() if score is not None} == metrics


def test_word_order_is_free_between_intents_but_not_in_a_plain_label():
    assert score_predictions([row("pay ride", "ride pay")])["intent_accuracy"] == 100
    assert score_predictions([row("card lost", "lost card", "where is it")])["intent_accuracy"] == 0


@pytest.mark.parametrize(
    ("rows", "scorer", "message"),
    [
        ([row("")], "lenient", "Unknown scorer 'lenient'.*todcl"),
        ([], "strict", "no rows"),
        ([row(""), row(None)], "strict", "Row 2 has prediction=None"),
        ([{"task": "taxi"}], "strict", "Row 1 has no 'prompt'"),
        (["text"], "strict", "Row 1 is 'text'"),
        ([row("", kind="API")], "strict", "Row 1 has kind='API'"),
    ],
)
def test_bad_input_is_explained(rows, scorer, message):
    with pytest.raises(ValueError, match=message):
        score_predictions(rows, scorer)


def test_routing_accuracy_weighs_tasks_the_same():
    assert routing_accuracy(["a", "a", "a", "a", "b"], ["a", "b", None, "b", "b"]) == 62.5
    with pytest.raises(ValueError, match="2 true and 1 routed"):
        routing_accuracy(["a", "b"], ["a"])


@pytest.mark.parametrize(("scorer", "jga"), [(None, 0), ("todcl", 100)])
def test_the_evaluate_metric_gathers_batches(tmp_path, scorer, jga):
    metric = DialogueMetrics(scorer, cache_dir=str(tmp_path))
    for one in (row('Walk(to="Ely",at="5")'), response("It leaves Ely at five.", 'OFFER(at="5",from="Ely")')):
        metric.add_batch(
            predictions=[one["prediction"]], references=[one["completion"]], prompts=[one["prompt"]], tasks=["taxi"]
        )
    assert metric.compute() == pytest.approx({"intent_accuracy": 0, "jga": jga, "eer": 50, "bleu": 100})


def test_the_evaluate_metric_refuses_an_unknown_scorer(tmp_path):
    with pytest.raises(ValueError, match="Unknown scorer 'lenient'"):
        DialogueMetrics("lenient", cache_dir=str(tmp_path))
