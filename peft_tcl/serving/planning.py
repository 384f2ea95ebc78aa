"""From a request to the plan of its reply: the task, the prompt's tokens, and what the reply is held to."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from ..chat.arranging import arranged
from ..chat.grammar import begun_call, vocabulary
from ..chat.messages import Message, Tool, check_text, checked_tools, role_of
from ..chat.prompts import Prompt, context_length, prompt_messages
from ..chat.tokens import EncodedPrompt, token_ids
from ..chat.tools import Toolset
from ..chat.turns import CHARACTERS_A_TOKEN
from ..routing.packing import longest_packed
from ..routing.router import RoutedOutput
from .editions import Edition
from .errors import Refusal
from .protocol import AUTO, BASE, ChatRequest, CompletionRequest, Generation, NamedChoice, ResponseFormat
from .settings import ServeSettings
from .writing import Plan, Sampling

TASK_PREFIX = "task:"  # reaches a task even if it is named `auto` or `base`


@dataclass(frozen=True)
class Choice:
    """The task of a request, the `chance` that it is right, and the `seconds` that routing took."""

    task: str | None
    chance: float = 1.0
    seconds: float | None = None


def model_id(task: str | None) -> str:
    if task is None:
        return BASE
    return TASK_PREFIX + task if task in (AUTO, BASE) or task.startswith(TASK_PREFIX) else task


class Planner:
    """For one request. A `ValueError` that it raises is the request's fault."""

    def __init__(self, edition: Edition, settings: ServeSettings) -> None:
        self.edition, self.router, self.settings = edition, edition.router, settings
        self.context = context_length(self.router.model) or settings.max_prompt_tokens + settings.max_tokens
        if edition.has_weights:
            self.context = min(self.context, longest_packed(self.router.model) or self.context)
        self.prompt_limit = min(settings.max_prompt_tokens, self.context - 1)

    def route(self, prompt: Prompt) -> RoutedOutput:
        return self.edition.route(self._encoded(prompt))

    def completion(self, request: CompletionRequest, text: str) -> tuple[Plan, Choice]:
        """A task gets the text as its request, and the base model goes on from it."""
        prompt = self._encoded(text)
        choice = self._choose(request.model, prompt)
        if request.model == BASE:
            tokenizer, start = self.router.tokenizer, self.router.format.start_token_id
            starts = [start] if tokenizer.num_special_tokens_to_add() else []
            ids = [*starts, *token_ids(tokenizer, [text], special=True)[0]]
            return replace(self._plan(request, None, EncodedPrompt(ids, [True] * len(ids))), is_raw=True), choice
        plan = self._plan(request, choice.task, self.router.for_task(prompt, choice.task, 0))
        toolset = self.router.toolsets.get(choice.task or "")
        return replace(plan, toolset=toolset and replace(toolset, called={})), choice

    def chat(self, request: ChatRequest) -> tuple[Plan, Choice]:
        offered = None if request.tools is None else checked_tools(request.tools)
        names = [tool["function"]["name"] for tool in offered or ()]
        if isinstance(request.tool_choice, NamedChoice):
            if (name := request.tool_choice.function.name) not in names and offered is not None:
                raise Refusal(
                    400, f"tool_choice names {name!r:.80}, which is not among the tools.", None, "tool_choice"
                )
            names, offered = [name], offered and [offered[names.index(name)]]
        must_call = request.tool_choice not in ("auto", "none")
        prompt = self._encoded(request.messages)
        choice = self._choose(request.model, prompt, self._callers(names, offered) if must_call else [])
        prompt, learned = self.router.for_task(prompt, choice.task, 0), self.router.toolsets.get(choice.task or "")
        if request.tool_choice == "none" or offered == []:
            toolset = learned and replace(learned, called={})
        elif offered is None:
            toolset = learned and learned.only(names or list(learned.called))
        else:
            toolset = learned.offered(offered) if learned else None
            reads_schemas = choice.task is None or choice.task in self.router.imported
            if not (toolset and toolset.called) and (must_call or reads_schemas):
                toolset, prompt = Toolset.given(offered), self._with_schemas(prompt.messages, offered)
        if must_call and not (toolset and toolset.called):
            raise Refusal(
                400, "tool_choice asks for a call, and there is no such tool. Pass tools.", None, "tool_choice"
            )

        plan = self._plan(request, choice.task, prompt, request.max_completion_tokens)
        if toolset is not None:
            # A task that wants a withheld tool next would repeat an allowed one in its stead, over and over.
            is_single = isinstance(request.tool_choice, NamedChoice) or (
                learned and {*learned.called} - {*toolset.called}
            )
            parallel = toolset.parallel and request.parallel_tool_calls and not is_single
            plan = self._with_calls(plan, replace(toolset, parallel=parallel), must_call)
        if learned and learned.called and not (toolset and toolset.called):
            plan = replace(plan, banned=self.edition.call_starts)
        if request.response_format.type != "text" and not must_call:
            plan = self._with_form(plan, request.response_format, may_call=bool(offered))
        return plan, choice

    def _encoded(self, prompt: Prompt) -> EncodedPrompt:
        """Never cut: a client is told of a prompt that is too long."""
        if not isinstance(prompt, str) and not all(role_of(each.get("role")) for each in prompt):
            raise Refusal(400, "Each message needs the role system, user, assistant or tool.", None, "messages")
        messages = prompt_messages(prompt, "The prompt")
        self._check_length(max(sum(len(each["content"]) for each in messages) // CHARACTERS_A_TOKEN, len(messages)))
        encoded = self.router.encode([prompt], quietly=True)[0]
        self._check_length(self.context if encoded.is_cut else len(encoded.ids))
        return encoded

    def _check_length(self, tokens: int) -> None:
        if tokens > self.prompt_limit:
            message = f"The prompt is longer than {self.prompt_limit} tokens, which is this server's limit. Shorten it."
            raise Refusal(400, message, "context_length_exceeded", "messages")

    def _callers(self, names: Sequence[str], offered: list[Tool] | None) -> list[str]:
        """The tasks that have one of these tools, or any if none is named; and those that can read their schemas."""
        able = [task for task, each in self.router.toolsets.items() if each.only(names or list(each.called)).called]
        return [*able, *sorted(self.router.imported)] if able and offered else able

    def _choose(self, model: str, prompt: EncodedPrompt, able: Sequence[str] = ()) -> Choice:
        """Routing keeps to the tasks that are `able`, if any is."""
        if model != AUTO:
            task = None if model == BASE else model.removeprefix(TASK_PREFIX)
            if task is not None and task not in self.router.tasks.names:
                raise Refusal(404, f"There is no model {model!r:.80}. See /v1/models.", "model_not_found", "model")
            return Choice(task)
        start, routed = time.perf_counter(), self.edition.route(prompt)
        if able and routed.task not in able:
            return Choice(min(able, key=routed.scores.__getitem__), 1 / len(able), time.perf_counter() - start)
        return Choice(routed.task, routed.confidence, time.perf_counter() - start)

    def _plan(self, request: Generation, task: str | None, prompt: EncodedPrompt, wanted: int | None = None) -> Plan:
        self._check_length(len(prompt.ids))
        room, wanted = self.context - len(prompt.ids), wanted or request.max_tokens
        if wanted and wanted > self.settings.max_tokens:
            raise Refusal(400, f"max_tokens is at most {self.settings.max_tokens} here.", None, "max_tokens")
        if wanted and wanted > room:
            message = f"The prompt leaves room for {room} of the model's {self.context} tokens. Lower max_tokens."
            raise Refusal(400, message, "context_length_exceeded", "max_tokens")
        bias = {int(token): value for token, value in request.logit_bias.items()}
        if max(prompt.ids) >= (size := self.router.model.config.get_text_config().vocab_size):
            raise Refusal(400, "The prompt has a token that the model lacks.", None, "prompt")
        if max(bias, default=0) >= size:
            raise Refusal(400, "logit_bias names a token that the model lacks.", None, "logit_bias")
        for name in ("frequency_penalty", "presence_penalty", "logit_bias"):
            if getattr(request, name) and not self.edition.has_weights:
                raise Refusal(400, f"Only the local engine honours {name}.", "unsupported_parameter", name)
        penalties = request.frequency_penalty, request.presence_penalty
        sampling = Sampling(request.temperature, request.top_p, request.seed, *penalties, bias)
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        return Plan(self.edition, task, prompt, wanted or min(room, self.settings.max_tokens), sampling, stop)

    def _with_schemas(self, messages: Sequence[Message], tools: list[Tool]) -> EncodedPrompt:
        """For a model that has not learned these tools."""
        syntax = self.router.syntax
        shown, text = arranged(syntax, messages), json.dumps(tools, ensure_ascii=False)
        self._check_length(len(text) // CHARACTERS_A_TOKEN)
        template = syntax.template.listing(tools)
        if template.render(shown).text == syntax.template.render(shown).text:  # it has no place for them
            first: Message = shown[0] if shown[0]["role"] in ("system", "user") else {"role": "system", "content": ""}
            listed: Message = {**first, "content": f"You can call these tools: {text}\n\n{first['content']}".rstrip()}
            shown = [listed, *shown[first is shown[0] :]]
        return replace(template.prompt(shown), messages=messages)

    def _with_calls(self, plan: Plan, toolset: Toolset, must_call: bool) -> Plan:
        syntax = self.router.syntax
        plan = replace(
            plan, toolset=toolset, holds_calls=bool(toolset.called) and (must_call or self.settings.constrained)
        )
        if plan.holds_calls and syntax.calls is None:
            raise Refusal(400, "This model's chat template cannot express tool calls.", None, "tools")
        learned = self.router.toolsets.get(plan.task or "", Toolset()).schemas
        if plan.holds_calls and any(toolset.schemas[name] != learned.get(name) for name in toolset.called):
            begun_call(
                syntax, plan.prompt.messages, toolset, syntax.call_opening()
            )  # which refuses what it cannot hold
        return replace(plan, opening=syntax.call_opening(), must_call=True) if must_call else plan

    def _with_form(self, plan: Plan, wanted: ResponseFormat, may_call: bool) -> Plan:
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise Refusal(400, "The type json_schema goes with a json_schema.", None, "response_format")
        syntax, schema = self.router.syntax, wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        check_text(text := json.dumps(schema, ensure_ascii=False))
        style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=style)  # type: ignore[arg-type]
        form = LLMatcher(vocabulary(self.router.tokenizer), grammar, log_level=0)
        if form.is_error():
            raise Refusal(400, f"The schema cannot be followed: {form.get_error():.300}", None, "response_format")
        opening = token_ids(self.router.tokenizer, [syntax.answer], special=True)[0] if syntax.answer.strip() else []
        if not (may_call and plan.toolset and plan.toolset.called):
            toolset = plan.toolset and replace(plan.toolset, called={})
            return replace(plan, toolset=toolset, holds_calls=False, opening=opening, form=form)
        if not (syntax.calls and syntax.calls.is_marker) or opening[:1] == syntax.call_opening()[:1]:
            message = "Under this model's template a call begins as JSON text does. Pass tools or a response_format."
            raise Refusal(400, message, "unsupported_parameter", "response_format")
        return replace(plan, holds_calls=True, opening=opening, form=form, other_opening=syntax.call_opening())
