"""A pass of a Llama-like base with LoRA tasks, in as few operations as it needs.

Transformers' modules and the adapters' hooks take about as long as the weights of a small base take to read. This
computes the same from the same layers, without them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from ..bank.quantizing import is_llama_like
from ..kernels.losses import causal_lm
from ..routing.router import Router
from ..tuners.twa.lora import LoraTasks
from .feeds import Feed, attend, ids_and_positions, wanted_rows, window_of

Function = Callable[[torch.Tensor], torch.Tensor]


@dataclass(eq=False)
class _Projections:
    """Linear layers that read the same input, and the factors of the tasks at hand for those with an adapter.

    Attributes:
        products: Each layer's own, which runs no hook.
        adapted: For each place among those that has an adapter, the layer's name.
        down: `(inputs, layers * ranks)`, for all adapted layers and all tasks.
        ups: `(ranks, outputs)` for each adapted layer.
    """

    products: list[Function]
    adapted: dict[int, str]
    down: torch.Tensor | None = None
    ups: Sequence[torch.Tensor] = ()

    def __call__(self, x: torch.Tensor, foreign: torch.Tensor | None) -> list[torch.Tensor]:
        """`foreign` says for each token which ranks are another task's."""
        outputs = [product(x) for product in self.products]
        if self.down is None:
            return outputs
        inner = torch.mm(x.float(), self.down).to(x.dtype).view(len(x), len(self.ups), -1)
        if foreign is not None:
            inner.masked_fill_(foreign, 0)
        for place, own, up in zip(self.adapted, inner.unbind(1), self.ups, strict=True):
            outputs[place].addmm_(own, up)
        return outputs


class _Layer:
    def __init__(self, layer: LlamaDecoderLayer, projections: Callable[..., _Projections]) -> None:
        attention = layer.self_attn
        self.number = attention.layer_idx
        self.width = attention.head_dim
        self.scale = attention.scaling
        self.window = window_of(attention)
        self.rotates = getattr(attention, "use_rope", True)
        self.residual_scale = getattr(layer, "residual_multiplier", 1.0)
        self.attention_norm = _rms_norm(layer.input_layernorm)
        self.mlp_norm = _rms_norm(layer.post_attention_layernorm)
        self.head_norms = [_rms_norm(each) for name in ("q_norm", "k_norm") if (each := getattr(attention, name, None))]
        self.attention_in = projections(attention.q_proj, attention.k_proj, attention.v_proj)
        self.attention_out = projections(attention.o_proj)
        if hasattr(layer, "shared_mlp"):
            self.activation = layer.shared_mlp.activation.forward
            self.mlp_in = projections(layer.shared_mlp.input_linear)
            self.mlp_out = projections(layer.shared_mlp.output_linear)
        else:
            self.activation = layer.mlp.act_fn.forward
            self.mlp_in = projections(layer.mlp.gate_proj, layer.mlp.up_proj)
            self.mlp_out = projections(layer.mlp.down_proj)

    def add_to(
        self, hidden: torch.Tensor, feeds: Sequence[Feed], rotate: Function | None, foreign: torch.Tensor | None
    ) -> None:
        tokens = len(hidden)
        states = self.attention_in(self.attention_norm(hidden), foreign)
        states = [each.view(1, tokens, -1, self.width).transpose(1, 2) for each in states]
        for place, norm in enumerate(self.head_norms):
            states[place] = norm(states[place])
        if rotate and self.rotates:
            states[:2] = map(rotate, states[:2])
        attended = attend(feeds, self.number, states, self.window, self.scale)
        (added,) = self.attention_out(attended.transpose(1, 2).reshape(tokens, -1), foreign)
        hidden.add_(added, alpha=self.residual_scale)

        widened = self.mlp_in(self.mlp_norm(hidden), foreign)
        gate, up = widened if len(widened) == 2 else widened[0].chunk(2, dim=1)
        (added,) = self.mlp_out(self.activation(gate).mul_(up), foreign)
        hidden.add_(added, alpha=self.residual_scale)


