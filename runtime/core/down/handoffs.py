"""The prefills that this cache runs for a decoder on another machine. Both know each by one name."""

from __future__ import annotations

from collections import OrderedDict

from kvtier.runtime.core.memory.pins import Pins
from kvtier.runtime.core.peers import Prefill

HOLD_S = 30.0
"""How long a finished prefill's pages are pinned, if its decoder does not release them."""
_MOST_REMEMBERED = 1 << 16


class Handoffs:
    """A prefill's end and its decoder's release may come in either order. After both, its name is free."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self.running: dict[str, object] = {}
        """By name, who runs each: a lease, or a server on this machine's controller."""
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._released: OrderedDict[str, None] = OrderedDict()
        self.news: set[str] = set()
        """Those that have more pages, or have ended, since their decoders were last answered."""

    def begin(self, name: str, runner: object) -> None:
        self.running[name] = runner
        self._ended.pop(name, None)

    def end(self, name: str, is_whole: bool = True) -> None:
        """Unless the prefill `is_whole`, its decoder hears late, since a retracted request begins again."""
        self.running.pop(name, None)
        if is_whole:
            self.news.add(name)
        if is_whole and name in self._released:
            del self._released[name]
        else:
            _remember(self._ended, name)

    def end_all_of(self, runner: object) -> None:
        for name in [name for name, each in self.running.items() if each is runner]:
            self.end(name)

    def release(self, name: str) -> None:
        self._pins.remove(name)
        if name in self._ended:
            del self._ended[name]
        else:
            _remember(self._released, name)

    def is_released(self, name: str) -> bool:
        return name in self._released

    def progress(self, name: str) -> Prefill:
        return (
            Prefill.RUNNING
            if name in self.running
            else Prefill.ENDED
            if name in self._ended
            else Prefill.UNKNOWN
        )


def _remember(names: OrderedDict[str, None], name: str) -> None:
    names[name] = None
    if len(names) > _MOST_REMEMBERED:
        names.popitem(last=False)
