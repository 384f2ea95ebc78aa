"""Make a LoRA that was trained elsewhere a task of a bank, which the router can then choose."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..bank.files import has_tokenizer
from ..bank.history import Change, changing
from ..bank.loading import is_hub_id, load_tokenizer, locate
from ..bank.tasks import DEFAULT_TASK, require_bank
from ..chat.prompts import Prompt, PromptFormat, prompt_messages
from ..chat.template import ANSWER, QUESTION
from ..chat.tokens import token_ids
from ..privacy.census import pseudonymised_requests
from ..tuners.twa.stock import as_lora_tasks, lora_config_in, read_lora
from .ngrams import add_to_sketch
from .prototypes import check_encoder, check_enough, learn_prototypes
from .turns import user_turns

logger = logging.getLogger(__name__)

_COPY_MARKS = re.compile(r"^meta-|(-unsloth)?(-bnb)?(-[48]bit|-awq|-gptq.*|-fp8|-fp16|-bf16)?$")  # in a model's name


def import_lora(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, name: str, source: str | Path, prompts: Iterable[Prompt]
) -> None:
    """Add a stock PEFT LoRA, of any rank, to a bank of LoRA tasks. If this raises, nothing has changed.

    The task is prompted in the bank's format. An empty bank takes the tokenizer's chat template, if it has one.
    It reads the request's tools, and is routed without the model's loss, since it may never have learned its prompts.
    A later update takes the bank's rank, and trains only the modules that the LoRA had.

    Args:
        model: A model with a bank, which is changed in place.
        tokenizer: The base model's tokenizer.
        name: The new task's name.
        source: The LoRA's folder, or its Hub id as `user/lora[/sub/folder][@revision]`.
        prompts: A sample of its requests for the router, as strings or conversations. Some hundreds are plenty.

    Raises:
        ValueError: The LoRA has another chat template or base than the bank. Or it has DoRA, trained biases,
            `modules_to_save`, LoRAs on the embeddings or the head, or a start that changes the base, such as PiSSA.

    Example:
        >>> import_lora(model, tokenizer, "taxi", "loras/rides", [f"A cab for {seats}" for seats in range(2, 20)])
        >>> model.task_names
        ['rides', 'weather', 'taxi']
    """
    bank = as_lora_tasks(require_bank(model), "take a stock LoRA")
    folder = locate(source)
    bank.check_can_add(name, update=False)
    bank.check_all_finished()
    config = lora_config_in(folder)
    if config is None:
        raise ValueError(f"{source} holds no stock LoRA. Take the tasks of a bank with import_tasks.")
    factors = read_lora(folder, config, bank)
    given = [prompts] if isinstance(prompts, str) else prompts
    requests = [user_turns(prompt_messages(prompt, f"Task {name!r}, prompt {row}")) for row, prompt in enumerate(given)]
    check_enough(name, requests)
    requests = pseudonymised_requests(requests)
    _check_base(source, config.base_model_name_or_path or bank.base.name, bank.base.name)
    if has_tokenizer(folder):
        _check_template(source, load_tokenizer(folder, bank.base.name), tokenizer)
    form = PromptFormat.saved_in(model, tokenizer)
    if form is not None and form.separator:
        logger.warning(f"Task {name!r} will be prompted as `prompt{form.separator}`, which it may never have seen.")
    if form is None and not bank.manifest.tasks:
        form = PromptFormat.create(model, tokenizer, chat=bool(tokenizer.chat_template))

    check_encoder(bank)
    with changing(bank, (), Change("import")), bank.undone_on_error():
        if bank.manifest.open_task is not None:
            bank.delete_task(DEFAULT_TASK)
        bank.append_lora(name, factors)
        bank.update(prompt_format=form and asdict(form))
        add_to_sketch(bank, name, tokenizer, (token_ids(tokenizer, turns) for turns in requests))
        learn_prototypes(bank, name, tokenizer, requests)


def _check_base(source: str | Path, theirs: str, ours: str) -> None:
    """A LoRA keeps only its base's name, and a folder may have any."""
    if len({_COPY_MARKS.sub("", Path(name).name.lower()) for name in (theirs, ours)}) == 1:
        return
    mismatch = f"{source} names the base {theirs!r}, and the bank's is {ours!r}."
    if is_hub_id(theirs) and is_hub_id(ours):
        raise ValueError(f"{mismatch} If they are one model, correct the name in the LoRA's adapter_config.json.")
    logger.warning(mismatch)


def _check_template(source: str | Path, theirs: PreTrainedTokenizerBase, ours: PreTrainedTokenizerBase) -> None:
    def prompt(tokenizer: PreTrainedTokenizerBase) -> str | None:
        if not tokenizer.chat_template:
            return None
        messages = [QUESTION, {"role": "assistant", "content": ANSWER}, QUESTION]
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    if theirs.chat_template and prompt(theirs) != prompt(ours):
        raise ValueError(
            f"{source} was trained with another chat template than the bank's, and would get prompts that it has never "
            "seen. Import it into a bank of its own."
        )
