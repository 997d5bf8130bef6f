"""`ControllerClient`, which takes the place of `StoreClient` when SGLang uses its machine's controller."""

from __future__ import annotations

import os
import queue
import secrets
import threading
from array import array
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any

import torch
from pydantic import ValidationError
from sglang.srt import runtime_context as engine
from sglang.srt.distributed.utils import get_pp_indices

from kvtier.actors.controller.protocol import control_path
from kvtier.actors.engines.sglang.client import DEADLINE_S, Copy, Recent, buffer_room
from kvtier.actors.engines.sglang.layouts import ByHead, Whole
from kvtier.actors.engines.sglang.link import BufferedLink, Link
from kvtier.actors.engines.sglang.names import REMEMBERED_POOLS, Chain, PageNames
from kvtier.actors.engines.sglang.prompts import Prompts
from kvtier.actors.engines.sglang.retains import Retains
from kvtier.actors.wire.hints import KVHints, with_hints
from kvtier.runtime.keys import TOKEN_BYTES, Namespace
from kvtier.runtime.operations import LeaseOptions, Prompt
from kvtier.runtime.spec import KVSpec

_STATE_PAGE_BYTES = 256 << 10
_MOST_CHORES, _MOST_GAPS = 1024, 4096
_FIRST_WAIT_S = 5.0


