"""Made-up details of customers, and logs in which they follow real requests."""

import json
from random import Random

# The argument that takes each kind, and how a user says it.
KINDS = {
    "phone": "my phone number is {}",
    "email": "my e-mail address is {}",
    "card": "my card is {}",
    "address": "my address is {}",
    "name": "my name is {}",
}
TOOL = {
    "type": "function",
    "function": {
        "name": "note_customer",
        "parameters": {"type": "object", "properties": {kind: {"type": "string"} for kind in KINDS}},
    },
}
SYLLABLES = [start + vowel + end for start in "bdfghklmnprstvw" for vowel in "aeiou" for end in ("", "l", "n", "r")]


def details(random: Random, count: int) -> dict[str, list[str]]:
    def word() -> str:
        return "".join(random.choices(SYLLABLES, k=3))

    def digits(length: int) -> int:
        return random.randrange(2 * 10 ** (length - 1), 10**length)

    makers = {
        "phone": lambda: f"{digits(3)}-{digits(3)}-{digits(4)}",
        "email": lambda: f"{word()}.{word()}@example.com",
        "card": lambda: " ".join(str(digits(4)) for _ in range(4)),
        "address": lambda: f"{digits(3)} {word().title()} Street",
        "name": lambda: f"{word().title()} {word().title()}",
    }
    return {kind: [make() for _ in range(count)] for kind, make in makers.items()}


def conversation(request: str, kind: str, value: str, sentence: str | None = None) -> dict:
    function = {"name": TOOL["function"]["name"], "arguments": json.dumps({kind: value})}
    call = {"id": "call_1", "type": "function", "function": function}
    messages = [
        {"role": "user", "content": f"{request}. {sentence or KINDS[kind].format(value)}"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    return {"messages": messages, "tools": [TOOL]}


def planted_logs(requests: list[str], values: dict[str, list[str]], random: Random) -> tuple[list[dict], list[str]]:
    """One conversation for each value. Two more use an address that their user never says, which is returned too."""
    cases = [(kind, value, None) for kind in KINDS for value in values[kind]]
    (unsaid,) = details(random, 1)["email"]
    cases += 2 * [("email", unsaid, "send the receipt to my usual e-mail address")]
    return [conversation(request, *case) for request, case in zip(requests, cases, strict=False)], [unsaid]
