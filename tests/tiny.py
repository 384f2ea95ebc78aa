"""Tiny seeded models, a tokenizer and tasks, all built offline."""

import string

import torch
from datasets import Dataset
from peft import get_peft_model
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

from peft_tcl import ContinualTrainer, ContinualTrainingArguments, TWAConfig, use_task
from peft_tcl.training import MetaLTDSArguments

WORDS = {
    "hotel": ["room", "bed", "night", "suite"],
    "taxi": ["cab", "ride", "driver", "fare"],
    "train": ["rail", "ticket", "station", "seat"],
}
END = "<|end|>"
VOCABULARY = [
    *[END, "<|unk|>", "<|user|>", "<|assistant|>", "<|stop|>", " =>"],
    *string.printable,
    *[space + word for task, words in WORDS.items() for word in (task, *words) for space in ("", " ")],
]
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|stop|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
INPUT_IDS = torch.randint(5, len(VOCABULARY), (3, 7), generator=torch.Generator().manual_seed(0))


def tokenizer(**options):
    """The tasks' words are one token each, and any other text is spelled out. Like GPT-2's, it has no pad token."""
    core = Tokenizer(models.WordLevel({token: index for index, token in enumerate(VOCABULARY)}, unk_token="<|unk|>"))
    words = "|".join(word for task, words in WORDS.items() for word in (task, *words))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(rf" ?(?:{words})| =>|[\s\S]"), "isolated")
    core.decoder = decoders.Fuse()
    special = {"bos_token": END, "eos_token": END, "unk_token": "<|unk|>", "extra_special_tokens": VOCABULARY[2:5]}
    return PreTrainedTokenizerFast(tokenizer_object=core, **special, **options)


def base_model(model_type="gpt2", seed=0, **overrides):
    settings = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.2}
    settings |= {"vocab_size": len(VOCABULARY), "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if model_type != "bloom":
        settings["max_position_embeddings"] = 96
    if model_type == "gpt2":
        settings |= {"resid_pdrop": 0.0, "attn_pdrop": 0.0, "embd_pdrop": 0.0}
    else:
        settings |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides)).eval()


def save_base(folder, **overrides):
    base_model(**overrides).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def fresh_model(base=None, tuner=TWAConfig, **config):
    config = {"task_type": "CAUSAL_LM", "bottleneck_size": 8, "sketch_size": 1024, "router_encoder": None, **config}
    config = tuner(**config)
    return get_peft_model(base_model() if base is None else base, config)


@torch.no_grad()
def perturb(model, scale=0.1):
    """Move every trainable weight, so that an adapter that does nothing cannot pass a test."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(scale * torch.randn_like(weight))


def bank_model(names=tuple(WORDS), base=None, **config):
    """A model with finished tasks of random weights."""
    model = fresh_model(base, **config)
    for name in names:
        model.add_task(name)
        perturb(model)
        model.finish_task()
    return model.eval()


@torch.no_grad()
def logits(model, task, input_ids=INPUT_IDS):
    with use_task(model, task):
        return model(input_ids=input_ids.to(model.device)).logits.to(input_ids.device)


def rows(task):
    """Sixteen examples of two to five words, each answered with its task's name."""
    words = WORDS[task]
    prompts = [" ".join([first, *[second] * (1 + index)]) for first in words for index, second in enumerate(words)]
    return [{"task": task, "prompt": prompt, "completion": task} for prompt in prompts]


def dataset(task):
    return Dataset.from_list(rows(task))


def trainer(model, folder, *, options=None, **arguments):
    """`options` go to the trainer, and the other keywords to its arguments."""
    quick = {"num_train_epochs": 3, "learning_rate": 1e-2, "bf16": False, "use_cpu": True, "disable_tqdm": True}
    is_core = arguments.keys() <= ContinualTrainingArguments.__dataclass_fields__.keys()
    args = (ContinualTrainingArguments if is_core else MetaLTDSArguments)(output_dir=str(folder), **quick | arguments)
    return ContinualTrainer(model=model, args=args, **{"processing_class": tokenizer(), **(options or {})})


def save_encoder(folder, seed=0):
    """A sentence encoder that is a bag of random word vectors: it tells the tasks' words apart, and little else."""
    config = AutoConfig.for_model(
        "bert",
        vocab_size=len(VOCABULARY),
        hidden_size=48,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = AutoModel.from_config(config)
        model.embeddings.word_embeddings.weight.normal_()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
