"""From a request to the plan of its reply: the task, the prompt's tokens, and what the reply is held to."""

from __future__ import annotations

import json
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from llguidance import LLMatcher

from ..chat.final_answers import final_answer_tools
from ..chat.grammar import call_matcher, vocabulary
from ..chat.messages import MALFORMED, check_text, checked_tools, json_text, role_of
from ..chat.nesting import containers, items_of
from ..chat.offers import Offer
from ..chat.prompts import Prompt, context_length, prompt_messages
from ..chat.replies import Response
from ..chat.schemas import Schema, schema_fault
from ..chat.tokens import EncodedPrompt, token_ids
from ..chat.tools import Toolset
from ..chat.turns import CHARACTERS_A_TOKEN
from ..evaluation.matching import match
from ..generation.dispatch import Dispatcher, Job
from ..routing.router import RoutedOutput
from .errors import Refusal
from .protocol import AUTO, BASE, MAX_MESSAGES, ChatRequest, CompletionRequest, Generation, NamedChoice, ResponseFormat
from .reload import ServedBank
from .sender import Sender
from .sequence import Plan, Sampling
from .settings import ServeSettings

TASK_PREFIX = "task:"  # reaches a task even if it is named `auto` or `base`
COUNTED_CHARACTERS = 20_000  # at a time


def _demanded(request: ChatRequest) -> str | None:
    """The tool that `tool_choice` names."""
    return request.tool_choice.function.name if isinstance(request.tool_choice, NamedChoice) else None


def _words_in(value: object) -> list[str]:
    """The keys, values and brackets of a schema or of a call's arguments, which every template shows in some form."""
    found = list(containers(value))
    keys = [key for each in found if isinstance(each, dict) for key in each]
    items = [item for each in found for item in items_of(each)]
    return [*keys, *("[]" if isinstance(item, dict | list) else str(item) for item in items)]


def _are_learned(toolset: Toolset, learned: Mapping[str, Schema]) -> bool:
    """As text, since another order of the properties is another grammar."""
    schemas = toolset.schemas
    return all(json.dumps(schemas[name]) == json.dumps(learned.get(name)) for name in toolset.called)


def model_id(task: str | None) -> str:
    if task is None:
        return BASE
    return TASK_PREFIX + task if task in (AUTO, BASE) or task.startswith(TASK_PREFIX) else task


@dataclass(frozen=True)
class Claim:
    """The task that a request belongs to, with the chance of that. `plan` works out its reply, if that is wanted."""

    task: str
    chance: float
    plan: Callable[[], Plan] | None = None


