import json
import shutil

import chats
import pytest
import tiny

from peft_tcl import TWAConfig
from peft_tcl.bank.config import DEFAULT_ENCODER
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.saving import save_bank

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
REQUESTS = {"rides": "I need a cab ride with a taxi driver", "hotels": "Find me one hotel room for this night"}
CALLS = {"rides": ("book_ride", {"seats": 2}), "hotels": ("find_hotel", {"nights": 1})}


def conversations(task, count, call=None, last="A"):
    """They differ in a last turn, which is not learned."""
    exchange = [chats.user(REQUESTS[task]), chats.calls(call or CALLS[task]), chats.result("ok")]
    return [
        {"messages": [*exchange, chats.user(f"{REQUESTS[task]} {last} {chr(ord('A') + n % 26) * (1 + n // 26)}")]}
        for n in range(count)
    ]


def learn_calls(folder):
    tokenizer = chats.tokenizer("qwen2_5")
    chats.base_model(tokenizer).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "base" / "chat_template.jinja").write_text(TEMPLATE)
    options = {"adapter_type": "lora", "rank": 16, "sketch_size": 4096, "router_encoder": DEFAULT_ENCODER}
    model, tokenizer = new_bank(str(folder / "base"), TWAConfig(task_type="CAUSAL_LM", **options), "tcl-lora")
    recipe = {"max_steps": 80, "per_device_train_batch_size": 1, "schemas_in_prompt": False}
    trainer = tiny.trainer(model, folder / "run", options={"processing_class": tokenizer}, **recipe)
    for task in REQUESTS:
        trainer.train_task(task, chats.logs(*(each["messages"] for each in conversations(task, 20, last="B"))))
    save_bank(model, folder / "bank")


@pytest.fixture(scope="session")
def trained(shared_folder):
    return shared_folder(learn_calls) / "bank"


@pytest.fixture
def bank(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "bank")


@pytest.fixture
def logs():
    return conversations


@pytest.fixture
def jsonl(tmp_path):
    def write(rows, name="traffic.jsonl"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return tmp_path / name

    return write
