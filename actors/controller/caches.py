"""The caches behind one socket: a `Controller` for each KV spec and page size, on one host pool's memory."""

from __future__ import annotations

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from kvtier.actors.controller.protocol import Hello
from kvtier.runtime.controller import Controller
from kvtier.runtime.core.messages import Done
from kvtier.runtime.core.sharing import HostShares
from kvtier.runtime.errors import Misuse
from kvtier.runtime.operations import Operation, SetTenants

_MAX_CACHES = 64


class Caches:
    """Finds or makes the controller for each greeting. Make it on the running loop.

    `make_controller` is called off the loop with the first greeting of each spec and page size. For a later
    one it is also given the first controller, whose lock and host memory the new one is to share.
    `page_size` is for the clients that name none.
    """

    def __init__(
        self, make_controller: Callable[[Hello, Controller | None], Controller], page_size: int | None = None
    ) -> None:
        self.controllers: list[Controller] = []
        self.broken = asyncio.Event()
        """Set when a controller has failed."""
        self.making = threading.Lock()
        """It is held while a controller is made."""
        self.storage: dict[str, Any] = {}
        """The settings of the store for later controllers, once an administrator has changed them."""
        self._make_controller, self._page_size = make_controller, page_size
        self._loop = asyncio.get_running_loop()
        self._by_model: dict[str, Controller] = {}
        self._clients: dict[bytes, tuple[Controller, str]] = {}  # by token, with each one's model id
        self._first_model_clients: set[bytes] = set()  # the tokens of those that use the first model's id
        self._is_first_model_replaced = False
        self._shares: HostShares | None = None
        self._limits: SetTenants | None = None  # for specs that come later
        self._ttls_s: dict[bytes, dict[str, float]] = {}  # by token, each server's own time limits
        self._adding = threading.Lock()

    def choose(self, hello: Hello) -> tuple[Controller, str]:
        """Return a greeting's controller and model id, or raise `Misuse`. This may block for minutes."""
        if hello.model_id is None and self.controllers:
            hello = replace(hello, model_id=self._first_model_id())
        controller = self._controller_for(hello)
        return controller, hello.model_id or controller.model_id

    def joined(self, token: bytes, controller: Controller, model_id: str, model_name: str) -> None:
        """Note that a client has joined the controller that was chosen for it."""
        self._clients[token], names = (controller, model_id), controller.shard.model_names
        names[model_id] = model_name or names.get(model_id, "")
        self.renamed(token, model_id)

    def renamed(self, token: bytes, model_id: str) -> None:
        """Note the model id that a client has from now on."""
        controller, earlier = self._clients[token]
        self._clients[token], names = (controller, model_id), controller.shard.model_names
        names.setdefault(model_id, names.get(earlier, ""))
        if (controller, earlier) not in list(self._clients.values()):
            names.pop(earlier, None)
        if model_id == self.controllers[0].model_id:
            self._first_model_clients.add(token)
        elif token in self._first_model_clients:
            self._first_model_clients.remove(token)
            self._is_first_model_replaced = True

    def left(self, token: bytes) -> None:
        self._clients.pop(token, None)
        self._ttls_s.pop(token, None)
        self._first_model_clients.discard(token)

    def with_shortest_ttls(self, token: bytes, change: SetTenants) -> SetTenants:
        """Note a server's limits. A tenant that several servers have gets the shortest time limit of any."""
        self._ttls_s[token] = {name: each.ttl_s for name, each in change.tenants.items() if each.ttl_s}
        tenants = {}
        for name, limits in change.tenants.items():
            ttl_s = min((each[name] for each in self._ttls_s.values() if name in each), default=None)
            tenants[name] = limits.model_copy(update={"ttl_s": ttl_s})
        return replace(change, tenants=tenants)

    def ask_all(self, operation: Operation) -> Coroutine[Any, Any, Done]:
        """Send an operation to every controller, now. Its answer is the first with an error, or the first."""
        with self._adding:
            limits, earlier, answers = None, self._limits, [each.ask(operation) for each in self.controllers]
            if isinstance(operation, SetTenants):
                kept = earlier.tenants if earlier and operation.keeps_others else {}
                self._limits = limits = SetTenants(tenants=kept | operation.tenants)

        async def gather() -> Done:
            dones = await asyncio.gather(*map(asyncio.wrap_future, answers))
            done = max(dones, key=lambda each: bool(each.error), default=Done(operation.id, None))
            if done.error and limits and self._limits is limits:
                self._limits = earlier
            return done

        return gather()

    def _first_model_id(self) -> str:
        """Return the model id for a client that gives none. Refuse if it could also mean newer weights."""
        if self._is_first_model_replaced and not self._first_model_clients:
            raise Misuse("the controller's first model has been replaced by set_model_id, so give a model_id")
        return self.controllers[0].model_id

    def _controller_for(self, hello: Hello) -> Controller:
        """Find or make the controller for a greeting, or raise `Misuse` if it fits none."""
        first, known = next(iter(self.controllers), None), self._by_model.get(hello.model_id or "")
        if first and not hello.has_tensors and not first.shard.device:
            raise Misuse("this controller has no device tier, so give tensors")
        # An engine's spec can also depend on its ranks and its dtype of KV.
        if known and hello.spec not in (None, known.spec) and not hello.has_tensors:
            raise Misuse(f"the spec differs from the controller's: {hello.spec} is not {known.spec}")
        if first and hello.spec is None:
            if not known and any(each.spec != first.spec for each in self.controllers):
                raise Misuse(f"this controller has several specs, so give that of {hello.model_id!r:.200}")
            hello = replace(hello, spec=(known or first).spec)
            if not known:  # the model's next client may yet say what its spec is
                return self._find_or_add(hello)
        controller = self._find_or_add(hello)
        self._by_model.setdefault(hello.model_id or controller.model_id, controller)
        return controller

    def _find_or_add(self, hello: Hello) -> Controller:
        hello = replace(hello, page_size=hello.page_size or self._page_size)
        if controller := self._fitting(hello):
            return controller
        with self.making:
            return self._fitting(hello) or self._add_controller(hello)

    def _fitting(self, hello: Hello) -> Controller | None:
        for each in self.controllers:
            is_alike = hello.spec in (None, each.spec) and hello.page_size in (None, each.config.page_size)
            if is_alike and hello.has_tensors == (each.shard.device is None):
                return each
        return None

    def _add_controller(self, hello: Hello) -> Controller:
        first = next(iter(self.controllers), None)
        pool = first.shard.device if first else None
        if pool and pool.device.type != "cpu" and not hello.has_tensors:
            raise Misuse("the spec differs from the controller's, whose pool fills the card; give tensors")
        if len(self.controllers) >= _MAX_CACHES:
            raise Misuse(f"a controller serves at most {_MAX_CACHES} pairs of a spec and a page size")
        controller = self._make_controller(hello, first)
        controller.failure.add_done_callback(lambda _: call_soon(self._loop, self.broken.set))
        if (host := controller.shard.host) and host.is_lent and controller.options.host_tier:
            self._shares = self._shares or HostShares(host.size_bytes)
            controller.share_host(self._shares)
        with self._adding:
            if self._limits:
                controller.ask(self._limits)
            self.controllers.append(controller)
        return controller


def call_soon(loop: asyncio.AbstractEventLoop, callback: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        loop.call_soon_threadsafe(callback)
