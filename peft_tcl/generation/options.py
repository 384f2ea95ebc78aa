"""The options and inputs of a `generate` call in which no reply depends on the other rows."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from .._compat import is_recurrent
from ..chat.prompts import EncodedPrompt, PromptFormat, context_length

CHAT_NEW_TOKENS = 256  # by default, where a reply may hold calls
RELATIVE_POSITIONS = ("bloom", "mpt")


def default_new_tokens(model: PreTrainedModel, wanted: int = 64) -> int:
    """A reply limit that leaves at least half of a short context to the prompt."""
    return min(wanted, (context_length(model) or 2 * wanted) // 2)


def generation_options(
    model: PreTrainedModel,
    prompt_format: PromptFormat,
    given: Mapping[str, object],
    wanted: Mapping[str, object] | None = None,
    call_ends: Sequence[int] = (),
) -> dict[str, Any]:
    """Keyword arguments for `generate`: the caller's, over greedy decoding that stops at the format's end token.

    `wanted` are other defaults, and `call_ends` the tokens that end a turn of calls.
    """
    options = {key: value for key, value in given.items() if value is not None}
    config: GenerationConfig | None = options.pop("generation_config", None)
    own_end = model.generation_config.eos_token_id  # a list where a chat model has several
    ends = [prompt_format.end_token_id, *(own_end if isinstance(own_end, list) else [])]
    ends += call_ends
    # A model's own penalties are meant for sampling, and would keep it from copying values.
    samples = options.get("do_sample", getattr(config, "do_sample", False))
    greedy = {} if samples else {"repetition_penalty": 1.0, "no_repeat_ngram_size": 0, "num_beams": 1}
    defaults = {
        "max_new_tokens": default_new_tokens(model),
        "do_sample": False,
        "use_cache": True,
        "eos_token_id": ends,
        "pad_token_id": prompt_format.end_token_id,
        **greedy,
        **(wanted or {}),
    }
    if "max_length" in options or (config is not None and config.max_length and config.max_new_tokens is None):
        raise ValueError("max_length counts padding, so a reply would depend on other rows. Pass max_new_tokens.")
    options = {key: value for key, value in defaults.items() if getattr(config, key, None) is None} | options
    config = copy.deepcopy(model.generation_config if config is None else config)
    new_tokens = options.pop("max_new_tokens", config.max_new_tokens)
    if not isinstance(new_tokens, int) or new_tokens < 0:
        raise ValueError(f"max_new_tokens must be 0 or more; got {new_tokens!r}.")
    unused = config.update(**options)
    accepted = {
        "tokenizer",
        *inspect.signature(model.generate).parameters,
        *inspect.signature(model.forward).parameters,
    }
    unknown = sorted(set(unused) - accepted)
    if unknown:
        raise ValueError(f"Neither the router nor generate takes {unknown}. Check the spelling.")
    config.max_length, config.max_new_tokens = None, new_tokens  # after `update`, which refuses 0
    return {**unused, "generation_config": config}


def safe_batches(model: PreTrainedModel, batches: Iterable[list[int]], lengths: Sequence[int]) -> list[list[int]]:
    """The batches, split into rows of equal length if padding on the left could change what this model writes.

    A recurrent layer may read the padding, and a model that takes no positions counts it.
    """
    if model.config.model_type == "rwkv":  # In Transformers, its steps with a cache mix the rows of any batch.
        return [[row] for batch in batches for row in batch]
    has_positions = "position_ids" in inspect.signature(model.forward).parameters
    if not is_recurrent(model) and (has_positions or model.config.model_type in RELATIVE_POSITIONS):
        return list(batches)
    by_length = (groupby(sorted(batch, key=lengths.__getitem__), lengths.__getitem__) for batch in batches)
    return [list(rows) for groups in by_length for _, rows in groups]


def left_padded(prompts: Sequence[EncodedPrompt], device: torch.device) -> dict[str, torch.Tensor]:
    """Each row is padded with its own first token, so that a repetition penalty sees nothing new."""
    rows = [prompt.ids for prompt in prompts]
    width = max(map(len, rows), default=0)
    ids = [row[:1] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return {"input_ids": torch.tensor(ids, device=device), "attention_mask": torch.tensor(mask, device=device)}
