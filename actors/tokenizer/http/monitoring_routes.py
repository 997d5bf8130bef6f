"""`/metrics` and the dashboard. Both show the scheduler's report, so every tokenizer shows the same."""

from __future__ import annotations

import asyncio
import base64
import hashlib
import itertools
import re
from collections.abc import Iterator
from importlib.resources import files

from prometheus_client import Metric, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import HTMLResponse, Response

from kvtier.actors.tokenizer.http.access import denial, refuse_if_confined
from kvtier.actors.tokenizer.http.control_routes import without_secrets
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.service import Administered
from kvtier.actors.wire.messages import Activity
from kvtier.runtime.observe.metrics import families

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_LATENCIES = {
    "queue": ("queue_time", "From a request's arrival to its first step."),
    "ttft": ("time_to_first_token", "From a request's arrival to its first token."),
    "between_tokens": ("inter_token_latency", "From one token of a request to its next."),
    "whole": ("e2e_request_latency", "From a request's arrival to its last token."),
}


class _Report(Collector):
    """Presents the scheduler's report as Prometheus metrics."""

    def __init__(self, report: Json) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        cache, ledger = self._report["cache"], self._report["requests"]
        yield from families(cache | self._report | {"requests": cache["requests"] | ledger})
        for key, (name, text) in _LATENCIES.items() if ledger else ():  # a controller has none
            bounds, counts = [*map(str, ledger[key]["bounds_s"]), "+Inf"], ledger[key]["counts"]
            buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
            yield HistogramMetricFamily(f"kvtier_{name}_seconds", text, buckets, ledger[key]["sum_s"])


async def metrics(service: Administered, incoming: Incoming) -> Response:
    refuse_if_confined(service.settings, incoming.headers)
    report = _Report(await service.scheduler.call(Activity()))
    # With tens of thousands of series the text takes a second to write, and must not hold up requests.
    return Response(await asyncio.to_thread(generate_latest, report), media_type=_METRICS_TYPE)


async def activity(service: Administered, incoming: Incoming) -> Json:
    refuse_if_confined(service.settings, incoming.headers)
    report: Json = without_secrets(await service.scheduler.call(Activity()))
    if report["requests"] and denial(service.settings, incoming.headers, "admin"):
        report["requests"]["recent"] = None  # they show the lengths and hits of other users' prompts
    return report | {"model": service.title}


async def page(_: Administered, __: Incoming) -> Response:
    """Serve the dashboard, with a content security policy that allows only its own script."""
    html = files("kvtier.actors.tokenizer.http").joinpath("dashboard.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


ROUTES: list[Route[Administered]] = [
    Route("GET", "/metrics", metrics, "open"),
    Route("GET", "/", page, "open"),
    Route("GET", "/dashboard.json", activity),
]
