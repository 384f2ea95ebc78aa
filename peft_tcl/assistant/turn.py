"""The assistant's side of one turn: its messages, and the calls between them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from .._compat import cache_argument
from ..chat.prompts import Messages
from ..chat.replies import Response, text_so_far
from ..routing.generation import default_new_tokens
from ..routing.router import Router
from .cache import PrefixCache
from .decoding import OnText, Streamer
from .functions import CallMade, Function, run_call

logger = logging.getLogger(__name__)


@dataclass
class Turn:
    messages: list[dict[str, object]] = field(default_factory=list)
    said: list[str] = field(default_factory=list)  # the text of those messages that is meant for the user
    calls: list[CallMade] = field(default_factory=list)
    likelihood: float = 1.0  # of all the messages


class Responder:
    """It gives what `route_by_loss` would under that task, as a stream and without computing the history again."""

    def __init__(
        self, router: Router, functions: Mapping[str, Function], constrained: bool, max_new_tokens: int, max_rounds: int
    ) -> None:
        self.router, self.constrained, self.cache = router, constrained, PrefixCache(router)
        self.functions, self.max_rounds = functions, max_rounds
        self.max_new_tokens = default_new_tokens(router.model, max_new_tokens)

    def take_turn(self, task: str, history: Messages, error_reply: str, on_text: OnText | None) -> Turn:
        """Let the model call tools until it answers."""
        turn = Turn()
        for rounds in range(self.max_rounds + 1):
            response = self.respond(task, [*history, *turn.messages], _following(turn, on_text))
            turn.said += [response.spoken] if response.spoken else []
            turn.likelihood *= response.likelihood
            calls = response.message.get("tool_calls", [])
            if response.failed_call or (calls and rounds == self.max_rounds):
                logger.warning(f"Task {task!r} wrote no whole call, or too many. Raise max_new_tokens or max_rounds.")
                if stream := _following(turn, on_text):
                    stream(error_reply)
                turn.said.append(error_reply)
                turn.likelihood = 0.0
                turn.messages.append({"role": "assistant", "content": error_reply})
                break
            turn.messages.append(dict(response.message))
            for call in calls:
                turn.calls.append(run_call(self.functions, call))
                turn.messages.append({"role": "tool", "tool_call_id": call["id"], "content": turn.calls[-1].content})
            if not calls:
                break
        return turn

    def respond(self, task: str, messages: Messages, on_text: OnText | None) -> Response:
        router = self.router
        options, new_tokens = router.options({"max_new_tokens": self.max_new_tokens})
        prompt = router.for_task(router.encode([messages], new_tokens, quietly=True)[0], task, new_tokens)
        so_far = partial(text_so_far, router.syntax, router.toolsets.get(task))
        streamer = Streamer(lambda ids: so_far(ids).rstrip(), on_text) if on_text else None
        with self.cache.reused(task, prompt.ids) as (cache, tokens):
            options |= {"streamer": streamer} | ({} if cache is None else cache_argument(router.model, cache))
            [[response]] = router.responses([(prompt, task)], options, 1, self.constrained)
            tokens += response.ids
        if streamer:
            streamer.send(response.spoken)  # what might have become a call, and did not
        return response


def _following(turn: Turn, on_text: OnText | None) -> OnText | None:
    """`on_text` for the turn's next message: a line break parts its text, if it has any, from what was said."""
    breaks = ["\n"] if turn.said else []
    return None if on_text is None else lambda piece: on_text((breaks.pop() if breaks else "") + piece)
