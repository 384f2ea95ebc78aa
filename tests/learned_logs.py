"""A bank of LoRA tasks that knows two logs by heart, with its base beside it."""

import chats
import tiny

from peft_tcl import TWAConfig
from peft_tcl.bank.loading import new_bank
from peft_tcl.bank.saving import save_bank

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def learn_logs(folder, **base):
    """The tasks read no schemas, since a model that knows its logs by heart would be lost under any other."""
    tokenizer = chats.tokenizer("qwen2_5")
    chats.base_model(tokenizer, **base).save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    (folder / "base" / "chat_template.jinja").write_text(TEMPLATE)
    config = TWAConfig(task_type="CAUSAL_LM", adapter_type="lora", rank=16, sketch_size=4096, router_encoder=None)
    model, tokenizer = new_bank(str(folder / "base"), config, "tcl-lora")
    options = {"processing_class": tokenizer}
    recipe = {"max_steps": 200, "per_device_train_batch_size": 3, "schemas_in_prompt": False}
    trainer = tiny.trainer(model, folder / "run", options=options, **recipe)
    for task, make in (("rides", chats.ride), ("hotels", chats.stay)):
        trainer.train_task(task, chats.logs(*chats.of_several_users(make("Ely"), 30)))
    save_bank(model, folder / "bank")
