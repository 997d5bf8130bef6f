"""`/metrics` and the live page. Both show the scheduler's report, so all workers show the same."""

from __future__ import annotations

import base64
import hashlib
import itertools
import re
from collections.abc import Iterator, Mapping
from importlib.resources import files

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from starlette.responses import HTMLResponse, Response

from kvtier.actors.tokenizer.http.access import denial
from kvtier.actors.tokenizer.http.control_routes import without_secrets
from kvtier.actors.tokenizer.http.gate import Incoming, Route
from kvtier.actors.tokenizer.http.replies import Json
from kvtier.actors.tokenizer.service import Service
from kvtier.actors.wire.messages import Activity

_METRICS_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Report(Collector):
    def __init__(self, report: Json) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        yield from _request_metrics(self._report)
        yield from _cache_metrics(self._report["cache"])


def _request_metrics(report: Json) -> Iterator[Metric]:
    ledger = report["requests"]
    yield _metric("requests_total", "Requests that have ended.", ledger["finished"], "finish")
    yield _metric("running_requests", "Requests in the batch.", report["running"])
    yield _metric("queued_requests", "Requests that wait.", report["queued"])
    yield _metric("retractions_total", "Requests put back for lack of pages.", report["retractions"])
    yield _metric("prompt_tokens_total", "Prompt tokens served.", ledger["prompt_tokens"])
    yield _metric("output_tokens_total", "Tokens generated.", ledger["output_tokens"])
    yield _metric("hit_tokens_total", "Prompt tokens reused.", ledger["hit_tokens"], "tier")
    yield _metric("misses_total", "Requests whose reuse stopped early.", ledger["misses"], "reason")
    yield _metric("miss_tokens_total", "Reusable tokens that were computed.", ledger["miss_tokens"], "reason")
    ttft = ledger["ttft"]
    bounds = [*map(str, ttft["bounds_s"]), "+Inf"]
    yield HistogramMetricFamily(
        "kvtier_time_to_first_token_seconds",
        "From a request's arrival to its first token.",
        buckets=list(zip(bounds, itertools.accumulate(ttft["counts"]), strict=True)),
        sum_value=ttft["sum_s"],
    )


def _cache_metrics(cache: Json) -> Iterator[Metric]:
    pools = GaugeMetricFamily("kvtier_pool_tokens", "Tokens in a pool.", labels=["tier", "state"])
    for tier, state in itertools.product(("device", "host"), ("free", "cached", "held")):
        pools.add_metric([tier, state], cache[tier][state])
    yield pools
    yield _metric("evicted_tokens_total", "Tokens evicted from a pool.", cache["evicted_tokens"], "tier")
    yield _metric("pinned_tokens", "Tokens that pins hold.", cache["pinned_tokens"])
    yield _metric("hung_tokens", "Tokens that overdue I/O holds.", cache["hung_tokens"])
    yield _metric("open_leases", "Leases that are open.", cache["open_leases"])
    yield _metric("queue_jobs", "Transfers in flight.", cache["queues"], "queue")
    for unit in ("bytes", "seconds"):
        totals = {queue: total[unit] for queue, total in cache["transfers"].items()}
        yield _metric(f"transfer_{unit}_total", f"The {unit} of finished transfers.", totals, "queue")
    storage = cache["storage"]
    yield _metric("storage_corrupt_total", "Records that failed their check.", storage["corrupt"])
    yield _metric("storage_errors_total", "Calls to the store that failed.", storage["errors"])
    if storage["backend"] != "none":
        yield _metric("storage_healthy", "1 while the store is in use, 0 while it rests.", storage["healthy"])
    for name in ("used", "capacity"):
        if storage[f"{name}_bytes"] is not None:
            yield _metric(f"storage_{name}_bytes", f"The store's {name} bytes.", storage[f"{name}_bytes"])


def _metric(name: str, text: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(value, Mapping):
        return kind(f"kvtier_{name}", text, value)
    family = kind(f"kvtier_{name}", text, labels=[label])
    for key, number in value.items():
        family.add_metric([key], number)
    return family


async def metrics(service: Service, _: Incoming) -> Response:
    return Response(
        generate_latest(_Report(await service.scheduler.call(Activity()))), media_type=_METRICS_TYPE
    )


async def activity(service: Service, incoming: Incoming) -> Json:
    report: Json = without_secrets(await service.scheduler.call(Activity()))
    if denial(service.settings, incoming.headers, "admin"):
        report["requests"]["recent"] = None  # they show the lengths and hits of other tenants' prompts
    return report | {"model": service.model_name}


async def page(_: Service, __: Incoming) -> Response:
    html = files("kvtier.actors.tokenizer.http").joinpath("dashboard.html").read_text("utf-8")
    (script,) = re.findall(r"<script>(.*)</script>", html, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; "
        "connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"Content-Security-Policy": policy})


ROUTES = [
    Route("GET", "/metrics", metrics, "open"),
    Route("GET", "/", page, "open"),
    Route("GET", "/dashboard.json", activity),
]
