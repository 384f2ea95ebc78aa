import json
import zipfile

import pytest

from peft_tcl.dialogue import load_out_of_scope, load_stream


def pairs(stream, task, split="test"):
    return [(row["prompt"], row["completion"]) for row in stream[task][split]]


def ids(dataset):
    return list(dict.fromkeys(dataset["dialogue_id"][:]))


@pytest.fixture
def bus_dialogue(corpora):
    user, system, frame = corpora.sgd_user, corpora.sgd_system, corpora.sgd_frame
    turns = [
        user("A bus.", frame("FindBus")),
        system("Where?", ("REQUEST", "to", [])),
        user("Ely. Fare?", frame("FindBus", {"to": ["Ely (Cambs)", "Ely"]}, ["fare"])),
        system("$5.", ("OFFER", "fare", ["$5"]), ("NOTIFY_SUCCESS", "", []), ("OFFER", "line", ['the "X"', "Y"])),
        user("Thanks.", frame("NONE", {"to": ["Ely"]})),
        system(" Bye. ", ("GOODBYE", "", [])),
        user("Wait!", frame("Buy", {"to": ["Ely"]})),
    ]
    corpora.write("train/dialogues_001.json", [{"dialogue_id": "1_0", "services": ["Buses_2"], "turns": turns}])
    return corpora.root


ASKED = "USER: A bus. SYSTEM: Where? USER: Ely. Fare?"
LAST_FIVE = "USER: Ely. Fare? SYSTEM: $5. USER: Thanks. SYSTEM: Bye. USER: Wait!"
CALL = 'FindBus(to="Ely Cambs",fare="?")'
RESULT = 'OFFER(fare="$5",line="the \'X\'") NOTIFY_SUCCESS()'


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("intent", [(ASKED, "findbus"), (LAST_FIVE, "buy")]),
        ("dst", [(ASKED, CALL), (LAST_FIVE, 'Buy(to="Ely")')]),
        ("nlg", [(RESULT, "$5.")]),
        (
            None,
            [
                ("USER: A bus. API-OUT:", "Where?"),
                (ASKED, CALL),
                (f"{ASKED} API-OUT: {RESULT}", "$5."),
                (f"{ASKED} SYSTEM: $5. USER: Thanks. API-OUT:", "Bye."),
                (LAST_FIVE, 'Buy(to="Ely")'),
            ],
        ),
    ],
)
def test_sgd_examples_in_each_mode(bus_dialogue, mode, expected):
    assert pairs(load_stream("sgd", bus_dialogue, mode=mode), "sgd_buses") == expected


def test_sgd_cuts_each_service_before_it_merges_them(corpora):
    corpora.write("test/dialogues_001.json", corpora.sgd_dialogues("Buses_1", 3, prefix="c"))
    corpora.write("dev/dialogues_001.json", corpora.sgd_dialogues("Buses_1", 2, prefix="b"))
    corpora.write("train/dialogues_002.json", corpora.sgd_dialogues("Buses_2", 5, prefix="x"))
    corpora.write("train/dialogues_001.json", corpora.sgd_dialogues("Buses_1", 5, prefix="a"))
    corpora.write("train/dialogues_003.json", corpora.sgd_dialogues("Buses_1 Travel_1", 5))
    stream = load_stream("sgd", corpora.root)
    assert list(stream) == ["sgd_buses"]
    assert {split: ids(rows) for split, rows in stream["sgd_buses"].items()} == {
        "train": ["a0", "a1", "a2", "a3", "a4", "b0", "b1", "x0", "x1", "x2"],
        "validation": ["c0", "x3"],
        "test": ["c1", "c2", "x4"],
    }


def test_a_test_dialogue_with_an_intent_that_no_task_trains_is_dropped(corpora):
    buses = corpora.sgd_dialogues("Buses_1", 8)
    buses += corpora.sgd_dialogues("Buses_1", 1, "Never", "never") + corpora.sgd_dialogues("Buses_1", 1, "Ring", "ring")
    corpora.write("train/dialogues_001.json", buses + corpora.sgd_dialogues("Alarm_1", 10, "Ring"))
    assert ids(load_stream("sgd", corpora.root)["sgd_buses"]["test"]) == ["ring0"]