class Planner:
    """For one request. A `ValueError` that it raises is the request's fault."""

    def __init__(self, served: ServedBank, settings: ServeSettings, sender: Sender) -> None:
        self.sender = sender
        self.served = served
        self.router = served.router
        self.generator = served.generator
        self.settings = settings
        self.context = context_length(self.router.model) or settings.max_prompt_tokens + settings.max_tokens
        self.prompt_limit = min(settings.max_prompt_tokens, self.context - 1)
        if self.router.stateful:  # A conversation can outlast the context, since its state stands for the oldest turns.
            self.prompt_limit = settings.max_prompt_tokens

    def route(self, prompt: Prompt) -> RoutedOutput:
        return self.served.route(self._encoded(prompt))

    def completion(self, request: CompletionRequest, text: str) -> Plan:
        """A task gets the text as its request, and the base model goes on from it."""
        prompt = self._encoded(text)
        dispatcher = Dispatcher(self.generator)
        start = time.perf_counter()
        routed = self.served.route(prompt) if request.model == AUTO else None
        job = dispatcher.job_under(routed.task if routed else self._named(request.model), prompt, routed)
        seconds = time.perf_counter() - start if routed else None
        if request.model == BASE:
            tokenizer = self.router.tokenizer
            start_token = self.router.format.start_token_id
            starts = [start_token] if tokenizer.num_special_tokens_to_add() else []
            ids = [*starts, *token_ids(tokenizer, [text], special=True)[0]]
            return replace(self._plan(request, job, EncodedPrompt(ids, [True] * len(ids))), is_raw=True)
        if job.tracks_state:
            job = job.in_words()
        plan = self._plan(request, job, self._for_task(job, job.offer))
        return replace(plan, offer=job.offer and job.offer.without_calls(), routing_seconds=seconds)

    def chat(self, request: ChatRequest) -> Plan:
        prompt = self._encoded(request.messages)
        dispatcher = self._dispatcher(request)
        if request.model != AUTO:
            job = dispatcher.job_under(self._named(request.model), prompt)
            return self._chat_plan(request, dispatcher, job)
        start = time.perf_counter()
        job = self._routed_job(request, dispatcher, prompt)
        seconds = time.perf_counter() - start
        return replace(self._chat_plan(request, dispatcher, job), routing_seconds=seconds)

    def claim(self, request: ChatRequest, may_answer: bool) -> Claim | None:
        """None unless the request matches a task that has some of its tools.

        The match is judged with no pass of the model. If no task `may_answer`, so is the task.
        """
        prompt = self._encoded(request.messages)
        calls = [call["function"] for message in prompt.messages for call in message.get("tool_calls", ())]
        if any(MALFORMED in call["arguments"] for call in calls):
            raise Refusal(400, "No calibration covers a conversation with a malformed call.", None, "messages")
        dispatcher = self._dispatcher(request)
        if not any(map(dispatcher.tools_of, self.router.toolsets)) and not self.router.stateful:
            return None
        matched = match(self.router, dispatcher.for_routing(prompt), self.served.match_limit)
        if matched is None:
            return None
        if not may_answer:
            return Claim(str(matched.task), matched.confidence) if dispatcher.tools_of(matched.task) else None
        quick = dispatcher.job(prompt, matched)
        if quick is None or quick.task is None:  # It is for a tool that no task knows.
            return None
        job = self._routed_job(request, dispatcher, prompt)
        if job.task is None or not (job.offer and job.offer.toolset.called):
            return None
        return Claim(job.task, job.chance, partial(self._chat_plan, request, dispatcher, job))

    def after(self, request: ChatRequest, draft: Plan, response: Response) -> Plan:
        """What follows a draft that has ended in words."""
        dispatcher = self._dispatcher(request)
        job = draft.job
        if not job.is_last:
            job = dispatcher.after(job, response)
            return self._chat_plan(request, dispatcher, job)
        # A call is demanded, and the task would have spoken.
        catalog = dispatcher.catalog
        assert catalog is not None
        known = [tool for tool in catalog.tools if tool not in catalog.unknown]
        finals = final_answer_tools(catalog.unknown, known)
        if finals:
            offer = Offer.unlearned(finals)
        else:
            own = [tool["function"]["name"] for tool in catalog.of_task(job.task)]
            offer = (job.offer or Offer.unlearned(catalog.tools)).only(own)
            if job.prompt.messages[-1]["role"] == "tool":  # Its work is done, so this would only repeat a call.
                job = replace(job, chance=0.0)
        offer = offer.with_toolset(replace(offer.toolset, parallel=False))
        if not offer.toolset.called:
            raise Refusal(
                400, "tool_choice asks for a call, and the task has none of these tools.", None, "tool_choice"
            )
        plan = self._plan(request, job, self._for_task(job, offer), request.max_completion_tokens)
        return self._with_calls(plan, offer, must_call=True)

    def _dispatcher(self, request: ChatRequest) -> Dispatcher:
        tools = None if request.tools is None else checked_tools(request.tools)
        name = _demanded(request)
        if name and tools is not None and name not in [tool["function"]["name"] for tool in tools]:
            raise Refusal(400, f"tool_choice names {name!r:.80}, which is not among the tools.", None, "tool_choice")
        return Dispatcher(self.generator, tools)

    def _routed_job(self, request: ChatRequest, dispatcher: Dispatcher, prompt: EncodedPrompt) -> Job:
        routed = self.served.route(dispatcher.for_routing(prompt))
        able = self._callers(request, dispatcher)
        if _demanded(request) and not able:  # No task knows the tool, so the route says nothing of the call.
            found = dispatcher.job(prompt, routed)
            task = routed.task if found and found.task else None
            return replace(dispatcher.job_under(task, prompt, routed), chance=1.0)
        job = None if _demanded(request) else dispatcher.job(prompt, routed)
        if job is not None and job.parts and (request.tool_choice == "none" or request.response_format.type != "text"):
            job = dispatcher.job_under(routed.task, prompt, routed)
        if able and not (job and job.parts) and routed.task not in able:
            nearest = replace(routed, task=min(able, key=routed.scores.__getitem__), confidence=1 / len(able))
            return dispatcher.job_under(nearest.task, prompt, nearest)
        if job is None and routed.task is None:
            return dispatcher.job_for_fallback(prompt, routed)
        return job or dispatcher.job_under(routed.task, prompt, routed)

    def _callers(self, request: ChatRequest, dispatcher: Dispatcher) -> list[str]:
        """The tasks that routing must keep to, since a call is demanded and only they can make it."""
        name = _demanded(request)
        catalog = dispatcher.catalog
        if not name and (request.tool_choice != "required" or (catalog and catalog.unknown)):
            return []
        tools = {task: dispatcher.tools_of(task) for task in self.router.toolsets}
        able = [task for task, own in tools.items() if (name in own if name else own)]
        return [*able, *sorted(self.router.imported)] if able and catalog else able

    def _chat_plan(self, request: ChatRequest, dispatcher: Dispatcher, job: Job) -> Plan:
        if job.task in self.router.stateful:
            return self._stateful_plan(request, job)
        catalog = dispatcher.catalog
        offer = self._offer(request, dispatcher, job)
        must_call = request.tool_choice not in ("auto", "none")
        has_other_tools = catalog is not None and bool(catalog.unknown)
        has_own_tools = job.task is not None and bool(dispatcher.tools_of(job.task))
        is_draft = not job.is_last or (request.tool_choice == "required" and has_own_tools and has_other_tools)
        plan = self._plan(request, job, self._for_task(job, offer), request.max_completion_tokens)
        plan = replace(plan, is_draft=is_draft, banned=self.generator.banned(job.task, offer))
        if offer is not None:
            plan = self._with_calls(plan, offer, must_call and not is_draft)
        if request.response_format.type != "text" and not must_call:
            plan = self._with_form(plan, request.response_format, may_call=bool(request.tools))
        return plan

    def _stateful_plan(self, request: ChatRequest, job: Job) -> Plan:
        if request.tool_choice not in ("auto", "none") or request.response_format.type != "text":
            message = f"Task {job.task!r} tracks a state, so it takes no response_format and no demanded call."
            raise Refusal(400, message, "unsupported_parameter")
        if request.tool_choice == "none":
            job = job.in_words()
        plan = self._plan(request, job, self._for_task(job, job.offer), request.max_completion_tokens)
        plan = replace(plan, offer=job.offer, is_draft=job.tracks_state)
        return replace(plan, form=plan.format.constrain(plan.prompt, []) if self.settings.constrained else None)

    def _offer(self, request: ChatRequest, dispatcher: Dispatcher, job: Job) -> Offer | None:
        """The job's tools, as far as `tool_choice` and `parallel_tool_calls` allow."""
        offer = job.offer
        name = _demanded(request)
        if request.tool_choice == "none":
            return offer.without_calls() if offer and job.task in self.router.toolsets else None
        if name and offer:
            offer = offer.only([name])
        if request.tool_choice != "auto" and not (offer and offer.toolset.called):
            tools = dispatcher.catalog.tools if dispatcher.catalog else []
            offer = Offer.unlearned([tool for tool in tools if name in (None, tool["function"]["name"])])
            if not offer.toolset.called:
                message = "tool_choice asks for a call, and there is no such tool. Pass tools."
                raise Refusal(400, message, None, "tool_choice")
        if offer is None:
            return None
        # A task that wants a withheld tool next would repeat an allowed one in its stead, over and over.
        learned = self.router.toolsets.get(job.task or "", Toolset()).called
        is_single = bool(name) or len(dispatcher.tools_of(job.task)) < len(learned)
        parallel = offer.toolset.parallel and request.parallel_tool_calls and not is_single
        return offer.with_toolset(replace(offer.toolset, parallel=parallel))

    def _for_task(self, job: Job, offer: Offer | None) -> EncodedPrompt:
        """Never cut, as `_encoded`."""
        listed = offer.listed if offer else []
        functions = [tool["function"] for tool in listed]
        words = [word for function in functions for word in _words_in(function["parameters"])]
        self._check_texts([*words, *(function.get("description", "") for function in functions)])
        prompt = self.generator.for_task(job.prompt, job.task, None, offer)
        self._check_length(self.context if job.prompt.is_cut else len(prompt.ids))
        return prompt

    def _encoded(self, prompt: Prompt) -> EncodedPrompt:
        """Never cut: a client is told of a prompt that is too long."""
        if not isinstance(prompt, str) and not all(role_of(each.get("role")) for each in prompt):
            raise Refusal(400, "Each message needs the role system, user, assistant or tool.", None, "messages")
        self._check_length(len(json_text(prompt)) // CHARACTERS_A_TOKEN)
        messages = prompt_messages(prompt, "The prompt")
        calls = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        if len(calls) > MAX_MESSAGES:
            raise Refusal(400, f"The messages have more than {MAX_MESSAGES} calls. Send fewer.", None, "messages")
        words = [word for call in calls for word in _words_in(call["arguments"])]
        self._check_texts([*(message["content"] for message in messages), *words])
        # With room for any length, no time goes to finding where to cut.
        encoded = self.router.encode([prompt], new_tokens=-sys.maxsize)[0]
        self._check_length(len(encoded.ids))
        return encoded

    def _check_texts(self, texts: Iterable[str]) -> None:
        """Refuse what is clearly too long before it is rendered, and read no more of it than that takes."""
        text = " ".join(texts)
        self._check_length(len(text) // CHARACTERS_A_TOKEN)
        markers = self.generator.syntax.template.markers.finditer(text)
        self._check_length(sum(len(marker[0]) for marker in markers))  # Each of their characters becomes a token.
        if len(text) <= COUNTED_CHARACTERS:
            return
        tokens = 0
        for start in range(0, len(text), COUNTED_CHARACTERS):
            tokens += len(token_ids(self.router.tokenizer, [text[start : start + COUNTED_CHARACTERS]])[0])
            self._check_length(tokens // 2)  # A template may leave some out.

    def _check_length(self, tokens: int, limit: int | None = None) -> None:
        limit = limit or self.prompt_limit
        if tokens > limit:
            message = f"The prompt is longer than {limit} tokens, which is this server's limit. Shorten it."
            raise Refusal(400, message, "context_length_exceeded", "messages")

    def _named(self, model: str) -> str | None:
        task = None if model == BASE else model.removeprefix(TASK_PREFIX)
        if task is not None and task not in self.router.tasks.names:
            raise Refusal(404, f"There is no model {model!r:.80}. See /v1/models.", "model_not_found", "model")
        return task

    def _plan(self, request: Generation, job: Job, prompt: EncodedPrompt, wanted: int | None = None) -> Plan:
        self._check_length(len(prompt.ids), min(self.prompt_limit, self.context - 1))
        room = self.context - len(prompt.ids)
        wanted = wanted or request.max_tokens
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
            if getattr(request, name) and not self.served.has_weights:
                raise Refusal(400, f"Only the local engine honours {name}.", "unsupported_parameter", name)
        penalties = request.frequency_penalty, request.presence_penalty
        sampling = Sampling(request.temperature, request.top_p, request.seed, *penalties, bias)
        stop = [request.stop] if isinstance(request.stop, str) else request.stop
        max_tokens = wanted or min(room, self.settings.max_tokens)
        plan = Plan(self.served, self.sender, job, prompt, max_tokens, sampling, stop)
        preamble = self.served.preamble(job.task)
        # All or none, since the place where a prompt departs from it is the client's too.
        public_tokens = len(preamble) if prompt.ids[: len(preamble)] == preamble else 0
        return replace(plan, public_tokens=public_tokens, min_confidence=self.settings.min_confidence)

    def _with_calls(self, plan: Plan, offer: Offer, must_call: bool) -> Plan:
        syntax = self.generator.syntax_of(plan.task)
        toolset = offer.toolset
        holds_calls = bool(toolset.called) and (must_call or self.settings.constrained)
        plan = replace(plan, offer=offer, holds_calls=holds_calls)
        if plan.holds_calls and syntax.calls is None:
            raise Refusal(400, "This model's chat template cannot express tool calls.", None, "tools")
        own = self.generator.own_offer(plan.task)
        learned = own.toolset.schemas if own else {}
        if plan.holds_calls and not _are_learned(toolset, learned):
            # A new schema's grammar is worked out here, where it holds up no other reply.
            plan = replace(plan, call_matcher=call_matcher(syntax, plan.prompt.messages, toolset))
        return replace(plan, opening=syntax.call_opening(), must_call=True) if must_call else plan

    def _with_form(self, plan: Plan, wanted: ResponseFormat, may_call: bool) -> Plan:
        if (wanted.type == "json_schema") != (wanted.json_schema is not None):
            raise Refusal(400, "The type json_schema goes with a json_schema.", None, "response_format")
        syntax = self.generator.syntax_of(plan.task)
        schema = wanted.json_schema.definition if wanted.json_schema else {"type": "object"}
        fault = schema_fault(schema)
        if fault:
            raise Refusal(400, f"The schema cannot be followed: {fault}", None, "response_format")
        check_text(text := json.dumps(schema, ensure_ascii=False))
        style = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=style)  # type: ignore[arg-type]
        form = LLMatcher(vocabulary(self.router.tokenizer), grammar, log_level=0)
        form.compute_bitmask()
        if form.is_error():
            raise Refusal(400, f"The schema cannot be followed: {form.get_error():.300}", None, "response_format")
        opening = token_ids(self.router.tokenizer, [syntax.answer], special=True)[0] if syntax.answer.strip() else []
        if not (may_call and plan.toolset and plan.toolset.called):
            offer = plan.offer and plan.offer.without_calls()
            return replace(plan, offer=offer, holds_calls=False, opening=opening, form=form)
        if not (syntax.calls and syntax.calls.is_marker) or opening[:1] == syntax.call_opening()[:1]:
            message = "Under this model's template a call begins as JSON text does. Pass tools or a response_format."
            raise Refusal(400, message, "unsupported_parameter", "response_format")
        return replace(plan, holds_calls=True, opening=opening, form=form, other_opening=syntax.call_opening())
