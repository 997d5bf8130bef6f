"""The operations that concern one prompt: lookups, prefetches and pins."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any

from kvtier.runtime.core.control.tasks import Task
from kvtier.runtime.core.index import Lease, Node, Owner, Purpose, path
from kvtier.runtime.core.state import CoreState
from kvtier.runtime.errors import Misuse
from kvtier.runtime.keys import HASH_BYTES, TOKEN_BYTES, Key, chain, digest
from kvtier.runtime.operations import LeaseOptions, Lookup, Pin


class PromptOperations:
    """Each opens a lease of its own, and so takes the same steps through the tiers as a request does."""

    def __init__(self, state: CoreState) -> None:
        self._state, self._context = state, state.context
        self.tasks: dict[Lease, Task] = {}

    def look_up(self, task: Task, key: Key, owner: Owner, lookup: Lookup) -> None:
        options = LeaseOptions(partial_page=lookup.partial_page)
        lease = self._state.open(key, lookup.limit, options, Purpose.LOOK, owner, task.engine)
        self.tasks[lease] = task
        self._state.admission.ask(lease, task.operation.timeout_s)

    def warm(self, task: Task, key: Key, owner: Owner) -> None:
        """Start a prefetch or a pin. These serve longer prompts too, so they take every whole page."""
        if isinstance(pin := task.operation, Pin) and not 0 < pin.ttl_s < math.inf:
            raise Misuse(f"a pin's time to live must be a positive number of seconds, not {pin.ttl_s}")
        tokens = len(key.data) // TOKEN_BYTES
        lease = self._state.open(key, tokens, purpose=Purpose.WARM, owner=owner, engine=task.engine)
        self.tasks[lease] = task
        self._context.wake_at(task.deadline_s)
        self._state.admit(lease)

    def answered(self, lease: Lease) -> None:
        """Finish the operation whose lease has got all that it will get."""
        task = self.tasks.pop(lease)
        try:
            pin = task.operation
            task.finish(self._pin(lease, pin) if isinstance(pin, Pin) else self._state.reuse(lease))
        except Misuse as error:
            task.fail(error, "misuse")
        self._state.close(lease)

    def _pin(self, lease: Lease, pin: Pin) -> int:
        """Pin what the lease has found, and return its length in tokens."""
        state, name, until_s = self._state, _pin_name(lease.key), self._context.now_s + pin.ttl_s
        if lease.resume:
            return state.checkpoints.pin(lease, lease.resume, name, until_s) * state.options.page_size
        assert lease.last is not None
        return state.pins.add(name, lease.last, until_s, lease.prompt_tokens) * state.options.page_size

    def unpin(self, task: Task, key: Key) -> None:
        """End the prompt's own pin, and that of a `cache_control` breakpoint at its last whole page."""
        state, tree = self._state, self._state.tiers.tree
        hashes = chain(bytes(HASH_BYTES), key.data, tree.page_bytes, key.marks, 0)
        pages = len(key.data) // tree.page_bytes
        prefix_hash = hashes[(pages - 1) * HASH_BYTES : pages * HASH_BYTES]
        names: list[Hashable] = [_pin_name(key)]
        for name, pin in state.pins.entries.items():
            if isinstance(name, Node) and pin.pages == pages:
                # Without paged layers, a checkpoint hangs from the root, marked by its prefix's hash.
                if (tree.last_hash(name) if state.options.paged else path(name)[0].edge).startswith(
                    prefix_hash
                ):
                    names.append(name)
        task.finish(max(map(state.pins.remove, names)) * state.options.page_size)
        state.move_on()

    def list_pins(self, model: str, salt: str, tenant: str) -> list[dict[str, Any]]:
        state = self._state
        return [
            {
                "prompt_tokens": pin.prompt_tokens,
                "pinned_tokens": pin.pages * state.options.page_size,
                "extra_key": namespace.label,
                "ttl_s": pin.until_s - self._context.now_s,
                "name": name if isinstance(name, bytes) else state.tiers.tree.last_hash(pin.tail),
            }
            for name, pin in state.pins.entries.items()
            if pin.tail.owner.model == model
            if (namespace := pin.tail.owner.namespace).salt == salt and namespace.tenant == tenant
        ]

    def expire(self) -> None:
        """End the late ones. A lookup is answered by its lease's own deadline, with what memory has."""
        for lease, task in list(self.tasks.items()):
            if lease.pending and not isinstance(task.operation, Lookup) and task.is_late():
                self._state.close(lease)
                self.tasks.pop(lease).time_out()


def _pin_name(key: Key) -> bytes:
    return digest(bytes(key.data), *(b"%d %b" % mark for mark in key.marks.items()))
