"""Serve a bank through OpenAI's API. A client's `model` is auto, base or a task.

peft-tcl serve bank
peft-tcl serve bank --upstream https://api.openai.com/v1 --record traffic/
peft-tcl serve bank --engine vllm --engine-url http://127.0.0.1:8001

Changes to the bank's folder go live as it runs. SIGTERM lets the replies under way finish. The two keys can also be
given as PEFT_TCL_API_KEY and PEFT_TCL_ENGINE_API_KEY.

With --upstream, the bank answers only the calls that pass their task's calibrated threshold, and need not exist yet.
The upstream's key is PEFT_TCL_UPSTREAM_API_KEY.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import gc
import logging
import os
import signal
import socket
import sys
from argparse import ArgumentParser, Namespace
from types import FrameType

from ..serving.settings import ServeSettings
from . import flags
from .output import Result

logger = logging.getLogger(__name__)

EXIT_SECONDS = 5  # after the drain, by which the process has ended whatever its threads do
KEYS = ("api_key", "engine_api_key", "upstream_api_key")
NO_FLAGS = ("bank", "constrained", "upstream_api_key")
OPTIONS = [each for each in dataclasses.fields(ServeSettings) if each.name not in NO_FLAGS]


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("bank", metavar="BANK", help="a saved bank or, with --engine, also a folder from `export`")
    parser.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=flags.at_least(0), default=8000, help="the port, or 0 for any (default: 8000)")
    drain = "how long replies may take to finish after SIGTERM (default: 60)"
    parser.add_argument("--drain-seconds", type=flags.count, default=60, metavar="N", help=drain)
    for each in OPTIONS:
        flag = f"--{each.name.replace('_', '-')}"
        if each.type == "bool":
            parser.add_argument(flag, action="store_true", help=each.metadata["help"])
            continue
        kind = {"int": int, "float": float}.get(str(each.type).partition(" ")[0], str)
        described = each.metadata["help"] + ("" if each.default is None else f" (default: {each.default})")
        shown = {"upstream": "URL", "record": "DIR"}.get(each.name, "VALUE" if kind is str else "N")
        parser.add_argument(flag, type=kind, metavar=shown, help=described)
    flags.add_unconstrained(parser)


def run(args: Namespace) -> Result:
    try:
        import uvicorn

        from ..serving.access import is_loopback
        from ..serving.app import create_app
    except ModuleNotFoundError as error:
        raise ImportError(f"The server needs {error.name}. Install the extra: pip install 'peft-tcl[serve]'") from error

    given = {name: os.environ.get(f"PEFT_TCL_{name.upper()}") for name in KEYS}
    given |= {each.name: value for each in OPTIONS if (value := getattr(args, each.name)) is not None}
    settings = ServeSettings(args.bank, constrained=not args.unconstrained, **given)  # type: ignore[arg-type]
    if args.port > 65535:
        raise ValueError(f"--port is at most 65535; got {args.port}.")
    family, *_, address = socket.getaddrinfo(args.host, args.port, type=socket.SOCK_STREAM)[0]
    if not (settings.api_key or settings.allow_keyless or is_loopback(str(address[0]))):
        raise ValueError(
            f"Anyone who can reach {args.host} could use the server. Pass --api-key or set PEFT_TCL_API_KEY. "
            "If a proxy or the network keeps others out, pass --allow-keyless."
        )

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            if not self.should_exit:  # This timer needs no interpreter lock, and prints where each thread is stuck.
                faulthandler.dump_traceback_later(args.drain_seconds + EXIT_SECONDS, exit=True, file=2)
            super().handle_exit(sig, frame)

    app = create_app(settings)
    gc.freeze()  # Or a request with many lists makes the collector go through all of PyTorch, several times.
    # The engine gives up the interpreter lock at each operation, and by default waits 5 ms for it behind a planner.
    sys.setswitchinterval(0.0002)
    with socket.create_server(address, family=family, backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        host, port = listener.getsockname()[:2]
        server = Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=args.drain_seconds))
        # Uvicorn raises the signal again once it has drained, which would otherwise end the process as a failure.
        signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
        shown = f"[{host}]" if ":" in host else host
        served = app.state.service.reloader.loaded
        logger.info(f"Serving {served.bank.task_names if served else 'the upstream'} at http://{shown}:{port}/v1")
        if served is None:
            logger.info(f"There is no bank in {args.bank} yet. It is taken up when it appears.")
        server.run([listener])
    return Result(None, [])
