"""The rows that benchmarks return, and the table that shows them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from rich.text import Text


@dataclass(frozen=True)
class Row:
    """One figure, usually a ratio. `value` is None when it was not measured, and `detail` says why."""

    what: str
    value: float | None
    detail: str = ""
    at_least: float | None = None
    at_most: float | None = None

    @property
    def target(self) -> str:
        bounds = [("≥", self.at_least), ("≤", self.at_most)]
        return ", ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def verdict(self) -> str:
        if self.value is None or not self.target:
            return ""
        low = self.at_least is not None and self.value < self.at_least
        high = self.at_most is not None and self.value > self.at_most
        return "MISSED" if low or high else "met"


def show(rows: Iterable[Row]) -> None:
    table = Table("what", "result", "target", "", "from", box=None)
    for row in rows:
        value = "not measured" if row.value is None else f"{row.value:.4g}"
        table.add_row(*map(Text, (row.what, value, row.target, row.verdict, row.detail)))
    console = Console()
    Console(width=console.width if console.is_terminal else 170).print(table)
