"""Run the new tokens of many sequences in one pass, with no padding and each under its own task.

Every token is a row of the batch, so adapters are chosen as for any batch. Only attention needs to know which rows
belong together, and Transformers lets us supply that function.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from ..bank.quantizing import is_int8
from ..kernels.losses import causal_lm
from ..routing.router import Router
from ..tuners.sharding import is_sharded
from .dense import DenseDecoder
from .feeds import Feed, Past, attend, ids_and_positions, wanted_rows, window_of

IMPLEMENTATION = "peft_tcl_sdpa"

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
    window = options["sliding_window"] if "sliding_window" in options else window_of(module)
    scale = options.get("scaling")
    layer = module.layer_idx
    assert isinstance(window, int | None) and isinstance(scale, float | None) and isinstance(layer, int)
    # From (tokens, heads, 1, width) to (1, heads, tokens, width), and at the end to (tokens, 1, heads, width).
    states = [each.transpose(0, 2) for each in (query, key, value)]
    return attend(feeds, layer, states, window, scale).permute(2, 0, 1, 3).contiguous(), None


def longest_packed(model: PreTrainedModel) -> int | None:
    """Past this length LongRoPE turns all positions of a pass another way, those of other sequences too."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def _wanted_rows(head: nn.Module, args: tuple[torch.Tensor]) -> tuple[torch.Tensor] | None:
    feeds = _feeds.get()
    return None if feeds is None else (wanted_rows(feeds, args[0]),)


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
def forward(router: Router, feeds: Sequence[Feed], decoder: DenseDecoder | None = None) -> list[torch.Tensor]:
    """Each feed's wanted logits, in fp32 on the model's device, which is not waited for. Its past gains its tokens."""
    logits = decoder.logits(feeds) if decoder else _logits(router, feeds)
    for feed in feeds:
        feed.past.length += len(feed.tokens)
    return list(logits.float().split([feed.wanted for feed in feeds]))


def _logits(router: Router, feeds: Sequence[Feed]) -> torch.Tensor:
    ids, positions = ids_and_positions(feeds, router.model.device)[..., None]
    # Our attention reads no mask. Without a finished one, Transformers would wait for the device to make its own.
    mask = ids.new_ones(len(ids), 1, 1, 1, dtype=torch.bool)
    mark = _feeds.set(feeds)
    try:
        with router.tasks.run_as([feed.task for feed in feeds for _ in feed.tokens]):
            output = router.model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False)
            return output.logits[:, 0]
    finally:
        _feeds.reset(mark)


def check_packing(router: Router) -> None:
    """Refuse a model that mixes tokens anywhere but in attention, as those with recurrent layers do."""
    if not _gives_the_models_logits(router, None):
        raise _unsupported(router.model)


def dense_decoder(router: Router) -> DenseDecoder | None:
    """One for `forward`, if the model has one that computes what the model does."""
    decoder = DenseDecoder.of(router)
    return decoder if decoder and _gives_the_models_logits(router, decoder) else None


@torch.inference_mode()
def _gives_the_models_logits(router: Router, decoder: DenseDecoder | None) -> bool:
    tokens = router.encode(["When does the next train leave?"])[0].ids
    task = router.tasks.names[-1]
    past = Past()
    with router.tasks.run_as([task]):
        expected = router.model(input_ids=torch.tensor([tokens], device=router.model.device)).logits[0, -1]
    try:
        forward(router, [Feed(past, tokens[:-1], task, 0)], decoder)
        [[found]] = forward(router, [Feed(past, tokens[-1:], task, 1)], decoder)
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError, AssertionError):
        return False
    precision = torch.bfloat16 if is_int8(router.model) else expected.dtype  # Both keep about 7 bits of an input.
    tolerance = max(1e-3, 16 * torch.finfo(precision).eps)
    return bool((found - expected.float()).norm() <= tolerance * expected.float().norm())


def _unsupported(model: PreTrainedModel) -> ValueError:
    return ValueError(
        f"Only models whose layers all use PyTorch's attention can be packed, and a {model.config.model_type} is none."
    )
