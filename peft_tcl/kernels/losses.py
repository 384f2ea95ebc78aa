"""A causal LM's loss for each token, without its logits wherever its head allows."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from .._compat import last_hidden_state_only
from . import linear_cross_entropy
from .sharing import is_exact, states_in_two

IGNORE = -100

# Whether a head, as `_Head` describes it, gave the model's own logits when it was first used.
_matches_model: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def causal_lm(model: nn.Module, purpose: str) -> PreTrainedModel:
    """The Transformers model inside any wrappers, if it is a decoder with a language-model head."""
    base = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if base is None or base.config.is_encoder_decoder or base.get_output_embeddings() is None:
        kind = "an encoder-decoder" if base is not None and base.config.is_encoder_decoder else "not a causal LM"
        raise ValueError(
            f"{type(base or model).__name__} is {kind}, and {purpose} needs the likelihood of the prompt itself. "
            "Use a decoder-only model from AutoModelForCausalLM."
        )
    if _reads_ahead(base):
        raise ValueError(
            f"{type(base).__name__} lets a token see the ones after it, so {purpose} would count losses of tokens that "
            "it has already read. Use a decoder-only model, or load a BERT-like one with is_decoder=True."
        )
    return base


def _reads_ahead(base: PreTrainedModel) -> bool:
    """`AutoModelForCausalLM` also builds models that attend both ways. Some true decoders have `is_decoder=False`."""
    config = base.config.get_text_config()
    if config.model_type == "xlm":
        return not config.causal
    if config.model_type in (*MODEL_FOR_MASKED_LM_MAPPING_NAMES, "bert-generation"):
        return not getattr(config, "is_decoder", False)
    both_ways = getattr(config, "use_bidirectional_attention", None) in (True, "all")
    return both_ways or config.model_type == "cpmant" or getattr(config, "is_causal", None) is False


@dataclass(frozen=True)
class _Head:
    linear: nn.Linear
    scale: float
    softcap: float | None

    @classmethod
    def of(cls, base: PreTrainedModel) -> _Head | None:
        linear = base.get_output_embeddings()
        config = base.config.get_text_config()
        if (
            type(linear) is not nn.Linear
            or linear.weight.is_meta
            or (torch.is_grad_enabled() and any(weight.requires_grad for weight in linear.parameters()))
            or not _matches_model.get(linear, True)
            or "logits_to_keep" not in inspect.signature(base.forward).parameters
        ):
            return None
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(linear, scale, getattr(config, "final_logit_softcapping", None))

    @torch.no_grad()
    def reproduces(self, hidden: torch.Tensor, logits: torch.Tensor) -> bool:
        if hidden.shape[-1] != self.linear.in_features:
            return False
        ours = self.linear(hidden.to(self.linear.weight))
        tolerance = max(4 * torch.finfo(ours.dtype).eps, 1e-3)
        ours = ours.float() * self.scale
        ours = ours if self.softcap is None else torch.tanh(ours / self.softcap) * self.softcap
        return ours.shape == logits.shape and bool((ours - logits.to(ours)).norm() <= tolerance * ours.norm())

    def losses(self, hidden: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        weight = self.linear.weight
        bias = self.linear.bias
        hidden = hidden.to(weight)
        targets = targets.to(weight.device)
        return linear_cross_entropy(hidden, weight, targets, bias=bias, logit_scale=self.scale, softcap=self.softcap)


def losses_from_logits(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    flat = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten().to(logits.device), reduction="none")
    return flat.view(targets.shape).to(targets.device)


def token_losses(
    model: nn.Module, inputs: Mapping[str, torch.Tensor], targets: torch.Tensor, fused: bool = True, shared: int = 0
) -> torch.Tensor:
    """The fp32 loss of `targets[i, j]` as the token that follows position `j` of row `i`; 0 where it is -100.

    A frozen linear head, with or without bias, scale and soft-capping, goes through the fused loss. Its first use
    is checked against the model's own logits at one position, and any other head takes those logits throughout.

    The rows' first `shared` positions, which must be alike in tokens, targets and task, may be computed once.
    """
    base = causal_lm(model, "the loss")
    if fused and (head := _Head.of(base)) is not None:
        checked = head.linear in _matches_model
        keep = torch.zeros(0 if checked else 1, dtype=torch.long, device=head.linear.weight.device)
        run = partial(model, output_hidden_states=last_hidden_state_only(base), logits_to_keep=keep)
        if checked and shared and is_exact(base, inputs):
            first, rest = states_in_two(base, lambda **part: run(**part).hidden_states[-1], inputs, shared)
            once = head.losses(first, targets[:1, :shared]).expand(len(targets), -1)
            return torch.cat([once, head.losses(rest, targets[:, shared:])], dim=1).to(targets.device)
        output = run(**inputs, use_cache=False)
        hidden = output.hidden_states[-1]
        if not checked and output.logits.isfinite().all():
            _matches_model[head.linear] = hidden is not None and head.reproduces(hidden[:, :1], output.logits)
        if _matches_model.get(head.linear):
            return head.losses(hidden, targets).to(targets.device)
    return losses_from_logits(model(**inputs, use_cache=False).logits, targets)
