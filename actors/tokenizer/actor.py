"""The tokenizer actor: an HTTP server on the socket that all workers share."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import Generator

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.http import (
    anthropic_routes,
    control_routes,
    embedding_routes,
    generate_route,
    monitoring_routes,
    openai_routes,
    profile_routes,
    prompt_routes,
    responses_routes,
    session_routes,
    tenant_routes,
)
from kvtier.actors.tokenizer.http.connection import HttpConnection, in_turn
from kvtier.actors.tokenizer.http.gate import BodyBudget, Gate
from kvtier.actors.tokenizer.http.replies import Dialect, error_response
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.link import Link

_TABLES = (
    *(generate_route, openai_routes, anthropic_routes, responses_routes, embedding_routes),
    *(session_routes, prompt_routes, control_routes, tenant_routes, monitoring_routes, profile_routes),
)
ROUTES = [route for table in _TABLES for route in table.ROUTES]

_SHUTDOWN_S = 1
"""How long a stop waits for open replies."""


async def run(link: Link) -> None:
    listener = socket.socket(fileno=link.listen_fd)
    if sys.platform == "linux":
        # Connections inherit this: the kernel drops a client that has stopped reading, or has vanished.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.UNREAD_TIMEOUT_S * 1000)
    with listener:
        await _HttpServer(Service(link)).serve([listener])


def _app(service: Service) -> Starlette:
    budget = BodyBudget(service.tenants)
    app = Starlette(exception_handlers={404: _no_route, 405: _no_route})
    app.router.redirect_slashes = False
    for route in ROUTES:
        entry = routing.Route(route.path, Gate(route, service, budget), methods=route.methods.split())
        if route.level == "admin":
            entry.methods = set(route.methods.split())  # Starlette adds HEAD, which must not flush the cache
        app.routes.append(entry)
    return app


async def _no_route(request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    known = [route for route in ROUTES if routing.compile_path(route.path)[0].match(path)]
    methods = ", ".join(method for route in known for method in route.methods.split())
    if not methods:
        return error_response(Refusal(f"there is no route {path!r:.100}", 404), Dialect())
    refusal = Refusal(f"{path:.100} takes {methods}, not {request.method}", 405)
    response = error_response(refusal, known[0].dialect)
    response.headers["Allow"] = methods
    return response


class _HttpServer(uvicorn.Server):
    """uvicorn's server, which here leaves signals to the link, and does not poll while it is idle."""

    def __init__(self, service: Service) -> None:
        config = uvicorn.Config(
            in_turn(_app(service)),
            http=HttpConnection,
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
        link = self._service.link
        link.on_cluster, link.on_forget = self._follow_cluster, self._service.tenants.forget
        self._follow_cluster()
        link.ready()
        await link.stopping.wait()
        self._follow_cluster()

    def _follow_cluster(self) -> None:
        self._service.tenants.follow(self._service.link.tenants)
        self._service.scheduler.follow_cluster()
