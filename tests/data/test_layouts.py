import json

import datasets
import pandas as pd
import pytest

from peft_tcl.chat.notes import Notes
from peft_tcl.chat.records import conversation_of
from peft_tcl.data import read_examples, split_by_task

HI, HELLO = {"role": "user", "content": "hi"}, {"role": "assistant", "content": "héllo"}
ALPACA = {"instruction": "Name the colour.", "input": "lemon", "output": "yellow"}
COLOUR = {"task": "a", "prompt": "Name the colour.\nlemon", "completion": "yellow"}


def booking(name, **arguments):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"type": "object", "properties": {key: {"description": key} for key in arguments}}
    return {
        "messages": [HI, {"role": "assistant", "content": None, "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": name, "parameters": schema}}],
    }


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def conversations(rows):
    return [conversation_of(row, Notes(), "") for row in rows]


SHAREGPT = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "héllo"}]
LOGS = {
    "openai": [booking("ride", to="007", day="2024-01-02"), booking("room", nights=2)],
    "template options": [{"messages": [HI, HELLO], "chat_template_kwargs": {"enable_thinking": False}}],
    "trl": [{"prompt": [HI, HELLO, HI], "completion": [HELLO]}],
    "preference": [{"chosen": [HI, HELLO], "rejected": [HI, {**HELLO, "content": "no"}]}],
    "request log": [{"request": {"messages": [HI]}, "response": {"choices": [{"message": HELLO}]}}],
    "sharegpt": [{"conversations": SHAREGPT, "system": ""}, {"conversations": SHAREGPT, "system": "Be brief."}],
    "alpaca": [{**ALPACA, "history": [["hi", "hello"]]}],
}


def as_cells(rows):
    return [{key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in rows]


WRITERS = {
    "a.jsonl": lambda rows, path: path.write_text(lines(*rows)),
    "a.json": lambda rows, path: path.write_text(json.dumps(rows, indent=1)),
    "a.csv": lambda rows, path: pd.DataFrame(as_cells(rows)).to_csv(path),
    "pandas.csv": lambda rows, path: pd.DataFrame(rows).to_csv(path),
    "a.xlsx": lambda rows, path: pd.DataFrame(as_cells(rows)).to_excel(path, index=False),
    "a.parquet": lambda rows, path: datasets.Dataset.from_list(rows).to_parquet(path),
    "json.parquet": lambda rows, path: datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("layout", LOGS)
def test_a_file_gives_the_conversations_that_python_does(tmp_path, layout, name):
    WRITERS[name](LOGS[layout], tmp_path / name)
    dataset = read_examples(tmp_path / name)
    assert conversations(dataset) == conversations(LOGS[layout])
    assert dataset.column_names[:2] == ["task", "messages"] and set(dataset["task"]) == {name.split(".")[0]}


def test_a_hub_dataset_of_conversations(monkeypatch):
    monkeypatch.setattr(datasets, "load_dataset", lambda name, split: datasets.Dataset.from_list(LOGS["openai"]))
    assert conversations(read_examples("acme/rides")) == conversations(LOGS["openai"])


def test_a_call_comes_back_as_a_call_with_its_nulls(read):
    [conversation] = conversations(read("a.jsonl", lines(booking("ride", to=None, seats=2))))
    assert conversation.messages[1]["tool_calls"][0]["function"]["arguments"] == {"to": None, "seats": 2}
    assert conversation.tools[0]["function"]["name"] == "ride"


def test_a_log_may_be_bare_lists_or_under_another_name(read):
    expected = [{"task": "a", "messages": json.dumps([HI, HELLO], ensure_ascii=False)}]
    assert read("a.jsonl", lines([HI, HELLO])) == expected
    assert read("a.jsonl", lines({"Dialog": [HI, HELLO], "prompt": "x"}), columns={"messages": "dialog"}) == expected
    with pytest.raises(ValueError, match=r"line 1: there is no 'prompt' column.*--messages-column"):
        read("a.jsonl", lines({"Dialog": [HI, HELLO]}))


def test_requests_to_answer_need_no_reply(read):
    content = lines({"messages": [HI]}, {"prompt": [HI]}, {"instruction": "a", "input": "b"})
    log = {"prompt": None, "messages": json.dumps([HI])}
    assert read("a.jsonl", content, required=("prompt",)) == [log, log, {"prompt": "a\nb", "messages": None}]


@pytest.mark.parametrize("columns", [{}, {"prompt": "instruction"}, {"prompt": "instruction", "completion": "output"}])
def test_alpacas_input_is_part_of_the_prompt(read, columns):
    expected = [COLOUR, {**COLOUR, "prompt": "Name the colour."}]
    assert read("a.jsonl", lines(ALPACA, {**ALPACA, "input": ""}), columns=columns) == expected
    table = "Instruction,Input,Output,System\nName the colour.,lemon,yellow,\nName the colour., ,yellow,\n"
    assert read("a.csv", table, columns=columns) == expected


def test_a_named_prompt_is_taken_at_its_word(read, caplog):
    assert read("a.jsonl", lines(ALPACA), columns={"prompt": "input", "completion": "output"})[0]["prompt"] == "lemon"
    assert "the column 'instruction' is not used" in caplog.text
    with pytest.raises(ValueError, match="there is no 'completion' column"):
        read("a.jsonl", lines(ALPACA), columns={"prompt": "input"})


def test_an_object_or_list_is_learned_as_json(read):
    rows = read("a.jsonl", lines(*({"prompt": "a", "completion": c} for c in ({"plant": "fern", "count": 2}, ["é"]))))
    assert [row["completion"] for row in rows] == ['{"plant": "fern", "count": 2}', '["é"]']


def test_preferences_in_text_are_pairs(read, caplog):
    pair = {"task": "a", "prompt": "b", "completion": "c"}
    assert read("a.csv", "prompt,chosen,rejected\nb,c,d\n") == [pair]
    assert read("a.csv", "prompt,completion,label\nb,c,True\nb,d,False\nb,e,False\n", skip_broken=True) == [pair]
    assert "the column 'rejected' is not used" in caplog.text
    assert "'label' is false are bad examples, and are left out (2 times: a.csv, line 3; a.csv, line 4)" in caplog.text


def test_what_a_log_holds_in_vain_is_named(read, caplog):
    read("a.jsonl", lines({"messages": [HI, HELLO]}, {"messages": [HI, HELLO], "documents": ["x"]}))
    assert caplog.messages == ["'documents' is not used: put their text in a message (a.jsonl, line 2)"]
    assert caplog.records[0].name.startswith("peft_tcl.data")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", lines({"messages": [HI, HELLO], "images": ["a.png"]}), "line 1: the example has 'images'"),
        ("a.jsonl", lines({"messages": []}), "line 1: 'messages' is empty"),
        ("a.jsonl", lines({"prompt": [HI], "completion": [HELLO, 7]}), "line 1: turn 2 is 7"),
        ("a.jsonl", lines({"messages": [{**HI, "content": "a" * 10**6}]}), "line 1: .* the limit is 1,000,000"),
        ("a.csv", "Request,Response\nhi,hello\n", "line 2: 'Request' holds text.*--prompt-column"),
    ],
    ids=range(5),
)
def test_a_conversation_that_cannot_be_read_is_refused_with_its_line(read, name, content, message):
    with pytest.raises(ValueError, match=f"^{name}, {message}"):
        read(name, content)


