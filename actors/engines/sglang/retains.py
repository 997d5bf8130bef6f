"""`Retains`, which pins in the controller what the `kv_hints` of SGLang's requests ask to keep."""

from __future__ import annotations

import time
from collections import OrderedDict
from typing import NamedTuple

from kvtier.actors.engines.sglang.link import Link
from kvtier.actors.engines.sglang.names import Chain
from kvtier.runtime.operations import LeaseOptions, Prompt

_MOST_AWAITED = 256


class _Awaited(NamedTuple):
    last_key: str
    prompt: Prompt
    until_s: float


class Retains:
    """A request ends before SGLang has written its last pages, so its pin is made again once they have come.

    One thread calls `apply` and `renew`, in the order of the events.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._awaited = OrderedDict[tuple[str, str], _Awaited]()  # by salt and name

    def apply(self, hints: LeaseOptions, prompt: Prompt, last_key: str) -> None:
        """Carry out a finished request's retains and releases."""
        salt, now_s = prompt.namespace.salt, time.monotonic()
        for name in hints.releases:
            self._awaited.pop((salt, name), None)
        for name, ttl_s in hints.retains:
            self._awaited[salt, name] = _Awaited(last_key, prompt, now_s + ttl_s)
            self._awaited.move_to_end((salt, name))
        while len(self._awaited) > _MOST_AWAITED:
            self._awaited.popitem(last=False)
        self._link.finish(self._link.open(prompt, hints))

    def renew(self, saved: Chain) -> None:
        """Make the pins again whose last page is among those that were just saved."""
        keys = set(saved)
        for (salt, name), (last_key, prompt, until_s) in list(self._awaited.items()):
            if last_key in keys:
                del self._awaited[salt, name]
                if (ttl_s := until_s - time.monotonic()) > 0:
                    options = LeaseOptions(resumed=True, retains=((name, ttl_s),))
                    self._link.finish(self._link.open(prompt, options))
