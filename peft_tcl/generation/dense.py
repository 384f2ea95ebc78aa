"""A pass of a Llama-like base with LoRA tasks, in as few operations as it needs.

Transformers' modules and the adapters' hooks take about as long as the weights of a small base take to read. This
computes the same from the same layers, without them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm

from ..bank.quantizing import is_llama_like
from ..kernels.losses import causal_lm
from ..routing.router import Router
from ..tuners.twa.lora import Factors, LoraTasks
from ..utils.transfers import to_device
from .feeds import Feed, attend, ids_and_positions, wanted_rows, window_of

Function = Callable[[torch.Tensor], torch.Tensor]
Rotation = tuple[torch.Tensor, torch.Tensor]  # cosines, and sines whose first half is negated


@dataclass(eq=False)
class _Projections:
    """Linear layers that read the same input, and the factors of the tasks at hand for those with an adapter.

    Attributes:
        products: Each layer's own, which runs no hook.
        widths: Of their outputs.
        adapted: For each place among those that has an adapter, the layer's name.
        factors: `(inputs, layers * ranks)` and `(layers * ranks, outputs)`, for all adapted layers and all tasks.
    """

    products: list[Function]
    widths: list[int]
    adapted: dict[int, str]
    factors: tuple[torch.Tensor, torch.Tensor] | None = None

    def __call__(self, x: torch.Tensor, foreign: torch.Tensor | None, out: torch.Tensor | None = None) -> torch.Tensor:
        """The outputs side by side. `foreign` says for each token which ranks are another task's."""
        outputs = [product(x) for product in self.products]
        joined = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1, out=out)
        if self.factors is None:
            return joined
        down, up = self.factors
        inner = torch.mm(x, down) if x.dtype == down.dtype else torch.mm(x.to(down.dtype), down).to(x.dtype)
        if foreign is not None:
            inner.view(len(x), len(self.adapted), -1).masked_fill_(foreign, 0)
        return joined.addmm_(inner, up)

    def take_up(self, tasks: Sequence[Mapping[str, Factors]], dtype: torch.dtype) -> None:
        if not (tasks and self.adapted):
            self.factors = None
            return
        down = torch.cat([own[name][0] for name in self.adapted.values() for own in tasks])
        ups = [down.new_empty(0, width) for width in self.widths]
        for place, name in self.adapted.items():
            ups[place] = torch.cat([own[name][1] for own in tasks])
        self.factors = down.T, torch.block_diag(*ups).to(dtype)


class _Heads:
    """One pass's room for a layer's queries, keys and values. Each view of it is made once, and serves all layers."""

    def __init__(self, hidden: torch.Tensor, widths: list[int], width: int, rotation: Rotation | None) -> None:
        self.joined = hidden.new_empty(len(hidden), sum(widths))
        heads = self.joined.view(1, len(hidden), -1, width).transpose(1, 2)
        counts = [each // width for each in widths]
        self.states = heads.split(counts, dim=1)
        self._turning = heads[:, : counts[0] + counts[1]]
        self._swapped_halves = self._turning.chunk(2, dim=3)[::-1]
        self._rotation = rotation

    def rotate(self) -> None:
        """RoPE, which turns each half of a query or key towards the other."""
        if self._rotation:
            cos, sin = self._rotation
            swapped = torch.cat(self._swapped_halves, dim=3)
            self._turning.mul_(cos).addcmul_(swapped, sin)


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

    def add_to(self, hidden: torch.Tensor, feeds: Sequence[Feed], heads: _Heads, foreign: torch.Tensor | None) -> None:
        self.attention_in(self.attention_norm(hidden), foreign, heads.joined)
        for norm, state in zip(self.head_norms, heads.states, strict=False):
            state.copy_(norm(state))
        if self.rotates:
            heads.rotate()
        attended = attend(feeds, self.number, heads.states, self.window, self.scale)
        attended = attended.transpose(1, 2).reshape(hidden.shape[0], -1)
        hidden.add_(self.attention_out(attended, foreign), alpha=self.residual_scale)

        gate, up = self.mlp_in(self.mlp_norm(hidden), foreign).chunk(2, dim=1)
        hidden.add_(self.mlp_out(self.activation(gate).mul_(up), foreign), alpha=self.residual_scale)


def _rms_norm(norm: LlamaRMSNorm) -> Function:
    weight = norm.weight.detach()
    shape = weight.shape
    epsilon = norm.variance_epsilon
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return lambda x: torch.rms_norm(x, shape, weight, epsilon)
    # On a CPU `rms_norm` is a dozen operations. The same from four: x w sqrt(n) / sqrt(|x|^2 + n epsilon).
    scale = weight * math.sqrt(len(weight))
    least = weight.new_tensor([math.sqrt(len(weight) * epsilon)])
    return lambda x: x.div(torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(least)).mul_(scale)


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

    def _projections_of(self, *linears: nn.Linear) -> _Projections:
        adapted = {place: self._names[each] for place, each in enumerate(linears) if each in self._names}
        widths = [each.out_features for each in linears]
        self._projections.append(_Projections([each.forward for each in linears], widths, adapted))
        return self._projections[-1]

    def logits(self, feeds: Sequence[Feed]) -> torch.Tensor:
        """A row for each wanted token."""
        base = self._base
        ids, positions = ids_and_positions(feeds, base.device)
        foreign = self._select([feed.task for feed in feeds for _ in feed.tokens])
        hidden = base.model.embed_tokens(ids[None])[0].mul_(getattr(base.model, "embedding_multiplier", 1))
        first = self._layers[0]
        heads = _Heads(hidden, first.attention_in.widths, first.width, self._rotation(hidden, positions))
        for layer in self._layers:
            layer.add_to(hidden, feeds, heads, foreign)
        if not any(feed.wanted for feed in feeds):
            return hidden[:0]
        last = base.model.norm(wanted_rows(feeds, hidden)).div_(getattr(base.config, "logits_scaling", 1))
        return base.lm_head.forward(last)

    def _rotation(self, hidden: torch.Tensor, positions: torch.Tensor) -> Rotation | None:
        if self._base.model.rotary_emb is None:
            return None
        cos, sin = self._base.model.rotary_emb(hidden, positions[None])
        first, second = sin.chunk(2, dim=-1)
        return cos, torch.cat([-first, second], dim=-1)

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
        return to_device(chosen[:, None, None] != self._owners, self._base.device)

    def _take_up(self, tasks: list[str]) -> None:
        self._tasks = [""]  # No task has that name, so a failure on the way leaves none at hand.
        factors = [self._bank.factors_of(task) for task in tasks]
        dtype = self._base.dtype
        for each in self._projections:
            each.take_up(factors, dtype)
        ranks = [len(next(iter(own.values()))[0]) for own in factors]
        self._owners = torch.tensor([place for place, rank in enumerate(ranks) for _ in range(rank)])
        self._tasks = tasks