def test_a_title_is_not_taken_for_the_header_of_a_log(read):
    table = pd.DataFrame(as_cells([{"task": "x", "messages": [HI, HELLO]}])).to_csv(index=False)
    assert [row["task"] for row in read("a.csv", "Conversations\n" + table)] == ["x"]


def test_a_folder_may_mix_pairs_and_conversations(tmp_path):
    (tmp_path / "a.jsonl").write_text(lines(ALPACA))
    (tmp_path / "rides.jsonl").write_text(lines(*LOGS["openai"]))
    tasks = split_by_task(read_examples(tmp_path))
    assert tasks["a"].to_list() == [COLOUR]
    assert tasks["rides"].column_names == ["task", "messages", "tools"]
    assert conversations(tasks["rides"]) == conversations(LOGS["openai"])


NLU = """version: "3.1"
nlu:
- intent: renew
  examples: |
    - keep the [atlas](title) longer
    - renew [the maps](title:atlas) for [007]{"entity": "card", "role": "own"}

    - [Ely][{"entity": "town"}, {"entity": "branch"}] shelf [3] (top)
- intent: no
  examples:
  - text: |
      not [now](time)
    metadata: {mood: calm}
- synonym: atlas
  examples: |
    - map book
stories:
- story: a
"""


def test_rasa_gives_text_without_markup_and_the_intent(read, caplog):
    assert [tuple(row.values()) for row in read("nlu.yml", NLU, places=True)] == [
        ("nlu", "keep the atlas longer", "renew", "nlu.yml, line 5"),
        ("nlu", "renew the maps for 007", "renew", "nlu.yml, line 6"),
        ("nlu", "Ely shelf [3] (top)", "renew", "nlu.yml, line 8"),
        ("nlu", "not now", "no", "nlu.yml, line 11"),
    ]
    assert [name for name in ("entities", "'metadata'", "'synonym'", "'stories'") if name not in caplog.text] == []


def test_rasas_other_files_are_skipped_in_a_folder(tmp_path, caplog):
    (tmp_path / "nlu.yml").write_text(NLU)
    (tmp_path / "rules.yml").write_text("rules:\n- rule: a\n")
    assert len(read_examples(tmp_path)) == 4
    assert "skipped what is not a data file: rules.yml" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (NLU.replace("- keep", "keep"), ", line 5: this line of examples does not start with '- '"),
        (NLU.replace("intent: no", "intnet: no"), ", line 9: this item has no 'intent'"),
        (NLU.replace("  - text", "\t- text"), ", line 11: not valid YAML"),
        ("rules: []", " has no 'nlu' key"),
    ],
)
def test_broken_rasa_data_is_refused_with_its_line(read, content, message):
    with pytest.raises(ValueError, match=f"^nlu.yml{message}"):
        read("nlu.yml", content)
