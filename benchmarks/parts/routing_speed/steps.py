"""What is timed: our default routing, and the papers' loop."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

from peft_tcl import route_by_loss, use_task
from peft_tcl.bank.tasks import require_bank
from peft_tcl.routing.prototypes import encoder_of


@torch.no_grad()
def papers_loop(
    model: Any, tokenizer: Any, prompts: list[str], batch_size: int, tasks: list[str] | None = None
) -> torch.Tensor:
    """For each task, one pass over the prompts with full logits. The prompts are batched by length."""
    tasks = tasks or model.task_names
    rows = [torch.tensor([tokenizer.bos_token_id, *ids]) for ids in tokenizer(prompts)["input_ids"]]
    order = torch.tensor([len(row) for row in rows]).argsort()
    losses = torch.empty(len(rows), len(tasks))
    for batch in order.split(batch_size):
        labels = pad_sequence([rows[index] for index in batch], batch_first=True, padding_value=-100).to(model.device)
        inputs, targets = {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long()}, labels.roll(-1, 1)
        targets[:, -1] = -100
        for column, task in enumerate(tasks):
            with use_task(model, task):
                logits = model(**inputs, use_cache=False).logits
            loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
            losses[batch, column] = (loss.view_as(targets).sum(1) / (targets >= 0).sum(1)).cpu()
    return losses


def route(model: Any, tokenizer: Any, prompts: list[str], **options: Any) -> list[Any]:
    """As for prompts that the encoder has not seen before."""
    if model.active_peft_config.router_encoder:
        encoder_of(require_bank(model)).forget()
    return route_by_loss(model, tokenizer, prompts, **{"max_new_tokens": 0, **options})


def require_cpu() -> None:
    if torch.cuda.is_available():
        raise SystemExit("This is a CPU benchmark. Run it with CUDA_VISIBLE_DEVICES set to nothing.")
