"""The totals of what requests have reused, and the answer to a `Stats` operation."""

from __future__ import annotations

from copy import copy
from typing import Any

from kvtier.runtime.core.control.attachment import Attachment
from kvtier.runtime.core.control.copies import Copies
from kvtier.runtime.core.control.groups import Group, Groups
from kvtier.runtime.core.control.tasks import Describe, Task
from kvtier.runtime.core.index import Lease, Miss
from kvtier.runtime.core.jobs import Kind
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.operations import Stats


class Statistics:
    """A `Stats` waits for the ranks to refresh the store's figures, but no longer than its deadline."""

    def __init__(self, state: CoreState, attachment: Attachment, groups: Groups, copies: Copies) -> None:
        self._groups, self._copies = groups, copies
        self._state, self._attachment, self._context = state, attachment, state.context
        self.tasks: dict[Task, Stats] = {}
        self.refresh_job = 0
        self._requests: dict[str, Any] = {
            "prompt_tokens": 0,
            "hit_tokens": {"device": 0, "host": 0, "storage": 0},
            "local_hit_tokens": 0,
            "peer_hit_tokens": 0,
            "misses": {reason.value: 0 for reason in Miss},
            "miss_tokens": {reason.value: 0 for reason in Miss},
        }

    def count_request(self, lease: Lease) -> None:
        """Add a closed lease's hit to the totals, and to its engine's and its tenant's."""
        totals, reuse, size = self._requests, self._state.reuse(lease), self._state.options.page_size
        totals["prompt_tokens"] += lease.prompt_tokens
        totals["local_hit_tokens"] += reuse.get("local", 0)
        totals["peer_hit_tokens"] += reuse.get("peer", 0)
        for tier in totals["hit_tokens"]:
            totals["hit_tokens"][tier] += reuse[tier]
        if reason := reuse["miss_reason"]:
            totals["misses"][reason] += 1
            totals["miss_tokens"][reason] += max(0, (lease.prompt_tokens - 1) // size - lease.cached) * size
        if engine := lease.engine:
            engine.tokens.update(prompt=lease.prompt_tokens, host=reuse["host"], storage=reuse["storage"])
        if lease.owner.tenant.name:
            self._state.tenants.count_request(lease.owner.tenant, lease.prompt_tokens, reuse)

    def begin(self, task: Task, operation: Stats) -> None:
        if self._attachment.config.hicache_storage_backend == "none":
            return self._describe(task, operation)
        self.tasks[task] = operation
        self.refresh_job = self.refresh_job or self._context.order(Kind.REFRESH)
        self._context.wake_at(task.deadline_s)

    def expire(self) -> None:
        if [task for task in self.tasks if task.is_late()]:
            self.answer_all()

    def answer_all(self) -> None:
        for task, operation in self.tasks.items():
            self._describe(task, operation)
        self.tasks, self.refresh_job = {}, 0

    def _row(self, group: Group, task: Task) -> dict[str, Any]:
        engine = group.engine
        assert engine is not None
        return {
            "name": engine.name,
            "model_name": engine.model_name,
            "ranks": engine.ranks,
            "is_own": engine is task.engine,
            "host_tokens": engine.host_pages * self._state.options.page_size * self._state.options.host_tier,
            "open_leases": sum(len(member.leases) for member in group.members),
            "hit_tokens": {tier: engine.tokens[tier] for tier in ("host", "storage")},
            **{f"{name}_tokens": engine.tokens[name] for name in ("prompt", "saved", "loaded")},
        }

    def _describe(self, task: Task, operation: Stats) -> None:
        state, config = self._state, self._attachment.config
        stats = state.stats()
        stats["storage"] = {
            "backend": config.hicache_storage_backend,
            "healthy": not self._attachment.missing,
            "prefetch_policy": config.hicache_storage_prefetch_policy,
            "write_policy": config.hicache_write_policy,
            "skipped_tokens": state.write_admission.skipped_pages * state.options.page_size,
        }
        stats["requests"] = {name: copy(total) for name, total in self._requests.items()}
        stats["transfers"] = {kind: tuple(copied) for kind, copied in self._copies.copied.items()}
        if engines := [self._row(group, task) for group in self._groups.attached()]:
            stats["engines"] = engines
        tenants = state.tenants.take_changes() if state.tiers.shared else None
        self._context.instructions.append(Describe(task.client, operation, stats, tenants))
