"""The adapters that requests may name. The supervisor keeps the list, for tokenizers and restarts."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any

from kvtier.actors.model.adapters import import_peft
from kvtier.actors.model.config import ModelError
from kvtier.actors.model.files import fetch_adapter
from kvtier.actors.model.runner import Runner
from kvtier.actors.scheduler.journal import Journal
from kvtier.actors.wire.link import Adapters, Link, NamedAdapter

log = logging.getLogger(__name__)

_MOST_LOADED = _MOST_UNLOADED = 1024
_POLL_S = 0.005


class AdapterRegistry:
    """`digest in registry` says whether a new request may use an adapter."""

    def __init__(
        self,
        link: Link,
        runner: Runner,
        journal: Journal,
        on_model_thread: Callable[..., Awaitable[Any]],
    ) -> None:
        self._link, self._runner = link, runner
        self._journal, self._on_model_thread = journal, on_model_thread
        self._named: dict[str, NamedAdapter] = {}
        self._unloaded: dict[str, None] = {}
        self._in_model: set[str] = set()  # These and the published ones are digests.
        self._published: set[str] = set()
        self._changing = asyncio.Lock()

    def __contains__(self, digest: object) -> bool:
        return digest in self._published

    async def start(self) -> None:
        """Load the launch's adapters, or after a restart the earlier ones whose files are unchanged."""
        earlier = self._link.cluster.adapters if self._link.is_restart else self._journal.changes.adapters
        self._unloaded = dict.fromkeys(earlier.unloaded if earlier else ())
        if not earlier:
            for name, path in self._link.settings.adapters.items():
                await self.load(name, path)
        for name, before in earlier.loaded.items() if earlier else ():
            try:
                self._named[name] = await self._read(before.folder)
                if self._named[name] != before:
                    raise ModelError("its files have changed")
            except ModelError as error:
                log.warning("the adapter %r is no longer served: %s", name, error)
                self._forget(name)
        await self._publish()

    async def load(self, name: str, path: str) -> None:
        async with self._changing:
            if name in self._named:
                raise ValueError(f"an adapter named {name!r} is loaded already; unload it first")
            if len(self._named) >= _MOST_LOADED:
                raise ValueError(f"{_MOST_LOADED} adapters are loaded, which is the limit")
            self._named[name] = await self._read(path)
            self._unloaded.pop(name, None)
            await self._publish()

    async def unload(self, name: str, using: Callable[[str], set[Any]]) -> None:
        """Return once the adapter's requests have ended. `using` gives those that still need a digest."""
        async with self._changing:
            if name not in self._named:
                raise ValueError(f"no adapter named {name!r} is loaded")
            digest = self._named[name].digest
            self._forget(name)
            await self._publish()
        requests = using(digest)
        while requests := requests & using(digest):
            await asyncio.sleep(10 * _POLL_S)
        async with self._changing:
            # Under another name it may have newer requests, and then that name's unload drops it.
            if digest in self._in_model - self._published and not using(digest):
                self._in_model.remove(digest)
                await self._on_model_thread(self._runner.drop_adapter, digest)

    async def _read(self, path: str) -> NamedAdapter:
        await asyncio.to_thread(import_peft)  # which takes seconds, while steps go on
        folder = await asyncio.to_thread(fetch_adapter, path)
        digest = await self._on_model_thread(self._runner.load_adapter, folder)
        self._in_model.add(digest)
        return NamedAdapter(str(folder), digest)

    def _forget(self, name: str) -> None:
        self._named.pop(name, None)
        self._unloaded = dict.fromkeys([*self._unloaded, name][-_MOST_UNLOADED:])

    async def _publish(self) -> None:
        """Send the list to the supervisor. Once it comes back, the tokenizers have been told too."""
        self._published = {adapter.digest for adapter in self._named.values()}
        adapters = Adapters(dict(self._named), list(self._unloaded))
        if self._link.cluster.adapters != adapters:
            self._link.send(adapters)
        while self._link.cluster.adapters != adapters:
            await asyncio.sleep(_POLL_S)
        self._journal.note(adapters=adapters)
