"""Merge logged requests that repeat a conversation's earlier turns into that conversation.

Every request is a path in a trie of turns, and continues a request whose response ends a prefix of that path. A request
is continued only once, so two customers who open alike stay two. The order of the log does not matter.
"""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, Generic, NamedTuple, TypeVar

from .exchanges import Logged, call_key
from .layouts.common import as_structure
from .messages import Message, Tool, end_of_results, without_nulls
from .notes import Notes
from .records import Conversation
from .windows import window_sources

Source = TypeVar("Source")
ROOT = 0
MOST_BRANCHES = 20  # at one reply. More are different customers, of whom the log has the earlier turns only once.
REWRITTEN = "a reply that a request repeats after a changed history is learned only where it was the response"


class _Turn(NamedTuple):
    """A message, of which one copy is kept however many requests repeat it."""

    text: str  # its JSON
    role: str
    digest: bytes  # of what stays the same when a client sends it back
    call_ids: tuple[str, ...]
    marks: frozenset[bytes]  # the digest of each call by itself, or else of the text
    is_muted: bool


@dataclass(eq=False, slots=True)
class _Request(Generic[Source]):
    turns: list[_Turn]  # with the response
    asked: int  # how many of them come before the response
    tools: str  # JSON
    options: str  # JSON
    logged: Logged
    task: str | None
    where: str
    source: Source
    end: int = ROOT  # the node of the response's last turn, if there is a response
    is_learned: bool = True
    earlier: _Request[Source] | None = None
    later: _Request[Source] | None = None
    trunk: _Request[Source] | None = None  # whose response it continues, where another request does too
    dialogue_id: str = ""  # in a chain's first request, if the conversation has branches

    @property
    def system(self) -> tuple[bytes, ...]:
        return tuple(turn.digest for turn in self.turns if turn.role == "system")

    @property
    def instructions(self) -> int:
        """How many system turns it opens with."""
        return next((index for index, turn in enumerate(self.turns) if turn.role != "system"), len(self.turns))

    @property
    def repeated(self) -> int:
        """How many turns lie before the end of the history's last assistant turn."""
        return next((index + 1 for index in reversed(range(self.asked)) if self.turns[index].role == "assistant"), 0)

    @property
    def is_opening(self) -> bool:
        return not self.repeated


class Merged(NamedTuple, Generic[Source]):
    """A conversation, with the `where`, the `source` and the `time` of its last request."""

    conversation: Conversation
    where: str
    source: Source
    time: float


