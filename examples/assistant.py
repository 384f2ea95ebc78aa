"""Learn three synthetic domains from dialogues, wire in a backend, and hold a conversation that changes topic.

python examples/assistant.py [BASE_MODEL]
peft-tcl chat runs/assistant --backend examples/assistant.py
"""

import json
import random
import sys
from pathlib import Path

from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl import Assistant, ContinualTrainer, ContinualTrainingArguments, TWAConfig
from peft_tcl.assistant import State, train_dialogues
from peft_tcl.dialogue import read_dialogues

CITIES = ["Paris", "London", "Tokyo", "Berlin", "Boston", "Madrid", "Rome", "Sydney", "Dublin", "Lima", "Cairo", "Oslo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]


def priced(state, rate):
    """Nothing until the call is complete, so the assistant asks for the rest."""
    if {"city", "day"} <= state.slots.keys():
        return {"OFFER": {"price": rate * sum(map(ord, state.slots["city"] + state.slots["day"])) % 90 + 10}}


def forecast(state):
    if {"city", "day"} <= state.slots.keys():
        return {"INFORM": {"degrees": sum(map(ord, state.slots["city"] + state.slots["day"])) % 30}}


BACKEND = {"Train": lambda state: priced(state, 1), "Hotel": lambda state: priced(state, 7), "Weather": forecast}

# Each task's intent, how users bring it up, and how its result is worded.
DOMAINS = {
    "train": ("Train", ["I need a train ticket to {}", "Find me a train to {}"], "The fare is {price} euros."),
    "hotel": ("Hotel", ["I need a hotel room in {}", "Find me a room to stay in {}"], "A night costs {price} euros."),
    "weather": ("Weather", ["What is the weather in {}?", "Get the forecast for {}"], "It will be {degrees} degrees."),
}


def dialogue(task, generator):
    """A made-up dialogue, in the format for your own."""
    intent, openings, wording = DOMAINS[task]
    (city, other), day = generator.sample(CITIES, 2), generator.choice(DAYS)
    opening, change = generator.choice(openings).format(city), generator.choice(["Make that {}", "What about {}?"])
    said = [(opening, {"city": city}), (generator.choice(["On {}", "{}, please"]).format(day), {"day": day})]
    if generator.random() < 0.3:
        said = [(f"{opening.rstrip('?')} on {day}", {"city": city, "day": day})]
    slot, value = generator.choice([("city", other), ("day", generator.choice(DAYS))])
    said += [(change.format(value), {slot: value})] * (generator.random() < 0.6)

    turns, slots = [], {}
    for text, new in said:
        slots = slots | new
        result = BACKEND[intent](State(task, intent, slots))
        reply = wording.format(**next(iter(result.values()))) if result else "For which day?"
        turns.append({"user": text, "intent": intent, "slots": slots, "result": result, "reply": reply})
    closing = {"user": generator.choice(["Thanks", "Great, thank you", "That is all"]), "reply": "You are welcome."}
    return {"task": task, "turns": [*turns, closing]}


def main(name="distilbert/distilgpt2", folder=Path("runs/assistant")):
    generator, path = random.Random(0), folder.with_suffix(".jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(dialogue(task, generator)) + "\n" for task in DOMAINS for _ in range(80)))

    tokenizer = AutoTokenizer.from_pretrained(name)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), TWAConfig(task_type="CAUSAL_LM"))
    args = ContinualTrainingArguments(output_dir=str(folder), num_train_epochs=1, per_device_train_batch_size=3)
    train_dialogues(ContinualTrainer(model=model, args=args, processing_class=tokenizer), read_dialogues(path))
    model.save_pretrained(folder)

    assistant = Assistant(model, tokenizer, BACKEND)
    for text in (
        "I need a train ticket to Vienna",
        "Friday, please",
        "What is the weather in Vienna?",
        "On Friday",
        "What about Saturday?",
        "I need a hotel room in Vienna on Saturday",
        "Thanks",
    ):
        reply = assistant.say(text)
        print(f"you> {text}\nbot> {reply.text}\n  [{reply.task}] {reply.state and reply.state.slots}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
