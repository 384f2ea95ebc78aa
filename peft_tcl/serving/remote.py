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
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, Protocol

import httpx2
import numpy as np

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
VLLM_MAX_LISTED = 1024  # tokens in `allowed_token_ids`, and in `logit_bias`. With more, vLLM's engine dies.
VLLM_TRIES = 3  # with some tokens banned, before all the allowed ones are gone through

Steps = Generator[Step, None, None]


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

    def post(self, path: str, body: Json) -> httpx2.Response:
        return self._client.post(path, json=body)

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

    def context(self) -> int:
        """The most tokens that it takes in a prompt and its reply together."""

    def steps(self, request: Json, count: int) -> Steps:
        """Up to `count` tokens after the request's `prompt`."""

    def step_among(self, request: Json, allowed: np.ndarray) -> Step | None:
        """One token of those that the mask allows."""


def _missing(task: str, advice: str) -> Refusal:
    return Refusal(503, f"The engine has no adapter for the task {task!r}. {advice}", "adapter_missing")


class VLlm:
    def __init__(self, link: Link) -> None:
        self._link = link
        self._lock = threading.Lock()
        self._written = tempfile.TemporaryDirectory()

    def adapter(self, served: ServedBank, task: str | None) -> Json:
        if task is None:
            return {"model": self._base()["id"]}
        name = served.adapter_names[task]
        if not self._has(name):
            self._load(served, task, name)
        return {"model": name}

    def cache(self, scope: str) -> Json:
        return {"cache_salt": scope} if scope else {}

    def context(self) -> int:
        return self._base()["max_model_len"]

    def _base(self) -> Json:
        bases = [each for each in self._link.json("/v1/models")["data"] if not each.get("parent")]
        return bases[0]

    def _has(self, adapter: str) -> bool:
        return any(each["id"] == adapter and each.get("parent") for each in self._link.json("/v1/models")["data"])

    def _load(self, served: ServedBank, task: str, name: str) -> None:
        """It can if it allows that, and sees our files. It refuses a name that another request has just loaded."""
        folder = served.export / file_stem(task) if served.export else Path(self._written.name, name)
        with self._lock:
            if not served.export and not folder.exists():
                bank = as_lora_tasks(served.bank, "be served by another engine")
                write_lora(folder, bank, used_factors(bank, task))
        answer = self._link.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.resolve())})
        if answer.is_success or self._has(name):
            return
        if '"error"' in answer.text:  # Without that, it has no such route.
            raise _missing(task, f"vLLM refused to load it: {answer.json()['error']['message']:.400}")
        raise _missing(task, f"Start vLLM with --lora-modules {name}=FOLDER, or let it load adapters as it runs.")

    def steps(self, request: Json, count: int) -> Steps:
        body = request | {"max_tokens": count, "repetition_penalty": 1.0, "ignore_eos": True}
        body |= {"logprobs": TOP_TOKENS, "return_tokens_as_token_ids": True}
        for choice in (choice for event in self._link.events("/v1/completions", body) for choice in event["choices"]):
            found = choice["logprobs"] or {"tokens": [], "top_logprobs": []}
            for token, top in zip(found["tokens"], found["top_logprobs"], strict=True):
                likeliest = sorted(top, key=top.get, reverse=True)[:TOP_TOKENS]  # It adds the chosen one to them.
                yield _number(token), {_number(each): math.exp(top[each]) for each in likeliest}

    def step_among(self, request: Json, allowed: np.ndarray) -> Step | None:
        """Too many to list are first tried by banning others. Failing that, the winners of short lists meet."""
        tokens = allowed.nonzero()[0].tolist()
        if len(tokens) > VLLM_MAX_LISTED:
            found = self._step_by_banning(request, allowed)
            if found:
                return found
        while len(tokens) > VLLM_MAX_LISTED:
            lists = [tokens[start : start + VLLM_MAX_LISTED] for start in range(0, len(tokens), VLLM_MAX_LISTED)]
            winners = [_only(self.steps(request | {"allowed_token_ids": each}, 1)) for each in lists]
            tokens = [winner[0] for winner in winners if winner]
        return _only(self.steps(request | {"allowed_token_ids": tokens}, 1))

    def _step_by_banning(self, request: Json, allowed: np.ndarray) -> Step | None:
        banned = (~allowed).nonzero()[0].tolist()
        for _ in range(VLLM_TRIES):
            found = _only(self.steps(request | {"logit_bias": dict.fromkeys(banned[:VLLM_MAX_LISTED], -100)}, 1))
            if found is None or allowed[found[0]]:
                return found
            token, top = found
            banned = [each for each in (token, *top) if not allowed[each]] + banned
        return None


