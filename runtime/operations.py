"""What a cache does apart from leases: stats, drains, pins, and changes of model or store.

An operation is a generator that yields a condition to wait for. At its deadline it is thrown a
TimeoutError.
"""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from typing import TYPE_CHECKING, Any

from kvtier.runtime.api.messages import Done, Operate, Prompt
from kvtier.runtime.config import StorageConfig, StorageTuning
from kvtier.runtime.core.admission import NEVER
from kvtier.runtime.core.jobs import Fault, Kind
from kvtier.runtime.core.keys import HASH_BYTES, TOKEN_BYTES, Key, chain, digest
from kvtier.runtime.core.leases import Lease
from kvtier.runtime.core.state import Core
from kvtier.runtime.errors import CacheError
from kvtier.runtime.ranks.orders import Order, Report
from kvtier.runtime.ranks.shard import TRANSFERS, Shard
from kvtier.runtime.spec import KVSpec
from kvtier.runtime.store.changes import changed_options

if TYPE_CHECKING:
    from kvtier.runtime.service import Session, Workers

Steps = Generator[Callable[[], bool], None, Any]
_MAX_RUNNING = 4096
_BACKEND, _OPTIONS = "hicache_storage_backend", "hicache_storage_backend_extra_config"


@dataclass(eq=False)
class _Running:
    session: Session
    command: Operate
    steps: Steps
    deadline_s: float
    condition: Callable[[], bool] = lambda: True


@lru_cache(maxsize=1024)
def _namespace(model: str, salt: str, adapter: str) -> bytes:
    return digest(model.encode(), salt.encode(), adapter.encode())