def test_blurry16_takes_the_listed_pairs_and_keeps_both_calls_of_a_turn(corpora):
    dialogues = corpora.sgd_dialogues("Weather_1 Music_2", 20)
    for dialogue in dialogues:
        dialogue["turns"][0]["frames"].append(corpora.sgd_frame("Play", {"song": ["Rain"]}))
    others = ["Music_1", "Music_1 Alarm_1", "Music_1 Weather_1 Alarm_1"]
    corpora.write("train/dialogues_001.json", dialogues + [corpora.sgd_dialogues(one, 1)[0] for one in others])
    ((task, splits),) = load_stream("blurry16", corpora.root, mode="dst").items()
    assert task == "sgd_music+sgd_weather"
    assert splits.num_rows == {"train": 14, "validation": 2, "test": 4}
    assert len({one for rows in splits.values() for one in ids(rows)}) == 20
    assert splits["train"][0]["completion"].endswith('") Play(song="Rain")')


def utterance(speaker, text, **segments):
    record = {"speaker": speaker, "text": text}
    if segments:
        record["segments"] = [
            {"text": value, "annotations": [{"name": "first.guess"}, {"name": name.replace("__", ".")}]}
            for name, value in segments.items()
        ]
    return record


def taskmaster_dialogue(instruction, utterances, name="t"):
    return {"conversation_id": name, "instruction_id": instruction, "utterances": utterances}


def test_taskmaster_merges_turns_and_reads_the_last_annotation(corpora):
    utterances = [
        utterance("ASSISTANT", "Hello."),
        utterance("USER", "To Oslo.", fly__to1="Oslo"),
        utterance("USER", "Today.", fly__date__out='"Today"'),
        utterance("ASSISTANT", "At 9.", flight2__time="9"),
        utterance("ASSISTANT", "OK?"),
        utterance("USER", "Cost?"),
        utterance("ASSISTANT", "$80.", flight2__fare="$80"),
        utterance("USER", "Oslo it is.", fly__to="Oslo"),
    ]
    corpora.write("TM-2-2020/data/flights.json", [taskmaster_dialogue("flight-6", utterances)])
    first, second = "USER: To Oslo. Today.", "USER: To Oslo. Today. SYSTEM: At 9. OK? USER: Cost?"
    assert pairs(load_stream("taskmaster", corpora.root), "TMB_flight") == [
        (first, 'fly(to="Oslo",date_out="\'Today\'")'),
        (f"{first} API-OUT:", "At 9. OK?"),
        (second, "flight()"),
        (f'{second} API-OUT: flight(fare="$80")', "$80."),
    ]


def test_taskmaster_names_tasks_by_release_and_keyword(corpora):
    talk = [utterance("USER", "Hi."), utterance("ASSISTANT", "Hi.")]
    corpora.write("TM-1-2019/woz-dialogs.json", [taskmaster_dialogue("restaurant-table-1", talk)] * 10)
    corpora.write("TM-2-2020/data/sports.json", [taskmaster_dialogue(name, talk) for name in ("nba-3", "hungry-2")])
    stream = load_stream("taskmaster", corpora.root)
    assert list(stream) == ["TMA_restaurant", "TMB_restaurant", "TMB_sport"]
    assert stream["TMA_restaurant"].num_rows == {"train": 8, "validation": 1, "test": 1}

    corpora.write("TM-2-2020/data/music.json", [taskmaster_dialogue("opera-1", talk, "dlg-7")])
    with pytest.raises(ValueError, match=r"music\.json, dialogue dlg-7: .*got 'opera-1'"):
        load_stream("taskmaster", corpora.root)


def test_disjoint13_caps_each_task_and_a_lower_cap_wins(corpora):
    talk = [utterance("USER", "Hi."), utterance("ASSISTANT", "Hi.")] * 30
    corpora.write("woz-dialogs.json", [taskmaster_dialogue(name, talk) for name in ["uber"] * 100 + ["movie"]])
    stream = load_stream("disjoint13", corpora.root, max_examples={"train": 5000, "test": 7})
    assert list(stream) == ["TMA_movie", "TMA_uber"]
    assert stream["TMA_uber"].num_rows == {"train": 2000, "validation": 250, "test": 7}


