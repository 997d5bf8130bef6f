"""The caches behind one socket: a `Controller` for each KV spec and page size, on one host pool's memory."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from kvtier.actors.controller.protocol import Hello
from kvtier.actors.controller.sharing import HostShares
from kvtier.runtime.controller import Controller
from kvtier.runtime.core.messages import Done
from kvtier.runtime.errors import Misuse
from kvtier.runtime.operations import Operation, SetTenants
from kvtier.runtime.pools.pool import Pool

_MAX_SPECS = 64
_REBALANCE_EVERY_S = 1.0


class Caches:
    """Finds or makes the controller for each greeting. Make it on the running loop.

    `make_controller` is called off the loop with the first greeting of each spec and page size. For a later
    one it is also given the host pool whose memory that controller is to share.
    """

    def __init__(self, make_controller: Callable[[Hello, Pool | None], Controller]) -> None:
        self.controllers: list[Controller] = []
        self.broken = asyncio.Event()
        """Set when a controller has failed."""
        self._make_controller = make_controller
        self._making = threading.Lock()
        self._loop = asyncio.get_running_loop()
        self._by_model: dict[str, Controller] = {}
        self._clients: dict[bytes, Controller] = {}  # by token
        self._first_model_clients: set[bytes] = set()  # the tokens of those that use the first model's id
        self._is_first_model_replaced = False
        self._shares: HostShares | None = None
        self._rebalancing: asyncio.Task[None] | None = None
        self._limits: SetTenants | None = None  # for specs that come later

    def choose(self, hello: Hello) -> tuple[Controller, str]:
        """Return a greeting's controller and model id, or raise `Misuse`. This may block for minutes."""
        if hello.model_id is None and self.controllers:
            hello = replace(hello, model_id=self._first_model_id())
        controller = self._controller_for(hello)
        return controller, hello.model_id or controller.model_id

    def joined(self, token: bytes, controller: Controller, model_id: str) -> None:
        """Note that a client has joined the controller that was chosen for it."""
        self._clients[token] = controller
        self.renamed(token, model_id)
        self._rebalance()

    def renamed(self, token: bytes, model_id: str) -> None:
        """Note the model id that a client has from now on."""
        if model_id == self.controllers[0].model_id:
            self._first_model_clients.add(token)
        elif token in self._first_model_clients:
            self._first_model_clients.remove(token)
            self._is_first_model_replaced = True

    def left(self, token: bytes) -> None:
        self._clients.pop(token, None)
        self._first_model_clients.discard(token)

    def ask_all(self, operation: Operation) -> Coroutine[Any, Any, Done]:
        """Send an operation to every controller, now. Its answer is the first with an error, or the first."""
        answers = [each.ask(operation) for each in self.controllers]

        async def gather() -> Done:
            dones = await asyncio.gather(*map(asyncio.wrap_future, answers))
            done = max(dones, key=lambda each: bool(each.error))
            if isinstance(operation, SetTenants) and not done.error:
                self._limits = operation
            return done

        return gather()

    def stop(self) -> None:
        """Stop moving memory. Whoever made the controllers closes them."""
        if self._rebalancing:
            self._rebalancing.cancel()

    def _first_model_id(self) -> str:
        """Return the model id for a client that gives none. Refuse if it could also mean newer weights."""
        if self._is_first_model_replaced and not self._first_model_clients:
            raise Misuse("the controller's first model has been replaced by set_model_id, so give a model_id")
        return self.controllers[0].model_id

    def _controller_for(self, hello: Hello) -> Controller:
        """Find or make the controller for a greeting, or raise `Misuse` if it fits none."""
        first, known = next(iter(self.controllers), None), self._by_model.get(hello.model_id or "")
        if first and hello.has_tensors != (first.shard.device is None):
            does = "has a pool already, so give no" if hello.has_tensors else "has no device tier, so give"
            raise Misuse(f"this controller {does} tensors")
        if known and hello.spec not in (None, known.spec):
            raise Misuse(f"the spec differs from the controller's: {hello.spec} is not {known.spec}")
        if first and hello.spec is None:
            if not known and any(each.spec != first.spec for each in self.controllers):
                raise Misuse(f"this controller has several specs, so give that of {hello.model_id!r:.200}")
            hello = replace(hello, spec=(known or first).spec)
        if not (controller := self._fitting(hello)):
            with self._making:
                controller = self._fitting(hello) or self._add_controller(hello)
        self._by_model.setdefault(hello.model_id or controller.model_id, controller)
        return controller

    def _fitting(self, hello: Hello) -> Controller | None:
        for each in self.controllers:
            if hello.spec in (None, each.spec) and hello.page_size in (None, each.config.page_size):
                return each
        return None

    def _add_controller(self, hello: Hello) -> Controller:
        if first := next(iter(self.controllers), None):
            if first.shard.device and first.shard.device.device.type != "cpu":
                raise Misuse(
                    "the spec differs from the controller's, whose pool fills the card; give tensors"
                )
            if len(self.controllers) >= _MAX_SPECS:
                raise Misuse(f"a controller serves at most {_MAX_SPECS} specs")
        host_of = first.shard.host if first and first.options.host_tier else None
        controller = self._make_controller(hello, host_of)
        controller.failure.add_done_callback(lambda _: self._call_soon(self.broken.set))
        self.controllers.append(controller)
        if self._limits:
            controller.ask(self._limits)
        if first and host_of and not self._shares:
            self._shares = HostShares(first)
            self._call_soon(self._start_rebalancing)
        return controller

    def _rebalance(self) -> None:
        if self._shares:
            self._shares.step(dict.fromkeys(list(self._clients.values())))

    def _start_rebalancing(self) -> None:
        self._rebalancing = self._loop.create_task(self._keep_rebalancing())

    async def _keep_rebalancing(self) -> None:
        while True:
            await asyncio.sleep(_REBALANCE_EVERY_S)
            await asyncio.to_thread(self._rebalance)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)
