"""Has the store go on with a probe, a search or a read from where the peers have stopped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from kvtier.runtime.core.jobs import Kind, Order, Report
from kvtier.runtime.faults import Fault
from kvtier.runtime.keys import HASH_BYTES


def rest_for_store(order: Order, of_peers: Report) -> Order | None:
    """Return what is left of an order for the store. A prefill that still runs will bring the rest itself."""
    done = of_peers.good
    if done == order.count or of_peers.is_unfinished or not order.asks_store:
        return None
    earlier = order.earlier + order.hashes[: done * HASH_BYTES] if order.kind is Kind.PREFETCH else b""
    hashes, host = order.hashes[done * HASH_BYTES :], order.host[done:]
    return replace(
        order, start=order.start + done, count=order.count - done, hashes=hashes, host=host, earlier=earlier
    )


def after(of_peers: Report, report: Callable[[Report], None]) -> Callable[[Report], None]:
    """Wrap the callback for the whole order, so that it can take the reports on the rest."""

    def add(rest: Report) -> None:
        is_lost = of_peers.fault is Fault.FAILED and rest.fault is Fault.MISSING and not rest.good
        fault = Fault.FAILED if is_lost else rest.fault  # The peer had that page, so it was not evicted.
        age_s = max(of_peers.age_s, rest.age_s)
        report(
            rest._replace(good=of_peers.good + rest.good, fault=fault, age_s=age_s, from_peers=of_peers.good)
        )

    return add
