"""Run the new tokens of many sequences in one pass, with no padding and each under its own task.

Every token is a row of the batch, so adapters are chosen as for any batch. Only attention needs to know which rows
belong together, and Transformers lets us supply that function.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..kernels.losses import causal_lm
from ..routing.router import Router
from ..tuners.sharding import is_sharded

IMPLEMENTATION = "peft_tcl_sdpa"
SPARE_TOKENS = 64


@dataclass
class Past:
    """For each layer, one sequence's keys and values `(1, heads, room, width)`. The first `length` tokens count."""

    layers: dict[int, list[torch.Tensor]] = field(default_factory=dict)
    length: int = 0

    def head(self, length: int) -> Past:
        """A copy of the first tokens."""
        return Past(
            {n: [_resized(each, length, length + SPARE_TOKENS) for each in pair] for n, pair in self.layers.items()},
            length,
        )

    @property
    def bytes(self) -> int:
        return sum(each.nbytes for pair in self.layers.values() for each in pair)

    def extended(self, layer: int, new: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The keys and values so far, and then the `new` ones. `length` moves once all layers have them."""
        end = self.length + new[0].shape[2]
        pair = self.layers.get(layer)
        if pair is None or pair[0].shape[2] < end:
            pair = self.layers[layer] = [
                _resized(each, self.length, end + end // 4 + SPARE_TOKENS) for each in pair or new
            ]
        for held, each in zip(pair, new, strict=True):
            held[:, :, self.length : end] = each
        return [held[:, :, :end] for held in pair]


def _resized(tensor: torch.Tensor, length: int, room: int) -> torch.Tensor:
    resized = tensor.new_empty(*tensor.shape[:2], room, tensor.shape[3])
    resized[:, :, :length] = tensor[:, :, :length]
    return resized


@dataclass
class Feed:
    """Tokens that follow a `past`. Logits are `wanted` for so many of the last."""

    past: Past
    tokens: list[int]
    task: str | None
    wanted: int
    _masks: dict[int | None, torch.Tensor | None] = field(default_factory=dict)

    def mask(self, window: int | None, like: torch.Tensor) -> torch.Tensor | None:
        if window not in self._masks:
            seen = torch.arange(self.past.length + len(self.tokens), device=like.device)
            behind = seen[self.past.length :, None] - seen
            hidden = (behind < 0) | (behind >= (window or len(seen)))
            is_open = len(self.tokens) == 1 and len(seen) <= (window or len(seen))
            self._masks[window] = None if is_open else like.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        return self._masks[window]


_feeds: ContextVar[Sequence[Feed] | None] = ContextVar("peft_tcl_feeds", default=None)
_preparing = threading.Lock()


def _attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    **options: object,
) -> tuple[torch.Tensor, None]:
    feeds = _feeds.get()
    if feeds is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    sizes = [len(feed.tokens) for feed in feeds]
    outputs = []
    window = options["sliding_window"] if "sliding_window" in options else _window(module)
    scale = options.get("scaling")
    layer = module.layer_idx
    assert isinstance(window, int | None) and isinstance(scale, float | None) and isinstance(layer, int)
    # From (tokens, heads, 1, width) to (1, heads, tokens, width), and at the end to (tokens, 1, heads, width).
    parts = (each.transpose(0, 2).split(sizes, dim=2) for each in (query, key, value))
    for feed, own, *new in zip(feeds, *parts, strict=True):
        keys, values = feed.past.extended(layer, new)
        mask = feed.mask(window, own)
        outputs.append(F.scaled_dot_product_attention(own, keys, values, mask, scale=scale, enable_gqa=True))
    return torch.cat(outputs, dim=2).permute(2, 0, 1, 3).contiguous(), None


def _window(attention: nn.Module) -> int | None:
    """Of a model that has its window in the mask alone."""
    kinds = getattr(attention.config, "layer_types", None)
    slides = not kinds or kinds[attention.layer_idx] == "sliding_attention"
    return (getattr(attention.config, "sliding_window", None) or None) if slides else None


def longest_packed(model: PreTrainedModel) -> int | None:
    """Past this length LongRoPE turns all positions of a pass another way, those of other sequences too."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _wanted_rows(head: nn.Module, args: tuple[torch.Tensor]) -> tuple[torch.Tensor] | None:
    feeds = _feeds.get()
    if feeds is None:
        return None
    ends = accumulate(len(feed.tokens) for feed in feeds)
    return (args[0][[row for feed, end in zip(feeds, ends, strict=True) for row in range(end - feed.wanted, end)]],)


def prepare(base: PreTrainedModel) -> PreTrainedModel:
    """Outside `forward`, the model goes on computing what it did."""
    _prepare(base)
    return base


@contextmanager
def packed(router: Router) -> Iterator[bool]:
    """Prepare a model that is not ours for a while, and say whether `forward` can run it. One thread at a time does."""
    base = causal_lm(router.model, "generation")
    with _preparing, ExitStack() as undo:
        try:
            undo.callback(_prepare(base).remove)
            undo.callback(base.set_attn_implementation, "sdpa")
            check_packing(router)
            works = longest_packed(base) is None and not router.tasks.takes_prompt_mask
        except ValueError:
            works = False
        yield works


def _prepare(base: PreTrainedModel) -> RemovableHandle:
    kinds = set(getattr(base.config.get_text_config(), "layer_types", None) or ())
    is_plain = kinds <= {"full_attention", "sliding_attention"}
    # FSDP cannot gather weights under `inference_mode`.
    if (
        is_sharded(base)
        or base.config._attn_implementation != "sdpa"
        or not (is_plain and base.is_backend_compatible())
    ):
        raise _unsupported(base)
    AttentionInterface.register(IMPLEMENTATION, _attention)
    AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
    base.set_attn_implementation(IMPLEMENTATION)
    return base.get_output_embeddings().register_forward_pre_hook(_wanted_rows)


@torch.inference_mode()
def forward(router: Router, feeds: Sequence[Feed]) -> list[torch.Tensor]:
    """Each feed's wanted logits, in fp32 on the CPU. Its past then has its tokens."""
    model = router.model
    tasks = [feed.task for feed in feeds for _ in feed.tokens]
    rows = [(token, place) for feed in feeds for place, token in enumerate(feed.tokens, feed.past.length)]
    ids, positions = torch.tensor(rows, device=model.device).T[..., None].contiguous()
    mark = _feeds.set(feeds)
    try:
        with router.tasks.run_as(tasks):
            logits = model(input_ids=ids, position_ids=positions, use_cache=False).logits
    finally:
        _feeds.reset(mark)
    for feed in feeds:
        feed.past.length += len(feed.tokens)
    return list(logits[:, 0].float().cpu().split([feed.wanted for feed in feeds]))


@torch.inference_mode()
def check_packing(router: Router) -> None:
    """Refuse a model that mixes tokens anywhere but in attention, as those with recurrent layers do."""
    tokens = router.encode(["When does the next train leave?"])[0].ids
    task = router.tasks.names[-1]
    past = Past()
    with router.tasks.run_as([task]):
        expected = router.model(input_ids=torch.tensor([tokens], device=router.model.device)).logits[0, -1]
    try:
        forward(router, [Feed(past, tokens[:-1], task, 0)])
        [[found]] = forward(router, [Feed(past, tokens[-1:], task, 1)])
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError) as error:
        raise _unsupported(router.model) from error
    tolerance = max(1e-3, 16 * torch.finfo(expected.dtype).eps)
    if not (found - expected.float().cpu()).norm() <= tolerance * expected.float().norm().cpu():
        raise _unsupported(router.model)


def _unsupported(model: PreTrainedModel) -> ValueError:
    return ValueError(
        f"Only models whose layers all use PyTorch's attention can be packed, and a {model.config.model_type} is none."
    )