WOZ_TEXTS = ["Any phone?", "Which hotel?", "North, Monday.", "Full, sorry."]
WOZ_ACTS = [
    {"Hotel-Request": [["Phone", "?"]], "general-greet": [["none", "none"]]},
    {"Hotel-Inform": [["Choice", "2"], ["none", "none"]], "Hotel-Request": [["Name", "?"]]},
    {"Hotel-Inform": [["Area", "north"]]},
    {"Booking-NoBook": [["Day", "monday"]], "Hotel-Select": [["Day", "friday"], ["Day", "sunday"]]},
]
WOZ_HISTORY = "USER: Any phone? SYSTEM: Which hotel? USER: North, Monday."
WOZ_EXAMPLES = [
    ("USER: Any phone?", 'hotel_request(phone="?")'),
    ('USER: Any phone? API-OUT: hotel_inform(choice="2")', "Which hotel?"),
    (WOZ_HISTORY, 'hotel(area="north",type="inn",day="monday")'),
    (f'{WOZ_HISTORY} API-OUT: booking_nobook() hotel_select(day="friday",day="sunday")', "Full, sorry."),
]


def woz21_dialogue(*domains):
    empty = {"hotel": {"book": {"booked": [], "day": ""}, "semi": {"area": "not mentioned", "type": "none"}}}
    full = {"hotel": {"book": {"booked": [{"ref": "1"}], "day": "monday"}, "semi": {"area": "north", "type": "inn"}}}
    log = zip(WOZ_TEXTS, WOZ_ACTS, [{}, empty, {}, full], strict=True)
    return {
        "goal": {"message": ["Book."], "taxi": {}, **{domain: {"info": {"area": "north"}} for domain in domains}},
        "log": [{"text": text, "dialog_act": acts, "metadata": state} for text, acts, state in log],
    }


@pytest.mark.parametrize("zipped", [False, True])
def test_multiwoz_21_follows_the_official_lists_and_the_goal(corpora, zipped):
    data = {name: woz21_dialogue("hotel") for name in ("a.json", "b.json", "c.json")}
    data |= {"two.json": woz21_dialogue("hotel", "train"), "police.json": woz21_dialogue("police")}
    files = {"data.json": json.dumps(data), "valListFile.txt": "a.json\r\n", "testListFile.txt": "b.json\ntwo.json\n"}
    with zipfile.ZipFile(corpora.root / ("MultiWOZ_2.1.zip" if zipped else "other.zip"), "w") as archive:
        for name, content in files.items():
            archive.writestr(f"MultiWOZ_2.1/{name}", content)
        if not zipped:
            archive.extractall(corpora.root)
    stream = load_stream("multiwoz", corpora.root)
    assert list(stream) == ["MWOZ_hotel"]
    assert [ids(rows) for rows in stream["MWOZ_hotel"].values()] == [["c.json"], ["a.json"], ["b.json"]]
    assert pairs(stream, "MWOZ_hotel") == WOZ_EXAMPLES


def write_woz22(corpora, folder):
    state = {"hotel-bookday": ["monday", "mon"], "hotel-type": ["inn"], "hotel-area": ["north"]}
    frames = [[corpora.sgd_frame("NONE")], [], [corpora.sgd_frame("book_hotel", state)], []]
    turns = [
        {"speaker": "SYSTEM" if index % 2 else "USER", "utterance": text, "frames": frames[index]}
        for index, text in enumerate(WOZ_TEXTS)
    ]
    corpora.write(f"{folder}/test/dialogues_001.json", [{"dialogue_id": "b", "services": ["hotel"], "turns": turns}])
    acts = {str(index): {"dialog_act": dict(reversed(acts.items()))} for index, acts in enumerate(WOZ_ACTS)}
    corpora.write(f"{folder}/dialog_acts.json", {"b": acts})