class RequestLog(Generic[Source]):
    """Takes requests one at a time, and gives conversations in which each turn is learned once.

    Example:
        >>> turns = [{"role": role, "content": role} for role in ["user", "assistant"] * 2]
        >>> log = RequestLog(Notes())
        >>> log.add(Conversation(turns[:2], [], {}), Logged(), "line 1", None)
        >>> log.add(Conversation(turns, [], {}), Logged(), "line 2", None)
        >>> [(len(each.conversation.messages), each.where) for each in log.conversations()]
        [(4, 'line 2')]
    """

    def __init__(self, notes: Notes) -> None:
        self.notes = notes
        self._requests: list[_Request[Source]] = []
        self._turns: dict[str, _Turn] = {}
        self._answered: dict[str, list[_Turn] | None] = {}  # by the response's id, and by those of its calls
        self._echoes: set[bytes] = set()  # the marks of all responses, if the log has every request
        self._texts: dict[str, str] = {}  # one copy of each list of tools
        self._nodes: dict[tuple[int, bytes], int] = {}  # by the parent and the turn. A parent has the lower number.

    def add(self, request: Conversation, logged: Logged, where: str, source: Source, task: str | None = None) -> None:
        """Add a request with its response. Each `task` of a conversation gets a copy that learns its own turns."""
        turns = self.remember(request, logged)
        asked = len(turns) - logged.response_length(request.messages)
        tools = json.dumps(request.tools)
        tools = self._texts.setdefault(tools, tools)
        options = json.dumps(request.template_options, default=str)
        self._requests.append(_Request(turns, asked, tools, options, logged, task, where, source))

    def remember(self, request: Conversation, logged: Logged) -> list[_Turn]:
        """Let `turns_of` know a request, without adding it."""
        turns = [self._turn(message) for message in request.messages]
        if not logged.response_length(request.messages):
            return turns
        if logged.id:
            self._answered[logged.id] = turns
        for key in map(call_key, turns[-1].call_ids):
            if self._answered.setdefault(key, turns) != turns:  # Some engines give every first call the same id.
                self._answered[key] = None
        return turns

    def turns_of(self, response_id: str) -> list[Message] | None:
        """The messages as far as the response with this id, if the log has it."""
        turns = self._answered.get(response_id)
        return None if turns is None else [json.loads(turn.text) for turn in turns]

    def conversations(self) -> Iterator[Merged[Source]]:
        """The conversations that have something to learn, in the order of their first requests."""
        self._restore_histories()
        taken = self._link()
        self._mute_retries()
        firsts = [request for request in self._requests if request.earlier is None]
        # A request that failed gets only those turns of its history that no other has.
        chains = [_chain(first) for first in sorted(firsts, key=lambda request: request.end == ROOT)]
        _name_branches(chains)
        for chain in chains:
            yield from self._merged(chain, taken)

    def _turn(self, message: Message) -> _Turn:
        text = json.dumps(message)
        if text not in self._turns:
            call_ids = tuple(call["id"] for call in message.get("tool_calls", ()))
            digest = _digest(message)
            marks = frozenset([_digest({**message, "tool_calls": [call]}) for call in message.get("tool_calls", ())])
            self._turns[text] = _Turn(
                text, message["role"], digest, call_ids, marks or frozenset([digest]), "weight" in message
            )
        return self._turns[text]

    def _path(self, request: _Request[Source]) -> list[int]:
        """The node of each turn. System turns share the node before them, since their text may change."""
        path = []
        node = ROOT
        for turn in request.turns:
            if turn.role != "system":
                node = self._nodes.setdefault((node, turn.digest), len(self._nodes) + 1)
            path.append(node)
        return path

    def _restore_histories(self) -> None:
        """Where the log has every request, a turn that a client cut or rewrote the history of is still learned once."""
        responses = {mark for each in self._requests for turn in each.turns[each.asked :] for mark in turn.marks}
        histories = [_spoken(request.turns[: request.repeated]) for request in self._requests]
        known = [history[-1].marks <= responses for history in histories if history]
        if 2 * sum(known) < len(known):  # It has only some, such as each conversation's last.
            return
        self._echoes = responses
        answered = [_spoken(each.turns) if each.asked < len(each.turns) else [] for each in self._requests]
        for number, source in window_sources(list(map(_digests, answered)), list(map(_digests, histories))):
            request = self._requests[number]
            earlier = _spoken(self._requests[source].turns)
            lost = earlier[: len(earlier) - len(histories[number])]
            start = request.instructions
            request.turns = [*request.turns[:start], *lost, *request.turns[start:]]
            request.asked += len(lost)

    def _link(self) -> set[int]:
        """Give each request the one that it continues. Returns the nodes of all responses."""
        responses = set()
        ending: dict[int, list[_Request[Source]]] = defaultdict(list)
        for request in self._requests:
            response = self._path(request)[request.asked :]
            responses.update(response)
            if response:
                request.end = response[-1]
                ending[request.end].append(request)
        continuing: dict[int, list[_Continuation[Source]]] = defaultdict(list)
        for request in self._requests:
            path = self._path(request)
            index = next((index for index in reversed(range(request.asked)) if path[index] in ending), None)
            if index is not None:
                continuing[path[index]].append(_Continuation(request, request.turns[index].call_ids))
        for node in sorted(continuing, reverse=True):
            _match(ending[node], continuing[node])
            _attach_branches(ending[node], continuing[node])
        return responses

    def _mute_retries(self) -> None:
        """Learn a request once, if it was sent again and got the same response.

        An opening that nobody continues is taken for another customer's, unless the log says whose it is.
        """
        copies: dict[Hashable, list[_Request[Source]]] = defaultdict(list)
        for request in self._requests:
            if request.end != ROOT and not request.turns[-1].is_muted:
                copies[request.end, request.task, request.system, request.tools].append(request)
        for alike in copies.values():
            alike.sort(key=lambda request: (request.earlier is None, request.later is None))
            ids = {alike[0].logged.id}
            sessions = {alike[0].logged.session}
            for request in alike[1:]:
                logged = request.logged
                is_logged_twice = bool(logged.id) and logged.id in ids
                may_be_new = logged.session not in sessions if logged.session else alike[0].later is None
                is_own = request.earlier or (request.is_opening and (request.later or may_be_new))
                ids.add(logged.id)
                sessions.add(logged.session)
                if is_logged_twice or not is_own:
                    request.is_learned = False
                    self.notes.add(
                        "a request that is logged again with the same response is learned once", request.where
                    )

    def _merged(self, chain: list[_Request[Source]], taken: set[int]) -> Iterator[Merged[Source]]:
        """The conversation of a chain of requests, once for each task."""
        last = chain[-1]
        messages, owners = self._answered_turns(chain, taken)
        for task, request in {each.task: each for each in chain}.items():
            learned = {index for index, owner in owners.items() if owner.task == task}
            if not learned:
                continue
            own = [each for each in chain if each.task == task]
            if any(each.system != request.system for each in own):
                self.notes.add("the system text changes within a conversation, and the last is learned", request.where)
            replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
            end = end_of_results(messages, max(replies if request is last else learned))
            turns: list[Message] = [json.loads(turn.text) for turn in request.turns[: request.instructions]]
            for index in range(last.instructions, end):
                is_muted = messages[index]["role"] == "assistant" and index not in learned
                turns.append({**messages[index], "weight": 0} if is_muted else messages[index])
            conversation = Conversation(turns, _all_tools(own), json.loads(request.options), chain[0].dialogue_id)
            yield Merged(conversation, request.where, request.source, max(each.logged.time for each in own))

    def _answered_turns(
        self, chain: list[_Request[Source]], taken: set[int]
    ) -> tuple[list[Message], dict[int, _Request[Source]]]:
        """The last request's turns, and the request of each that is learned. History in `taken` is not."""
        last = chain[-1]
        path = self._path(last)
        messages: list[Message] = [json.loads(turn.text) for turn in last.turns]
        replies = {path[index]: index for index, turn in enumerate(last.turns) if turn.role == "assistant"}
        owners: dict[int, _Request[Source]] = {}
        for request in chain:
            for position, node in enumerate(self._path(request)):
                if request.turns[position].role != "assistant":
                    continue
                index = replies[node]
                if position >= request.asked:
                    messages[index] = _as_answered(messages[index], json.loads(request.turns[position].text))
                    is_learned = request.is_learned
                else:
                    turn = request.turns[position]
                    is_learned = not (node in taken or request.logged.only_response or turn.is_muted)
                    taken.add(node)
                    if is_learned and turn.marks <= self._echoes:
                        is_learned = False
                        self.notes.add(REWRITTEN, request.where)
                if is_learned and messages[index].get("weight", 1):
                    owners[index] = request
        return messages, owners


