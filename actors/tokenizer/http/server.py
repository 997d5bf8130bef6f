"""An HTTP server for a table of routes."""

from __future__ import annotations

import contextlib
import socket
import sys
from collections.abc import Awaitable, Callable, Generator, Sequence
from functools import partial
from typing import Any

import uvicorn
from starlette import routing
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response

from kvtier.actors.tokenizer import limits
from kvtier.actors.tokenizer.http.connection import HttpConnection, in_turn
from kvtier.actors.tokenizer.http.gate import BodyBudget, Gate, Route, S
from kvtier.actors.tokenizer.http.replies import Dialect, error_response
from kvtier.actors.tokenizer.refusal import Refusal

_SHUTDOWN_S = 1
"""How long a stop waits for open replies."""


async def serve_routes(
    routes: Sequence[Route[S]], service: S, listener: socket.socket, main: Callable[[], Awaitable[object]]
) -> None:
    """Serve for as long as `main` runs, which begins once requests are taken. This closes the socket."""
    if sys.platform == "linux":
        # Connections inherit this: the kernel drops a client that has stopped reading, or has vanished.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, limits.UNREAD_TIMEOUT_S * 1000)
    with listener:
        await _HttpServer(_app(routes, service), main).serve([listener])


def _app(routes: Sequence[Route[S]], service: S) -> Starlette:
    budget = BodyBudget(service.tenants)
    app = Starlette(exception_handlers=dict.fromkeys((404, 405), partial(_no_route, routes)))
    app.router.redirect_slashes = False
    for route in routes:
        entry = routing.Route(route.path, Gate(route, service, budget), methods=route.methods.split())
        if route.level == "admin":
            entry.methods = set(route.methods.split())  # Starlette adds HEAD, which must not flush the cache
        app.routes.append(entry)
    return app


async def _no_route(routes: Sequence[Route[Any]], request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    known = [route for route in routes if routing.compile_path(route.path)[0].match(path)]
    methods = ", ".join(method for route in known for method in route.methods.split())
    if not methods:
        return error_response(Refusal(f"there is no route {path!r:.100}", 404), Dialect())
    refusal = Refusal(f"{path:.100} takes {methods}, not {request.method}", 405)
    response = error_response(refusal, known[0].dialect)
    response.headers["Allow"] = methods
    return response


class _HttpServer(uvicorn.Server):
    """uvicorn's server, which here leaves signals alone, and does not poll while it is idle."""

    def __init__(self, app: Starlette, main: Callable[[], Awaitable[object]]) -> None:
        config = uvicorn.Config(
            in_turn(app),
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
        self._main = main

    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield

    async def main_loop(self) -> None:
        await self._main()
