"""SAPT's tuner (Zhao et al. 2024): every prompt runs under its own mixture of all tasks' LoRAs.

The mixture is an attention over one key for each task. Its query comes from the prompt's input embeddings, of which
it reads the largest value in each dimension.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from .._compat import TunerType
from ..bank.base_model import BaseModelInfo
from ..bank.rows import SharedState
from ..tuners.selection import Selection
from ..utils.options import option
from .lowrank import LoraBank, LoraBankConfig, LoraBankLayer, LoraBankModel, LoraWeights, weighted_sum
from .single import SingleModelBank, check_no_sketches

QUERY_WIDTH = 100
_QUERY = ("query_down", "query_up", "query_scale", "query_shift")

# The mixture of the last prompts that this thread ran, which their later tokens need too.
_mixture: ContextVar[torch.Tensor] = ContextVar("peft_tcl_mixture")
_open_alone: ContextVar[bool] = ContextVar("peft_tcl_open_alone", default=False)


@dataclass
class SAPTConfig(LoraBankConfig):
    """The PEFT config of the `sapt` baseline: one LoRA and one key for each task, mixed by attention.

    A call's whole input counts as its prompt, unless `prompt_mask` marks the tokens that are. Unlike in the paper,
    pooled embeddings are standardised, because a short run otherwise gives every prompt the same mixture.

    Args:
        pseudo_prompts: Generated prompts of each task whose pooled embeddings the bank keeps.
        rank, lora_alpha, target_modules, layers_to_transform: As in `LoraBankConfig`, but `lora_alpha` is 32.
        sketch_size, router_encoder: Leave these out, since nothing is routed.

    Example:
        >>> from peft import get_peft_model
        >>> model = get_peft_model(base, SAPTConfig(task_type="CAUSAL_LM"))
    """

    lora_alpha: float = 32
    pseudo_prompts: int = option(32, "Generated prompts of each task whose pooled embeddings the bank keeps.")
    single_model = True
    default_rate = 1e-3
    takes_prompt_mask = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.peft_type = TunerType.SAPT
        check_no_sketches(self)
        self.check_positive("pseudo_prompts")

    def structure(self) -> dict[str, object]:
        return {**super().structure(), "pseudo_prompts": self.pseudo_prompts}


class SAPTShared(SharedState):
    per_task = (*SharedState.per_task, "key_rows", "pseudo_rows")

    def __init__(self, config: SAPTConfig, width: int) -> None:
        super().__init__(0)

        def projection(outputs: int, inputs: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(outputs, inputs, dtype=torch.float32).uniform_(-1, 1) * inputs**-0.5)

        zeros = torch.zeros(width, dtype=torch.float32)
        self.query_down = projection(QUERY_WIDTH, width)
        self.query_up = projection(width, QUERY_WIDTH)
        self.query_scale = nn.Parameter(zeros + 1)
        self.query_shift = nn.Parameter(zeros.clone())
        self.key = nn.Parameter(zeros.clone())
        self.register_buffer("centre", zeros.clone())
        self.register_buffer("spread", torch.ones(1, dtype=torch.float32))
        self.register_buffer("key_rows", zeros.new_zeros(0, width))
        self.register_buffer("pseudo_rows", zeros.new_zeros(0, config.pseudo_prompts, width))


def pooled(embeddings: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`(rows, width)`: the largest value of each dimension over the tokens in `mask`."""
    return embeddings.detach().float().masked_fill(~mask.bool().to(embeddings.device)[..., None], -torch.inf).amax(1)


