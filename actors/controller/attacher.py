"""Keeps an engine attached to its machine's controller, whichever of the two starts, ends or freezes."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import torch

from kvtier.actors.controller.client import Own, RemoteCache, greet
from kvtier.actors.controller.protocol import Hello
from kvtier.runtime.api.checks import check_label, validated
from kvtier.runtime.api.client import Client
from kvtier.runtime.api.steps import allow_calls
from kvtier.runtime.config import CacheConfig
from kvtier.runtime.core.messages import Seat
from kvtier.runtime.errors import CacheError, Misuse
from kvtier.runtime.operations import SetModelId
from kvtier.runtime.pools.pool import Pool
from kvtier.runtime.spec import KVSpec

log = logging.getLogger(__name__)

CONTROLLER_PATIENCE_S = 5.0
"""An engine gives up a controller that has been silent for so long."""
ENGINE_PATIENCE_S = 10.0
"""A controller frees all that an engine holds once one of its processes has been silent for so long."""
_RETRY_S, _REFUSED_RETRY_S = 0.1, 1.0


class Attacher:
    """Attaches one of an engine's processes on a thread, and again whenever the attachment ends.

    `shards` has every rank's spec. With `tensors` this process is rank `rank`, and copies its share of each
    page. With `rank=None` it only opens leases. All of an engine's processes give the same `group`, a token
    that no other engine has. Any of them may open leases, and all ranks carry out its loads and saves. With
    `brings_pages`, each rank asks for its own, and a save begins once all that write have asked for it.

    A save ends before its first page of which `is_good` rejects some bytes. `on_change` is called on the
    thread, with each new value of `client`. After a controller with a codec, one without refuses the engine,
    unless it `drops_lossy_pages` by itself. If the controller `starts_with_it`, its absence is not logged
    before the first attachment.
    """

    def __init__(
        self,
        endpoint: str,
        shards: Sequence[KVSpec],
        page_size: int,
        *,
        model_id: str,
        name: str,
        model_name: str = "",
        group: str = "",
        rank: int | None = 0,
        tensors: Sequence[Sequence[torch.Tensor]] | None = None,
        brings_pages: bool = False,
        is_good: Callable[[memoryview], bool] | None = None,
        on_change: Callable[[Client | None], None] | None = None,
        drops_lossy_pages: bool = False,
        starts_with_it: bool = False,
    ) -> None:
        validated(CacheConfig, controller=endpoint, page_size=page_size)
        self._spec, self._page_size, self._endpoint = KVSpec.join(shards), page_size, endpoint
        if (rank is None) != (tensors is None) or not 0 <= (rank or 0) < len(shards):
            raise Misuse(f"give tensors and one of {len(shards)} ranks, or neither")
        self._own = None
        if rank is not None and tensors is not None:
            self._own = Own(Pool.adopt(shards[rank], page_size, tensors), shards[:rank], is_good)
        self._seat = Seat(
            check_label("name", name, required=True),
            check_label("model_name", model_name),
            check_label("group", group),
            tuple(not (shard.is_plain and shard.replica) for shard in shards),
            rank,
            self._own.pool.pages if self._own else 0,
            brings_pages,
            ENGINE_PATIENCE_S,
            attaches_again=True,
        )
        self._model_id = check_label("model_id", model_id, required=True)
        self._on_change = on_change or (lambda _: None)
        self._drops_lossy_pages, self._is_lossy = drops_lossy_pages, False
        self._is_quiet = starts_with_it
        self._changed = threading.Condition()
        self._cache: RemoteCache | None = None  # from its greeting until it is closed
        self._client: RemoteCache | None = None  # the same, once its group is whole
        self._closing, self._has_tried = threading.Event(), threading.Event()
        self.error = "the controller has not answered yet"
        """Why there is no `client`."""
        self._thread = threading.Thread(target=self._run, name="kvtier:attacher", daemon=True)
        self._thread.start()

    @property
    def client(self) -> RemoteCache | None:
        """The cache, or None while the engine must do without. Each attachment has a new one."""
        client = self._client
        return None if client is None or client.has_ended else client

    def wait(self, timeout_s: float | None) -> RemoteCache | None:
        """Wait for a `client`, and return it. After `timeout_s` the result is None."""
        with self._changed:
            self._changed.wait_for(lambda: self.client or self._closing.is_set(), timeout_s)
        return self.client

    def wait_for_first_try(self, timeout_s: float) -> None:
        """Wait until it has attached, or has failed to. Where no controller listens, that is at once."""
        self._has_tried.wait(timeout_s)

    def set_model_id(self, model_id: str) -> None:
        """Say that the weights have changed, for this attachment and all later ones. This does not block."""
        with self._changed:
            self._model_id = check_label("model_id", model_id, required=True)
            if self._client:
                with suppress(CacheError):
                    self._client.submit(SetModelId(model_id=model_id))

    def end(self, epoch: int) -> None:
        """End the attachment with this `epoch`, if it still lasts. Then no copy of it runs or can start.

        The process that opens leases may give up on a copy that a rank has yet to carry out. So it tells the
        ranks of the epoch by the engine's own means, and each calls this before it uses those pages again.
        """
        if (cache := self._cache) and cache.epoch == epoch:
            cache.end("the engine has given up this attachment")

    def close(self) -> None:
        """Finish the copies under way and detach. The controller goes on with their writes to storage."""
        self._closing.set()
        with self._changed:
            self._changed.notify_all()
            cache, client = self._cache, self._client
        if cache:
            cache.close() if client else cache.end("the engine is closing")
        if threading.current_thread() is not self._thread:
            self._thread.join(CONTROLLER_PATIENCE_S)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(self) -> None:
        allow_calls()
        while not self._closing.is_set():
            try:
                self._attach()
            except Exception as error:  # such as a driver's, or a lack of memory; the engine must go on
                if str(error) != self.error and not (self._is_quiet or self._closing.is_set()):
                    log.warning("kvtier: going on without the controller at %s: %s", self._endpoint, error)
                self.error = str(error)
                self._has_tried.set()
                self._closing.wait(_RETRY_S if isinstance(error, CacheError) else _REFUSED_RETRY_S)

    def _attach(self) -> None:
        """Attach, and raise the reason once the attachment has ended."""
        seat, model_id = self._seat, self._model_id
        hello = Hello(self._spec, model_id, True, self._page_size, seat.model_name, seat, self._is_lossy)
        greeting = greet(self._endpoint, hello, 0, self._closing)
        cache = self._cache = RemoteCache(self._endpoint, greeting, self._own, CONTROLLER_PATIENCE_S)
        try:
            if self._closing.is_set():
                return
            self.error = "not all of the engine's ranks have attached yet"
            cache.gather()
            with self._changed:
                if self._model_id != model_id:
                    cache.submit(SetModelId(model_id=self._model_id))
                self._client, self.error, self._is_quiet = cache, "", False
                self._changed.notify_all()
            self._has_tried.set()
            log.info("kvtier: attached to the controller at %s", self._endpoint)
            self._on_change(cache)
            raise CacheError(cache.wait_for_end())
        finally:
            cache.end("the attachment has failed")
            cache.close()  # which unmaps the host pool, or a dead controller's memory would stay in use
            self._is_lossy |= cache.is_lossy and not self._drops_lossy_pages
            was_whole, self._cache, self._client = self._client, None, None
            if was_whole:
                self._on_change(None)
