"""The prefills that this cache runs for a decoder on another machine. Both know each by one name."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from kvtier.runtime.core.memory.pins import Pins
from kvtier.runtime.core.peers import Prefill

HOLD_S = 30.0
"""How long a finished prefill's pages are pinned, if its decoder does not release them."""
_MOST_HANDOFFS = 1 << 16


@dataclass(slots=True)
class _Handoff:
    is_running: Callable[[], bool] = lambda: False
    is_released: bool = False


class Handoffs:
    """Remembers the latest handoffs. The request, its end and its release may come in any order."""

    def __init__(self, pins: Pins) -> None:
        self._pins = pins
        self._known: OrderedDict[str, _Handoff] = OrderedDict()
        self.news: set[str] = set()
        """Those that have more pages, or have ended, since their decoders were last answered."""

    def _entry(self, name: str) -> _Handoff:
        entry = self._known.setdefault(name, _Handoff())
        self._known.move_to_end(name)
        if len(self._known) > _MOST_HANDOFFS:
            self._known.popitem(last=False)
        return entry

    def begin(self, name: str, is_running: Callable[[], bool] = lambda: True) -> None:
        self._entry(name).is_running = is_running

    def end(self, name: str, is_whole: bool = True) -> None:
        """Unless the prefill `is_whole`, its decoder hears late, since a retracted request begins again."""
        self.begin(name, lambda: False)
        if is_whole:
            self.news.add(name)

    def release(self, name: str) -> None:
        self._entry(name).is_released = True
        self._pins.remove(name)

    def is_released(self, name: str) -> bool:
        return name in self._known and self._known[name].is_released

    def progress(self, name: str) -> Prefill:
        if name not in self._known:
            return Prefill.UNKNOWN
        return Prefill.RUNNING if self._known[name].is_running() else Prefill.ENDED
