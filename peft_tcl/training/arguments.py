from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from transformers import SchedulerType, TrainingArguments

from ..utils.cpu import cpu_capabilities
from ..utils.options import option

DEFAULT_EPOCHS = 3.0
DEFAULT_MIN_STEPS = 100
SHORT_LENGTH = 1024  # in place of `max_length`, for sequences that are packed or generated up to a limit
MAX_EXTRA_EPOCHS = 20  # the most that `min_steps` asks of a tiny task
_STOCK = TrainingArguments.__dataclass_fields__


@dataclass
class ContinualTrainingArguments(TrainingArguments):
    """`TrainingArguments` for one task after another. Steps, epochs and the schedule apply to each task afresh.

    With no `learning_rate`, a `TWAConfig` gets one that is measured on the base (see `training/rates.py`). Other tuners
    get a fixed one, and SGD needs one of your own. With label smoothing or `compute_loss_func`, all tokens weigh alike.
    `logging_nan_inf_filter` has no effect, since a loss that is not finite stops the run at its next log, evaluation,
    checkpoint or end of an epoch. Checking at every step would make the host wait for the device.

    Args:
        learning_rate: The peak learning rate of each task. By default, one that suits the base.
        num_train_epochs: Epochs for each task. By default 3, or more for a small task.
        max_steps: Steps for each task, in place of its epochs.
        lr_scheduler_type: linear, constant, cosine or another SchedulerType.
        warmup_steps: Warm-up steps of each task; below 1, a share of its steps.
        bf16: Train in bf16 mixed precision. By default, if the hardware has it and the base bears it.
        save_strategy: When to write checkpoints. Each one holds the whole bank.
        logging_steps: Steps between logs.
        min_steps: A small task gets more epochs, to reach this many steps. By default 100, unless num_train_epochs is
            set.
        hypernetwork_learning_rate: The rate of the linear hypernetwork and its embedding. By default, learning_rate.
        orthogonal_updates: Under AdamW, a TWA adapter's two projections take orthogonalised steps, as in Muon.
        prompt_loss_weight: The weight of a prompt token in the training loss, against 1 for a completion token.
        call_loss_weight: The weight of a tool call's tokens, and of the choice between a call and text, against 1 for
            other text.
        max_length: Tokens in an example; a longer one loses its oldest text. By default what the data needs, up to
            16,384.
        schemas_in_prompt: A new task reads its tools' schemas. By default it does, unless they fill half of max_length.
        replace_identifiers: Learn made-up phone numbers, addresses and other identifiers in place of rare ones. By
            default, yes.
        screen_calls: Leave out calls that failed or are wrong, and learn a renamed tool under its present name. By
            default, yes.
        separator: Text between prompt and completion, fixed by a bank's first task.
        use_chat_template: Use the tokenizer's chat template. By default, if it has one and the first task has
            conversations.
        chat_template_kwargs: Variables of the chat template, such as enable_thinking, fixed by a bank's first task.
            JSON, as a flag.
        fused_loss: Compute the loss without building logits, where the model's head allows.
        rehearse: An update of few examples also trains on some that the task writes for itself.
        max_damage: The share of a task's other answers that an update may change. By default 0.1, if it rehearses.
        memory_size: Examples kept of all old tasks together. By default, the method's.
        memory_in_bank: Also save the kept examples in the bank, for anyone who has it to read.
        train_sampling_strategy: How batches are drawn. The default groups examples of like length, to save padding.

    Example:
        >>> ContinualTrainingArguments("run", per_device_train_batch_size=4).num_train_epochs
        3.0
    """

    # Stock options, with another default or meaning.
    learning_rate: float | None = option(
        None, "The peak learning rate of each task. By default, one that suits the base."
    )
    num_train_epochs: float | None = option(None, "Epochs for each task. By default 3, or more for a small task.")
    max_steps: int = option(-1, "Steps for each task, in place of its epochs.")
    lr_scheduler_type: SchedulerType | str = option("linear", "linear, constant, cosine or another SchedulerType.")
    warmup_steps: float = option(0.05, "Warm-up steps of each task; below 1, a share of its steps.")
    bf16: bool | None = option(
        None, "Train in bf16 mixed precision. By default, if the hardware has it and the base bears it."
    )
    train_sampling_strategy: str = field(
        default="group_by_length",
        metadata={
            **_STOCK["train_sampling_strategy"].metadata,
            "help": "How batches are drawn. This one saves padding.",
        },
    )
    save_strategy: str = option("no", "When to write checkpoints. Each one holds the whole bank.")
    logging_steps: float = option(50, "Steps between logs.")

    min_steps: int | None = option(
        None, "A small task gets more epochs, to reach this many steps. By default 100, unless num_train_epochs is set."
    )
    hypernetwork_learning_rate: float | None = option(
        None, "The rate of the linear hypernetwork and its embedding. By default, learning_rate."
    )
    orthogonal_updates: bool = option(
        True, "Under AdamW, a TWA adapter's two projections take orthogonalised steps, as in Muon."
    )
    prompt_loss_weight: float = option(
        0.25, "The weight of a prompt token in the training loss, against 1 for a completion token."
    )
    call_loss_weight: float = option(
        8.0, "The weight of a tool call's tokens, and of the choice between a call and text, against 1 for other text."
    )
    max_length: int | None = option(
        None, "Tokens in an example; a longer one loses its oldest text. By default what the data needs, up to 16,384."
    )
    schemas_in_prompt: bool | None = option(
        None, "A new task reads its tools' schemas. By default it does, unless they fill half of max_length."
    )
    replace_identifiers: bool | None = option(
        None, "Learn made-up phone numbers, addresses and other identifiers in place of rare ones. By default, yes."
    )
    screen_calls: bool | None = option(
        None,
        "Leave out calls that failed or are wrong, and learn a renamed tool under its present name. By default, yes.",
    )
    separator: str | None = option(None, "Text between prompt and completion, fixed by a bank's first task.")
    use_chat_template: bool | None = option(
        None, "Use the tokenizer's chat template. By default, if it has one and the first task has conversations."
    )
    chat_template_kwargs: dict | str | None = option(
        None, "Variables of the chat template, such as enable_thinking, fixed by a bank's first task. JSON, as a flag."
    )
    fused_loss: bool = option(True, "Compute the loss without building logits, where the model's head allows.")

    # For updates.
    rehearse: bool = option(True, "An update of few examples also trains on some that the task writes for itself.")
    max_damage: float | None = option(
        None, "The share of a task's other answers that an update may change. By default 0.1, if it rehearses."
    )

    # For methods that keep examples of old tasks.
    memory_size: int | None = option(None, "Examples kept of all old tasks together. By default, the method's.")
    memory_in_bank: bool = option(False, "Also save the kept examples in the bank, for anyone who has it to read.")

    _VALID_DICT_FIELDS = (*TrainingArguments._VALID_DICT_FIELDS, "chat_template_kwargs")  # which may be JSON text
    LEAST: ClassVar[dict[str, int]] = {
        "prompt_loss_weight": 0,
        "call_loss_weight": 0,
        "max_damage": 0,
        "memory_size": 1,
    }

    def __post_init__(self) -> None:
        if self.min_steps is None:
            self.min_steps = DEFAULT_MIN_STEPS if self.num_train_epochs is None else 0
        if self.num_train_epochs is None:
            self.num_train_epochs = DEFAULT_EPOCHS
        if self.num_train_epochs <= 0 and self.max_steps <= 0:
            raise ValueError(f"num_train_epochs must be above 0; got {self.num_train_epochs}.")
        for name, least in self.LEAST.items():
            value = getattr(self, name)
            if value is not None and not least <= value < math.inf:
                raise ValueError(f"{name} must be {least} or more; got {value}.")
        if torch.accelerator.current_accelerator(check_available=True) is None:
            self.use_cpu = True  # without it, Transformers refuses bf16 and several processes on a CPU
        self.is_precision_open = self.bf16 is None  # The trainer may then decide against bf16.
        if self.is_precision_open:
            self.bf16 = not self.fp16 and has_native_bf16(self.use_cpu)
        super().__post_init__()

    @property
    def examples_in_step(self) -> int:
        """Over all accumulated batches and all processes."""
        return self.train_batch_size * self.gradient_accumulation_steps * self.world_size

    def epochs_for(self, examples: int) -> float:
        """`num_train_epochs`, or more for a task too small to reach `min_steps` in those."""
        for_min_steps = math.ceil((self.min_steps or 0) / max(1, math.ceil(examples / self.examples_in_step)))
        return max(self.num_train_epochs or 0.0, min(for_min_steps, MAX_EXTRA_EPOCHS))

    @property
    def device(self) -> torch.device:
        """Never `cpu:0`, to which Transformers 5.17 fails to load an optimiser when several processes resume."""
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def n_gpu(self) -> int:
        """At most 1. `DataParallel` copies layers without their bank; use `accelerate launch` for more GPUs."""
        return min(super().n_gpu, 1)


def has_native_bf16(on_cpu: bool) -> bool:
    """Emulated bf16 is several times slower than fp32, so merely being able to run it is not enough."""
    if on_cpu:
        capabilities = cpu_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
