"""The OpenAI endpoint's routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from functools import partial

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .access import check_access
from .answers import Json
from .errors import Refusal
from .planning import model_id
from .protocol import AUTO, BASE, ChatRequest, CompletionRequest, RouteRequest
from .service import Service, as_refusal
from .settings import ServeSettings

BODY_SECONDS = 30


def create_app(settings: ServeSettings) -> FastAPI:
    """Load a bank, and build the app that serves it through OpenAI's API.

    The app keeps nothing of a conversation but caches, so any number of copies can run. It looks for changes to the
    bank's folder. Requests under way finish on the old bank, which also stays if the new one cannot be loaded; the log
    and `peft_tcl_reloads_total` then say so. A change of base model takes a restart. In front of another engine no
    language model is loaded, so its loss settles no close routes, and penalties and `logit_bias` are refused.

    A request that cannot be honoured gets a 400, and so does a demanded call that breaks its schema, with the code
    `invalid_tool_call`. A large body gets a 413, and a full queue a 429. A dead engine gives a 502, a missing adapter
    a 503, and silence for `engine_timeout` a 504. `/health` needs no key, and gives a 503 if anything is dead or stuck.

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
    started = int(time.time())

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.close)

    async def admit(request: Request) -> None:
        check_access(request, settings)

    app = FastAPI(title="peft_tcl", lifespan=lifespan, openapi_url=None)
    app.state.service = service
    keyed = APIRouter(dependencies=[Depends(admit)])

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

    async def streamed(first: Json, rest: AsyncIterator[Json]) -> AsyncIterator[str]:
        async with aclosing(rest):  # type: ignore[type-var]
            yield _event(first)
            try:
                async for chunk in rest:
                    yield _event(chunk)
            except Exception as error:
                yield _event(refused(error).body)
            else:
                yield "data: [DONE]\n\n"

    async def generate(kind: type[ChatRequest | CompletionRequest], request: Request) -> Response:
        body = await _body(request, settings.max_body_bytes)
        asked = kind.read(body)
        answers = service.generate(asked, len(body), partial(_dropped, request))
        if not asked.stream:
            return _json(*[whole async for whole in answers])
        chunks = streamed(await anext(answers), answers)
        return StreamingResponse(chunks, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    def models() -> dict[str, Json]:
        names = [AUTO, BASE, *map(model_id, service.reloader.current.bank.task_names)]
        return {name: {"id": name, "object": "model", "created": started, "owned_by": "peft_tcl"} for name in names}

    @keyed.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(ChatRequest, request)

    @keyed.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await generate(CompletionRequest, request)

    @keyed.post("/v1/route")
    async def route(request: Request) -> Response:
        body = await _body(request, settings.max_body_bytes)
        return _json(await service.route(RouteRequest.read(body), len(body)))

    @keyed.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": list(models().values())})

    @keyed.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        found = models().get(name)
        if found is None:
            raise Refusal(404, f"There is no model {name!r:.80}. See /v1/models.", "model_not_found", "model")
        return _json(found)

    @keyed.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")
    async def health() -> Response:
        try:
            await asyncio.to_thread(service.check)
        except Refusal as error:
            raise Refusal(503, "The engine does not answer.", "engine_unreachable") from error
        return _json({"status": "ok"})

    app.include_router(keyed)
    return app


async def _body(request: Request, limit: int) -> bytes:
    too_large = Refusal(
        413, f"The request is larger than {limit} bytes, which is this server's limit.", "request_too_large"
    )
    if int(request.headers.get("content-length") or 0) > limit:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > limit:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, f"The request did not arrive whole within {BODY_SECONDS} s.") from None
    return bytes(body)


async def _dropped(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass


def _json(content: Json) -> Response:
    return Response(json.dumps(content), media_type="application/json")


def _event(content: object) -> str:
    return f"data: {json.dumps(content)}\n\n"
