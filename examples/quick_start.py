"""Learn two synthetic tasks, save the bank, load it again, and answer with no task given.

python examples/quick_start.py [BASE_MODEL]
"""

import sys

from peft import AutoPeftModelForCausalLM, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig, route_by_loss
from peft_tcl.dialogue.synthetic import synthetic_tasks

name = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilgpt2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name), TWAConfig(task_type="CAUSAL_LM"))

tasks = synthetic_tasks()  # datasets with the columns prompt and completion
args = ContinualTrainingArguments(output_dir="runs/quick-start", max_steps=50)
trainer = ContinualTrainer(model=model, args=args, processing_class=tokenizer)
trainer.train_task("weather", tasks["weather"]["train"])
trainer.train_task("music", tasks["music"]["train"])
model.save_pretrained("runs/quick-start")

model = AutoPeftModelForCausalLM.from_pretrained("runs/quick-start")
for out in route_by_loss(model, tokenizer, ["will it rain in Rome?", "play some jazz"]):
    print(out.task, "->", out.text)
