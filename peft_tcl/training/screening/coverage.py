"""What is wrong with the logs as a whole, though each turn may be right. All of it is still learned."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping

from ...chat.messages import Function
from ...chat.notes import counted
from ...chat.renaming import properties_of
from .findings import Finding
from .logs import Call, Logs, Reply, by_tool

FEW_EXAMPLES = 10  # of a tool, or of the other side of a choice
REPEATED_SHARE = 0.05  # of the rows. Users repeat a few short requests by themselves.
LEAST_CHOICES = 20
ONE_WAY_SHARE = 0.85  # of the answers to a question
ONE_VALUE_SHARE = 0.95  # of a tool's calls


def duplicates(logs: Logs) -> Iterator[Finding]:
    first_places: dict[int, str] = {}
    repeated = []
    for row in logs.rows:
        if row.content in first_places:
            repeated.append(row)
        first_places.setdefault(row.content, row.place)
    if all(row.has_one_request for row in repeated) and len(repeated) < REPEATED_SHARE * len(logs.rows):
        return
    if repeated:
        first = repeated[0]
        what = f"{counted(len(repeated), 'duplicate row')}, each learned again"
        fix = "Delete the copies, unless they should count for more"
        yield Finding("duplicates", len(repeated), first.place, what, f"it repeats {first_places[first.content]}", fix)


def conflicts(logs: Logs, replies: list[Reply]) -> Iterator[Finding]:
    """Replies in words may differ, unless they are the completions of pairs."""
    firsts: dict[int, Reply] = {}
    differing: dict[int, Reply] = {}
    for reply in replies:
        first = firsts.setdefault(reply.history, reply)
        if first is not reply and _answer(first) != _answer(reply):
            differing.setdefault(reply.history, reply)
    if differing:
        history, other = next(iter(differing.items()))
        what = f"{counted(len(differing), 'request')} with different answers"
        detail = f"it is answered otherwise at {logs.place_of(other)}"
        fix = "Keep the right answer, or put what decides it in the messages"
        yield Finding("conflicts", len(differing), logs.place_of(firsts[history]), what, detail, fix)


def _answer(reply: Reply) -> tuple[int | None, list[str]]:
    return reply.text, sorted(json.dumps([call.name, call.arguments], sort_keys=True) for call in reply.calls)


def rare_tools(logs: Logs, learned: list[Call], own: Collection[str]) -> Iterator[Finding]:
    """Of the `own` tools, which may have no learned call at all. Whoever tries a handful of rows knows that."""
    counts = Counter(call.name for call in learned)
    rare = sorted((name for name in own if counts[name] < FEW_EXAMPLES), key=lambda name: (counts[name], name))
    if rare and len(logs.rows) >= FEW_EXAMPLES:
        first = next(call for call in logs.calls if call.name == rare[0])
        what = f"{counted(len(rare), 'tool')} with fewer than {FEW_EXAMPLES} calls to learn from"
        listed = ", ".join(f"{name!r} has {counts[name]}" for name in rare[:5]) + (", ..." if rare[5:] else "")
        yield Finding("few_examples", len(rare), logs.place_of(first), what, listed, "Add conversations that call them")


def one_way_choices(logs: Logs, replies: list[Reply], tools: Mapping[str, Function]) -> Iterator[Finding]:
    """A task learns to make such a choice the usual way, whatever the user says."""
    found = [*_answers_that_call(replies), *_fixed_values([call for each in replies for call in each.calls], tools)]
    if found:
        what = f"{counted(len(found), 'choice')} that the logs nearly always make one way"
        details = "; ".join(detail for _, detail in found[:3]) + ("; ..." if found[3:] else "")
        fix = "Add conversations that go the other way, or the task may ignore what the user says"
        yield Finding("one_way", len(found), logs.place_of(found[0][0]), what, details, fix)


def _answers_that_call(replies: list[Reply]) -> Iterator[tuple[Call | Reply, str]]:
    """A question may be worded in many ways, so all that often lead to one tool count together."""
    by_question: dict[str, list[Reply]] = defaultdict(list)
    for reply in replies:
        if reply.question:
            by_question[reply.question].append(reply)
    by_name: dict[str, list[Reply]] = defaultdict(list)
    for answers in sorted(by_question.values(), key=len, reverse=True):
        for name, count in Counter(each.calls[0].name for each in answers if each.calls).most_common(1):
            if len(answers) > 1 and 3 * count >= len(answers):
                by_name[name] += answers
    for name, answers in by_name.items():
        calling = [each for each in answers if each.calls and each.calls[0].name == name]
        if _is_one_way(len(calling), len(answers), ONE_WAY_SHARE):
            question = f"{answers[0].question} ...?"
            yield calling[0], f"{len(calling):,} of {len(answers):,} answers to {question!r} lead to {name!r}"


def _fixed_values(calls: list[Call], tools: Mapping[str, Function]) -> Iterator[tuple[Call | Reply, str]]:
    for name, own in by_tool(calls).items():
        for key, part in properties_of(tools[name]["parameters"]).items() if name in tools else ():
            if part.get("type") != "boolean" and len(part.get("enum", ())) < 2:
                continue
            given = [call for call in own if call.arguments.get(key) is not None]
            for value, count in Counter(repr(call.arguments[key]) for call in given).most_common(1):
                if _is_one_way(count, len(own), ONE_VALUE_SHARE):
                    yield given[0], f"{key!r} is {value:.40} in {count:,} of {len(own):,} calls of {name!r}"


def _is_one_way(count: int, total: int, share: float) -> bool:
    return total >= LEAST_CHOICES and count >= share * total and total - count < FEW_EXAMPLES
