"""Leave generation to vLLM or llama.cpp. They get tokens and give tokens, so templates and calls stay ours.

The engine writes freely, and each token is checked here. At the first that is not allowed, the engine is asked again
for that one token, from among those that are.

vLLM caches by an adapter's name, which therefore ends in a hash of the weights, and a `cache_salt` keeps clients apart.
Old versions stay loaded until it restarts. llama.cpp's prompt cache is turned off, since it mixes adapters up.
"""

from __future__ import annotations

import json
import math
import secrets
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import httpx2

from ..formats.likelihood import Step
from ..generation.confidence import TOP_TOKENS
from ..tuners.twa.stock import as_lora_tasks, used_factors, write_lora
from .errors import Refusal
from .export import file_stem
from .reload import ServedBank
from .sequence import Sampling, SequenceState
from .settings import ServeSettings

Json = dict[str, Any]
# llama.cpp parses what it writes, and its usual parser fails on text that starts or ends within a character.
NO_PARSER = json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})


class Link:
    """The connection to an engine. Whatever goes wrong on it is a `Refusal` with a status of 5xx."""

    def __init__(self, settings: ServeSettings) -> None:
        self._name = settings.engine
        self._timeout = settings.engine_timeout
        self._client = httpx2.Client(
            base_url=str(settings.engine_url).rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {settings.engine_api_key}"} if settings.engine_api_key else {},
            timeout=self._timeout,
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )
        self.close = self._client.close

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException as error:
            raise Refusal(
                504, f"The {self._name} engine was silent for {self._timeout:g} s.", "engine_timeout"
            ) from error
        except httpx2.HTTPError as error:
            raise Refusal(502, f"The {self._name} engine cannot be reached: {error}", "engine_unreachable") from error
        except (KeyError, TypeError, IndexError, AttributeError, json.JSONDecodeError) as error:
            raise self.failure(f"its answer cannot be read ({error!r})") from error

    def failure(self, cause: str) -> Refusal:
        return Refusal(502, f"The {self._name} engine failed: {cause:.400}", "engine_error")

    def accepts(self, path: str, body: Json) -> bool:
        return self._client.post(path, json=body).is_success

    def get(self, path: str) -> None:
        self._checked(self._client.get(path))

    def json(self, path: str, body: Json | None = None) -> Any:
        return self._checked(self._client.request("POST" if body else "GET", path, json=body)).json()

    def events(self, path: str, body: Json) -> Iterator[Json]:
        """Closing this drops the connection, which stops the engine's work."""
        with self._client.stream("POST", path, json=body | {"stream": True}) as response:
            for line in self._checked(response).iter_lines():
                if line.startswith("data: {"):
                    event = json.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise self.failure(str(event["error"]))
                    yield event

    def _checked(self, response: httpx2.Response) -> httpx2.Response:
        if not response.is_success:
            raise self.failure(f"status {response.status_code}, {response.read().decode(errors='replace')}")
        return response


class Dialect(Protocol):
    """One engine's API."""

    def adapter(self, served: ServedBank, task: str | None) -> Json:
        """The part of a request that runs this task and no other. It is asked anew, since the engine may restart."""

    def cache(self, scope: str) -> Json:
        """The part of a request that keeps the engine from reusing the prompts of other scopes."""

    def steps(self, request: Json, sampling: Sampling, count: int, among: Sequence[int] | None) -> Iterator[Step]:
        """Up to `count` tokens after the request's `prompt`."""


def _missing(task: str, advice: str) -> Refusal:
    return Refusal(503, f"The engine has no adapter for the task {task!r}. {advice}", "adapter_missing")


