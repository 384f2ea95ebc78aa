"""Learn two tasks from synthetic chat logs, save the bank, load it again, and let it call functions.

python examples/quick_start.py [BASE_MODEL]
"""

import sys

from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl import Assistant, ContinualTrainer, ContinualTrainingArguments, TWAConfig, load_bank
from peft_tcl.dialogue.synthetic import synthetic_logs

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
tokenizer = AutoTokenizer.from_pretrained(name)
base = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
model = get_peft_model(base, TWAConfig(task_type="CAUSAL_LM", adapter_type="lora"))

logs = synthetic_logs()  # for each task, a dataset of OpenAI `messages` with tool calls
args = ContinualTrainingArguments("runs/quick-start", max_steps=12, per_device_train_batch_size=2)
trainer = ContinualTrainer(model=model, args=args, processing_class=tokenizer)
trainer.train_task("weather", logs["weather"])
trainer.train_task("rides", logs["rides"])  # with none of the weather logs
trainer.save_model()


def get_weather(city):
    return {"sky": "sunny"}


def book_ride(city, seats):
    return {"fare": 12 * seats}


assistant = Assistant(*load_bank("runs/quick-start"), tools=[get_weather, book_ride])
for text in ["What is the weather in Lisbon?", "I need a cab there for 3 people"]:
    reply = assistant.say(text)
    print(reply.task, [(call.name, call.arguments) for call in reply.calls], reply.text)
