"""Run annotated dialogues forward on the model's own states, and score every turn."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from statistics import fmean
from typing import Any

import torch
from accelerate import Accelerator
from torch import nn
from tqdm.auto import trange
from transformers import PreTrainedTokenizerBase

from ..dialogue.examples import RESULT_MARKER
from ..dialogue.scoring import TaskScores, score_column, score_states
from ..formats.state_tracking.calls import Call, format_calls
from ..formats.state_tracking.dialogues import Dialogue
from ..formats.state_tracking.state import Exchange, annotated_exchanges, one_line
from ..generation.packing import packed
from ..routing.batching import run_batches
from ..routing.tasks import without_dropout
from ..routing.viterbi import SWITCH_COST
from ..utils.grouping import grouped
from .decoding import MAX_NEW_TOKENS, Decoder, Tracked
from .lines import Reading
from .rereading import missed_turns
from .routes import route_dialogues

# A task, and the turns that went to it: the user's text, then the corpus's result and reply. No state is among them.
Thread = tuple[str, tuple[tuple[str, tuple[Call, ...], str], ...]]
Place = tuple[Thread, int]  # a thread, and a step of it


def predict_dialogues(
    model: nn.Module,
    tokenizer: PreTrainedTokenizerBase,
    dialogues: Sequence[Dialogue],
    *,
    constrained: bool = True,
    routed: bool = True,
    replies: bool = True,
    switch_cost: float = SWITCH_COST,
    threshold: float | None = None,
    max_new_tokens: int = MAX_NEW_TOKENS,
    batch_size: int = 32,
    accelerator: Accelerator | None = None,
    progress: bool = False,
) -> list[dict[str, Any]]:
    """Run annotated dialogues forward, and predict each turn's state and reply.

    The model reads the corpus's utterances, since those are what the user answered, and its own earlier states.

    Args:
        model: A model whose bank has learned the dialogues' tasks with `train_dialogues`.
        tokenizer: The base model's tokenizer.
        dialogues: The test dialogues.
        routed: Also predict with the task routed, and not only with the task known.
        replies: Also predict the replies.
        constrained, switch_cost, threshold, max_new_tokens: As in `Assistant`.
        batch_size: The turns that are generated at once.
        accelerator, progress: As in `score_tasks`.

    Returns:
        A row for each turn that has a call (`kind="api"`), and for each reply (`"response"`). `completion` is the gold
        call or reply, and `prediction` the model's; `routed` adds `routed_task` and `routed_prediction`. An `api` row
        also has the `change` that the model wrote, whether it is `valid`, and whether it was `cut_short`. Where a
        stream lists its states, as `sgd15` does, every turn also has a `state` row, which maps slots to values.

    Example:
        >>> dialogues = read_dialogues("dialogues.jsonl")
        >>> outputs = train_dialogues(trainer, dialogues)
        >>> predict_dialogues(model, tokenizer, dialogues["taxi"][:1], max_new_tokens=8)[0]["completion"]
        'Ride(to_city="Ely")'
    """
    decoder = Decoder(model, tokenizer, constrained, max_new_tokens, batch_size, accelerator)
    unknown = [dialogue.task for dialogue in dialogues if dialogue.task not in decoder.schemas]
    if unknown:
        raise ValueError(
            f"The bank has not learned {unknown[0]!r} in the stateful format; its dialogue tasks are "
            f"{list(decoder.schemas)}. Train it with train_dialogues (--mode stateful)."
        )
    spoken = [
        [(one_line(user.text), system.calls, one_line(system.text)) for user, system in dialogue.exchanges()]
        for dialogue in dialogues
    ]
    choices: dict[str, Sequence[Sequence[str | None]]] = {
        "prediction": [[dialogue.task] * len(turns) for dialogue, turns in zip(dialogues, spoken, strict=True)]
    }
    close: list[list[frozenset[str]]] = [[frozenset()] * len(turns) for turns in spoken]
    if routed:
        choices["routed_prediction"], close = route_dialogues(decoder, dialogues, switch_cost, threshold)

    places: dict[tuple[str, int, int], Place] = {}  # by column, dialogue and turn
    for column, chosen in choices.items():
        for number, (tasks, turns) in enumerate(zip(chosen, spoken, strict=True)):
            for task, indexes in _turns_read(tasks, close[number], decoder.schemas).items():
                thread = (task, tuple(turns[index] for index in indexes))
                own = [(step, index) for step, index in enumerate(indexes) if tasks[index] == task]
                places.update({(column, number, index): (thread, step) for step, index in own})
    outputs = _run(decoder, list(dict.fromkeys(thread for thread, _ in places.values())), replies, progress)

    rows = []
    for number, dialogue in enumerate(dialogues):
        for index, (user, system) in enumerate(dialogue.exchanges()):
            common = {"task": dialogue.task, "dialogue_id": dialogue.id, "turn": index}
            api = {**common, "kind": "api", "prompt": user.text, "completion": format_calls(user.calls)}
            prompt = f"{RESULT_MARKER} {format_calls(system.calls)}".rstrip()
            response = {**common, "kind": "response", "prompt": prompt, "completion": system.text.strip()}
            state = {**api, "kind": "state", "completion": {slot: list(values) for slot, values in user.listed or ()}}
            for column in choices:
                tracked, reply = outputs[place] if (place := places.get((column, number, index))) else (None, "")
                api[column], response[column] = format_calls(tracked.state.calls if tracked else ()), reply
                state[column] = tracked.state.slots if tracked else {}
                if tracked and column == "prediction":
                    api.update(change=tracked.change, valid=tracked.valid, cut_short=tracked.cut_short)
            if routed:
                for row in (api, response, state):
                    row["routed_task"] = choices["routed_prediction"][number][index]
            rows += [state] if user.listed is not None else []
            rows += [api] if user.calls else []
            rows += [response] if replies and decoder.schemas[dialogue.task].replies and system.text.strip() else []
    return rows


def _turns_read(
    tasks: Sequence[str | None], close: Sequence[frozenset[str]], known: Collection[str]
) -> dict[str, list[int]]:
    """For each of the `known` tasks that a conversation reaches, the turns that it reads."""
    read: dict[str, list[int]] = {}
    for index, task in enumerate(tasks):
        if task is not None and task in known:
            own = read.setdefault(task, [])
            own += [*missed_turns(task, close[:index], own[-1] + 1 if own else 0), index]
    return read


def _run(decoder: Decoder, threads: list[Thread], replies: bool, progress: bool) -> dict[Place, tuple[Tracked, str]]:
    """The state and the reply at each place. On a CPU, a batch of threads runs to its end on what it has read."""
    model = decoder.router.model
    with without_dropout(model), packed(decoder.router) if model.device.type == "cpu" else nullcontext() as remembers:
        if not remembers:
            return _run_together(decoder, threads, replies, False, progress)

        def run(batch: list[int]) -> list[dict[Place, tuple[Tracked, str]]]:
            outputs = _run_together(decoder, [threads[index] for index in batch], replies, True, False)
            return [outputs, *[{}] * (len(batch) - 1)]

        order = sorted(range(len(threads)), key=lambda index: len(threads[index][1]))
        size = decoder.batch_size
        batches = [order[first : first + size] for first in range(0, len(order), size)]
        parts = run_batches(run, batches, decoder.router.accelerator, "Dialogues" if progress else None)
        return {place: output for part in parts for place, output in part.items()}


def _run_together(
    decoder: Decoder, threads: list[Thread], replies: bool, remembers: bool, progress: bool
) -> dict[Place, tuple[Tracked, str]]:
    """All threads take their first turn together, then the second."""
    histories: list[list[Exchange]] = [[] for _ in threads]
    readings = {thread: Reading() for thread in threads if remembers}
    outputs = {}
    for step in trange(max((len(turns) for _, turns in threads), default=0), desc="Turns", disable=not progress):
        active = [(thread, past) for thread, past in zip(threads, histories, strict=True) if step < len(thread[1])]
        own = [readings[thread] for thread, _ in active if remembers]
        states = decoder.track([(task, past, turns[step][0]) for (task, turns), past in active], own)
        asked = {}
        for (thread, past), tracked in zip(active, states, strict=True):
            user, result, reply = thread[1][step]
            exchange = Exchange(user, tracked.state, result)
            if replies and reply and decoder.schemas[thread[0]].replies:
                asked[thread] = [*past, exchange]
            past.append(replace(exchange, reply=reply))
        # A reply to a result is worded from that result alone.
        own = [Reading() if past[-1].result else readings[thread] for thread, past in asked.items() if remembers]
        worded = dict(zip(asked, decoder.word(list(asked.values()), readings=own), strict=True))
        for (thread, _), tracked in zip(active, states, strict=True):
            outputs[thread, step] = tracked, worded.get(thread, "")
    return outputs


def score_dialogues(rows: Sequence[Mapping[str, Any]], scorer: str = "strict") -> dict[str, TaskScores]:
    """Score the rows of `predict_dialogues`.

    Args:
        rows: Those rows.
        scorer: `"strict"` or `"todcl"`, as in `score_predictions`.

    Returns:
        For each task, its number of `examples`, and the percentages under `known` and `routed`. `jga` is that of the
        `state` rows if there are any, and else that of the calls.

    Example:
        >>> row = {"task": "taxi", "kind": "api", "prompt": "To Ely", "completion": 'Go(to="Ely")', "valid": True}
        >>> score_dialogues([{**row, "prediction": 'Go(to="Ely")'}])["taxi"]["known"]["jga"]
        100.0
    """
    scores = {}
    for task, own in grouped((row["task"], row) for row in rows).items():
        states, others = ([row for row in own if (row["kind"] == "state") == wanted] for wanted in (True, False))
        known = _scores(states, others, "prediction", scorer)
        routed = {}
        valid = [row["valid"] for row in own if row["kind"] == "api"]
        if valid:
            known["valid_calls"] = 100 * fmean(valid)
        if "routed_task" in own[0]:
            routed = _scores(states, others, "routed_prediction", scorer)
            routed["routing_accuracy"] = 100 * fmean(row["routed_task"] == task for row in states or others)
        scores[task] = TaskScores(examples=len(states or others), known=known, routed=routed)
    return scores


def _scores(
    states: Sequence[Mapping[str, Any]], others: Sequence[Mapping[str, Any]], column: str, scorer: str
) -> dict[str, float]:
    scores = score_column(others, column, scorer) if others else {}
    if states:
        scores |= score_states([row["completion"] for row in states], [row[column] for row in states])
    return scores


def state_losses(
    model: nn.Module, tokenizer: PreTrainedTokenizerBase, dialogues: Sequence[Dialogue]
) -> dict[str, float]:
    """Each task's loss for a token of its `Call` lines, when the lines before it are the gold ones."""
    decoder = Decoder(model, tokenizer, constrained=False)
    losses = {}
    for task, own in grouped((each.task, list(annotated_exchanges(each))) for each in dialogues).items():
        sequences = [one for each in own for one in decoder.transcripts[task].training_sequences(each, replies=False)]
        rows = [(torch.tensor(each.ids[:-1]), torch.tensor(each.labels[1:]), task) for each in sequences]
        nats, tokens = zip(*decoder.router.loss_sums(rows, "Scoring"), strict=True)
        losses[task] = sum(nats) / sum(tokens)
    return losses
