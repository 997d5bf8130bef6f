"""Puts kvtier's metrics in an engine's Prometheus registry, which gathers those of all its processes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from kvtier.runtime.observe.metrics import describe, is_counter, samples

Figures = dict[str, float]
"""Values by a series' name and its labels' values, joined by slashes. A counter's value is its growth."""


def is_growth(key: str) -> bool:
    return is_counter(key.partition("/")[0])


def changes(stats: Mapping[str, Any], reported: Figures) -> Figures:
    """Return the figures to publish for `stats`. `reported` has the totals so far, and is updated."""
    now = {"/".join((name, *labels)): value for name, labels, value in samples(stats)}
    figures = {key: value - reported.get(key, 0) if is_growth(key) else value for key, value in now.items()}
    reported |= now
    return figures


def publish(figures: Figures, counter: type, gauge: type, engine_labels: Mapping[str, Any]) -> None:
    """Add to the counters and set the gauges, which are made from the engine's classes on first use."""
    for key, value in figures.items():
        name, *labels = key.split("/") + list(engine_labels.values())
        family = _family(counter if is_growth(key) else gauge, name, *engine_labels)
        series = family.labels(*labels) if labels else family
        if is_growth(key):
            series.inc(max(0, value))
        else:
            series.set(value)


@functools.cache  # A process can declare a series only once, but may start many engines or stores.
def _family(kind: type, name: str, *engine_labels: str) -> Any:
    full_name, text, labels = describe(name)
    # Without the engine's labels, all ranks set the same gauge, and it shows the worst of their values.
    mode = "mostrecent" if engine_labels else "livemin" if "healthy" in name else "livemax"
    options = {} if is_counter(name) else {"multiprocess_mode": mode}
    return kind(name=full_name, documentation=text, labelnames=[*labels, *engine_labels], **options)
