"""The requests that one machine prefills and another decodes. Both know each by one name."""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import asdict, replace

from kvtier.runtime.core.context import EventContext
from kvtier.runtime.core.down.machine_tier import TellMachine
from kvtier.runtime.core.index import Lease
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.memory.pins import Pins
from kvtier.runtime.core.options import CoreOptions
from kvtier.runtime.core.peers import Prefill
from kvtier.runtime.core.pieces import Decoding, Prefilling
from kvtier.runtime.operations import Source

HOLD_S = 30.0
"""How long a finished prefill's pages are pinned, if its decoder does not release them."""
_MOST_REMEMBERED = 1 << 16


class Handoffs:
    """A prefill's end and its decoder's release may come in either order. After both, its name is free."""

    def __init__(self, pins: Pins, options: CoreOptions, context: EventContext) -> None:
        self._pins, self._options, self._context = pins, options, context
        self.running: dict[str, object] = {}
        """By name, who runs each: a lease, or a server on this machine's controller."""
        self._ended: OrderedDict[str, None] = OrderedDict()
        self._released: OrderedDict[str, None] = OrderedDict()
        self.news: set[str] = set()
        """Those that have more pages, or have ended, since their decoders were last answered."""

    # Requests. On a machine's controller, that is the one which peers talk to, so it is told of them.

    def opened(self, lease: Lease) -> None:
        """Take note of a request that has a `handoff` or a `source`."""
        lease.is_handed_off = True
        lease.fetch.awaits_prefill = lease.is_decoder and lease.fetch.may_read
        if (name := lease.options.handoff) and self._options.machine:
            lease.options = replace(lease.options, always_store=True)  # Peers read only the machine.
            self._tell_machine(lease, Prefilling(handoff=name, is_running=True))
        elif name and self._options.lends:
            self.begin(name, lease)

    def closed(self, lease: Lease) -> None:
        if (name := lease.options.handoff) and self._options.machine:
            self._tell_machine(lease, Prefilling(handoff=name, is_running=False))
        elif name and self._options.lends:
            self.end(name, is_whole=lease.committed_tokens >= lease.prompt_tokens)
        if lease.is_decoder and not lease.admitted:
            self.release_source(lease)

    def release_source(self, lease: Lease) -> None:
        """Tell the peer that prefills for a decoder that its pages are needed no longer."""
        assert lease.options.source is not None
        if self._options.machine:
            self._tell_machine(lease, Decoding(source=lease.options.source))
        else:
            self.order_release(lease.options.source)

    def order_release(self, source: Source) -> None:
        if self._options.peers:
            self._context.order(Kind.RELEASE, asdict(source))

    def _tell_machine(self, lease: Lease, news: Prefilling | Decoding) -> None:
        self._context.instructions.append(TellMachine(lease.client, news))

    # Prefills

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
