"""The tokenizer actor: an HTTP server on the socket that all workers share."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import Generator

import uvicorn
from fastapi import FastAPI, Request, Response

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.http import control_routes, generate_route, monitoring_routes, openai_routes
from kvtier.actors.tokenizer.http.connection import Connection
from kvtier.actors.tokenizer.http.gate import BodyBudget, Gate, refusal_response
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.link import Link

ROUTES = [*generate_route.ROUTES, *openai_routes.ROUTES, *control_routes.ROUTES, *monitoring_routes.ROUTES]

_SHUTDOWN_S = 1


async def run(link: Link) -> None:
    listener = socket.socket(fileno=link.listen_fd)
    if sys.platform == "linux":
        # Connections inherit this: the kernel drops a client that has stopped reading, or has vanished.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.UNREAD_TIMEOUT_S * 1000)
    with listener, contextlib.closing(Service(link)) as service:
        await _Server(service).serve([listener])


def _app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    budget = BodyBudget(limits.OPEN_BODIES_BYTES)
    for route in ROUTES:
        app.router.add_route(route.path, Gate(route, service, budget), route.methods.split())  # type: ignore[arg-type]
    for status in (404, 405):
        app.add_exception_handler(status, _no_route)
    return app


async def _no_route(request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    methods = ", ".join(method for route in ROUTES if route.path == path for method in route.methods.split())
    if not methods:
        return refusal_response(Refusal(f"there is no route {path!r:.100}", 404))
    response = refusal_response(Refusal(f"{path} takes {methods}, not {request.method}", 405))
    response.headers["Allow"] = methods
    return response


class _Server(uvicorn.Server):
    """It leaves signals to the link, and sleeps while idle, where uvicorn's own loop would poll."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            _app(service),
            http=Connection,
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=limits.SILENCE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
        )
        super().__init__(config)
        self._service = service

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        link, scheduler = self._service.link, self._service.scheduler
        link.on_cluster = scheduler.follow_cluster
        scheduler.follow_cluster()
        link.ready()
        await link.stopping.wait()
        scheduler.follow_cluster()
