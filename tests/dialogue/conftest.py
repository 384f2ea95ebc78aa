import json

import datasets
import pytest


class Corpora:
    """Writes small corpora, in the official layouts, under one folder."""

    def __init__(self, root):
        self.root = root

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(content), encoding="utf-8")
        return path

    @staticmethod
    def sgd_frame(intent, values=None, requested=()):
        return {"state": {"active_intent": intent, "slot_values": values or {}, "requested_slots": list(requested)}}

    @staticmethod
    def sgd_user(text, *frames):
        return {"speaker": "USER", "utterance": text, "frames": list(frames)}

    @staticmethod
    def sgd_system(text, *actions):
        actions = [{"act": act, "slot": slot, "values": values} for act, slot, values in actions]
        return {"speaker": "SYSTEM", "utterance": text, "frames": [{"actions": actions}]}

    def sgd_dialogues(self, services, count, intent="Find", prefix="d"):
        """Dialogues of one exchange each, so each gives one API call and one response."""
        return [
            {
                "dialogue_id": f"{prefix}{index}",
                "services": services.split(),
                "turns": [
                    self.sgd_user(f"Number {index}.", self.sgd_frame(intent, {"number": [str(index)]})),
                    self.sgd_system("Found it.", ("OFFER", "number", [str(index)])),
                ],
            }
            for index in range(count)
        ]

    def sgd(self, count=20, services=("Buses_1", "Alarm_1", "Weather_1"), folder="sgd"):
        dialogues = [dialogue for service in services for dialogue in self.sgd_dialogues(service, count)]
        return self.write(f"{folder}/train/dialogues_001.json", dialogues)

    def clinc150(self, folder="clinc150"):
        self.write(f"{folder}/domains.json", {"travel": ["visa"], "banking": ["balance", "pin"]})
        return self.write(
            f"{folder}/data_full.json",
            {
                "train": [["am i rich", "balance"], ["papers for peru", "visa"], ["new pin", "pin"]],
                "val": [["am i poor", "balance"], ["papers for chad", "visa"]],
                "test": [["lost my pin", "pin"], ["papers for são tomé", "visa"]],
                "oos_train": [["sing", "oos"]],
                "oos_val": [["dance", "oos"]],
                "oos_test": [["paint my fence", "oos"]],
            },
        )


@pytest.fixture
def corpora(tmp_path):
    (tmp_path / "data").mkdir()
    return Corpora(tmp_path / "data")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Every test has an empty cache of its own."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    return tmp_path / "cache" / "peft_tcl"
