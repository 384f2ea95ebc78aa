"""Which requests a server with an upstream lets the bank try. Calibration and that server both go by this."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..chat.messages import Message
from ..chat.tokens import EncodedPrompt
from ..routing.router import RoutedOutput, Router
from ..routing.score_fusion import ScoreFusion
from ..routing.turns import turns_in

BY_MEANING = 0.0  # the best score above which a request matches no task. Scores by words have no such limit.


def own_limit(router: Router) -> float:
    return BY_MEANING if ScoreFusion.of(router.tasks.bank) else math.inf


def match(router: Router, prompt: EncodedPrompt, limit: float) -> RoutedOutput | None:
    """The route without the model, if it matches. The limit stays out of the routing, as in a calibration."""
    if _is_elsewhere(router, prompt.messages, limit):
        return None
    routed = router.choose([prompt], max_candidates=1)[0]
    return routed if min(routed.scores.values()) <= limit else None


def _is_elsewhere(router: Router, messages: Sequence[Message], limit: float) -> bool:
    """Whether a conversation has called only tools that no task knows, and has brought up no task since.

    That spares the encoder all the turns before its last call, which are most of what routing costs.
    """
    calling = [place for place, message in enumerate(messages) if message.get("tool_calls")]
    called = {call["function"]["name"] for place in calling for call in messages[place]["tool_calls"]}
    is_known = any(not called.isdisjoint(toolset.called) for toolset in router.toolsets.values())
    if not called or is_known or router.stateful or limit == math.inf:
        return False
    turns = turns_in(messages[calling[-1] :])
    texts = [text for turn in turns for text in (turn.text, turn.ending) if text]
    routes = router.choose(router.encode(texts, quietly=True), max_candidates=1)
    return all(min(routed.scores.values()) > limit for routed in routes)
