"""Draws hit-rate curves, and what each tier adds. It needs the `plot` extra."""

from __future__ import annotations

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from kvtier.actors.replay.player import ReplayResult


def draw(results: list[ReplayResult], optimum: dict[int, float], title: str, path: Path) -> None:
    """Save the figure at `path`. `optimum` maps each total capacity, in tokens, to the best hit rate."""
    has_tiers = any(result.host_tokens or result.storage_tokens for result in results)
    figure = Figure(figsize=(6.4, 4 + has_tiers * min(40, 1 + len(results) / 4)), layout="constrained")
    heights = [4, figure.get_figheight() - 4][: 1 + has_tiers]
    axes = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    _draw_curves(axes[0], results, optimum)
    axes[0].set_title(title.encode(errors="replace").decode(), parse_math=False)
    if has_tiers:
        _draw_tiers(axes[1], results)
    figure.savefig(path, dpi=120)


def _draw_curves(axes: Axes, results: list[ReplayResult], optimum: dict[int, float]) -> None:
    sizes, curves = sorted(optimum), dict[str, list[ReplayResult]]()
    axes.plot(sizes, [optimum[size] for size in sizes], ".--", color="gray", label="offline optimum")
    is_grid = min(len({each.device_tokens for each in results}), len({e.storage_tokens for e in results})) > 1
    for result in results:
        device = f", device {_short(result.device_tokens)}" if is_grid else ""
        curves.setdefault(result.radix_eviction_policy + device, []).append(result)
    for label, curve in curves.items():
        axes.plot([point.tokens for point in curve], [point.hit_rate for point in curve], "o-", label=label)
    axes.set_xscale("log")
    axes.minorticks_off()
    axes.set_xticks(sizes, map(_short, sizes))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    where = "all tiers" if any(result.storage_tokens for result in results) else "the device and host pools"
    axes.set(xlabel=f"tokens in {where}", ylabel="prompt tokens found in the cache")
    axes.grid(alpha=0.3)
    axes.legend()


def _draw_tiers(axes: Axes, results: list[ReplayResult]) -> None:
    """Draw a stacked bar for each run, with each tier's part of its hit rate."""
    places, lefts = range(len(results)), [0.0] * len(results)
    for at, tier in enumerate(("device", "host", "storage")):
        if any(result.sizes[at] for result in results):
            shares = [result.shares[at] for result in results]
            axes.barh(places, shares, left=lefts, label=tier, color=f"C{at + 7}")
            lefts = [left + share for left, share in zip(lefts, shares, strict=True)]
    sizes = [" + ".join(map(_short, filter(None, result.sizes))) for result in results]
    labels = [f"{run.radix_eviction_policy}, {size}" for run, size in zip(results, sizes, strict=True)]
    axes.set_yticks(places, labels)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="what each tier adds")
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)


def _short(tokens: int) -> str:
    return EngFormatter(sep="")(float(f"{tokens:.3g}"))
