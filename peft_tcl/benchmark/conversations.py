"""Score a bank on chat logs: each assistant turn is predicted from the logged turns before it."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from accelerate import Accelerator
from peft import PeftModel
from transformers import PreTrainedTokenizerBase

from ..chat.messages import Message, checked_messages
from ..chat.notes import Notes
from ..chat.records import RejectedRow, conversation_of
from ..dialogue.grouping import grouped
from ..dialogue.scoring import TaskScores, routing_accuracy
from ..routing.confidence import confidence
from ..routing.dispatch import Dispatcher
from ..routing.router import Router
from ..routing.turns import user_turns
from .coverage import Outcome

logger = logging.getLogger(__name__)

BATCH_SIZE = 16


def predict_turns(
    model: PeftModel,
    tokenizer: PreTrainedTokenizerBase,
    rows: Sequence[Mapping[str, Any]],
    *,
    routing: Mapping[str, Any] | None = None,
    constrained: bool = True,
    accelerator: Accelerator | None = None,
    progress: bool = False,
    **generation: object,
) -> list[dict[str, Any]]:
    """For each assistant turn of the rows: its `task`, `place` and `turn`, the user's last `request`, the `expected`
    message, the `prediction` with the task known, and the `routed_task`, `routed_prediction` and `confidence`. The
    router sees only the turns before it, and the row's tools. No call is withheld, so that any floor can be judged.
    """
    router = Router(model, tokenizer, accelerator=accelerator, progress=progress)
    options, new_tokens = router.options(generation)
    turns, histories, tools = _logged_turns(rows)
    prompts = router.encode(histories, new_tokens)
    by_tools = {text: Dispatcher(router, json.loads(text) or None, new_tokens) for text in dict.fromkeys(tools)}
    dispatchers = [by_tools[text] for text in tools]
    routes = router.choose(list(map(Dispatcher.for_routing, dispatchers, prompts)), **routing or {})
    for turn, routed in zip(turns, routes, strict=True) if not router.tasks.single_model else ():
        turn["routed_task"], turn["confidence"] = routed.task, routed.confidence
    for text, dispatcher in by_tools.items() if new_tokens else ():
        own = [row for row in range(len(turns)) if tools[row] == text]
        known = {row: dispatcher.job_under(turns[row]["task"], prompts[row]) for row in own}
        routed_jobs = {row: job for row in own if (job := dispatcher.job(prompts[row], routes[row]))}
        others = {row: job for row, job in routed_jobs.items() if job.request != known[row].request or job.parts}
        ended = dispatcher.run([*known.values(), *others.values()], options, BATCH_SIZE, constrained, min_confidence=0)
        with_task = dict(zip(known, ended, strict=False))
        without_task = dict(zip(others, ended[len(known) :], strict=True))
        for row in own:
            _, (response, *_) = with_task[row]
            turns[row] |= {"prediction": response.message, "routed_prediction": None, "confidence": 0.0}
            if job := routed_jobs.get(row):
                job, (response, *_) = without_task.get(row, (job, [response]))
                turns[row]["routed_prediction"] = response.message
                turns[row]["confidence"] = confidence(job.chance, response.likelihood)
    return turns


def _logged_turns(rows: Sequence[Mapping[str, Any]]) -> tuple[list[dict[str, Any]], list[list[Message]], list[str]]:
    """Each assistant turn, the messages before it, and its row's tools as JSON."""
    notes, turns, histories, tools = Notes(), [], [], []
    for number, row in enumerate(rows):
        place = row.get("place") or f"Row {number}"
        try:
            conversation = conversation_of(row, notes, place)
        except RejectedRow:
            continue
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        messages, listed = conversation.messages, json.dumps(conversation.tools)
        for index, message in enumerate(messages):
            if message["role"] == "assistant" and message.get("weight", 1) and index:
                said = {"request": "".join(user_turns(messages[:index])[-1:]), "expected": message}
                turns.append({"task": row["task"], "place": place, "turn": index + 1, **said})
                histories.append(messages[:index])
                tools.append(listed)
    notes.warn(logger)
    return turns, histories, tools


def outcomes_of_turns(turns: Sequence[Mapping[str, Any]]) -> list[Outcome]:
    """Where a task's log has calls, the bank's calls are ranked. Otherwise its text is, and must match exactly."""
    callers = {turn["task"] for turn in turns if "tool_calls" in turn["expected"]}
    outcomes = []
    for turn in (turn for turn in turns if "confidence" in turn):
        task = turn.get("routed_task", turn["task"])
        expected, found = _gist(turn["expected"]), _gist(turn.get("routed_prediction", turn["expected"]))
        is_right = task == turn["task"] and expected == found
        is_words = task in callers and "routed_prediction" in turn and isinstance(found, str)
        outcomes.append(Outcome(turn["request"], turn["task"], task, turn["confidence"], is_right, not is_words))
    return outcomes


def score_turns(turns: Sequence[Mapping[str, Any]]) -> dict[str, TaskScores]:
    """Percentages for each task. `exact_match` is over all turns. `exact_calls` is over those whose log has calls, and
    asks for the same tools with the same arguments, in any order. `needless_calls` is over the others.
    """
    scores = {}
    for task, own in grouped((turn["task"], turn) for turn in turns).items():
        known, routed = _metrics(own, "prediction"), _metrics(own, "routed_prediction")
        if "routed_task" in own[0]:
            routed["routing_accuracy"] = routing_accuracy([task] * len(own), [turn["routed_task"] for turn in own])
        scores[task] = TaskScores(examples=len(own), known=known, routed=routed)
    return scores


def _metrics(turns: Sequence[Mapping[str, Any]], column: str) -> dict[str, float]:
    if column not in turns[0]:
        return {}
    pairs = [(_gist(turn["expected"]), _gist(turn[column])) for turn in turns]
    outcomes = {
        "exact_match": [expected == found for expected, found in pairs],
        "exact_calls": [expected == found for expected, found in pairs if isinstance(expected, list)],
        "needless_calls": [isinstance(found, list) for expected, found in pairs if not isinstance(expected, list)],
    }
    return {name: 100 * fmean(each) for name, each in outcomes.items() if each}


def _gist(message: Mapping[str, object] | None) -> str | list[str]:
    """A message's calls if it has any, and else its text."""
    (checked,) = checked_messages([message or {"role": "assistant", "content": ""}])
    calls = sorted(json.dumps(call["function"], sort_keys=True) for call in checked.get("tool_calls", ()))
    return calls or checked["content"].strip()
