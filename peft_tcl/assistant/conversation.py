"""`Assistant`: one conversation with a bank."""

from __future__ import annotations

import copy
import logging
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from transformers import PreTrainedTokenizerBase

from ..chat.prompts import Messages, Prompt, check_messages, check_size
from ..formats.state_tracking.calls import Call, result_calls
from ..formats.state_tracking.state import Exchange, State, one_line
from ..generation.confidence import MIN_CONFIDENCE, check_floor, confidence
from ..generation.dispatch import Job
from ..generation.options import default_new_tokens
from ..routing.router import Fallback, RoutedOutput
from ..routing.score_fusion import ScoreFusion
from ..routing.viterbi import SWITCH_COST
from .decoding import MAX_NEW_TOKENS, Decoder, OnText, Streamer
from .functions import CallMade, Function, by_name
from .rereading import contenders, missed_turns
from .routes import default_threshold
from .signatures import tool_of
from .turn import Responder

logger = logging.getLogger(__name__)

MAX_ROUNDS = 8

Result = Mapping[str, Mapping[str, object]]
Backend = Mapping[str, Callable[[State], Result | None]]


@dataclass(frozen=True)
class Reply:
    """The outcome of one turn.

    Attributes:
        text: What to tell the user.
        task: The turn's task. None if none matches, and where all tasks share one model.
        margin: How far the next best task is behind, as `RoutedOutput.margin`.
        state: The task's state after the turn. None without a task, and for a task of prompts and completions.
        result: What the backend returned.
        error: What the backend raised, or the last tool that did.
        dropped_turns: How many of the task's oldest turns no longer fit in the model's context. Their slots hold.
        matched: False if no task matches, so that `text` is the `no_match_reply` or the fallback's.
        calls: The tool calls that the turn made, in order, each with its result or error.
        confidence: As `RoutedOutput.confidence`. For a dialogue task it covers the task alone. Each of the `calls` has
            its own.
        refusal: Why a call was withheld, if one was. `text` is then the `unsure_reply`.

    Example:
        >>> reply = Assistant(model, tokenizer, max_new_tokens=8).say("Will it rain in Rome?")
        >>> reply.task, reply.matched
        ('weather', True)
    """

    text: str
    task: str | None
    margin: float
    state: State | None = None
    result: tuple[Call, ...] = ()
    error: Exception | None = None
    dropped_turns: int = 0
    matched: bool = True
    calls: tuple[CallMade, ...] = ()
    confidence: float = 0.0
    refusal: str | None = None


