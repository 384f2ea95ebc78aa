"""Greedy decoding of many related prompts, for the peers. It writes what `generate` does, in fewer and fuller passes.

A prompt takes over the keys and values that it shares with the one before it. Each pass carries the new tokens of
several prompts in one row, with no padding, and also checks a guess at how each reply goes on (prompt lookup).
"""

from dataclasses import dataclass, field

import torch
from parts.blocked_attention import blocked_attention
from transformers import AttentionInterface

IMPLEMENTATION = "side_by_side"
GUESSED_TOKENS = 4
MATCHED_TOKENS = (3, 2)
REMEMBERED_TOKENS = 2000  # of finished replies, to guess from


@dataclass
class Reply:
    prompt: list[int]
    limit: int
    opener: int | None = None  # If this is set, a reply that begins with another token ends there.
    written: list[int] = field(default_factory=list)
    likelihood: float = 1.0  # of what is written
    layers: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)  # keys and values
    cached: int = 0  # how many of the tokens in `layers` count

    def is_finished(self, ends: set[int]) -> bool:
        is_given_up = self.opener is not None and self.written[:1] not in ([], [self.opener])
        return is_given_up or len(self.written) == self.limit or bool(ends.intersection(self.written[-1:]))


def shared_length(first: list[int], second: list[int]) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def guess(tokens: list[int], earlier: list[int]) -> list[int]:
    """What followed the last of `tokens` when they last occurred, among them or in `earlier`."""
    source = earlier + tokens
    for size in MATCHED_TOKENS:
        tail = tokens[-size:]
        for end in range(len(source) - 1, size - 1, -1):
            if source[end - size : end] == tail:
                return source[end : end + GUESSED_TOKENS]
    return []


def attend(module, query, key, value, attention_mask, *, feeds, scaling=None, **_):
    """Attention for a row that holds each `(reply, tokens, mask)` of `feeds` in turn."""
    sizes = [len(tokens) for _, tokens, _ in feeds]
    parts = [each.split(sizes, dim=2) for each in (query, key, value)]
    outputs = []
    for (reply, _, mask), queries, keys, values in zip(feeds, *parts, strict=True):
        if reply.cached:
            old_keys, old_values = reply.layers[module.layer_idx]
            keys = torch.cat([old_keys[:, :, : reply.cached], keys], dim=2)
            values = torch.cat([old_values[:, :, : reply.cached], values], dim=2)
        reply.layers[module.layer_idx] = (keys, values)
        output, _ = blocked_attention(module, queries, keys, values, mask, scaling=scaling)
        outputs.append(output)
    return torch.cat(outputs, dim=1), None


def advance(model, replies: list[Reply], ends: set[int], earlier: list[int]) -> None:
    """One pass, which gives every reply one more token, and one more again for each that was guessed right."""
    feeds, guesses, ids, positions, wanted = [], [], [], [], []
    for reply in replies:
        known = reply.prompt + reply.written
        guessed = guess(known, earlier)
        tokens = known[reply.cached :] + guessed
        length = reply.cached + len(tokens)
        mask = torch.ones(1, 1, len(tokens), length, dtype=torch.bool).tril(reply.cached)
        feeds.append((reply, tokens, mask))
        guesses.append(guessed)
        ids += tokens
        positions += range(reply.cached, length)
        wanted += range(len(ids) - len(guessed) - 1, len(ids))
    logits = model(
        input_ids=torch.tensor([ids]),
        position_ids=torch.tensor([positions]),
        logits_to_keep=torch.tensor(wanted),
        use_cache=False,
        feeds=feeds,
    ).logits[0]
    parts = logits.split([len(guessed) + 1 for guessed in guesses])
    for reply, guessed, own in zip(replies, guesses, parts, strict=True):
        chances = own.float().softmax(-1).amax(-1).tolist()
        for token, chance, expected in zip(own.argmax(-1).tolist(), chances, [*guessed, None], strict=True):
            reply.written.append(token)
            reply.likelihood *= chance
            if token != expected or reply.is_finished(ends):
                break
        reply.cached = len(reply.prompt) + len(reply.written) - 1


def decode(model, prompts: list[list[int]], limits: list[int], ends: set[int], batch_size: int) -> list[list[int]]:
    """Each prompt's reply, of at most its limit in tokens. A finished one has one of the `ends` as its last."""
    replies = [Reply(prompt, limit) for prompt, limit in zip(prompts, limits, strict=True)]
    write(model, replies, ends, batch_size)
    return [reply.written for reply in replies]


@torch.inference_mode()
def write(model, replies: list[Reply], ends: set[int], batch_size: int) -> None:
    kinds = set(getattr(model.config, "layer_types", None) or ())
    if kinds - {"full_attention"} or getattr(model.config, "sliding_window", None):
        raise ValueError(f"The peers need a base with full attention in every layer, not a {model.config.model_type}.")
    AttentionInterface.register(IMPLEMENTATION, attend)
    usual = model.config._attn_implementation
    model.set_attn_implementation(IMPLEMENTATION)
    waiting = sorted(replies, key=lambda reply: reply.prompt, reverse=True)
    running, earlier = [], []
    previous = Reply([], 0)
    try:
        while waiting or running:
            if waiting and len(running) < batch_size:  # One a pass, so that the one before has been read.
                reply = waiting.pop()
                reply.cached = shared_length(previous.prompt, reply.prompt[:-1])
                reply.layers = dict(previous.layers)
                running.append(reply)
                previous = reply
            advance(model, running, ends, earlier)
            for reply in running:
                if reply.is_finished(ends):
                    earlier = (earlier + reply.written)[-REMEMBERED_TOKENS:]
            running = [reply for reply in running if not reply.is_finished(ends)]
            for reply in replies:
                if reply is not previous and reply.is_finished(ends):
                    reply.layers = {}
    finally:
        model.set_attn_implementation(usual)
