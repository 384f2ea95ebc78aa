import copy
import json
import string

import chats
import pytest
import takeover

SERVICES = {
    "Rides": ("I need a cab ride with a taxi driver", "book_ride"),
    "Hotels": ("Find me one hotel room for this night", "find_hotel"),
}


def write_logs(folder):
    for service, (request, name) in SERVICES.items():
        tools = [{"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {}}}}]
        names = iter(string.ascii_uppercase)
        for split, count in {"train": 20, "validation": 2, "test": 3}.items():
            lines = []
            for number in range(count):
                messages = [chats.user(f"{next(names)}. {request}"), chats.calls((name, {})), chats.result(number)]
                lines.append(json.dumps({"messages": messages, "tools": tools}) + "\n")
            (folder / split).mkdir(parents=True, exist_ok=True)
            (folder / split / f"{service}.jsonl").write_text("".join(lines))


@pytest.mark.slow
def test_the_bank_takes_over_month_by_month_from_the_server_s_own_record(tmp_path):
    tokenizer = copy.deepcopy(chats.tokenizer("qwen2_5"))
    tokenizer.eos_token = "<|im_end|>"  # at which the peer stops
    chats.base_model(tokenizer, max_position_embeddings=2048).save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    write_logs(tmp_path / "logs")
    paths = {"logs": "logs", "work": "work", "output": "out.json", "picture": "out.svg", "model": "base"}
    sizes = {"dialogues": 12, "held-out": 8, "later-dialogues": 1, "steps": 100, "precision": 0.5, "peer-rate": 0.01}
    flags = {flag: tmp_path / name for flag, name in paths.items()} | sizes
    takeover.main([*(f"--{flag}={value}" for flag, value in flags.items()), "--services", *SERVICES])

    results = json.loads((tmp_path / "out.json").read_text())["results"]
    for side in ("ours", "peer"):
        assert [month["calls"] for month in results[side]] == [3, 6]
        assert all(0 < month["right"] == month["local_answers"] for month in results[side])
    assert results["ours"][1]["local_answers"] > results["ours"][0]["local_answers"]
    assert not list((tmp_path / "work").rglob("traffic-*"))
    assert "<svg" in (tmp_path / "out.svg").read_text()


def test_the_splits_let_through_the_answers_that_are_ranked_first(tmp_path):
    rows = [
        {"answered_by": "a", "completion": "x", "routed_prediction": "xy"[number >= 80], "confidence": 1 - number / 100}
        for number in range(100)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    takeover.main(["guarantee", str(tmp_path / "rows.jsonl"), f"--output={tmp_path}/out.json", "--sizes", "50", "200"])
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert (results["auroc"], results["held_out_50"]["accepted"]) == (1, 0)
    assert 70 < results["held_out_200"]["accepted"] < 84 and results["held_out_200"]["broken"] <= 5
