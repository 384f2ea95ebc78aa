"""SGD's turns as corrections, and what other users really said at the same kind of turn.

SGD labels each turn with its dialogue acts. A user's message from another dialogue fits a turn if the assistant had
just made the same acts there, and its own acts and reply say what the answer must be.
"""

import json
import runpy
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

EXAMPLE = Path(__file__).parents[3] / "examples" / "sgd_to_logs.py"
# Model-written, since no user of SGD refuses a confirmation without asking for a change.
NEGATIONS = {
    "validation": ("No, don't book it.", "Do not buy them after all.", "No, leave it, I have changed my mind."),
    "test": (
        *("No, don't book it.", "Please don't go ahead with that.", "Actually, I don't want them any more."),
        *("No, do not make the booking.", "Hold off on that, I need to ask my wife first.", "I'd rather not buy them."),
        *("Don't confirm that yet.", "Forget it, that is too expensive."),
    ),
}
NOT_BOOKED = "I have not booked it."


@dataclass(frozen=True)
class Turn:
    """A user's message and the reply that is due. Acts are `[act, slot, value]`; `before` are the assistant's last.

    Where the reply's arguments are not known, its call has None for them.
    """

    dialogue: str
    history: list[dict]
    text: str
    reply: dict
    before: list[list[str]]
    acts: list[list[str]]

    @property
    def request(self) -> list[dict]:
        return [*self.history, {"role": "user", "content": self.text}]

    @property
    def call(self) -> dict | None:
        return next((call["function"] for call in self.reply.get("tool_calls", ())), None)

    @property
    def tool(self) -> str | None:
        return self.call and self.call["name"]

    @property
    def informed(self) -> dict[str, str]:
        return {slot: value for act, slot, value in self.acts if act == "INFORM"}

    @property
    def situation(self) -> set[tuple[str, str]]:
        return {(act, slot if act in ("REQUEST", "OFFER_INTENT") else "") for act, slot, _ in self.before}


def read_turns(sgd: Path, services: list[str], split: str) -> dict[str, list[Turn]]:
    example = runpy.run_path(str(EXAMPLE))
    return {
        service: [turn for each in splits[split] for turn in _turns(each, example["to_messages"](each))]
        for service, (_, splits) in example["read_sgd"](sgd, services).items()
    }


def _turns(dialogue: dict, messages: list[dict]) -> list[Turn]:
    acts = [
        [[each["act"], each["slot"], "".join(each["canonical_values"][:1])] for each in turn["frames"][0]["actions"]]
        for turn in dialogue["turns"]
    ]
    asks = [at for at, message in enumerate(messages) if message["role"] == "user"]
    return [
        Turn(dialogue["dialogue_id"], messages[:at], messages[at]["content"], messages[at + 1], before, own)
        for at, before, own in zip(asks, [[], *acts[1::2]], acts[::2], strict=False)
    ]


def negation(turn: Turn, text: str) -> Turn:
    """A refusal in place of the answer to a confirmation."""
    return replace(turn, text=text, reply={"role": "assistant", "content": NOT_BOOKED}, acts=[["NEGATE", "", ""]])


def real_alternatives(host: Turn, turns: list[Turn], count: int, seed: int) -> list[Turn]:
    """Messages of other dialogues that fit the `host`'s turn, each with the reply that is due there."""
    donors = [each for each in turns if each.dialogue != host.dialogue and each.situation == host.situation]
    found = {}
    for donor in Random(f"{seed}/{host.dialogue}").sample(donors, len(donors)):
        if donor.text != host.text and (reply := _reply_due(host, donor)):
            found.setdefault(donor.text, replace(host, text=donor.text, reply=reply, acts=donor.acts))
    return list(found.values())[:count]


def _reply_due(host: Turn, donor: Turn) -> dict | None:
    """None where it cannot be told from the acts."""
    if not host.before:
        return donor.reply
    asked = {slot for act, slot, _ in host.before if act == "REQUEST"}
    says_as_much = donor.informed.keys() >= host.informed.keys()
    if asked and not (donor.informed.keys() == host.informed.keys() and donor.tool == host.tool):
        return donor.reply if donor.tool is None and not asked <= donor.informed.keys() else None
    if donor.call is None:
        return donor.reply
    arguments = None
    if host.call and donor.tool == host.tool and says_as_much and "dontcare" not in donor.informed.values():
        arguments = json.dumps(json.loads(host.call["arguments"]) | donor.informed)
    return calling(donor.tool, arguments)


def calling(tool: str, arguments: str | None) -> dict:
    call = {"id": "call", "type": "function", "function": {"name": tool, "arguments": arguments}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}
