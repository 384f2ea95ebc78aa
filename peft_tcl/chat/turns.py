"""A conversation as training sequences, or as a prompt, within a number of tokens."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from .arranging import Note
from .messages import Message
from .syntax import Syntax
from .template import Template
from .tokens import SPLIT, EncodedPrompt, Span, token_ids, tokenised

CHARACTERS_A_TOKEN = 32  # more than any text has on average, so what lies further back is cut unread
LONG_TEXT = 20_000  # characters
SLACK = 0.75  # of the room, to which a history is cut if more turns follow, so that those can share its pass


@dataclass(frozen=True)
class Pass:
    """One training sequence. `prompt` spans the tokens of the user's turn before the first of the `replies`.

    `decisive` spans the replies' calls, and the tokens at which a reply of text could have been a call. It `is_cut`
    if the conversation has lost text to the limit.
    """

    ids: list[int]
    prompt: Span
    replies: list[Span]
    decisive: list[Span]
    is_cut: bool = False


def fitted_prompt(template: Template, messages: Sequence[Message], limit: int | None) -> EncodedPrompt | None:
    """The prompt of a conversation, cut to `limit` tokens as by `fitted`."""
    if limit is None or _may_fit(template, messages, limit):
        prompt = template.prompt(messages)
        if limit is None or len(prompt.ids) <= limit:
            return prompt
    kept = fitted(template, messages, limit)
    return None if kept is None else replace(template.prompt(kept), messages=messages, is_cut=True)


def fitted(template: Template, messages: Sequence[Message], room: int, share: float = 1.0) -> list[Message] | None:
    """As much of a history as gives a prompt of at most `room` tokens, if any does.

    The oldest exchanges go first, whole, down to a `share` of the room. Then go the last exchange's earlier rounds of
    calls, and then the longest texts are cut. The opening system text and every marker stay.
    """

    def fits(kept: Sequence[Message], tokens: float) -> bool:
        return _may_fit(template, kept, tokens) and len(template.tokens(template.render(kept).text)[0]) <= tokens

    roles = [message["role"] for message in messages]
    first = next((index for index, role in enumerate(roles) if role != "system"), len(roles))
    asks = [index for index, role in enumerate(roles) if role == "user" and roles[index - 1 : index] != ["user"]]
    starts = sorted({first, *asks})
    system = list(messages[:first])
    last = starts[-1]
    at = bisect_left(
        starts, True, hi=len(starts) - 1, key=lambda start: fits([*system, *messages[start:]], share * room)
    )
    kept = [*system, *messages[starts[at] :]]
    rounds = [index for index in range(last, len(roles)) if roles[index] == "assistant"]
    if not fits(kept, room) and rounds:
        options = [[*system, *messages[last : rounds[0]], *messages[start:]] for start in rounds]
        kept = options[bisect_left(options, True, hi=len(options) - 1, key=lambda option: fits(option, room))]
    if fits(kept, room):
        return kept
    sizes = range(1, min(max(len(message["content"]) for message in kept), CHARACTERS_A_TOKEN * room))
    size = bisect_left(sizes, True, key=lambda size: not fits([_cut(message, size) for message in kept], room))
    return [_cut(message, size) for message in kept] if size else None


def _may_fit(template: Template, messages: Sequence[Message], tokens: float) -> bool:
    """False only if they clearly do not. A very long turn is counted once, and not again with every later one."""
    texts = [message["content"] for message in messages]
    if sum(map(len, texts)) > CHARACTERS_A_TOKEN * tokens:
        return False
    earlier = (text for text in texts[:-1] if len(text) > max(tokens, LONG_TEXT))
    return all(_count(template.tokenizer, text) <= tokens for text in earlier)


@lru_cache(maxsize=16)
def _count(tokenizer: PreTrainedTokenizerBase, text: str) -> int:
    return len(token_ids(tokenizer, [text.strip()])[0])


def _cut(message: Message, size: int) -> Message:
    """Instructions and results keep their start, and a turn of the dialogue its end."""
    text = message["content"]
    return {**message, "content": text[:size] if message["role"] in ("system", "tool") else text.rstrip()[-size:]}


def passes(syntax: Syntax, messages: Sequence[Message], limit: int | None, note: Note) -> list[Pass]:
    """Every assistant turn after the very prompt that it would be generated from, in as few sequences as that allows.

    A template that rewrites a turn once it is history, as Qwen 3's drops its reasoning, needs one for each.
    """
    template = syntax.template
    texts: list[str] = []
    spans: list[list[Span]] = []
    decisive: list[list[Span]] = []
    turns = [index for index, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1)]
    history: Sequence[Message] = []
    done = 0
    is_cut = False
    for index in turns:
        if not index:
            note("an assistant turn that opens a conversation has no prompt, and is not learned")
            continue
        history = [*history, *messages[done:index]]
        reply = messages[index]
        done = index
        prompt, completion = template.turn(history, reply)
        text = prompt.text + completion
        if limit and len(text.encode()) >= limit and len(template.tokens(text)[0]) > limit:
            size = len(tokenised(template.tokenizer, completion)[0])
            kept = fitted(template, history, limit - size, 1.0 if index == turns[-1] else SLACK)
            if not kept:
                raise ValueError(too_long(size, limit))
            is_cut = True
            history, (prompt, completion) = kept, template.turn(kept, reply)
        _note_losses(template, reply, completion, note)
        if not (texts and prompt.text.startswith(texts[-1])):
            texts.append("")
            spans.append([prompt.last_turn or (0, 0)])
            decisive.append([])
        texts[-1] = prompt.text + completion
        spans[-1].append((len(prompt.text), len(texts[-1])))
        decisive[-1] += [
            (len(prompt.text) + start, len(prompt.text) + end) for start, end in _decisive(syntax, reply, completion)
        ]
    if not texts:
        raise ValueError("it has no assistant turn after another turn, so there is nothing to learn.")
    seen = prompt.text.replace(SPLIT, "")
    for role in {
        turn["role"]
        for turn in history
        if turn["role"] not in ("assistant", "tool") and turn["content"].strip() not in seen
    }:
        note(f"the chat template leaves out some {role} turns; move their text to the first turn")
    if any(turn.get("name", "") not in "".join(texts) for turn in messages if turn["role"] != "tool"):
        note("the chat template does not show a speaker's 'name'")
    found = []
    for text, own, marked in zip(texts, spans, decisive, strict=True):
        ids, tokens = template.tokens(text, [*own, *marked])
        found.append(Pass(ids, tokens[0], tokens[1 : len(own)], tokens[len(own) :], is_cut))
    return found


def whole_length(template: Template, messages: Sequence[Message]) -> int:
    """The tokens that a conversation takes as far as its last reply, with nothing cut."""
    last = max(index for index, turn in enumerate(messages) if turn["role"] == "assistant" and turn.get("weight", 1))
    prompt, completion = template.turn(messages[:last], messages[last])
    return len(template.tokens(prompt.text + completion)[0])


def _decisive(syntax: Syntax, reply: Message, completion: str) -> list[Span]:
    if "tool_calls" in reply and syntax.calls:
        return [(0, 1), (max(completion.find(syntax.calls.trigger), 0), len(completion))]
    start = max(completion.rfind(reply["content"].strip()), 0)
    return [(0, 1), (start, start + 1)]


def too_long(tokens: int, limit: int | None) -> str:
    return (
        f"a completion of {tokens} tokens leaves no room for a prompt within {limit}. "
        "Completions are never cut: shorten it, or raise max_length if the model's context allows."
    )


def special_token_note(token: str) -> str:
    return (
        f"a reply spells the special token {token!r}, which is learned as plain text; to have it learned as one token, "
        "format prompts and completions yourself, and start the bank with separator='' (--separator '')"
    )


def _note_losses(template: Template, reply: Message, completion: str, note: Note) -> None:
    written = completion.replace(SPLIT, "")
    if reply.get("reasoning_content", "").strip() not in written:
        note("'reasoning_content' is not learned, since the chat template leaves it out")
    if not all(part.strip() in written for part in template.markers.split(reply["content"])):
        note("some of a reply's text, such as words beside a call, is not learned: the chat template leaves it out")
    found = template.special_tokens.search(reply["content"])
    if found:
        note(special_token_note(found[0]))