def test_multiwoz_22_gives_the_examples_of_its_conversion_to_21(corpora, caplog):
    write_woz22(corpora, "multiwoz/data/MultiWOZ_2.2")
    assert pairs(load_stream("multiwoz", corpora.root), "MWOZ_hotel") == WOZ_EXAMPLES
    assert "Missing files: data/MultiWOZ_2.1.zip, data/MultiWOZ_2.2/dev/dialogues_{001,002}.json," in caplog.text


def test_multiwoz_22_takes_domains_from_the_goals_of_21_where_they_are_beside_it(corpora):
    write_woz22(corpora, "MultiWOZ_2.2")
    with zipfile.ZipFile(corpora.root / "MultiWOZ_2.1.zip", "w") as archive:
        archive.writestr("MultiWOZ_2.1/data.json", json.dumps({"b": woz21_dialogue("train")}))
    assert list(load_stream("multiwoz", corpora.root)) == ["MWOZ_train"]


def test_sgd_and_multiwoz_22_are_not_taken_for_each_other(corpora):
    write_woz22(corpora, "woz")
    corpora.sgd()
    with pytest.raises(FileNotFoundError, match="Found no sgd corpus"):
        load_stream("sgd", corpora.root / "woz")
    with pytest.raises(FileNotFoundError, match="Found no multiwoz corpus"):
        load_stream("multiwoz", corpora.root / "sgd")


def test_clinc150_groups_requests_by_domain(corpora):
    corpora.clinc150("oos-eval/data")
    stream = load_stream("clinc150", corpora.root)
    assert list(stream) == ["banking", "travel"]
    assert stream["travel"]["test"].to_list() == [
        {"task": "travel", "prompt": "papers for são tomé", "completion": "visa"}
    ]
    assert pairs(stream, "banking", "train") == [("am i rich", "balance"), ("new pin", "pin")]
    assert load_out_of_scope(corpora.root) == ["paint my fence"]
    assert load_out_of_scope(corpora.root, "validation") == ["dance"]


def test_clinc150_names_an_intent_that_has_no_domain(corpora):
    corpora.clinc150()
    corpora.write("clinc150/domains.json", {"banking": ["balance", "pin"]})
    with pytest.raises(ValueError, match=r"data_full\.json: .*entry 1 of 'train', got 'visa'"):
        load_stream("clinc150", corpora.root)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"utterance": None}, "Expected `str`, got `null`"),
        ({"speaker": "BOT"}, "Invalid value 'BOT'"),
        ({"frames": [{}]}, "Object missing required field `actions`"),
        ({"frames": [{"actions": [{"act": "OFFER", "slot": "n", "values": [3]}]}]}, "Expected `str`, got `int`"),
    ],
)
def test_a_malformed_turn_is_reported_with_its_file_dialogue_and_index(corpora, change, message):
    dialogues = corpora.sgd_dialogues("Buses_1", 3)
    dialogues[2]["turns"][1].update(change)
    corpora.write("dev/dialogues_004.json", dialogues)
    with pytest.raises(ValueError, match=rf"dialogues_004\.json: {message} - at `\$\[2\]\.turns\[1\]"):
        load_stream("sgd", corpora.root)


@pytest.mark.parametrize("content", [b"", b'[{"dialogue_id": "1', b'["caf\xe9"]', b"{}", b"[3]"])
def test_a_broken_file_is_named(corpora, content):
    corpora.sgd().write_bytes(content)
    with pytest.raises(ValueError, match=r"dialogues_001\.json: .*restore it from the official corpus"):
        load_stream("sgd", corpora.root)


def test_a_broken_archive_is_named(corpora):
    (corpora.root / "val.json.zip").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"val\.json\.zip: expected a zip archive"):
        load_stream("multiwoz", corpora.root)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_by_a_windows_editor_reads_the_same(corpora, encoding):
    path = corpora.clinc150()
    text = json.dumps(json.loads(path.read_bytes()), indent=1, ensure_ascii=False)
    path.write_text(text, encoding=encoding, newline="\r\n")
    assert pairs(load_stream("clinc150", corpora.root), "travel") == [("papers for são tomé", "visa")]
