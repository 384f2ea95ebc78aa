"""Two tiny dialogue tasks, and a byte-level tokenizer that suits them, built offline."""

import json
import string

import tiny
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TASKS = {
    "taxi": ("I need a cab ride with a driver in a taxi to", "Ride", "to_city", "fare"),
    "hotel": ("Book me one hotel room for this night near", "Stay", "near_city", "price"),
}
CITIES = ("Ely", "Diss")


def opening(task, city):
    return f"{TASKS[task][0]} {city}"


def records(task):
    _, intent, slot, asked = TASKS[task]
    return [
        {
            "task": task,
            "id": city,
            "turns": [
                {"user": opening(task, city), "intent": intent, "slots": {slot: city}, "reply": "Just you?"},
                {
                    "user": "yes please",
                    "intent": intent,
                    "slots": {slot: city, "people": 1},
                    "requested": [asked],
                    "result": {"INFORM": {asked: cost}},
                    "reply": f"It is {cost}.",
                },
                {"user": "bye", "reply": "Goodbye."},
            ],
        }
        for city, cost in zip(CITIES, ("five", "nine"), strict=True)
    ]


def of_several_users(task, count):
    """Copies that are different conversations to the router, since each takes leave in its own way."""
    farewells = ["bye", *(f"{letter} bye" for letter in string.ascii_uppercase)][:count]
    return [
        record | {"turns": [*record["turns"][:-1], record["turns"][-1] | {"user": farewell}]}
        for farewell in farewells
        for record in records(task)
    ]


def write(path, *tasks):
    path.write_text("".join(json.dumps(record) + "\n" for task in tasks for record in of_several_users(task, 8)))
    return path


def tokenizer():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    words = " ".join(" ".join(parts).replace("_", " ") for parts in TASKS.values())
    texts = [
        f" {words} Ely Diss Just you yes please people 1 INFORM It is five nine bye Goodbye",
        "User",
        "Call",
        "Bot",
        "API",
    ]
    options = {"special_tokens": [tiny.END], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=500, show_progress=False, **options))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token=tiny.END, eos_token=tiny.END)


def base_model(**overrides):
    """Its vocabulary is padded past the tokenizer's, as many models' are."""
    return tiny.base_model(**{"vocab_size": 512, "hidden_size": 64, "max_position_embeddings": 128} | overrides)


def save_base(folder, **overrides):
    base_model(**overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
