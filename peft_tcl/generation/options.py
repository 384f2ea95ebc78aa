"""The options of a `generate` call: greedy by default, and ended by the format's own tokens."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import GenerationConfig, PreTrainedModel

from ..chat.prompts import PromptFormat, context_length

CHAT_NEW_TOKENS = 256  # by default, where a reply may hold calls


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
