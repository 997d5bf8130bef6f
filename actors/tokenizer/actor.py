"""The tokenizer actor: an HTTP server on the socket that all workers share."""

from __future__ import annotations

import socket
from functools import partial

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
from kvtier.actors.tokenizer.http.server import serve_routes
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.link import Link, Signal

_TABLES = (
    *(generate_route, openai_routes, anthropic_routes, responses_routes, embedding_routes),
    *(session_routes, prompt_routes, control_routes, tenant_routes, monitoring_routes, profile_routes),
)
ROUTES = [route for table in _TABLES for route in table.ROUTES]


async def run(link: Link) -> None:
    service = Service(link)

    def follow_cluster() -> None:
        service.tenants.follow(link.tenants)
        service.scheduler.follow_cluster()

    async def main() -> None:
        link.on_cluster, link.on_forget = follow_cluster, service.tenants.forget
        link.on_drain = partial(service.intake.close, partial(link.send, Signal("drained")))
        follow_cluster()
        link.ready()
        await link.stopping.wait()
        follow_cluster()

    await serve_routes(ROUTES, service, socket.socket(fileno=link.listen_fd), main)