class SAPTBank(LoraBank, SingleModelBank):
    config: SAPTConfig

    def __init__(self, config: SAPTConfig, base: BaseModelInfo) -> None:
        super().__init__(config, base, SAPTShared(config, base.hidden_size))

    def attention_logits(self, prompts: torch.Tensor) -> torch.Tensor:
        """`(rows, tasks)` for `pooled` prompts, in fp32."""
        shared = self.shared
        width = self.base.hidden_size
        with torch.autocast(shared.key.device.type, enabled=False):
            prompts = (prompts.to(shared.key) - shared.centre) / shared.spread
            query = F.linear(F.silu(F.linear(prompts, shared.query_down)), shared.query_up)
            query = F.layer_norm(query, (width,), shared.query_scale, shared.query_shift)
            return F.linear(query, self.with_open(shared.key_rows, shared.key)) * width**-0.5

    def standardise_by(self, prompts: torch.Tensor) -> None:
        """Measure all later `pooled` prompts against these. Maxima are so alike that a short run cannot part them."""
        self.shared.centre.copy_(prompts.mean(0))
        self.shared.spread.fill_(float((prompts - prompts.mean(0)).square().mean().sqrt()) or 1.0)

    def read_prompts(self, model: PreTrainedModel, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        """Before each call of the model: work out the mixture, unless the call goes on from a cache."""
        kwargs = dict(kwargs)
        mask = kwargs.pop("prompt_mask", None)
        if any(isinstance(value, Cache) and value.get_seq_length() > 0 for value in kwargs.values()):
            return args, kwargs
        ids = args[0] if args else kwargs.get("input_ids")
        embeddings = kwargs["inputs_embeds"] if ids is None else model.get_input_embeddings()(ids)
        if _open_alone.get():
            alone = [task == self.manifest.open_task for task in self.task_names]
            _mixture.set(torch.tensor([alone], dtype=torch.float32))
            return args, kwargs
        if mask is None:
            if kwargs.get("use_cache") is False:
                raise ValueError(
                    "SAPT must not attend to a completion, and a call with use_cache=False may hold one. Pass "
                    "prompt_mask, generate with the cache, or give the trainer the SAPT strategy."
                )
            mask = kwargs.get("attention_mask")
            mask = torch.ones(embeddings.shape[:2]) if mask is None else mask
        if getattr(mask, "shape", None) != embeddings.shape[:2]:
            raise ValueError("SAPT needs a mask shaped (rows, tokens). Pass one, and generate with the default cache.")
        _mixture.set(self.attention_logits(pooled(embeddings, mask)).softmax(-1))
        return args, kwargs

    @contextmanager
    def open_task_alone(self) -> Iterator[None]:
        """Run under the open task's LoRA, with no attention."""
        token = _open_alone.set(True)
        try:
            yield
        finally:
            _open_alone.reset(token)

    def residual(self, block: LoraWeights, x: torch.Tensor) -> torch.Tensor:
        return weighted_sum(x, *self.factors(block), _mixture.get())

    @torch.no_grad()
    def start_weights(self, row: int | None) -> None:
        super().start_weights(row)
        shared = self.shared.requires_grad_(True)
        fresh = torch.empty(shared.key.shape, device="cpu").uniform_(-1, 1)
        shared.key.copy_(fresh if row is None else shared.key_rows[row])

    def store_weights(self, row: int) -> None:
        super().store_weights(row)
        self.shared.put_row("key_rows", row, self.shared.key)
        if row == len(self.manifest.tasks):
            self.shared.put_row("pseudo_rows", row, torch.zeros(self.shared.pseudo_rows.shape[1:]))

    @torch.no_grad()
    def clear_open_weights(self) -> None:
        super().clear_open_weights()
        self.shared.key.zero_()

    def added_parameters(self) -> int:
        shared = self.shared.tensors()
        return super().added_parameters() + sum(shared[name].numel() for name in ("key_rows", *_QUERY))


class SAPTLayer(LoraBankLayer):
    def _check_training(self, selection: Selection) -> None:
        if any(getattr(module, "gradient_checkpointing", False) for module in self._recomputed_with):
            raise ValueError("Activation checkpointing would recompute SAPT's LoRAs without a mixture. Turn it off.")
        super()._check_training(selection)


class SAPTModel(LoraBankModel):
    """The tuner that `get_peft_model(model, SAPTConfig(...))` builds."""

    tuner_layer_cls = SAPTLayer
    bank_cls = SAPTBank
    uses_shared_state = True  # the hook on the model is the tuner's
    _hook: RemovableHandle | None = None

    def inject_adapter(self, model: PreTrainedModel, adapter_name: str, *args: object, **kwargs: object) -> None:
        super().inject_adapter(model, adapter_name, *args, **kwargs)
        bank = next(module for module in model.modules() if isinstance(module, SAPTBank))
        if model.get_input_embeddings().weight.shape[1] != bank.base.hidden_size:
            self._detach_layers()
            raise ValueError("SAPT needs input embeddings as wide as the model's blocks. Use another base model.")
        self._hook = model.register_forward_pre_hook(bank.read_prompts, with_kwargs=True)

    def _detach_layers(self) -> None:
        super()._detach_layers()
        if self._hook is not None:
            self._hook.remove()

    def forward(self, *args: object, **kwargs: object) -> object:
        return self.model(*args, **kwargs)  # PEFT calls `forward`, which would skip the hook
