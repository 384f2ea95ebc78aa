"""The prompt format: how text becomes tokens, in the same way for training, routing and generation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, lru_cache

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..bank.tasks import find_bank
from . import sources
from .arranging import arranged
from .messages import Message, Tool, check_text, checked_messages
from .syntax import Syntax
from .template import Template
from .tokens import EncodedPrompt, token_ids, tokenised
from .turns import fitted_prompt

Messages = Sequence[Mapping[str, object]]
Prompt = str | Messages

DEFAULT_SEPARATOR = " => "
TOKENIZER_PROBE = "The next train leaves at 10:45."
MAX_CHARACTERS = 1_000_000


@dataclass(frozen=True)
class PromptFormat:
    """`start, prompt, separator, completion, end`; or whatever the chat template renders.

    Without a template, prompt, separator and completion are tokenised apart, so a prompt has the same tokens with and
    without its completion, and a conversation's history is a prompt of lines. Text that spells a special token stays
    text. The *bare* format, with neither separator nor template, leaves formatting to the caller: special tokens in a
    string count as such, and a conversation goes through the tokenizer's own template.
    """

    start_token_id: int
    end_token_id: int
    separator: str = ""
    chat_template: str | None = None
    tokenizer_probe: list[int] | None = None

    @property
    def is_bare(self) -> bool:
        return not self.separator and self.chat_template is None

    @classmethod
    def create(
        cls,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        separator: str = "",
        chat: bool = False,
        template_options: Mapping[str, object] | None = None,
    ) -> PromptFormat:
        source = tokenizer if tokenizer is not None else model.config.get_text_config()
        end = source.eos_token_id[0] if isinstance(source.eos_token_id, list) else source.eos_token_id
        if end is None:
            raise ValueError("The tokenizer has no end token, so a reply could never stop. Set tokenizer.eos_token.")
        start = end if source.bos_token_id is None else source.bos_token_id
        if tokenizer is None:
            return cls(start, end)
        probe = token_ids(tokenizer, [TOKENIZER_PROBE])[0]
        if not chat:
            return cls(start, end, separator, None, probe)
        if not tokenizer.chat_template:
            raise ValueError("use_chat_template is set, but the tokenizer has no chat template. Leave it out.")
        text = sources.with_options(tokenizer.get_chat_template(), template_options or {})
        template = Template(tokenizer, text, start, end)
        # The model is to write what a finished turn has there, and not to go on from something that none has.
        text = sources.with_shorter_prompt(text, template.overhang) if template.overhang else text
        text = (sources.WHOLE_REPLIES if Syntax.of(template).answer else "") + text
        closing = template.added.get(template.closing[0])
        return cls(start, end if closing in (None, tokenizer.unk_token_id) else closing, "", text, probe)

    @classmethod
    def saved_in(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase | None) -> PromptFormat | None:
        """The format that a model's bank was trained with, once it is clear that `tokenizer` is the one used."""
        bank = find_bank(model)
        if bank is None or bank.manifest.prompt_format is None:
            return None
        saved = cls(**bank.manifest.prompt_format)
        if tokenizer is not None and saved.tokenizer_probe not in (None, token_ids(tokenizer, [TOKENIZER_PROBE])[0]):
            raise ValueError(f"This bank was trained with another tokenizer. Pass that of {bank.manifest.base.name!r}.")
        return saved

    @classmethod
    def of(cls, model: nn.Module, tokenizer: PreTrainedTokenizerBase) -> PromptFormat:
        """The saved format. Adapters that `ContinualTrainer` did not train have none, and get the bare one."""
        return cls.saved_in(model, tokenizer) or cls.create(model, tokenizer)

    def syntax(
        self, tokenizer: PreTrainedTokenizerBase, day: date | None = None, tools: bool = True, native: bool = False
    ) -> Syntax:
        """How conversations are written and read in this format, tool calls included. `day` stands for today.

        `native` is for the base and for imported LoRAs, which write calls as the base's template does even where the
        bank's tasks have learned them as JSON. Those of a bare format all have, since it saves no template.
        """
        borrowed = self.is_bare and tokenizer.chat_template and tokenizer.get_chat_template()
        source = self.chat_template or borrowed or sources.lines_template(self.separator)
        source = sources.dated(sources.without_tools(source) if native else source, day)
        today = date.today() if "strftime_now" in source else None
        return _syntax(
            tokenizer,
            (len(tokenizer.added_tokens_decoder), today),
            tools,
            native or not borrowed,
            source,
            self.start_token_id,
            self.end_token_id,
        )

    def renders_replies(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        """Whether a completion is what the chat template makes of it, and not its bare text and the end token."""
        if self.chat_template is None:
            return False
        return sources.WHOLE_REPLIES in self.chat_template or not self.syntax(tokenizer).answer

    def with_tools(self, tokenizer: PreTrainedTokenizerBase, in_prompt: bool = False) -> PromptFormat:
        """The format to save once a task has tools: its template then renders calls, and schemas `in_prompt`."""
        if not self.chat_template:
            return self
        syntax = self.syntax(tokenizer)
        source = syntax.template.listing_source if in_prompt else syntax.template.source
        is_native = syntax.calls and syntax.calls.notation
        return replace(self, chat_template=sources.with_native_calls(source) if is_native else source)

    def encode_prompts(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompts: Sequence[Prompt],
        places: Sequence[str],
        limit: int | None = None,
        as_chat: bool = False,
    ) -> list[EncodedPrompt]:
        """Tokenise strings or conversations, and cut each to `limit` tokens if it can be. `places` names them.

        `as_chat` reads them as a task of conversations does. Any other gets turns of plain text as they are, but
        that `developer` is `system`, which is the only name for it that templates know.
        """
        verbatim = [not as_chat and _is_text_only(prompt) for prompt in prompts]
        conversations = list(map(prompt_messages, prompts, places, verbatim))
        plain = [not as_chat and self._is_plain(tokenizer, *pair) for pair in zip(prompts, conversations, strict=True)]
        texts = [messages[0]["content"] for messages, is_plain in zip(conversations, plain, strict=True) if is_plain]
        own_tokens = iter(token_ids(tokenizer, texts, self.is_bare))
        separator = token_ids(tokenizer, [self.separator.removesuffix(" ")], special=True)[0]
        syntax_of = cache(lambda tools: self.syntax(tokenizer, tools=tools))

        encoded = []
        for messages, is_plain, is_verbatim, where in zip(conversations, plain, verbatim, places, strict=True):
            if is_plain:
                own = next(own_tokens)
                own = own[1:] if self.is_bare and own[:1] == [self.start_token_id] else own
                mask = [False, *[True] * len(own), *[False] * len(separator)]
                prompt = EncodedPrompt([self.start_token_id, *own, *separator], mask, messages)
                prompt = prompt if limit is None else prompt.shortened(limit) or prompt
            else:
                syntax = syntax_of(not is_verbatim)
                shown = messages if is_verbatim else arranged(syntax, messages)
                try:
                    prompt = fitted_prompt(syntax.template, shown, limit) or syntax.template.prompt(shown)
                except ValueError as error:
                    raise ValueError(f"{where}: {error}") from None
            if not any(prompt.own):
                raise ValueError(f"{where} has no tokens under this tokenizer. Give it some text.")
            encoded.append(prompt)
        return encoded

    def _is_plain(self, tokenizer: PreTrainedTokenizerBase, prompt: Prompt, messages: Sequence[Message]) -> bool:
        borrows = self.is_bare and not isinstance(prompt, str) and tokenizer.chat_template
        return self.chat_template is None and not borrows and [turn["role"] for turn in messages] == ["user"]

    def encode_completions(self, tokenizer: PreTrainedTokenizerBase, completions: Sequence[str]) -> list[list[int]]:
        if not self.renders_replies(tokenizer):
            texts = [self._space + text for text in completions]
            return [[*ids, self.end_token_id] for ids in token_ids(tokenizer, texts, self.is_bare)]
        template = self.syntax(tokenizer).template
        texts = [template.head + template.completion({"role": "assistant", "content": text}) for text in completions]
        encoded = (tokenised(tokenizer, text, [(len(template.head), len(text))]) for text in texts)
        return [ids[start:] for ids, [(start, _)] in encoded]

    def decode_completion(self, tokenizer: PreTrainedTokenizerBase, ids: list[int]) -> str:
        ids = ids[: ids.index(self.end_token_id)] if self.end_token_id in ids else ids
        if self.renders_replies(tokenizer):
            syntax = self.syntax(tokenizer)
            return syntax.split(syntax.decode(ids))[1]
        text: str = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return text.removeprefix(self._space)

    @property
    def _space(self) -> str:
        """A separator's last space goes with the completion, since tokenizers join a space to the next word."""
        return " " if self.separator.endswith(" ") else ""


@lru_cache(maxsize=16)
def _syntax(
    tokenizer: PreTrainedTokenizerBase, state: object, tools: bool, notations: bool, source: str, start: int, end: int
) -> Syntax:
    """`state` is what else the result depends on: the tokenizer's added tokens, and the date.

    Calls that the template does not write as JSON, or in one of the `notations`, are added to it.
    """
    syntax = Syntax.of(Template(tokenizer, source, start, end))
    if not tools or (syntax.calls and (notations or not syntax.calls.notation)):
        return syntax
    if notations and (uncut := sources.uncut_after_results(source)) != source:
        syntax = Syntax.of(Template(tokenizer, uncut, start, end))
        if syntax.calls and syntax.calls.notation:
            return syntax
    return Syntax.of(Template(tokenizer, sources.with_tools(source), start, end))


def prompt_with_tools(
    syntax: Syntax, messages: Sequence[Message], tools: list[Tool], limit: int | None
) -> EncodedPrompt:
    """A conversation after the tools' schemas. Its oldest turns may go, to keep it in `limit`, but no schema."""
    prompt = fitted_prompt(syntax.template.listing(tools), arranged(syntax, messages), limit)
    if prompt is None:
        raise ValueError(
            f"The tools' schemas leave no room for the request in {limit} tokens. "
            "Pass fewer or shorter tools, or lower max_new_tokens."
        )
    return prompt


def context_length(model: PreTrainedModel) -> int | None:
    """How many tokens the model can read, if it has a limit."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


def check_messages(messages: object, where: str) -> list[Message]:
    """`checked_messages`, with errors that start with `where`."""
    if not isinstance(messages, list | tuple):
        raise ValueError(f"{where} is {messages!r:.80}. Pass text, or a list of messages with 'role' and 'content'.")
    try:
        return checked_messages(messages, is_prompt=True)
    except ValueError as error:
        raise ValueError(f"{where}, {error}") from None


def check_size(characters: int, where: str) -> None:
    if characters > MAX_CHARACTERS:
        raise ValueError(f"{where} has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it.")


def _is_text_only(prompt: object) -> bool:
    turns = prompt if isinstance(prompt, list | tuple) else [None]
    keys = ("role", "content")
    return all(
        isinstance(turn, Mapping) and not turn.get("tool_calls") and all(isinstance(turn.get(key), str) for key in keys)
        for turn in turns
    )


def prompt_messages(prompt: object, where: str, verbatim: bool = False) -> list[Message]:
    """A prompt as a conversation, once it is known to hold text, and not too much."""
    if isinstance(prompt, str) or (verbatim and isinstance(prompt, Sequence)):
        turns = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages: list[Message] = [
            {"role": "system" if turn["role"] == "developer" else turn["role"], "content": turn["content"]}
            for turn in turns
        ]
        try:
            check_text("".join(message["content"] for message in messages))
        except ValueError as error:
            raise ValueError(f"{where} {error}") from None
    else:
        messages = check_messages(prompt, where)
    check_size(max((len(message["content"]) for message in messages), default=0), where)
    if not any(message["content"].strip() for message in messages):
        raise ValueError(f"{where} is empty. Give it some text, or remove it.")
    return messages
