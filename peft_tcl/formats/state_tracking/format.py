"""A stateful task in a conversation of OpenAI messages.

Each turn's state is a tool call. Its name is the intent, and its arguments are `slots` and `requested`. The caller
sends those calls back with the rest of the conversation, so nothing has to be remembered between requests.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from ...chat.grammar import allowed_tokens, vocabulary
from ...chat.messages import Message, ToolCall, role_of
from ...chat.replies import Response, written_calls
from ...chat.tokens import EncodedPrompt
from ...privacy.grounding import unsaid_identifiers
from ...privacy.identifiers import Identifier
from ..likelihood import Step, of_tokens
from .calls import result_calls, value_text
from .grammar import change_grammar
from .pseudonymising import parts_of
from .schema import Schema
from .state import Exchange, State, apply_change, one_line, whole_items
from .transcript import Transcript

TAG_TOKENS = 4  # at most, of the tag that begins a line
MOST_CHARACTERS_A_TOKEN = 16
MARK = re.compile(r"_t[0-9a-f]{8}$")


@dataclass(frozen=True)
class StateTrackingFormat:
    """The `TaskFormat` of annotated dialogues. It may call only the `intents`.

    After the user's message it writes the change to the state. After anything else it words the reply.
    """

    task: str
    schema: Schema
    transcript: Transcript
    end_token_id: int
    intents: Collection[str]

    @property
    def line_tokens(self) -> int:
        return self.transcript.line_tokens - TAG_TOKENS

    def matcher_for(self, history: Sequence[Exchange], user: str) -> LLMatcher:
        """For the change that the user's words make. Its values can only be copied from what the model sees."""
        ids, dropped = self.transcript.call_prompt(history, user)
        said = [text for exchange in history[max(dropped - 1, 0) :] for text in (exchange.user, exchange.reply)]
        recent = " ".join([*said, user])[-MOST_CHARACTERS_A_TOKEN * len(ids) :]
        slots = {intent: own for intent, own in self.schema.slots.items() if intent in self.intents}
        grammar = change_grammar(replace(self.schema, slots=slots), recent, history[-1].state.slots if history else ())
        matcher = LLMatcher(vocabulary(self.transcript.tokenizer), grammar, log_level=0)
        allowed_tokens(matcher, 1)  # which raises if the grammar cannot be built
        return matcher

    def state_after(self, history: Sequence[Exchange], line: str, constrained: bool) -> State | None:
        """The state after the model's `line`, or None if that is no change.

        A constrained line that ran out of tokens loses its last item.
        """
        before = history[-1].state if history else State(self.task)
        change, line_break, _ = line.partition("\n")
        if not (line_break or constrained):
            return None
        state = apply_change(before, change if line_break else whole_items(change))
        if constrained and state is not None and state.intent in self.schema.slots:
            return self.schema.narrowed(state)
        return state

    def unsaid_identifiers(self, state: State, history: Sequence[Exchange], texts: Sequence[str]) -> list[Identifier]:
        """Those that come from neither the history nor the `texts`, and so may be another customer's."""
        said = [*texts, self.schema.shared, *(part.value for part in parts_of(history))]
        return unsaid_identifiers(state.slots, said)

    def decode(self, ids: Sequence[int]) -> str:
        return self.transcript.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def reply_in(self, ids: Sequence[int]) -> str:
        return one_line(self.decode(ids).partition("\n")[0]) if self.schema.replies else ""

    def tracks_state(self, prompt: EncodedPrompt) -> bool:
        """Whether the next line is a change to the state."""
        return bool(self.intents) and role_of(prompt.messages[-1]["role"]) == "user"

    def encode(self, prompt: EncodedPrompt, limit: int | None) -> EncodedPrompt:
        """The transcript keeps to the task's own length, and leaves room for a line."""
        *history, last = self._exchanges(prompt.messages)
        if self.tracks_state(prompt):
            ids, _ = self.transcript.call_prompt(history, last.user)
        else:
            ids = self.transcript.reply_prompt([*history, last])
        return EncodedPrompt(ids, [True] * len(ids), prompt.messages)

    def constrain(self, prompt: EncodedPrompt, ids: Sequence[int]) -> LLMatcher | None:
        if ids or not self.tracks_state(prompt):
            return None
        *history, last = self._exchanges(prompt.messages)
        return self.matcher_for(history, last.user)

    def text_so_far(self, prompt: EncodedPrompt, ids: Sequence[int]) -> str:
        return "" if self.tracks_state(prompt) else self.reply_in(ids)

    def read(self, prompt: EncodedPrompt, ids: Sequence[int], is_cut: bool, steps: Sequence[Step]) -> Response:
        """A change that calls nothing gives an empty message."""
        line = self.decode(ids)
        is_cut = is_cut and "\n" not in line
        likelihood = of_tokens(steps[: len(ids)])
        words = replace(Response.of_text(self.text_so_far(prompt, ids), is_cut), likelihood=likelihood)
        if is_cut or not self.tracks_state(prompt):
            return words
        history = self._exchanges(prompt.messages)[:-1]
        state = self.state_after(history, line, constrained=True)
        if state is None or state.intent not in self.intents or not self.schema.fits(state):
            return words
        arguments = {"slots": state.slots, "requested": list(state.requested)}
        (call,) = written_calls([{"name": str(state.intent), "arguments": arguments}], [*prompt.ids, *ids])
        call["id"] += self._mark
        response = Response({"role": "assistant", "content": None, "tool_calls": [call]}, "tool_calls", "", ids)
        unsaid = self.unsaid_identifiers(state, history, [message["content"] for message in prompt.messages])
        if unsaid:
            return replace(
                response.withheld(f"its {unsaid[0].kind} is not in the conversation"), likelihood=0.0, ids=()
            )
        return replace(response, likelihood=likelihood)

    @property
    def _mark(self) -> str:
        """What the ids of this task's calls end with, since another task may have an intent of the same name."""
        return f"_t{hashlib.sha256(ascii(self.task).encode()).hexdigest()[:8]}"

    def _is_own(self, call: ToolCall) -> bool:
        is_of_another = MARK.search(call["id"]) and not call["id"].endswith(self._mark)
        return call["function"]["name"] in self.schema.slots and not is_of_another

    def _exchanges(self, messages: Sequence[Message]) -> list[Exchange]:
        """The conversation's turns, less the earlier ones that called another task's tool."""
        turns: list[list[Message]] = []
        for message in messages:
            if role_of(message["role"]) == "user":
                turns.append([])
            if turns:
                turns[-1].append(message)
        if not turns:
            raise ValueError(f"Task {self.task!r} answers a user, and the conversation has no message of one.")

        exchanges: list[Exchange] = []
        for turn in turns:
            user, *answers = turn
            calls = [call for message in answers for call in message.get("tool_calls", ())]
            own = [call["function"] for call in calls if self._is_own(call)]
            if calls and not own and turn is not turns[-1]:
                continue
            state = State(self.task, None, exchanges[-1].state.slots if exchanges else {})
            result: object = None
            if own:
                state = _state_in(self.task, own[-1]["name"], own[-1]["arguments"])
                results = [message["content"] for message in answers if role_of(message["role"]) == "tool"]
                result = _parsed_result(results[-1]) if results else None
            reply = " ".join(message["content"] for message in answers if role_of(message["role"]) == "assistant")
            acts = result_calls(result) if result else ()  # type: ignore[arg-type]
            exchanges.append(Exchange(one_line(user["content"]), state, acts, one_line(reply)))
        return exchanges


def _state_in(task: str, intent: str, arguments: dict[str, object]) -> State:
    slots = arguments.get("slots")
    requested = arguments.get("requested", [])
    if not isinstance(slots, dict) or not isinstance(requested, list):
        raise ValueError(f"A call of {intent} lacks its `slots` or `requested`. Send the task's calls back unchanged.")
    values = {one_line(slot): one_line(value_text(value, slot)) for slot, value in slots.items()}
    return State(task, intent, values, tuple(one_line(str(slot)) for slot in requested))


def _parsed_result(content: str) -> object:
    try:
        return json.loads(content or "null")
    except ValueError:
        raise ValueError(
            f'A result is {content!r:.80}. For a stateful task, send JSON such as {{"OFFER": {{"fare": 5}}}}, or null.'
        ) from None
