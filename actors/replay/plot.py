"""Hit-rate curves. It needs the `plot` extra."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from kvtier.actors.replay.player import Result


def draw(results: list[Result], optimum: dict[int, float], title: str, path: Path) -> None:
    """`optimum` is its hit rate for each capacity, in tokens."""
    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    sizes = sorted(optimum)
    axes.plot(sizes, [optimum[size] for size in sizes], ".--", color="gray", label="offline optimum")
    for policy in dict.fromkeys(result.radix_eviction_policy for result in results):
        curve = [result for result in results if result.radix_eviction_policy == policy]
        axes.plot([point.tokens for point in curve], [point.hit_rate for point in curve], "o-", label=policy)
    axes.set_xscale("log")
    axes.minorticks_off()
    label = EngFormatter(sep="")
    axes.set_xticks(sizes, [label(float(f"{size:.3g}")) for size in sizes])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    axes.set(xlabel="tokens in the device and host pools", ylabel="prompt tokens found in the cache")
    axes.set_title(title.encode(errors="replace").decode(), parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=120)