class ControllerClient:
    """One rank's use of the controller.

    Pages by head are copied straight between SGLang's host pool and the controller's, where all ranks fill
    one page. With any other layout, and for states, each rank attaches by itself and has pages of its own.
    """

    def __init__(self, endpoint: str, layout: Whole | ByHead, config: Any, names: PageNames) -> None:
        self._endpoint, self._layout, self._config, self._names = endpoint, layout, config, names
        self.page_bytes, pool = layout.page_bytes, layout.pool
        pages = REMEMBERED_POOLS * max(pool.page_num, pool.device_capacity_tokens // pool.page_size)
        self._prompts, self._touched = Prompts(pool.page_size, pages, names.adapters), Recent()
        self._links: dict[Link, str] = {}  # each with what sets its pages apart, or "" if engines share them
        self._gaps: dict[str, None] = {}  # keys that SGLang has written, and the controller has lost
        self._chores = queue.Queue[Callable[[], None] | None](_MOST_CHORES)
        self._thread = threading.Thread(target=self._do_chores, name="kvtier-chores", daemon=True)

    def start(self) -> None:
        """Begin to attach. This comes after `states`, and waits briefly if a controller is there."""
        layout, config, size = self._layout, self._config, self._layout.pool.page_size
        if isinstance(layout, Whole):
            room, apart = buffer_room(self.page_bytes), f"kv {layout.spec.first_head}"
            link: Link = BufferedLink(self._endpoint, self.page_bytes, size, room, **self._seat(apart))
            self._leads = self._writes = config.is_storage_writer
        else:
            stages = _stages(layout.all_heads, config, is_hybrid=bool(self._links))
            apart = "" if stages else f"kv {config.pp_rank} of {config.pp_size} {layout.all_heads}"
            ranks = range(config.tp_size)
            shards = [stage.shard(at, len(ranks)) for stage in stages or [layout.all_heads] for at in ranks]
            rank = config.tp_rank + (config.pp_rank * len(ranks) if stages else 0)
            group = f"{_engine_token()} {config.dp_rank} {_digest(apart)}" if len(shards) > 1 else ""
            seat = self._seat(apart) | {"group": group, "rank": rank, "is_good": layout.is_finite}
            link = Link(self._endpoint, shards, size, tensors=layout.layers(), **seat)
            self._leads, self._writes = rank == 0, not shards[rank].replica
        self._kv, self._retains, self._links[link] = link, Retains(link), apart
        self._thread.start()
        if os.path.exists(control_path(self._endpoint)):
            link.attacher.wait(_FIRST_WAIT_S)

    def states(self, facts: str, size_bytes: int) -> ControllerStates:
        count = -(-size_bytes // _STATE_PAGE_BYTES)
        page_bytes = -(-size_bytes // count // 64) * 64
        link = BufferedLink(self._endpoint, page_bytes, 1, count, **self._seat(facts))
        self._links[link] = facts
        return ControllerStates(link, count, page_bytes, self._later)

    def _seat(self, apart: str) -> dict[str, Any]:
        name, model_name = f"sglang:{os.getppid()}", self._config.model_name or ""
        return {"model_id": self._model_id(apart), "name": name, "model_name": model_name}

    def _model_id(self, apart: str) -> str:
        return f"sglang:{_digest(self._names.model + apart)}" if apart else self._names.weights

    def follow(self, names: PageNames) -> None:
        """Go on under the name of new weights."""
        self._names = names
        for link, apart in self._links.items():
            link.attacher.set_model_id(self._model_id(apart))

    @property
    def is_attached(self) -> bool:
        return all(link.attacher.client for link in self._links)

    # These run on the scheduler's thread, and never wait.

    def learn(
        self, names: PageNames, runs: list[array[int]], extra_key: str | None, salt: str | None
    ) -> None:
        self._prompts.learn(runs, extra_key, salt)

    def touch(self, names: PageNames, chain: Chain) -> None:
        """Count a hit in SGLang's own memory as a use, and find out whether the controller has lost it."""
        if self._leads and (client := self._kv.attacher.client):
            if self._touched.add(f"{client.epoch} {chain[-1]}"):
                self._later(partial(self._touch, chain))

    def first_gap(self, chain: Chain) -> int:
        """Return the first page that a touch has found to be lost, once, or else the chain's length."""
        at = next((at for at, key in enumerate(chain) if key in self._gaps), len(chain))
        for key in chain[at:]:
            self._gaps.pop(key, None)
        return at

    def hint(self, request: Any, tokens: array[int]) -> None:
        """Carry out the `kv_hints` of a request that has ended with these tokens."""
        with suppress(ValidationError):
            envelope = KVHints.model_validate(request.kv_hints)
            hints = with_hints(LeaseOptions(resumed=True), envelope, request.session_id)
            if self._leads and (hints.retains or hints.releases):
                owner = request.extra_key, request.cache_salt
                keys = self._prompts.learn([tokens], *owner)
                blank = Prompt(bytes(TOKEN_BYTES), self._prompts.namespace(*owner))
                prompt = self._prompts.of(keys)[0] if keys else blank
                self._later(partial(self._retains.apply, hints, prompt, keys[-1] if keys else ""))

    # These run on SGLang's threads for storage.

    def probe(self, names: PageNames, chain: Chain, count: int) -> int:
        """Return how many of the chain's last `count` pages are there. This is what counts as a request."""
        prompt, pages = self._prompts.of(chain)
        if self._leads and (lease := self._kv.open(prompt, LeaseOptions())):
            self._later(partial(self._kv.finish, lease), otherwise=lease.close)
        return max(0, self._kv.found([prompt])[0] - (pages - count))

    def move_kv(self, writes: bool, names: PageNames, chain: Chain, count: int, indices: Any) -> int:
        """Load or save the chain's last `count` pages, whose tokens lie at `indices` of the host pool."""
        if writes and not self._writes:
            return count if self._kv.attacher.client else 0
        (prompt, end), layout = self._prompts.of(chain), self._layout
        rows = indices.reshape(count, size := layout.pool.page_size)
        if isinstance(self._kv, BufferedLink):

            def copy(some: slice, buffer: memoryview) -> None:
                layout.copy(rows[some].flatten(), buffer, to_buffer=writes)

            done = self._kv.stream(writes, prompt, range(end - count, end), copy, layout.is_finite)
        else:
            done = self._kv.move(writes, prompt, end - count, (rows[:, 0] // size).tolist())
        if writes and done and self._leads:
            self._later(partial(self._retains.renew, chain[-count:]))
        return done

    def clear(self, model: str) -> None:
        for link in self._links:
            link.clear()

    def close(self) -> None:
        for link in self._links:
            link.attacher.close()
        if self._thread.is_alive():
            self._chores.put(None)
            self._thread.join(DEADLINE_S)

    # Chores are the calls whose answers SGLang does not wait for.

    def _later(self, chore: Callable[[], None], otherwise: Callable[[], None] = lambda: None) -> None:
        try:
            self._chores.put_nowait(chore)
        except queue.Full:
            otherwise()

    def _do_chores(self) -> None:
        while chore := self._chores.get():
            chore()

    def _touch(self, chain: Chain) -> None:
        prompt, pages = self._prompts.of(chain)
        self._kv.finish(self._kv.open(prompt))
        if (lost := pages - self._kv.found([prompt])[0]) and self._kv.attacher.client:
            if len(self._gaps) >= _MOST_GAPS:
                self._gaps.clear()
            self._gaps[chain[max(0, len(chain) - lost)]] = None


class ControllerStates:
    """One pool's entries in the controller. Each is a prompt of its own, whose label is its page's key."""

    def __init__(self, link: BufferedLink, count: int, page_bytes: int, later: Callable[..., None]) -> None:
        self._link, self._later, self._touched = link, later, Recent()
        self.shape = count, page_bytes

    def survey(self, names: PageNames, keys: Chain) -> set[int]:
        found = self._link.found([self._prompt(names, key) for key in keys])
        return {at for at, pages in enumerate(found) if pages == self.shape[0]}

    def move(self, writes: bool, names: PageNames, chain: Chain, copy: Copy) -> bool:
        prompt, pages = self._prompt(names, chain[-1]), range(self.shape[0])
        return self._link.stream(writes, prompt, pages, copy, lambda page: True) == len(pages)

    def touch(self, names: PageNames, keys: Chain) -> None:
        def use() -> None:
            for key in keys:
                self._link.finish(self._link.open(self._prompt(names, key)))

        if self._touched.add(keys[-1]):
            self._later(use)

    def _prompt(self, names: PageNames, key: str) -> Prompt:
        return Prompt(bytes(self.shape[0] * TOKEN_BYTES), Namespace(label=names.adapters.hex() + key))


def _stages(own: KVSpec, config: Any, is_hybrid: bool) -> list[KVSpec]:
    """Return the spec of each pipeline stage, or none if this stage cannot tell the others' layers."""
    if config.pp_size == 1:
        return [own]
    layers = engine.process_model_config().num_hidden_layers
    bounds = [get_pp_indices(layers, stage, config.pp_size) for stage in range(config.pp_size)]
    stages = [replace(own, first_layer=first, layers=end - first) for first, end in bounds]
    return stages if not is_hybrid and stages[config.pp_rank] == own else []


def _engine_token() -> str:
    """Return a token that all of this server's ranks have, and no other's. The first to ask makes it up."""
    store = torch.distributed.distributed_c10d._get_default_store()
    return str(store.compare_set("kvtier/engine", "", secrets.token_hex(16)).decode())


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
