"""The OpenAI endpoint's routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from .access import check_access
from .answers import LOCAL, STAMPS, Json, stamp_headers
from .chat_wire import ChatWire, StreamedReply
from .connection import dropped, read_body
from .errors import Refusal
from .gateway import Gateway
from .ledger import Ledger
from .planning import model_id
from .protocol import AUTO, BASE, ChatRequest, CompletionRequest, RouteRequest
from .responses.history import History, forget
from .responses.ids import is_own
from .responses.store import Store
from .responses.wire import ResponsesWire
from .service import Service, as_refusal
from .settings import ServeSettings
from .wire import Wire

METHODS = ["GET", "POST", "PUT", "PATCH", "DELETE"]

Answers = AsyncIterator[Json]


def create_app(settings: ServeSettings) -> FastAPI:
    """Load a bank, and build the app that serves it through OpenAI's API.

    Any number of copies can run. Of a conversation the app keeps only caches, and the responses that `/v1/responses` is
    to store. Copies share those through the folder `record`; without one, each has its own in memory.

    It looks for changes to the bank's folder. Requests under way finish on the old bank, which also stays if the new
    one cannot be loaded; the log and `peft_tcl_reloads_total` then say so. A change of base model takes a restart. In
    front of another engine no language model is loaded, so its loss settles no close routes, and penalties and
    `logit_bias` are refused.

    A request that cannot be honoured gets a 400, and so does a demanded call that breaks its schema or has an
    identifier that nobody said, with the code `invalid_tool_call`. A large body gets a 413, and a full queue a 429. A
    dead engine gives a 502, a missing adapter a 503, and silence for `engine_timeout` a 504. `/health` needs no key,
    and gives a 503 if anything is dead or stuck.

    With an upstream, the bank answers only calls that pass their task's threshold. All else under `/v1/` but
    `/v1/route` goes there, and so does whatever would have been one of those errors. `/health` then stays 200.

    Args:
        settings: The bank, the engine and the limits.

    Returns:
        An ASGI app, for Uvicorn or Ray Serve.

    Example:
        >>> from fastapi.testclient import TestClient
        >>> with TestClient(create_app(ServeSettings("bank"))) as client:
        ...     client.get("/health").status_code
        200
    """
    service = Service(settings)
    ledger = Ledger(settings, service.metrics)
    gateway = Gateway(service, ledger) if settings.upstream else None
    store = Store(settings.record)
    body_limit = settings.max_forward_bytes if gateway else settings.max_body_bytes
    started = int(time.time())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        if gateway:
            await gateway.close()
        await asyncio.to_thread(ledger.close)
        await asyncio.to_thread(service.close)

    async def admit(request: Request) -> None:
        check_access(request, settings)

    app = FastAPI(title="peft_tcl", lifespan=lifespan, openapi_url=None)
    app.state.service = service
    keyed = APIRouter(dependencies=[Depends(admit)])
    alone = APIRouter(dependencies=[Depends(admit)])  # the routes that an upstream takes over

    def refused(error: Exception) -> Refusal:
        refusal = Refusal(error.status_code, error.detail) if isinstance(error, HTTPException) else as_refusal(error)
        service.metrics.errors.labels(refusal.status).inc()
        return refusal

    async def on_error(request: Request, error: Exception) -> Response:
        refusal = refused(error)
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(refusal.status)
        return Response(json.dumps(refusal.body), refusal.status, headers, "application/json")

    for kind in (Refusal, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)

    async def streamed(wire: Wire, first: Json, rest: Answers) -> AsyncIterator[str]:
        async with aclosing(rest):  # type: ignore[type-var]
            yield wire.chunk(first)
            try:
                async for chunk in rest:
                    yield wire.chunk(chunk)
            except Exception as error:
                yield wire.failed(wire.worded(refused(error)))
            else:
                yield await wire.ended()

    async def generate(request: Request, wire: Wire, asked: ChatRequest | CompletionRequest) -> Response:
        answers = service.generate(asked, wire.size, partial(dropped, request))
        if settings.record and isinstance(asked, ChatRequest):
            answers = _recorded(ledger, wire.fields, service.reloader.current.versions, answers)
        if not asked.stream:
            (whole,) = [each async for each in answers]
            return _json(await wire.whole(whole), stamp_headers(whole))
        first = await anext(answers)
        headers = {"Cache-Control": "no-cache", **stamp_headers(first)}
        return StreamingResponse(streamed(wire, first, answers), headers=headers, media_type="text/event-stream")

    async def answer(request: Request, wire: Wire) -> Response:
        if gateway:
            return gateway.exchange(request, wire)
        try:
            return await generate(request, wire, wire.request())
        except Refusal as refusal:
            raise wire.worded(refusal) from None

    def models() -> dict[str, Json]:
        names = [AUTO, BASE, *map(model_id, service.reloader.current.bank.task_names)]
        return {name: {"id": name, "object": "model", "created": started, "owned_by": "peft_tcl"} for name in names}

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatWire(await read_body(request, body_limit), settings))

    @keyed.post("/v1/responses")
    async def respond(request: Request) -> Response:
        wire = await ResponsesWire.of(await read_body(request, body_limit), store, settings)
        if gateway and wire.is_background:  # Its answer comes by another request.
            return gateway.other(request, wire.forwarded())
        return await answer(request, wire)

    @keyed.api_route("/v1/responses/{path:path}", methods=METHODS)
    async def stored(request: Request, path: str) -> Response:
        is_deleted = request.method == "DELETE" and await asyncio.to_thread(forget, store, path)
        if is_deleted and is_own(path):
            return _json({"id": path, "object": "response", "deleted": True})
        if gateway:
            body = await read_body(request, body_limit)
            return gateway.other(request, await asyncio.to_thread(History(store, body_limit).for_upstream, body))
        message = "This server can only continue or delete a response that it has stored."
        raise Refusal(404, message, "unsupported_operation")

    @alone.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = await read_body(request, body_limit)
        return await generate(request, ChatWire(body, settings), CompletionRequest.read(body))

    @keyed.post("/v1/route")
    async def route(request: Request) -> Response:
        body = await read_body(request, settings.max_body_bytes)
        return _json(await service.route(RouteRequest.read(body), len(body)))

    @alone.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": list(models().values())})

    @alone.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        found = models().get(name)
        if found is None:
            raise Refusal(404, f"There is no model {name!r:.80}. See /v1/models.", "model_not_found", "model")
        return _json(found)

    @keyed.get("/metrics")
    async def metrics() -> Response:
        if gateway:
            service.metrics.show_suspended(await asyncio.to_thread(gateway.handover.suspended))
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        try:
            await asyncio.to_thread(service.check)
        except Refusal as error:
            if gateway:  # Its requests are still answered.
                return _json({"status": "forwarding"})
            raise Refusal(503, "The engine does not answer.", "engine_unreachable") from error
        return _json({"status": "ok"})

    if gateway:

        @keyed.api_route("/v1/{path:path}", methods=METHODS)
        async def other(request: Request) -> Response:
            return gateway.other(request, await read_body(request, body_limit))

    else:
        app.include_router(alone)
    app.include_router(keyed)
    return app


async def _recorded(ledger: Ledger, fields: Json | None, versions: Mapping[str, str], answers: Answers) -> Answers:
    """The answers of a server with no upstream, as they pass."""
    exchange = ledger.begin(fields)
    exchange.source = LOCAL
    streamed = StreamedReply()
    stamp: Json = {}
    try:
        async with aclosing(answers):  # type: ignore[type-var]
            async for answer in answers:
                exchange.status = 200
                stamp |= {name: answer[name] for name in STAMPS if name in answer}
                if answer["object"] == "chat.completion":
                    exchange.bank_response = answer
                else:
                    streamed.add(answer)
                yield answer
        exchange.outcome = "complete"
    except Refusal as refusal:
        exchange.status = exchange.status or refusal.status
        exchange.outcome = "dropped" if refusal.status == 499 else "failed"
        raise
    finally:
        exchange.bank_response = exchange.bank_response or (streamed.completion and streamed.completion | stamp)
        exchange.version = versions.get(str(stamp.get("task")))
        ledger.settle(exchange)


def _json(content: Json, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(content), headers=headers, media_type="application/json")