def _rms_norm(norm: LlamaRMSNorm) -> Function:
    weight = norm.weight
    shape = weight.shape
    epsilon = norm.variance_epsilon
    return lambda x: torch.rms_norm(x, shape, weight, epsilon)


class DenseDecoder:
    """It holds for a bank that does not change, and serves one thread."""

    def __init__(self, base: PreTrainedModel, bank: LoraTasks) -> None:
        self._base = base
        self._bank = bank
        self._names = {base.get_submodule(name): name for name in bank.base.blocks}
        self._projections: list[_Projections] = []
        self._layers = [_Layer(layer, self._projections_of) for layer in base.model.layers]
        self._tasks: list[str] = []  # whose factors the projections have
        self._owners = torch.zeros(0)  # for each of their ranks, its place among those tasks

    @classmethod
    def of(cls, router: Router) -> DenseDecoder | None:
        """None for another kind of base or of bank."""
        base = causal_lm(router.model, "generation")
        bank = router.tasks.bank
        if not (isinstance(bank, LoraTasks) and bank.manifest.open_task is None and is_llama_like(base)):
            return None
        decoder = cls(base, bank)
        reached = sum(len(each.adapted) for each in decoder._projections)
        return decoder if reached == len(bank.base.blocks) else None

    def _projections_of(self, *linears: nn.Module) -> _Projections:
        adapted = {place: self._names[each] for place, each in enumerate(linears) if each in self._names}
        self._projections.append(_Projections([each.forward for each in linears], adapted))
        return self._projections[-1]

    def logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """A row for each wanted token."""
        base = self._base
        ids, positions = ids_and_positions(feeds, base.device)
        foreign = self._select([feed.task for feed in feeds for _ in feed.tokens])
        hidden = base.model.embed_tokens(ids[None])[0].mul_(getattr(base.model, "embedding_multiplier", 1))
        rotate = self._rotation(hidden, positions)
        for layer in self._layers:
            layer.add_to(hidden, feeds, rotate, foreign)
        rows = wanted_rows(feeds)
        if not rows:
            return hidden[:0]
        last = base.model.norm(hidden[rows]).div_(getattr(base.config, "logits_scaling", 1))
        return base.lm_head.forward(last)

    def _rotation(self, hidden: torch.Tensor, positions: torch.Tensor) -> Function | None:
        """RoPE, which turns each half of a head towards the other."""
        if self._base.model.rotary_emb is None:
            return None
        cos, sin = self._base.model.rotary_emb(hidden, positions[None])
        half = sin.shape[-1] // 2
        sin = torch.cat([-sin[..., :half], sin[..., half:]], dim=-1)
        return lambda x: x.mul(cos).addcmul_(x.roll(half, -1), sin)

    def _select(self, tasks: Sequence[str | None]) -> torch.Tensor | None:
        """Have the tokens' tasks at hand. Returns the ranks that each token must leave out, if there are any."""
        needed = sorted({task for task in tasks if task is not None})
        is_mixed = len(set(tasks)) > 1
        if needed != self._tasks and not (is_mixed and set(needed) <= set(self._tasks)):
            self._take_up(needed)
        if not is_mixed:
            return None
        places = {task: place for place, task in enumerate(self._tasks)}
        chosen = torch.tensor([places.get(task or "", -1) for task in tasks])
        return (chosen[:, None, None] != self._owners).to(self._base.device)

    def _take_up(self, tasks: list[str]) -> None:
        self._tasks = [""]  # No task has that name, so a failure on the way leaves none at hand.
        factors = [self._bank.factors_of(task) for task in tasks]
        dtype = self._base.dtype
        for each in self._projections:
            names = list(each.adapted.values()) if tasks else []
            downs = [own[name][0] for name in names for own in factors]
            each.down = torch.cat(downs).T if downs else None
            each.ups = [torch.cat([own[name][1] for own in factors]).to(dtype) for name in names]
        ranks = [len(next(iter(own.values()))[0]) for own in factors]
        self._owners = torch.tensor([place for place, rank in enumerate(ranks) for _ in range(rank)])
        self._tasks = tasks
