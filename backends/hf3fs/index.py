"""The index of slots on a shared mount, kept in Valkey by the script `index.lua`.

Pages are evicted whole, leaves first and least recently used first.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import compress
from pathlib import Path
from typing import Any

import msgpack
from valkey.exceptions import NoScriptError

from kvtier.backends.base import BackendError, Stored, prefix_pattern
from kvtier.backends.slots.files import new_stamp, slot_bytes
from kvtier.backends.slots.pages import Page, page_of
from kvtier.backends.slots.uses import RecentUses, Use
from kvtier.backends.valkey.connection import ValkeyServer

_RESERVATION_S = 120  # After this a writer counts as dead, and its slots are taken back.
_PAGES_PER_RUN = 256  # The most pages in one run of the script, which blocks the server.
_FULL = 0.9  # The share of slots from which the store counts as full. Evicting whole pages frees extras.
_SCRIPT = Path(__file__).with_suffix(".lua").read_bytes()
_SCRIPT_SHA1 = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()


class SharedIndex:
    """Maps keys to slots for all machines that share the store. Each change is one atomic script run.

    A put reserves slots under a new stamp, writes them, and then confirms or abandons that stamp.
    """

    def __init__(self, server: ValkeyServer, name: str, capacity_bytes: int) -> None:
        memory = server.info("memory")
        if memory.get("maxmemory") and (policy := memory["maxmemory_policy"]).startswith("allkeys"):
            raise BackendError(
                f"{server.location} may evict parts of the index, which loses their slots for good: "
                f"change its maxmemory-policy from {policy} to noeviction"
            )
        self._server = server
        self._root = f"kvtier:hf3fs:v1:{name}:"
        self._capacity_bytes = capacity_bytes
        self._uses = RecentUses[str](self._note_uses)
        self._seen_version = -1
        self.evicted_values = 0
        self.eviction_age_s: float | None = None

    def exists(self, keys: Sequence[str]) -> list[bool]:
        names = list(set(map(page_of, keys)))
        found = {key for rows in self._run("peek", names) for key in _records(zip(names, rows, strict=True))}
        return [key in found for key in keys]

    def touch(self, keys: Sequence[str], credit_s: float) -> list[bool]:
        found = self.exists(keys)
        self._uses.add(map(page_of, compress(keys, found)), credit_s)
        return found

    def keys_to_protect(self, chain: Sequence[str], recent: int) -> list[str]:
        """Return the few keys of a chain that must be spared from eviction to keep all of it.

        A page stays for as long as the next one does. So these are the last `recent` keys, among which puts
        in flight leave gaps, and the last key of the stored prefix before them.
        """
        head = max(0, len(chain) - recent)
        kept = list(chain[head:])
        if head and not self.exists([chain[head - 1]])[0]:
            head = bisect_left(chain, True, hi=head - 1, key=lambda key: not self.exists([key])[0])
        return [*kept, chain[head - 1]] if head else kept

    def find(self, keys: Sequence[str], length: int) -> dict[str, tuple[int, int]]:
        """Return (slot number, stamp) by key for these keys' values of this length. This counts as a use."""
        names = list(set(map(page_of, keys)))
        with self._server.connection() as connection:
            connection.send_command("HMGET", f"{self._root}pages:{length}", *names)
            rows = connection.read_response()
        self._uses.add(names)
        return _records(zip(names, rows, strict=True))

    def reserve(self, pages: Sequence[Page], length: int, kept: Iterable[str] = ()) -> tuple[int, list[int]]:
        """Return a new stamp, and slots for as many of the pages' values as fit without evicting `kept`."""
        stamp, limit = new_stamp(), self._capacity_bytes // slot_bytes(length)
        count = sum([len(page.values) for page in pages])
        spared = {name for page in pages for name in (page.name, page.parent) if name}
        spared.update(map(page_of, kept))
        parent = pages[0].parent or False
        numbers, evicted, age_us = self._run(
            "reserve", stamp, _RESERVATION_S, length, limit, count, parent, list(spared)
        )
        self.evicted_values += evicted
        if evicted:
            self.eviction_age_s = max(0, age_us) / 1e6
        elif self.eviction_age_s is not None and self._filled().get(length, 0) < _FULL * limit:
            self.eviction_age_s = None
        return stamp, numbers

    def reserve_free(self, batch_bytes: int) -> Iterator[tuple[int, int, list[int]]]:
        """Reserve, a batch at a time, each slot that is free now and that no put takes first.

        Yields the length, the stamp and the slots' numbers. The caller abandons each batch.
        """
        for length, count in self._run("count_free"):
            step = max(1, min(batch_bytes // length, _PAGES_PER_RUN))
            for start in range(0, count, step):
                stamp, size = new_stamp(), min(step, count - start)
                yield length, stamp, self._run("reserve_free", stamp, _RESERVATION_S, length, size)

    def confirm(
        self, stamp: int, pages: Sequence[Page], credit_s: float = 0.0, limit: int | None = None
    ) -> set[str]:
        """Publish a put's slots. Return its keys, less those that were cleared or given up meanwhile.

        `limit` is the most values that their tenant may have.
        """
        names, parents = [page.name for page in pages], [page.parent or False for page in pages]
        endings = [[key[len(page.name) :] for key in page.values] for page in pages]
        most = False if limit is None else limit
        digits = self._run("confirm", stamp, names, parents, endings, int(credit_s * 1e6), most).decode()
        keys = [key for page in pages for key in page.values]
        return {key for key, digit in zip(keys, digits, strict=False) if digit == "1"}

    def abandon(self, stamp: int) -> None:
        """Free the slots that were reserved under this stamp."""
        self._run("abandon", stamp)

    def drop(self, keys: Iterable[str]) -> None:
        pages: dict[str, dict[str, bool]] = {}
        for key in keys:
            name = page_of(key)
            pages.setdefault(name, {})[key[len(name) :]] = True
        if pages:
            self._run("drop", list(pages), list(pages.values()))

    def clear(self, prefix: str) -> None:
        self._run("cancel", prefix)
        self.eviction_age_s = None
        with self._server.errors():
            client, notes = self._server.client, f"{self._root}notes"
            if keys := [key for key in client.hkeys(notes) if key.startswith(prefix.encode())]:
                client.hdel(notes, *keys)
        for _, rows in self._scan():
            self.drop(filter(prefix_pattern(prefix).match, _records(rows)))

    def list_values(self, prefix: str) -> Iterator[Stored]:
        for length, rows in self._scan():
            for name, row in rows:
                _, _, used_us, endings, *truly_used_us = msgpack.unpackb(row)
                for key in (name + ending for ending in endings):
                    if key.startswith(prefix):
                        yield Stored(key, slot_bytes(length), max([used_us, *truly_used_us]) / 1e6)

    def put_note(self, key: str, note: bytes) -> None:
        with self._server.errors():
            self._server.client.hset(f"{self._root}notes", key, note)

    def get_note(self, key: str) -> bytes | None:
        with self._server.errors():
            note: bytes | None = self._server.client.hget(f"{self._root}notes", key)
        return note

    def _scan(self) -> Iterator[tuple[int, list[tuple[str, bytes]]]]:
        """Yield every page's name and row, in batches that each have one value length."""
        for length in self._filled():
            cursor, table = None, f"{self._root}pages:{length}"
            while cursor != 0:
                with self._server.errors():
                    cursor, rows = self._server.client.hscan(table, cursor or 0, count=_PAGES_PER_RUN)
                yield length, [(name.decode(), row) for name, row in rows.items()]

    def tenants_bytes(self) -> dict[str, int]:
        return _bytes_by_tenant(self._run("owned"))

    def changed_tenants_bytes(self) -> dict[str, int] | None:
        self._seen_version, owned = self._run("changed", self._seen_version)
        return None if owned is None else _bytes_by_tenant(owned)

    def used_bytes(self) -> int:
        return sum(slot_bytes(length) * count for length, count in self._filled().items())

    def close(self) -> None:
        self._uses.close()

    def _note_uses(self, uses: Mapping[str, Use]) -> None:
        """Send the uses to the index, a few at a time, since a script blocks the server."""
        names = list(uses)
        for start in range(0, len(names), _PAGES_PER_RUN):
            some = names[start : start + _PAGES_PER_RUN]
            self._run("use", some, [uses[name].credit_ns // 1000 for name in some])

    def _filled(self) -> dict[int, int]:
        """Return the number of slots in use for each value length."""
        counts = [int(number) for number in self._run("filled")]
        return dict(zip(counts[::2], counts[1::2], strict=True))

    def _run(self, operation: str, *arguments: object) -> Any:
        words = (1, self._root, operation, msgpack.packb(arguments))
        with self._server.connection() as connection:
            connection.send_command("EVALSHA", _SCRIPT_SHA1, *words)
            with suppress(NoScriptError):
                return connection.read_response()
            connection.send_command("EVAL", _SCRIPT, *words)
            return connection.read_response()


def _bytes_by_tenant(owned: Iterable[tuple[bytes, list[Any]]]) -> dict[str, int]:
    """Sum the script's answer, which for each value length alternates tenants and their counts of records."""
    totals = Counter[str]()
    for length, counts in owned:
        for prefix, count in zip(counts[::2], counts[1::2], strict=True):
            totals[prefix.decode()] += int(count) * slot_bytes(int(length))
    return totals


def _records(rows: Iterable[tuple[str, bytes | None]]) -> dict[str, tuple[int, int]]:
    """Unpack the rows of pages into (slot number, stamp) by key."""
    # Lua packs an empty table as a list.
    return {
        name + ending: slot
        for name, row in rows
        if row
        for ending, slot in (msgpack.unpackb(row, use_list=False)[3] or {}).items()
    }
