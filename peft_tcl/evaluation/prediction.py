"""Answer test examples with the task known and with the task routed. The router sees only what a caller would send."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..chat.notes import Notes
from ..chat.prompts import Prompt
from ..chat.records import RejectedRow, conversation_of
from ..chat.replies import Response
from ..generation.dense import DenseDecoder
from ..generation.dispatch import Dispatcher, Job
from ..generation.generator import Generator
from ..generation.packing import dense_decoder, longest_packed
from ..routing.router import RoutedOutput, Router
from ..routing.tasks import without_dropout
from ..routing.turns import user_turns
from ..tuners.sharding import is_sharded
from ..utils.grouping import grouped
from .matching import match, own_limit

logger = logging.getLogger(__name__)

BATCH_SIZE = 32
CHAT_BATCH_SIZE = 16

Row = Mapping[str, Any]


@dataclass(frozen=True)
class Options:
    """How to evaluate.

    Attributes:
        routing: Keyword arguments for `Router.choose`.
        routed: Evaluate with the task routed as well as known.
        scorer: Adds the dialogue metrics.
        matches: Say of a log's routed turns whether a server with an upstream would try them, as `is_matched`.
    """

    max_new_tokens: int
    num_beams: int = 1
    constrained: bool = True
    routing: Mapping[str, Any] = field(default_factory=dict)
    routed: bool = True
    scorer: str | None = None
    matches: bool = False


@dataclass(frozen=True)
class Case:
    """One reply to predict: a pair's completion, or an assistant's turn of a log.

    Attributes:
        row: What its row of the results starts with. That of a log has the `expected` message.
        tools: The log's tools, as JSON.
    """

    row: Row
    prompt: Prompt
    tools: str = "[]"

    @property
    def key(self) -> str:
        """All that the model reads."""
        return self.prompt if isinstance(self.prompt, str) else json.dumps([self.prompt, self.tools])

    def prediction_in(self, response: Response) -> object:
        return response.message if "expected" in self.row else response.text


@dataclass
class Cache:
    """What the model gave, by task, `Case.key` and perhaps completion. It holds while the task does not change."""

    answers: dict[tuple[str, str], object] = field(default_factory=dict)
    losses: dict[tuple[str, str], float] = field(default_factory=dict)
    completions: dict[tuple[str, str, str], tuple[float, int]] = field(default_factory=dict)
    likelihoods: dict[tuple[str, str], float] = field(default_factory=dict)  # of the answers


def without_labels(examples: Sequence[Row]) -> list[Row]:
    """The examples, to be predicted with the task routed only."""
    return [{**example, "task": None} for example in examples]


def cases_of(examples: Sequence[Row]) -> list[Case]:
    """One for each pair, and one for each assistant turn of a conversation, from the turns before it."""
    notes = Notes()
    cases = []
    for number, example in enumerate(examples):
        if not example.get("messages") and isinstance(example.get("prompt"), str):
            cases.append(Case({key: value for key, value in example.items() if key != "place"}, example["prompt"]))
            continue
        place = example.get("place") or f"Row {number}"
        try:
            conversation = conversation_of(example, notes, place)
        except RejectedRow:
            continue
        except ValueError as error:
            raise ValueError(f"{place}: {error}") from None
        for index, message in enumerate(conversation.messages):
            if message["role"] == "assistant" and message.get("weight", 1) and index:
                history = conversation.messages[:index]
                row = {"task": example["task"], "place": place, "turn": index + 1}
                row |= {"request": "".join(user_turns(history)[-1:]), "expected": message}
                row |= {"dialogue_id": example["dialogue_id"]} if example.get("dialogue_id") else {}
                cases.append(Case(row, history, json.dumps(conversation.tools)))
    notes.warn(logger)
    return cases


def predict(
    router: Router, cases: Sequence[Case], options: Options, cache: Cache | None = None
) -> list[dict[str, Any]]:
    """Each case's row, with what the model makes of it. No call is withheld, so that any floor can be judged.

    Under its own task, if that is learned, a row gets `prediction`, and a pair also `completion_nats` and
    `completion_tokens`. If it is routed, it gets `routed_task`, `routed_prediction` and `confidence`, and `answered_by`
    names the task that wrote that reply, if one did. Where all tasks share one model, that answers every row, and no
    task is routed to.

    The model is run once for each task and prompt, and not at all for those in the `cache`, which gains the new ones.
    """
    cache = cache or Cache()
    generator = Generator(router, _decoder(router, options))
    generation, new_tokens = generator.options(
        {"max_new_tokens": options.max_new_tokens, "num_beams": options.num_beams}
    )
    rows = [dict(case.row) for case in cases]
    own_tasks = _own_tasks(router, cases)
    _add_completion_losses(router, cases, own_tasks, rows, cache)
    prompts = router.encode([case.prompt for case in cases], new_tokens)
    dispatchers = {
        tools: Dispatcher(generator, json.loads(tools) or None, new_tokens) for tools in {case.tools for case in cases}
    }

    routes: list[RoutedOutput] = []
    if options.routed:
        for_routing = [dispatchers[case.tools].for_routing(prompt) for case, prompt in zip(cases, prompts, strict=True)]
        known = [[cache.losses.get((task, case.key), torch.nan) for task in router.tasks.names] for case in cases]
        routes = router.choose(for_routing, known=torch.tensor(known), **options.routing)
        if options.matches and (limit := own_limit(router)) < math.inf:
            for row, prompt in zip(rows, for_routing, strict=True):
                if "expected" in row:
                    row["is_matched"] = match(router, prompt, limit) is not None
    for case, row, routed in zip(cases, rows, routes, strict=False):
        cache.losses.update({(task, case.key): loss for task, loss in routed.losses.items()})
        if not router.tasks.single_model:
            row.update(routed_task=routed.task, confidence=routed.confidence)
    if not new_tokens:
        return rows

    for tools, numbers in grouped((case.tools, number) for number, case in enumerate(cases)).items():
        answers = _Answers(dispatchers[tools], cache)
        known_keys = {}
        routed_jobs = {}
        for number in numbers:
            case = cases[number]
            prompt = prompts[number]
            task = own_tasks[number]
            if task is not None:
                known_keys[number] = answers.ask(case, answers.dispatcher.job_under(task, prompt))
            if routes and (job := answers.dispatcher.job(prompt, routes[number])):
                routed_jobs[number] = job, answers.ask(case, job)
        answers.run(generation, options.constrained)
        for number in numbers:
            if number in known_keys:
                rows[number]["prediction"], _ = answers.of(known_keys[number])
            if number in routed_jobs:
                job, key = routed_jobs[number]
                prediction, likelihood = answers.of(key)
                last_job = answers.last_job(key, job)
                rows[number].update(routed_prediction=prediction, confidence=last_job.chance * likelihood)
                if not router.tasks.single_model:
                    rows[number]["answered_by"] = last_job.task
            elif routes:
                rows[number].update(routed_prediction=None if "expected" in rows[number] else "", confidence=0.0)
    return rows


def _decoder(router: Router, options: Options) -> DenseDecoder | None:
    """For chat logs on a CPU. An accelerator is better served by padded batches."""
    is_local = router.model.device.type == "cpu" and not is_sharded(router.model)
    if not (is_local and router.toolsets and options.max_new_tokens and options.num_beams == 1):
        return None
    with without_dropout(router.model):
        return None if longest_packed(router.model) else dense_decoder(router)


class _Answers:
    """Gathers the jobs of cases with the same tools, and runs each different one once."""

    def __init__(self, dispatcher: Dispatcher, cache: Cache) -> None:
        self.dispatcher = dispatcher
        # The base's jobs, turns of several parts, and prompts with tools that no task knows depend on the whole bank.
        self._by_routing = Cache()
        self._cache = Cache() if dispatcher.catalog and dispatcher.catalog.unknown else cache
        self._last_jobs: dict[tuple[str, str], Job] = {}  # that ended the turns of several parts
        self._waiting: dict[tuple[str, str], tuple[Case, Job]] = {}

    def ask(self, case: Case, job: Job) -> tuple[str, str]:
        """The key under which the answer will be."""
        names = self.dispatcher.router.tasks.names
        task = names[0] if self.dispatcher.router.tasks.single_model else job.task
        key = ("" if task is None or job.parts else task), case.key
        if key not in self._cache_for(key).answers:
            self._waiting.setdefault(key, (case, job))
        return key

    def run(self, generation: dict[str, Any], constrained: bool) -> None:
        jobs = [job for _, job in self._waiting.values()]
        batch_size = CHAT_BATCH_SIZE if any(job.offer for job in jobs) else BATCH_SIZE
        ended = self.dispatcher.run(jobs, generation, batch_size, constrained, min_confidence=0)
        for (key, (case, job)), (last_job, responses) in zip(self._waiting.items(), ended, strict=True):
            self._cache_for(key).answers[key] = case.prediction_in(responses[0])
            self._cache_for(key).likelihoods[key] = responses[0].likelihood
            if job.parts:
                self._last_jobs[key] = last_job

    def of(self, key: tuple[str, str]) -> tuple[object, float]:
        """The prediction, and its likelihood."""
        return self._cache_for(key).answers[key], self._cache_for(key).likelihoods.get(key, 1.0)

    def last_job(self, key: tuple[str, str], job: Job) -> Job:
        """The one that gave the answer."""
        return self._last_jobs.get(key, job)

    def _cache_for(self, key: tuple[str, str]) -> Cache:
        return self._cache if key[0] else self._by_routing


def _own_tasks(router: Router, cases: Sequence[Case]) -> list[str | None]:
    """The task to answer each case under when its task is known. None if that is not learned."""
    if router.tasks.single_model:
        return [router.tasks.names[0]] * len(cases)
    learned = set(router.tasks.names)
    return [case.row["task"] if case.row["task"] in learned else None for case in cases]


def _add_completion_losses(
    router: Router, cases: Sequence[Case], tasks: Sequence[str | None], rows: list[dict[str, Any]], cache: Cache
) -> None:
    """Task by task, so that a task's batches, and with them the rounding, do not depend on the other tasks."""
    pairs = [
        (row["task"], (row, (task, case.key, row["completion"])))
        for case, task, row in zip(cases, tasks, rows, strict=True)
        if task is not None and "expected" not in row
    ]
    for own in grouped(pairs).values():
        unscored = list(dict.fromkeys(key for _, key in own if key not in cache.completions))
        if unscored:
            names, prompts, completions = zip(*unscored, strict=True)
            cache.completions.update(zip(unscored, router.completion_losses(prompts, completions, names), strict=True))
        for row, key in own:
            row["completion_nats"], row["completion_tokens"] = cache.completions[key]
