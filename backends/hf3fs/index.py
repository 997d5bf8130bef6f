"""The index of slots on a shared mount, kept in Valkey by the script `index.lua`.

Pages are evicted whole, leaves first and least recently used first.
"""

from __future__ import annotations

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgpack
from valkey.exceptions import NoScriptError

from kvtier.backends.base import FULL_SHARE, BackendError, Stored, prefix_pattern
from kvtier.backends.slots.files import new_stamp, slot_bytes
from kvtier.backends.slots.pages import Chain, Page, page_of
from kvtier.backends.slots.uses import Uses
from kvtier.backends.valkey.connection import ValkeyServer

_RESERVATION_S = 120  # After this a writer counts as dead, and its slots are taken back.
_PAGES_PER_RUN = 256  # The most pages in one run of the script, which blocks the server.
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
        self._server, self._capacity_bytes = server, capacity_bytes
        self._root = f"kvtier:hf3fs:v1:{name}:"
        self.notes = f"{self._root}notes"
        """The name of the server's hash that holds the notes."""

    def exists(self, keys: Sequence[str]) -> list[bool]:
        names = list(set(map(page_of, keys)))
        found = {key for rows in self.run("peek", names) for key in _records(zip(names, rows, strict=True))}
        return [key in found for key in keys]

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
        """Return (slot number, stamp) by key for these keys' values of this length."""
        names = list(set(map(page_of, keys)))
        rows = self._server.ask("HMGET", f"{self._root}pages:{length}", *names)
        return _records(zip(names, rows, strict=True))

    def reserve(self, pages: Sequence[Page], length: int, kept: Iterable[str] = ()) -> list[Any]:
        """Reserve slots for as many of the pages' values as fit without evicting the keys in `kept`.

        Return a new stamp, the slots' numbers, how many values were evicted, and their age in microseconds.
        """
        stamp, limit = new_stamp(), self._capacity_bytes // slot_bytes(length)
        count, parent = sum([len(page.values) for page in pages]), pages[0].parent or False
        spared = {name for page in pages for name in (page.name, page.parent) if name} | {*map(page_of, kept)}
        return [stamp, *self.run("reserve", stamp, _RESERVATION_S, length, limit, count, parent, [*spared])]

    def is_full(self, length: int) -> bool:
        return self.filled().get(length, 0) >= FULL_SHARE * (self._capacity_bytes // slot_bytes(length))

    def reserve_free(self, batch_bytes: int) -> Iterator[tuple[int, int, list[int]]]:
        """Reserve, a batch at a time, each slot that is free now and that no put takes first.

        Yields the length, the stamp and the slots' numbers. The caller runs `abandon` for each batch.
        """
        for length, count in self.run("count_free"):
            step = max(1, min(batch_bytes // length, _PAGES_PER_RUN))
            for start in range(0, count, step):
                stamp, size = new_stamp(), min(step, count - start)
                yield length, stamp, self.run("reserve_free", stamp, _RESERVATION_S, length, size)

    def confirm(self, stamp: int, chain: Chain, length: int) -> set[str]:
        """Publish a put's slots. Return its keys, less those that were cleared or given up meanwhile."""
        pages, credit_us = chain.pages, int(chain.credit_s * 1e6)
        names, parents = [page.name for page in pages], [page.parent or False for page in pages]
        endings = [[key[len(page.name) :] for key in page.values] for page in pages]
        limit = chain.tenant_capacity_bytes // slot_bytes(length) if chain.tenant_capacity_bytes else False
        digits = self.run("confirm", stamp, names, parents, endings, credit_us, limit).decode()
        keys = [key for page in pages for key in page.values]
        return {key for key, digit in zip(keys, digits, strict=False) if digit == "1"}

    def drop(self, keys: Iterable[str]) -> None:
        pages: dict[str, dict[str, bool]] = {}
        for key in keys:
            name = page_of(key)
            pages.setdefault(name, {})[key[len(name) :]] = True
        if pages:
            self.run("drop", list(pages), list(pages.values()))

    def clear(self, prefix: str) -> None:
        self.run("cancel", prefix)
        if notes := [key for key in self._server.ask("HKEYS", self.notes) if key.startswith(prefix.encode())]:
            self._server.ask("HDEL", self.notes, *notes)
        for _, rows in self._scan():
            self.drop(filter(prefix_pattern(prefix).match, _records(rows)))

    def list_values(self, prefix: str) -> Iterator[Stored]:
        for length, rows in self._scan():
            for name, row in rows:
                _, _, used_us, endings, *truly_used_us = msgpack.unpackb(row)
                for key in (name + ending for ending in endings):
                    if key.startswith(prefix):
                        yield Stored(key, slot_bytes(length), max([used_us, *truly_used_us]) / 1e6)

    def save_uses(self, uses: Uses) -> None:
        """Send the uses to the index, a few at a time, since a script blocks the server."""
        names = list(uses)
        for start in range(0, len(names), _PAGES_PER_RUN):
            some = names[start : start + _PAGES_PER_RUN]
            self.run("use", some, [uses[name][1] // 1000 for name in some])

    def filled(self) -> dict[int, int]:
        """Return the number of slots in use for each value length."""
        return {int(length): int(count) for length, count in pairs(self.run("filled"))}

    def run(self, operation: str, *arguments: object) -> Any:
        """Run one of the script's operations. The server is sent the script only if it lacks it."""
        words = (1, self._root, operation, msgpack.packb(arguments))
        reply = self._server.ask("EVALSHA", _SCRIPT_SHA1, *words, tolerated=NoScriptError)
        return self._server.ask("EVAL", _SCRIPT, *words) if isinstance(reply, NoScriptError) else reply

    def _scan(self) -> Iterator[tuple[int, list[tuple[str, bytes]]]]:
        """Yield every page's name and row, in batches that each have one value length."""
        for length in self.filled():
            cursor, table = None, f"{self._root}pages:{length}"
            while cursor != b"0":
                cursor, rows = self._server.ask("HSCAN", table, cursor or 0, "COUNT", _PAGES_PER_RUN)
                yield length, [(name.decode(), row) for name, row in pairs(rows)]


def pairs(reply: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Pair up a reply in which names and values alternate."""
    return zip(reply[::2], reply[1::2], strict=True)


def _records(rows: Iterable[tuple[str, bytes | None]]) -> dict[str, tuple[int, int]]:
    """Unpack the rows of pages into (slot number, stamp) by key."""
    found = {}
    for name, row in rows:
        if row and (slots := msgpack.unpackb(row, use_list=False)[3]):
            found.update({name + ending: slot for ending, slot in slots.items()})
    return found