def _only(steps: Steps) -> Step | None:
    """The stream is read to its end, so that the engine takes the request for finished."""
    return next(iter(list(steps)), None)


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

    def context(self) -> int:
        """That of one slot."""
        return self._link.json("/props")["default_generation_settings"]["n_ctx"]

    def step_among(self, request: Json, allowed: np.ndarray) -> Step | None:
        """It is sent the shorter list. A bias of `false` bans a token."""
        is_most = allowed.mean() > 0.5
        listed = (~allowed if is_most else allowed).nonzero()[0].tolist()
        return _only(
            self.steps(request | {"logit_bias": [[token, False if is_most else 200.0] for token in listed]}, 1)
        )

    def steps(self, request: Json, count: int) -> Steps:
        body = request | {"n_predict": count, "repeat_penalty": 1.0, "chat_parser": NO_PARSER}
        body |= {"n_probs": TOP_TOKENS, "return_tokens": True, "samplers": ["temperature", "top_p"]}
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
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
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
        if sequence.is_cancelled:
            return
        with self._link.faults():
            request = self._dialect.adapter(plan.served, plan.task) | self._dialect.cache(plan.sender.scope)
            context = self._dialect.context()
            if len(plan.prompt.ids) >= context:
                message = f"The prompt has {len(plan.prompt.ids)} tokens, and the engine's context has {context}."
                raise Refusal(400, f"{message} Shorten it.", "context_length_exceeded", "messages")
            sequence.max_tokens = min(sequence.max_tokens, context - len(plan.prompt.ids))
            while not (sequence.response or sequence.is_cancelled):
                if len(sequence.ids) < len(plan.opening) and (forced := sequence.forced()):
                    sequence.add(forced[0], {})
                else:
                    self._go_on(sequence, request)

    def _go_on(self, sequence: SequenceState, request: Json) -> None:
        """Take the engine's tokens up to the first that is not allowed, and an allowed one in its place."""
        start = len(sequence.ids)
        size = sequence.plan.served.router.model.config.get_text_config().vocab_size
        with closing(self._dialect.steps(request | _continuation(sequence), sequence.max_tokens - start)) as steps:
            for token, top in steps:
                allowed = sequence.allowed(size)
                if allowed is not None and not allowed[token]:
                    break
                sequence.add(token, top)
                if sequence.response or sequence.is_cancelled:
                    return
            else:
                if len(sequence.ids) == start:
                    raise self._link.failure("it gave no token")
                return
        forced = sequence.forced()
        if forced:  # with the chance that the model gave it, for the confidence
            sequence.add(forced[0], top)
            return
        found = self._dialect.step_among(request | _continuation(sequence, is_second=True), allowed)
        if found is None or not allowed[found[0]]:
            raise self._link.failure("it chose none of the tokens that it was allowed")
        sequence.add(*found)


def _continuation(sequence: SequenceState, is_second: bool = False) -> Json:
    """The part of a request that goes on from the reply so far. A second draw for one token has a seed of its own."""
    sampling = sequence.plan.sampling
    own_seed = hash((sampling.seed, len(sequence.ids), is_second)) % (1 << 31)
    seed = secrets.randbits(31) if sampling.seed is None else own_seed
    return _sampling(replace(sampling, seed=seed)) | {"prompt": [*sequence.plan.prompt.ids, *sequence.ids]}
