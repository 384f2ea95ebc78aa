"""Chat logs with tool calls, real chat templates, and byte-level tokenizers that suit them, all offline."""

import json
import re
from functools import cache
from importlib.metadata import distribution

import tiny
from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

CITIES = ("Ely", "Diss", "York", "Bath")
# As in Llama 3 and Qwen, where line breaks join each other and the punctuation before them.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# With two habits of Mistral 7B v0.3's: a call prints its id, and the system text stands in the last turn only.
NUMBERED = (
    "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "{% if m.role == 'user' %}[INST] {{ messages[0].content ~ ': ' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }} {{ m.content }}[/RESULT]"
    "{% elif m.tool_calls %}[CALLS] [{% for c in m.tool_calls %}{{ dict(c.function, id=c.id)|tojson }}"
    "{{ ', ' if not loop.last }}{% endfor %}]{{ eos_token }}{% else %} {{ m.content|trim }}{{ eos_token }}"
    "{% endif %}{% endfor %}"
)


def user(text):
    return {"role": "user", "content": text}


def reply(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def calls(*made, first=0, **fields):
    """An assistant's turn as OpenAI writes it, from (name, arguments) pairs."""
    written = [
        {"id": f"id{number}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(made, first)
    ]
    return {"role": "assistant", "content": None, "tool_calls": written, **fields}


def result(value, number=0):
    return {"role": "tool", "tool_call_id": f"id{number}", "content": json.dumps(value)}


def called(message):
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in message["tool_calls"]]


def ride(city):
    trip = {"to": city, "seats": 2, "options": {"shared": False, "stops": ["Ash"]}}
    return [
        *(user(f"I need a cab ride with a taxi driver to {city}"), reply("How many?"), user("two")),
        *(calls(("book_ride", trip)), result({"fare": 5}), reply("It is booked.")),
    ]


def stay(city):
    both = calls(("find_hotel", {"city": city}), ("weather", {}))
    return [
        user(f"Find me one hotel room for this night near {city}"),
        both,
        result("Inn"),
        result(9, 1),
        reply("Inn."),
    ]


def logs(*conversations, **columns):
    return Dataset.from_list([{"messages": json.dumps(messages), **columns} for messages in conversations])


def of_several_users(conversation, count):
    """Copies that are different conversations to the router, by a last turn that is not learned."""
    return [[*conversation, user(chr(ord("A") + number))] for number in range(count)]


def template(name):
    """TRL ships the templates of many models, as their makers wrote them."""
    if name == "numbered":
        return NUMBERED
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


@cache
def tokenizer(name=None):
    """With that template, its markers as added tokens, and merges that reach across the joints of turns."""
    source = template(name) if name else ""
    markers = sorted({*re.findall(r"<[|｜][^<>\s]+[|｜]>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]", source)})  # noqa: RUF001
    core = Tokenizer(models.BPE())
    split = pre_tokenizers.Split(Regex(WORDS), "isolated")
    core.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    core.decoder = decoders.ByteLevel()
    texts = [json.dumps(make(city)).replace("\\", "") for make in (ride, stay) for city in CITIES]
    texts.append('user\nassistant\n\n <tool_call>{"name": "a", "arguments": {}}</tool_call>\n<tool_response>.\n')
    trainer = trainers.BpeTrainer(
        special_tokens=[tiny.END], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    special = {"bos_token": tiny.END, "eos_token": tiny.END, "extra_special_tokens": markers}
    made = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=source or None, **special)
    made.add_tokens([tag for tag in ("<think>", "</think>", "<tool_call>", "</tool_call>") if tag in source])
    return made


def base_model(for_tokenizer, model_type="llama", **overrides):
    """Its head is sharp enough for a task to be sure of what it has learned, so that its calls are not withheld."""
    sizes = {"hidden_size": 64, "max_position_embeddings": 1024, "initializer_range": 0.1}
    model = tiny.base_model(model_type, vocab_size=len(for_tokenizer), **sizes | overrides)
    model.get_output_embeddings().weight.data *= 3
    return model