class Operations:
    def __init__(
        self,
        core: Core,
        shard: Shard,
        workers: Workers,
        spec: KVSpec,
        config: StorageConfig,
        model_id: str,
        sessions: set[Session],
    ) -> None:
        self._core, self._shard, self._workers, self._spec = core, shard, workers, spec
        self._sessions = sessions
        self._running: list[_Running] = []
        self._job_ids = count(-1, -1)  # the core's are positive
        self._results: dict[int, Report | None] = {}
        self._changing_store = self._refreshing = False
        self._told_lost_pages = 0
        self.wake_s = NEVER
        self.model = self._identity(model_id)
        self._last_options: dict[str, dict[str, Any]] = {}
        self._apply(config)
        self._left_behind: set[int] = set()  # jobs that may still be with an earlier store
        core.set_storage(shard.storage is not None, time.monotonic())

    def _identity(self, model_id: str) -> str:
        """All that shapes KV and is the same at every parallel size."""
        return json.dumps([model_id, self._spec.parts, self._core.options.page_size, self._spec.bigram])

    def _apply(self, config: StorageConfig) -> None:
        self._config, options = config, self._core.options
        tuning = StorageTuning.model_validate(config.hicache_storage_backend_extra_config)
        options.write_policy = config.hicache_write_policy
        options.prefetch_policy = config.hicache_storage_prefetch_policy
        options.prefetch_threshold = tuning.prefetch_threshold
        options.prefetch_timeout_base_s = tuning.prefetch_timeout_base
        options.prefetch_timeout_per_ki_token_s = tuning.prefetch_timeout_per_ki_token
        self._last_options[config.hicache_storage_backend] = config.hicache_storage_backend_extra_config

    def namespace(self) -> bytes:
        """That of requests with no salt and no adapter."""
        return _namespace(self.model, "", "")

    def key(self, prompt: Prompt | None) -> Key:
        if prompt is None or not prompt.tokens or len(prompt.tokens) % TOKEN_BYTES:
            raise ValueError("a prompt needs at least one token")
        namespace = _namespace(self.model, prompt.salt, prompt.adapter)
        return Key(prompt.tokens, namespace, self._core.options.page_size, prompt.spans, self._spec.bigram)

    def reuse(self, lease: Lease) -> dict[str, Any]:
        return self._reuse(*lease.tiers(), lease.miss_reason)

    def _reuse(self, device: int, host: int, storage: int, miss_reason: str | None) -> dict[str, Any]:
        options = self._core.options
        if options.staging:  # the host pool is only a buffer, so what lies there counts for storage
            host, storage = 0, host + storage
        tiers = {"device": device, "host": host, "storage": storage}
        return {tier: pages * options.page_size for tier, pages in tiers.items()} | {
            "miss_reason": miss_reason
        }

    # Running them

    def start(self, session: Session, command: Operate, now_s: float) -> None:
        if len(self._running) >= _MAX_RUNNING:
            session.deliver(Done(command.id, None, f"{_MAX_RUNNING} operations are already under way"))
            return
        running = _Running(session, command, self._steps(session, command), now_s + command.timeout_s)
        self._running.append(running)
        self._resume(running, now_s)  # at once, so that it keeps its place among the client's commands

    def take(self, report: Report) -> None:
        if report.ended and report.id in self._results:
            self._results[report.id] = report

    def step(self, now_s: float) -> bool:
        """Move on those that can. True if any did."""
        if not self._running:
            self.wake_s = NEVER
            return False
        moved = [self._resume(running, now_s) for running in list(self._running)]
        self.wake_s = min((running.deadline_s for running in self._running), default=NEVER)
        return any(moved)

    def _resume(self, running: _Running, now_s: float) -> bool:
        command = running.command
        try:
            if running.condition():
                running.condition = next(running.steps)
            elif now_s >= running.deadline_s:
                late = TimeoutError(f"{command.name} did not finish within {command.timeout_s:g} s")
                running.condition = running.steps.throw(late)
            else:
                return False
            return True
        except StopIteration as end:
            done = Done(command.id, end.value)
        except TimeoutError as error:
            done = Done(command.id, None, str(error), "timeout")
        except (ValueError, TypeError) as error:
            done = Done(command.id, None, str(error), "misuse")
        except CacheError as error:
            done = Done(command.id, None, str(error))
        self._running.remove(running)
        running.session.deliver(done)
        return True

    def _steps(self, session: Session, command: Operate) -> Steps:
        core = self._core
        match command.name:
            case "stats":
                return (yield from self._stats())
            case "drain":
                return (yield from self._drain())
            case "flush":
                core.flush(time.monotonic())
            case "set_model_id":
                self.set_model_id(session, str(command.value))
            case "clear_storage":
                yield from self._alone(self._clear())
            case "set_storage":
                yield from self._alone(self._set_storage(command.value))
            case "lookup":
                return (yield from self._lookup(self.key(command.prompt)))
            case "prefetch":
                return (yield from self._warm(self.key(command.prompt), None))
            case "pin":
                return (yield from self._warm(self.key(command.prompt), float(command.value)))
            case "unpin":
                name = self._pin_name(self.key(command.prompt))
                return core.unpin(name, time.monotonic()) * core.options.page_size
        return None

    def _send(self, order: Order) -> Steps:
        """Have every rank carry out a job that the core need not know of."""
        order.id, order.model = next(self._job_ids), self.model
        self._results[order.id] = None
        self._workers.submit(order)
        try:
            yield lambda: self._results[order.id] is not None
            return self._results[order.id]
        finally:
            del self._results[order.id]

    def _control(self, name: str, argument: object = None) -> Steps:
        report = yield from self._send(Order(0, Kind.CONTROL, control=(name, argument)))
        if not report.good:
            raise CacheError(report.error)

    # The operations

    def set_model_id(self, session: Session, model_id: str) -> None:
        if (model := self._identity(model_id)) != self.model:
            if self._sessions - {session}:
                raise ValueError("the model_id differs from the one that this cache's other clients use")
            self._core.flush(time.monotonic(), stale=True)
            self.model = model

    def _stats(self) -> Steps:
        if not self._refreshing:
            self._refreshing = True
            try:
                yield from self._control("refresh")
            except (TimeoutError, CacheError):
                pass  # the figures from before will do, and `healthy` tells of the store
            finally:
                self._refreshing = False
        counts, config, storage = self._workers.counts(), self._config, self._shard.storage
        info = storage.info if storage else {}
        return self._core.stats(time.monotonic()) | {
            "storage": {
                "backend": config.hicache_storage_backend if storage else "none",
                **{name: info.get(name) for name in ("location", "capacity_bytes", "used_bytes")},
                "corrupt": counts["corrupt"],
                "errors": counts["errors"],
                "healthy": not counts["sick"],
                "prefetch_policy": config.hicache_storage_prefetch_policy,
                "write_policy": config.hicache_write_policy,
            },
            "transfers": {
                kind: {"bytes": counts[f"{kind}_bytes"], "seconds": counts[f"{kind}_us"] / 1e6}
                for kind in TRANSFERS
            },
        }

    def _drain(self) -> Steps:
        transfers = self._core.transfers
        ticket = transfers.ticket
        writes = [job.id for job in transfers.jobs.values() if job.kind is Kind.WRITE]
        yield lambda: transfers.drained(ticket) and not any(job in transfers.jobs for job in writes)
        lost, self._told_lost_pages = transfers.lost_pages - self._told_lost_pages, transfers.lost_pages
        return lost * self._core.options.page_size

    def _alone(self, steps: Steps) -> Steps:
        yield lambda: not self._changing_store
        self._changing_store = True
        try:
            yield from steps
        finally:
            self._changing_store = False

    def _clear(self) -> Steps:
        if self._shard.storage is None:
            raise ValueError("no storage backend is attached")
        core = self._core
        core.set_storage(False, time.monotonic())
        jobs = core.transfers.jobs
        backups = [
            job.id for job in jobs.values() if job.kind is Kind.BACKUP and job.id not in self._left_behind
        ]
        try:
            yield lambda: not any(job in jobs for job in backups)  # or their pages would come back
            yield from self._control("clear")
        finally:
            core.set_storage(True, time.monotonic())

    def _set_storage(self, changes: dict[str, Any]) -> Steps:
        """What `changes` leaves out stays as it is. Options stay with their backend, past a detach."""
        old = {name: getattr(self._config, name) for name in StorageConfig.model_fields}
        backend = changes.get(_BACKEND, old[_BACKEND])
        options = changed_options(self._last_options.get(backend, {}), changes.pop("option_changes", {}))
        config = StorageConfig.model_validate(old | {_OPTIONS: options} | changes)
        if (backend, config.hicache_storage_backend_extra_config) == (old[_BACKEND], old[_OPTIONS]):
            return self._apply(config)
        if self._shard.host is None and backend != "none":
            raise ValueError("storage cannot be attached while the radix cache is disabled")
        try:
            yield from self._control("prepare", config.model_dump(mode="json"))
        except (CacheError, TimeoutError) as error:
            self._workers.submit(Order(next(self._job_ids), Kind.CONTROL, control=("discard", None)))
            raise ValueError(str(error)) if isinstance(error, CacheError) else error from None
        self._core.set_storage(False, time.monotonic())
        try:
            yield from self._control("swap")
        finally:
            self._apply(config)
            self._left_behind = set(self._core.transfers.jobs)
            self._core.set_storage(backend != "none", time.monotonic())

    def _lookup(self, key: Key) -> Steps:
        core, size = self._core, self._core.tiers.tree.page_bytes
        device, memory = core.lookup(key)
        pages, stored = len(key.data) // size, 0
        reason = "evicted" if core.tiers.was_evicted(key, memory) else "never_seen"
        if core.options.storage and memory < pages:
            hashes = chain(bytes(HASH_BYTES), key.data[: pages * size], size, key.marks, 0)
            try:
                report = yield from self._send(Order(0, Kind.PROBE, hashes=hashes[memory * HASH_BYTES :]))
            except TimeoutError:
                report = Report(0, 0, fault=Fault.FAILED)
            if report.fault is Fault.FAILED:
                reason = "store_down"
            elif report.good * core.options.page_size >= max(1, core.options.prefetch_threshold):
                stored, reason = report.good, "never_seen"
            elif report.good:
                reason = "below_threshold"
        reason = reason if core.options.reuse else "disabled"
        return self._reuse(device, memory - device, stored, reason if memory + stored < pages else None)

    def _pin_name(self, key: Key) -> bytes:
        return digest(key.data, *(b"%d %b" % mark for mark in key.marks.items()))

    def _warm(self, key: Key, ttl_s: float | None) -> Steps:
        """Bring a prefix into memory, and with `ttl_s` keep it there."""
        if ttl_s is not None and not 0 < ttl_s < math.inf:
            raise ValueError(f"a pin's time to live must be a positive number of seconds, not {ttl_s}")
        core = self._core
        lease = core.open(key, len(key.data) // TOKEN_BYTES, time.monotonic())
        lease.unhurried = True
        try:
            core.admit(lease, None, time.monotonic())
            yield lambda: not lease.pending
            if ttl_s is None:
                return self.reuse(lease)
            return core.pin(self._pin_name(key), lease, ttl_s, time.monotonic()) * core.options.page_size
        finally:
            core.close(lease, time.monotonic())