class Assistant:
    """One conversation: it routes each turn, runs the functions that the model calls, and words the reply.

    Make one for each conversation. They can share a model across threads.

    Args:
        model: A model with a bank. Its tasks of plain prompts and completions read only the last message.
        tokenizer: The base model's tokenizer.
        tools: Plain functions, or a dict from tools' names to functions. The model reads their signatures and
            docstrings. One runs only when the model calls it, and the model then reads its result, or what it raised.
            What a signature leaves open comes from the logs' tool of that name. A parameter with a default is hidden
            from the model if its name begins with `_`, or if JSON cannot give its type.
        min_confidence: A call with less confidence is not run, and the user gets the `unsure_reply`.
        max_rounds: The most rounds of calls in one turn, after which the user gets the `error_reply`.
        backend: For tasks learned with `train_dialogues`, a function for each intent. It gets the `State`, at every
            turn that has that intent, and returns a result such as `{"OFFER": {"fare": "$5"}}`, or None.
        constrained: Hold calls to the task's schema.
        switch_cost: How much better, in nats, another task must score for the conversation to move to it.
        threshold: A turn whose best score is above this starts no task. By default 0.5, or none in a bank with no
            dialogue task.
        fallback: With `"base"`, the base model answers such a turn, and the threshold is by default the bank's own.
        max_new_tokens: The longest call or reply.
        no_match_reply: The reply if no task matches.
        error_reply: The reply if the backend raises, or a call is longer than `max_new_tokens`.
        unsure_reply: The reply if a call is withheld.

    Example:
        >>> def book_ride(city: str, seats: int):
        ...     return {"fare": 12 * seats}
        >>> Assistant(model, tokenizer, tools=[book_ride], max_new_tokens=32).say("Book a taxi for 2 in Paris").task
        'rides'
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: PreTrainedTokenizerBase,
        backend: Backend | None = None,
        *,
        tools: Iterable[Function] | Mapping[str, Function] = (),
        min_confidence: float = MIN_CONFIDENCE,
        max_rounds: int = MAX_ROUNDS,
        constrained: bool = True,
        switch_cost: float = SWITCH_COST,
        threshold: float | None = None,
        fallback: Fallback = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
        no_match_reply: str = "Sorry, I cannot help with that.",
        error_reply: str = "Sorry, something went wrong. Please try again.",
        unsure_reply: str = "Sorry, I am not sure what to do. Please say it another way.",
    ) -> None:
        check_floor(min_confidence)
        self._decoder = Decoder(model, tokenizer, constrained, max_new_tokens)
        if threshold is not None and self._decoder.router.tasks.single_model:
            raise ValueError("All tasks of this bank share one model, so no turn has a score. Leave the threshold out.")
        schemas = self._decoder.schemas
        toolsets = self._decoder.router.toolsets
        if not switch_cost >= 0 or max_rounds < 1:
            raise ValueError(
                f"switch_cost must be 0 or more, and max_rounds 1 or more; got {switch_cost}, {max_rounds}."
            )
        if threshold is None and not (fallback and ScoreFusion.of(self._decoder.router.tasks.bank)):
            threshold = default_threshold(self._decoder.router)
        threshold = self._decoder.router.threshold_for(fallback, threshold)
        functions = by_name(tools)
        learned = {tool["function"]["name"]: tool["function"] for each in toolsets.values() for tool in each.tools}
        self._responder = Responder(
            self._decoder.generator,
            functions,
            [tool_of(name, function, learned.get(name)) for name, function in functions.items()] or None,
            constrained=constrained,
            max_new_tokens=max_new_tokens,
            max_rounds=max_rounds,
            min_confidence=min_confidence,
        )
        self._switch_cost = switch_cost
        self._fallback = fallback
        self._backend = dict(backend or {})
        self._threshold = threshold
        intents = sorted({intent for schema in schemas.values() for intent in schema.slots})
        for intent, function in self._backend.items():
            if intent not in intents:
                raise ValueError(f"The backend has the unknown intent {intent!r}. Use the bank's: {intents}.")
            if not callable(function):
                raise ValueError(f"The backend has {function!r:.60} for {intent!r}. Give each intent a function.")
        self.no_match_reply = no_match_reply
        self.error_reply = error_reply
        self.unsure_reply = unsure_reply
        self._lock = threading.RLock()
        self.reset()

    def reset(self) -> None:
        """Forget the conversation."""
        with self._lock:
            self._messages: list[dict[str, object]] = []
            self._responder.reset()
            self._histories: dict[str, list[Exchange]] = {}
            self._turns: list[tuple[RoutedOutput, str, str]] = []  # with the user's text and the reply

    @property
    def messages(self) -> list[dict[str, object]]:
        """The conversation as OpenAI's messages, ready for JSON. Set it to go on with another, or to add system text.

        The `states` of tasks learned with `train_dialogues` are no part of it, and start afresh when it is set.
        """
        return self._messages

    @messages.setter
    def messages(self, messages: Sequence[Mapping[str, object]]) -> None:
        check_messages(messages, "The conversation")
        given = [each.model_dump(exclude_none=True) if hasattr(each, "model_dump") else dict(each) for each in messages]
        with self._lock:
            self.reset()
            self._messages = copy.deepcopy(given)

    @property
    def states(self) -> dict[str, State]:
        """The latest state of each task that the conversation has touched."""
        with self._lock:
            return {task: copy.deepcopy(history[-1].state) for task, history in self._histories.items()}

    def say(self, text: str, on_text: OnText | None = None) -> Reply:
        """Take the user's turn. If this raises, the conversation is as it was, though a function may have run.

        Args:
            text: What the user said. It may not be blank.
            on_text: A function that gets the reply in pieces, as they are generated.

        Returns:
            The reply, with its task and the calls that were made.

        Example:
            >>> reply = Assistant(model, tokenizer, max_new_tokens=8).say("Will it rain in Rome?", on_text=print)
        """
        if not isinstance(text, str) or not text.strip():
            raise ValueError(f"The user's turn is {text!r:.60}. Pass some text.")
        check_size(len(text), "The user's turn")
        text = text.encode(errors="replace").decode()
        with self._lock:
            routed = self._route(text)
            added: list[dict[str, object]] = [{"role": "user", "content": text}]
            tasks = self._decoder.router.tasks
            job = self._responder.job([*self._messages, *added], routed)
            if job:
                reply = self._chat(job, routed, added, on_text)
            elif tasks.single_model:
                reply = self._complete(tasks.names[-1], routed, text, on_text)
            elif routed.task is None and self._fallback:
                reply = replace(self._complete(None, routed, [*self._messages, *added], on_text), matched=False)
            elif routed.task is None:
                reply = Reply(_send(self.no_match_reply, on_text), None, routed.margin, matched=False)
            elif routed.task in self._decoder.schemas:
                reply = self._converse(routed.task, routed.margin, one_line(text), on_text)
                reply = replace(reply, confidence=routed.confidence)
            else:
                reply = self._complete(routed.task, routed, text, on_text)
            self._messages += added if len(added) > 1 else [*added, {"role": "assistant", "content": reply.text}]
            self._turns.append((routed, one_line(text), one_line(reply.text)))
            return reply

    def _route(self, text: str) -> RoutedOutput:
        router = self._decoder.router
        history: Messages = [*self._messages, {"role": "user", "content": text}]
        (encoded,) = router.encode([history], quietly=True)
        prompt = self._responder.dispatcher.for_routing(encoded)
        return router.choose([prompt], threshold=self._threshold, switch_cost=self._switch_cost)[0]

    def _chat(self, job: Job, routed: RoutedOutput, added: list[dict[str, object]], on_text: OnText | None) -> Reply:
        history = [*self._messages, *added]
        turn = self._responder.take_turn(job, history, self.error_reply, self.unsure_reply, on_text)
        added += turn.messages
        return Reply(
            "\n".join(turn.said),
            turn.task,
            routed.margin,
            error=next((call.error for call in reversed(turn.calls) if call.error), None),
            calls=tuple(turn.calls),
            confidence=turn.confidence,
            refusal=turn.refusal,
        )

    def _complete(self, task: str | None, routed: RoutedOutput, prompt: Prompt, on_text: OnText | None) -> Reply:
        router = self._decoder.router
        streamer = on_text and Streamer(partial(router.format.decode_completion, router.tokenizer), on_text)
        tokens = default_new_tokens(router.model, self._decoder.max_new_tokens)
        (response,) = self._decoder.generator.respond([prompt], [task], max_new_tokens=tokens, streamer=streamer)
        return Reply(
            response.text, routed.task, routed.margin, confidence=confidence(routed.confidence, response.likelihood)
        )

    def _caught_up(self, task: str) -> list[Exchange]:
        """The task's exchanges, with those that went elsewhere while it was close. No backend runs for them."""
        history = list(self._histories.get(task, []))
        routes = [routed for routed, _, _ in self._turns]
        unread = max((index + 1 for index, routed in enumerate(routes) if routed.task == task), default=0)
        close = [contenders(routed.scores, self._switch_cost) for routed in routes]
        for index in missed_turns(task, close, unread):
            _, text, reply = self._turns[index]
            history.append(Exchange(text, self._decoder.track([(task, history, text)])[0].state, reply=reply))
        return history

    def _converse(self, task: str, margin: float, text: str, on_text: OnText | None) -> Reply:
        history = self._caught_up(task)
        (tracked,) = self._decoder.track([(task, history, text)])
        exchange = Exchange(text, tracked.state)
        error = None
        function = self._backend.get(tracked.state.intent or "")
        if function:
            try:
                result = function(copy.deepcopy(tracked.state))
                exchange = replace(exchange, result=() if result is None else result_calls(result))
            except Exception as raised:
                logger.warning(f"The backend failed on {tracked.state.intent}: {raised!r}")
                error = raised
        if error is not None:
            words = _send(self.error_reply, on_text)
        elif self._decoder.schemas[task].replies:
            (words,) = self._decoder.word([[*history, exchange]], on_text)
        else:
            words = ""
        self._histories[task] = [*history, replace(exchange, reply=one_line(words))]
        return Reply(words, task, margin, copy.deepcopy(tracked.state), exchange.result, error, tracked.dropped_turns)


def _send(text: str, on_text: OnText | None) -> str:
    if on_text is not None:
        on_text(text)
    return text