class VLlm:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._written = tempfile.TemporaryDirectory()

    def adapter(self, served: ServedBank, task: str | None) -> Json:
        if task is None:
            return {"model": self._models(are_adapters=False)[0]}
        name = served.adapter_names[task]
        if name not in self._models(are_adapters=True) and not self._loads(served, task, name):
            raise _missing(task, f"Start vLLM with --lora-modules {name}=FOLDER, or let it load adapters as it runs.")
        return {"model": name}

    def cache(self, scope: str) -> Json:
        return {"cache_salt": scope} if scope else {}

    def _models(self, are_adapters: bool) -> list[str]:
        return [
            each["id"] for each in self._link.json("/v1/models")["data"] if bool(each.get("parent")) == are_adapters
        ]

    def _loads(self, served: ServedBank, task: str, name: str) -> bool:
        """It can if it allows that, and sees our files. It refuses a name that another request has just loaded."""
        folder = served.export / file_stem(task) if served.export else Path(self._written.name, name)
        with self._lock:
            if not served.export and not folder.exists():
                bank = as_lora_tasks(served.bank, "be served by another engine")
                write_lora(folder, bank, used_factors(bank, task))
        body = {"lora_name": name, "lora_path": str(folder.resolve())}
        return self._link.accepts("/v1/load_lora_adapter", body) or name in self._models(are_adapters=True)

    def steps(self, request: Json, sampling: Sampling, count: int, among: Sequence[int] | None) -> Iterator[Step]:
        body = request | _sampling(sampling) | {"max_tokens": count, "repetition_penalty": 1.0, "ignore_eos": True}
        body |= {"logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True, "allowed_token_ids": among}
        for choice in (choice for event in self._link.events("/v1/completions", body) for choice in event["choices"]):
            found = choice["logprobs"] or {"tokens": [], "top_logprobs": []}
            for token, top in zip(found["tokens"], found["top_logprobs"], strict=True):
                yield _number(token), {_number(each): math.exp(value) for each, value in top.items()}


def _number(token: str) -> int:
    return int(token.removeprefix("token_id:"))


class LlamaCpp:
    def __init__(self, link: Link) -> None:
        self._link = link

    def adapter(self, served: ServedBank, task: str | None) -> Json:
        """Every adapter gets a scale: a request that names none runs them all."""
        loaded = {each["id"]: each for each in self._link.json("/lora-adapters")}
        stems = {number: PureWindowsPath(each["path"]).stem for number, each in loaded.items()}
        own = [number for number, stem in stems.items() if task and stem == file_stem(task)]
        if task is not None and len(own) != 1:
            raise _missing(task, f"Start llama-server with --lora {file_stem(task)}.gguf, and only one of that name.")
        if task is not None and loaded[own[0]].get("task_name", "") not in ("", served.adapter_names[task]):
            raise _missing(task, "It has another version of it. Export the bank again, and restart llama-server.")
        return {"lora": [{"id": number, "scale": float(number in own)} for number in stems]}

    def cache(self, scope: str) -> Json:
        """Its cache of prompts keeps neither scopes nor adapters apart."""
        return {"cache_prompt": False}

    def steps(self, request: Json, sampling: Sampling, count: int, among: Sequence[int] | None) -> Iterator[Step]:
        body = request | _sampling(sampling) | {"n_predict": count, "repeat_penalty": 1.0}
        body |= {"n_probs": TOP_TOKENS, "return_tokens": True, "samplers": ["temperature", "top_p"]}
        body |= {"logit_bias": [[token, 200.0] for token in among or ()], "chat_parser": NO_PARSER}
        given = 0
        for event in self._link.events("/completion", body):
            if event["tokens_predicted"] != given + len(event["tokens"]):
                break  # It sends nothing for a token that ends within a character.
            yield from _steps_in(event)
            given += len(event["tokens"])
        else:
            return
        yield from list(_steps_in(self._link.json("/completion", body)))[given:]


def _steps_in(answer: Json) -> Iterator[Step]:
    notes = answer.get("completion_probabilities", [])
    for token in answer["tokens"]:
        top = notes.pop(0)["top_logprobs"] if notes and notes[0]["id"] == token else []
        yield token, {each["id"]: math.exp(each["logprob"]) for each in top if each["logprob"] is not None}


def _sampling(sampling: Sampling) -> Json:
    """With each of the engines' own defaults turned off."""
    return {
        "temperature": sampling.temperature,
        "top_p": max(sampling.top_p, 1e-9),
        "top_k": 0,
        "min_p": 0.0,
        "seed": sampling.seed,
    }


class RemoteEngine:
    def __init__(self, settings: ServeSettings) -> None:
        self._link = Link(settings)
        self._dialect: Dialect = VLlm(self._link) if settings.engine == "vllm" else LlamaCpp(self._link)
        self._pool = ThreadPoolExecutor(settings.max_batch, "peft_tcl engine")

    def submit(self, sequence: SequenceState) -> Future[None]:
        return self._pool.submit(self._write, sequence)

    def check(self, served: ServedBank) -> None:
        with self._link.faults():
            self._link.get("/health")  # vLLM still lists its models once its engine has died.
            self._dialect.adapter(served, None)

    def close(self) -> None:
        self._pool.shutdown()
        self._link.close()

    def _write(self, sequence: SequenceState) -> None:
        plan = sequence.plan
        among = None
        with self._link.faults():
            adapter = {} if sequence.is_cancelled else self._dialect.adapter(plan.served, plan.task)
            while not (sequence.response or sequence.is_cancelled):
                if len(sequence.ids) < len(plan.opening) and (forced := sequence.forced()):
                    sequence.add(forced[0], {})
                    among = None
                else:
                    among = self._go_on(sequence, adapter, among)

    def _go_on(self, sequence: SequenceState, adapter: Json, among: list[int] | None) -> list[int] | None:
        """Take the engine's tokens. If one is not allowed and there is a choice, returns the allowed ones."""
        plan = sequence.plan
        start = len(sequence.ids)
        size = plan.served.router.model.config.get_text_config().vocab_size
        seed = secrets.randbits(31) if plan.sampling.seed is None else hash((plan.sampling.seed, start)) % (1 << 31)
        request = adapter | self._dialect.cache(plan.sender.scope) | {"prompt": [*plan.prompt.ids, *sequence.ids]}
        count = 1 if among else plan.max_tokens - start
        with closing(self._dialect.steps(request, replace(plan.sampling, seed=seed), count, among)) as steps:  # type: ignore[type-var]
            for token, top in steps:
                allowed = sequence.allowed(size)
                if allowed is not None and not allowed[token]:
                    if among:
                        raise self._link.failure("it chose a token outside those that it was allowed")
                    if forced := sequence.forced():  # with the chance that the model gave it, for the confidence
                        sequence.add(forced[0], top)
                        return None
                    return allowed.nonzero()[0].tolist()
                sequence.add(token, top)
                if sequence.response or sequence.is_cancelled:
                    break
        if len(sequence.ids) == start:
            raise self._link.failure("it gave no token")
        return None