class _Continuation(NamedTuple, Generic[Source]):
    request: _Request[Source]
    call_ids: tuple[str, ...]  # in its copy of the response that it continues


# What two requests of one conversation are likely to share, from the surest sign to none.
_SIGNS: tuple[Callable[[_Request[Any], tuple[str, ...]], Hashable], ...] = (
    lambda request, call_ids: (request.logged.session, call_ids, request.task, request.system),
    lambda request, call_ids: (request.logged.session, call_ids),
    lambda request, call_ids: (request.logged.session, request.task, request.system),
    lambda request, call_ids: request.logged.session,
    lambda request, call_ids: (call_ids, request.task, request.system),
    lambda request, call_ids: call_ids,
    lambda request, call_ids: None,
)


def _match(answered: list[_Request[Source]], continuations: list[_Continuation[Source]]) -> None:
    """Pair requests that have one response with those that repeat it. What is left over is a branch or a retry."""
    continuations.sort(key=lambda each: (each.request.later is None, each.request.end == ROOT))
    for sign in _SIGNS:
        free: dict[Hashable, deque[_Request[Source]]] = defaultdict(deque)
        for request in answered:
            if request.later is None:
                free[sign(request, request.turns[-1].call_ids)].append(request)
        if not free:
            return
        for request, call_ids in continuations:
            candidates = free.get(sign(request, call_ids)) if request.earlier is None else None
            if candidates:
                request.earlier = candidates.popleft()
                request.earlier.later = request


def _attach_branches(answered: list[_Request[Source]], continuations: list[_Continuation[Source]]) -> None:
    """Give what `_match` has left over the request that it is likeliest to continue."""
    branches = [each for each in continuations if each.request.earlier is None]
    for sign in _SIGNS if 0 < len(branches) <= MOST_BRANCHES else ():
        trunks = {sign(request, request.turns[-1].call_ids): request for request in answered}
        for request, call_ids in branches:
            request.trunk = request.trunk or trunks.get(sign(request, call_ids))


def _chain(first: _Request[Source]) -> list[_Request[Source]]:
    chain = [first]
    while chain[-1].later:
        chain.append(chain[-1].later)
    return chain


def _name_branches(chains: list[list[_Request[Source]]]) -> None:
    """One customer's edits and retries get one id, or what that customer said would seem to be shared by several."""
    holders = {request: chain for chain in chains for request in chain}
    for chain in chains:
        if not any(request.is_learned and request.end != ROOT for request in chain):
            continue
        root = chain
        while root[0].trunk:
            root = holders[root[0].trunk]
        if root is not chain:
            name = blake2b(b"".join(_digests(root[-1].turns)), digest_size=8).hexdigest()
            root[0].dialogue_id = chain[0].dialogue_id = name


def _spoken(turns: list[_Turn]) -> list[_Turn]:
    return [turn for turn in turns if turn.role != "system"]


def _digests(turns: list[_Turn]) -> tuple[bytes, ...]:
    return tuple(turn.digest for turn in turns)


def _digest(message: Message) -> bytes:
    """Clients drop reasoning and the words beside a call, rename calls, and write JSON anew."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = calls or as_structure(message["content"].strip())
    if isinstance(content, str):  # The parts of a text may be joined in several ways.
        content = "".join(content.split())
    try:
        text = json.dumps([message["role"], without_nulls(content)], sort_keys=True)
    except ValueError:  # The text is JSON, but too deep.
        text = json.dumps([message["role"], message["content"]])
    return blake2b(text.encode(), digest_size=16).digest()


def _as_answered(repeated: Message, response: Message) -> Message:
    """The response as it was logged, with the ids by which later turns know its calls."""
    for call, copy in zip(response.get("tool_calls", ()), repeated.get("tool_calls", ()), strict=True):
        call["id"] = copy["id"]
    return response


def _all_tools(requests: list[_Request[Source]]) -> list[Tool]:
    """Every tool that was on offer, in its last form."""
    lists = dict.fromkeys(request.tools for request in reversed(requests))
    tools = {tool["function"]["name"]: tool for text in reversed(lists) for tool in json.loads(text)}
    return list(tools.values())
