"""Find the tools that say nothing of a turn's task, such as `think`. Their turns go with the turns around them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from peft_tcl.chat.final_answers import takes_final_answer
from peft_tcl.chat.messages import Function
from peft_tcl.data.discovery.tool_use import ToolUse
from peft_tcl.data.discovery.words import Embed, Floats, described, name_subjects, words_of_name
from peft_tcl.routing.score_fusion import ALIKE, FOLLOW_UPS

MOSTLY = 0.7
SOMETIMES = 0.15
SPREAD = 0.1  # the least chance that two of the tools which a helper serves are of different subjects
ASKED = 0.45  # the least cosine of a tool's definition and its requests, if users come for the tool itself
UNLIKE = 0.31  # the most likeness of two tools of different subjects

_THINKING = frozenset(("think", "thinking", "thought", "reason", "reflect", "plan", "scratchpad"))
_ENDING = frozenset(("end", "close", "conversation", "chat", "call", "hang", "up", "hangup"))
_PASSING = frozenset(("transfer", "hand", "connect", "route", "talk", "speak", "ask", "request", "call"))
_HELPERS = frozenset(("human", "agent", "agents", "operator", "representative", "user"))
_IDENTITY = frozenset(
    """account auth authenticate authorize caller client customer identify identity log login member patient profile
    session sign signin user validate verification verify""".split()  # noqa: SIM905
)
_HANDOFFS = frozenset(("handoff", "handover", "escalate"))


def is_general_by_name(function: Function) -> bool:
    """Whether a tool is for thinking, for handing a conversation over or ending it, or for the final answer."""
    words = words_of_name(function["name"].rpartition("__")[2])
    own = set(words) - {"tool", "step", "sequential"}
    is_thinking = bool(own) and own <= _THINKING
    is_ending = len(own) > 1 and own <= _ENDING
    is_passing = len(words) > 1 and words[0] in _PASSING and (words[-1] in _HELPERS or "human" in words)
    is_handoff = (is_passing and ("user" not in words or words[0] == "ask")) or not _HANDOFFS.isdisjoint(words)
    return is_thinking or is_ending or is_handoff or takes_final_answer(function)


def confirming_tools(use: ToolUse, meanings: Mapping[int, Floats], embed: Embed) -> set[int]:
    """Those that follow other tools, on no more than a "yes", as one that sends off an order does."""
    follow_ups = embed(FOLLOW_UPS)
    follows = use.openings <= (1 - MOSTLY) * use.in_conversations.uses
    return {tool for tool, mean in meanings.items() if follows[tool] and (follow_ups @ mean).max() >= ALIKE}


def wanted_tools(functions: Sequence[Function], meanings: Mapping[int, Floats], embed: Embed) -> set[int]:
    """Those that users ask for. Nobody comes for a login, though what users say to one is like its definition."""
    tools = [tool for tool in meanings if _IDENTITY.isdisjoint(words_of_name(functions[tool]["name"]))]
    definitions = embed([described(functions[tool]) for tool in tools])
    return {tool for tool, row in zip(tools, definitions, strict=True) if row @ meanings[tool] >= ASKED}


def helper_tools(
    use: ToolUse, functions: Sequence[Function], likeness: Floats, owned: Collection[int], wanted: Collection[int]
) -> set[int]:
    """Those that serve tools of different subjects: within their requests, as a clock does, or first, as a login.

    A `wanted` tool that comes first is a subject of its own, as the weather is before a hotel or a cab.
    """
    requests = use.in_requests
    conversations = use.in_conversations
    subjects = [name_subjects(function) for function in functions]
    helpers = set()
    is_inside = requests.accompanied >= MOSTLY
    is_first = (conversations.accompanied >= MOSTLY) & (use.openings > use.openings.sum() / 2)
    is_first[list(wanted)] = False
    for tool in np.flatnonzero(is_inside | is_first).tolist():
        in_requests = is_inside[tool] & (requests.given[:, tool] >= SOMETIMES)
        in_conversations = is_first[tool] & (conversations.given[:, tool] >= MOSTLY)
        served = [other for other in np.flatnonzero(in_requests | in_conversations).tolist() if other != tool]
        if any(subjects[tool] & subjects[other] for other in served) and not is_inside[tool]:
            continue  # `find_events` opens conversations as a part of its own subject, with `buy_event_tickets`.
        pairs = np.ix_(served, served)
        are_apart = np.maximum(requests.given[pairs], requests.given[pairs].T) < SOMETIMES
        if not is_inside[tool]:  # The tools of a subject that opens every conversation are in each other's company.
            are_apart &= np.maximum(conversations.given[pairs], conversations.given[pairs].T) < 0.5
        # A bank's tool that now works only with new ones has been a helper all along.
        has_moved = tool in owned and is_inside[tool] and served and not any(other in owned for other in served)
        shares = (requests if is_inside[tool] else conversations).counts[tool, served]
        spread = shares @ (are_apart & (likeness[pairs] < UNLIKE)) @ shares / max(shares.sum(), 1) ** 2
        if has_moved or spread >= SPREAD:
            helpers.add(tool)
    return helpers
