"""The file store's decisions, each made within one transaction: where a value goes, and what leaves."""

from __future__ import annotations

import itertools
import math
import sqlite3
import time
from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

from kvtier.backends.base import prefix_pattern, tenant_of
from kvtier.backends.buffers import length_of
from kvtier.backends.file.rows import Records, id_lists, pack, page_id, slot_cost, unpack
from kvtier.backends.file.space import SlotAllocator
from kvtier.backends.file.tenants import TenantAccounts
from kvtier.backends.slots.files import Slot, SlotFiles, new_stamp
from kvtier.backends.slots.pages import Chain, Page, page_of
from kvtier.backends.slots.uses import Uses

_SHRINK_STEP_BYTES = 64 << 20
_PAGES_PER_STEP = 512
_SAVE_PAGE = """
INSERT INTO pages
VALUES (?1, ?2, ?3, ?6, NOT EXISTS (SELECT 1 FROM pages WHERE parent = ?1 AND position > ?3), ?5, ?7, ?8, ?4)
ON CONFLICT (id) DO UPDATE SET used = ?6, credit = ?7, records = ?5, born_s = coalesce(?4, born_s)"""
_TENANT_PAGES = "SELECT pages.id FROM tenants CROSS JOIN pages ON tenant = tenants.id"
# Notes stay within the room that the capacity has for the index. Large notes go first, then old ones.
_TRIM_NOTES = """
DELETE FROM notes WHERE rowid IN (SELECT id FROM (
    SELECT rowid AS id, sum(length(note) + 128) OVER (ORDER BY length(note) > 1024, rowid DESC) AS bytes
    FROM notes) WHERE bytes > 131072)"""
_LEAVES = "SELECT id, used FROM pages INDEXED BY leaves WHERE leaf ORDER BY used, position DESC"
_TENANT_LEAVES = """
SELECT id, used FROM pages INDEXED BY tenant_leaves WHERE leaf AND tenant = ? ORDER BY used, position DESC"""
# A leaf, and then each parent that would be a leaf without it, if that was last used no later than ?2.
_TAIL = """
WITH RECURSIVE tail AS (
    SELECT id, parent, position, used, records, tenant FROM pages WHERE id = ?1
    UNION ALL
    SELECT up.id, up.parent, up.position, up.used, up.records, up.tenant
    FROM tail JOIN pages AS up ON up.id = tail.parent
    WHERE up.position < tail.position AND up.used <= ?2 AND NOT EXISTS (
        SELECT 1 FROM pages WHERE parent = up.id AND position > up.position AND id != tail.id))
SELECT id, position, used, records, tenant FROM tail"""

Lengths = dict[str, int]
"""Values' lengths in bytes, by key."""


@dataclass
class Reservation:
    """The slots that a put may write. A key that is neither in `slots` nor `settled` is not stored."""

    tenant: str
    stamp: int = field(default_factory=new_stamp)
    slots: dict[str, Slot] = field(default_factory=dict)
    settled: set[str] = field(default_factory=set)
    """Keys that need no write: they are stored already, or would be the first to be evicted."""
    delayed: bool = False
    """Another put is in the way of some keys, so asking again soon may help."""


class Transaction:
    """One write transaction on the index. The caller begins it, calls `save`, and commits it."""

    def __init__(self, db: sqlite3.Connection, files: SlotFiles) -> None:
        self._db = db
        self._files = files
        self.space = SlotAllocator(db, files)
        self.tenants = TenantAccounts(db)
        self._writers: dict[int, int] = dict(db.execute("SELECT stamp, writer FROM puts"))
        self._pages: dict[int, Records] = {}
        self._is_spared: Callable[[int, int], bool] = lambda page, position: False
        """Says whether the page with this id and position belongs to a put's chain, and so must stay."""
        self.evicted_values = self.evicted_use_ns = 0
        """What it has evicted for lack of room, and the latest last use among that, with its credit."""

    def save(self) -> None:
        self.tenants.save()
        self.space.save()

    def record_uses(self, uses: Uses) -> None:
        update = "UPDATE pages SET used = ?2 + ?3, credit = ?3 WHERE id = ?1 AND used < ?2"
        self._db.executemany(update, [(page_id(name), *use) for name, use in uses.items()])

    def put_note(self, key: str, note: bytes) -> None:
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", [key, note])
        self._db.execute(_TRIM_NOTES)

    def release_abandoned(self, is_writing: Callable[[int], bool]) -> None:
        """Free the slots of puts that failed or died."""
        for stamp, writer in list(self._writers.items()):
            if not is_writing(writer):
                for key, slot in self._end_put(stamp).items():
                    if not self.forget(key, slot):
                        self.space.release(*slot[:2])

    def reserve(self, chain: Chain, writer: int, ttls_s: Mapping[str, float | None]) -> Reservation:
        """Find slots for the keys that need one, evicting as needed. `ttls_s` is by tenant."""
        reservation, pages = Reservation(chain.tenant), chain.pages
        self._writers[reservation.stamp] = writer
        ids = {name: page_id(name) for page in pages for name in (page.name, page.parent) if name is not None}
        own = set(ids.values())
        self._load(own)
        # If the chain has a gap, one of its earlier pages is a leaf, and must be spared too.
        has_gap = bool(pages and pages[0].parent and not self._pages[ids[pages[0].parent]])

        def is_spared(page: int, position: int) -> bool:
            name = chain.ancestor(position) if has_gap else None
            return page in own or (name is not None and page_id(name) == page)

        self._is_spared, now, rows = is_spared, time.time_ns(), []
        needs = [self._missing_lengths(page, ids[page.name], reservation) for page in pages]
        costs = [sum(map(slot_cost, lengths.values())) for lengths in needs]
        if max(costs, default=0) > self.space.budget_bytes:
            return reservation
        tenant, owned_bytes = self.tenants.open(chain.tenant, ttls_s) if chain.tenant else (None, 0)
        if tenant and chain.tenant_capacity_bytes:
            fitting = self._fit_tenant(tenant, chain.tenant_capacity_bytes - owned_bytes, costs)
            reservation.settled.update(key for later in pages[fitting:] for key in later.values)
            pages, costs = pages[:fitting], costs[:fitting]
        born_s = (chain.born_unix_s or now / 1e9) if tenant else None
        left_bytes = sum(costs)
        for index, page in enumerate(pages):
            has_room = self._take_slots(needs[index], owner := ids[page.name], left_bytes, reservation)
            left_bytes -= costs[index]
            if self._pages[owner]:
                parent = None if page.parent is None else ids[page.parent]
                is_written = has_room and costs[index]  # Otherwise the page keeps its age.
                rows.append((owner, parent, page.position, born_s if is_written else None))
            if not has_room:
                if not reservation.delayed:  # The chain is longer than the store, which is no fault.
                    reservation.settled.update(key for later in pages[index:] for key in later.values)
                break
        # Children first, so that their parents never enter the index of leaves.
        credit = int(chain.credit_s * 1e9)
        saved = [(*row, pack(self._pages[row[0]]), now + credit, credit, tenant) for row in reversed(rows)]
        self._db.executemany(_SAVE_PAGE, saved)
        if reservation.slots:
            put = [reservation.stamp, writer, pack(reservation.slots)]
            self._db.execute("INSERT INTO puts VALUES (?, ?, 0, ?)", put)
        return reservation

    def _fit_tenant(self, tenant: int, room_bytes: int, costs: Sequence[int]) -> int:
        """Evict a tenant's own pages to make room for pages of these sizes. Return how many of them fit."""
        while room_bytes < sum(costs) and (freed := self._evict(sum(costs) - room_bytes, tenant)):
            room_bytes += freed
        return bisect_right(list(itertools.accumulate(costs)), room_bytes)

    def confirm_cleared(self, stamp: int) -> list[str]:
        """End a put during which there was a clear. Return its keys that were not cleared."""
        kept = []
        for key, slot in self._end_put(stamp).items():
            if self._records(page_id(page_of(key))).get(key) == slot:
                kept.append(key)
            else:
                self._files.erase(slot)
                self.space.release(*slot[:2])
        return kept

    def forget(self, key: str, slot: Slot) -> bool:
        """Drop this value. Return False if it has been evicted, rewritten or moved since it was found."""
        page = page_id(page_of(key))
        if self._records(page).get(key) != slot:
            return False
        self._remove(page, [key])
        return True

    def clear(self, prefix: str) -> None:
        """Remove the notes and the values under a prefix, of all tenants."""
        self._db.execute("UPDATE puts SET cleared = 1")
        self._db.execute("DELETE FROM notes WHERE substr(key, 1, length(?1)) = ?1", [prefix])
        is_cleared = prefix_pattern(prefix).match
        for (page,) in self._db.execute("SELECT id FROM pages").fetchall():
            self._remove(page, list(filter(is_cleared, self._records(page))))
            del self._pages[page]
        self.space.drop_free_tails()

    def purge_step(self, condition: str, parameter: object) -> bool:
        """Remove some of the tenants' pages that meet an SQL condition. Return whether there may be more.

        Their keys are overwritten, and their slots are left free and dirty.
        """
        query = f"{_TENANT_PAGES} WHERE {condition} LIMIT {_PAGES_PER_STEP}"
        self._load(pages := [page for (page,) in self._db.execute(query, [parameter])])
        self._db.execute("PRAGMA secure_delete = ON")
        self._db.execute("UPDATE puts SET cleared = 1")
        for page in pages:
            self._remove(page, list(self._pages[page]))
        if len(pages) == _PAGES_PER_STEP:
            return True
        self.space.drop_free_tails()
        return False

    def shrink(self) -> bool:
        """Shrink the files one short step towards the capacity. Return whether there is more to do."""
        space = self.space
        goal = max(space.budget_bytes, space.size_bytes - _SHRINK_STEP_BYTES)
        if space.size_bytes <= goal:
            return False
        # Evict first, so that no value is moved only to be evicted.
        excess = space.filled_bytes() - space.budget_bytes
        while excess > 0 and (freed := self._evict(excess)):
            excess -= freed
        while space.size_bytes > goal:
            if not any(space.has_free(length) and self._compact(length) for length in space.counts):
                return False
        return True

    def _missing_lengths(self, page: Page, owner: int, reservation: Reservation) -> Lengths:
        """Return the lengths of the page's values that need a slot, and drop the values that they replace."""
        records, needed = self._pages[owner], {}
        for key, value in page.values.items():
            if key in records and records[key][2] in self._writers:
                reservation.delayed = True
            elif key in records and not value.replace:
                reservation.settled.add(key)
            else:
                needed[key] = length_of(value.buffers)
        if records:
            self._remove(owner, [key for key in needed if key in records])
        return needed

    def _take_slots(self, lengths: Lengths, owner: int, left_bytes: int, reservation: Reservation) -> bool:
        """Take slots for all these values of a page, or for none and return False.

        `left_bytes` is what this page and the later pages of the put need.
        """
        slots: Records = {}
        for key, length in lengths.items():
            while (number := self.space.take(length, owner, bool(reservation.tenant))) is None:
                taken = sum(slot_cost(slot[0]) for slot in slots.values())
                if not self._make_room(left_bytes - taken, reservation):
                    for slot in slots.values():
                        self.space.release(*slot[:2])
                    return False
            slots[key] = (length, number, reservation.stamp)
        self._pages[owner].update(slots)
        if reservation.tenant:
            self.tenants.added_bytes[reservation.tenant] += sum(map(slot_cost, lengths.values()))
        reservation.slots.update(slots)
        return True

    def _make_room(self, size_bytes: int, reservation: Reservation) -> bool:
        """Reclaim the space of a free slot of another length, or else evict. Return whether that worked."""
        lengths = [length for length in self.space.counts if self.space.has_free(length)]
        if lengths:
            has_room = any(map(self._compact, lengths))
        else:
            unused = self.space.budget_bytes - self.space.size_bytes
            has_room = self._evict(size_bytes - unused) > 0
        # What is being written can neither move nor leave until its put ends.
        if not has_room and (lengths or len(self._writers) > 1):
            reservation.delayed = True
        return has_room

    def _compact(self, length: int) -> bool:
        """Move the last value of this length into a free slot, and drop the last slot.

        Return False if that value is being written.
        """
        last, page = self.space.counts[length] - 1, self.space.owner_of_last(length)
        if page is not None:
            records = self._records(page)
            key = next((key for key, slot in records.items() if slot[:2] == (length, last)), None)
            if key is None or records[key][2] in self._writers:
                return False
            number = self.space.take(length, page, bool(tenant_of(key)))
            assert number is not None
            old = records[key]
            records[key] = new = (length, number, new_stamp())
            self.space.release(length, last)
            if self._files.copy(old, new):
                self._db.execute("UPDATE pages SET records = ? WHERE id = ?", [pack(records), page])
            else:
                self._remove(page, [key])
        self.space.drop_free_tails(length)
        return True

    def _evict(self, size_bytes: int, tenant: int | None = None) -> int:
        """Evict up to about this much from the end of the chain with the oldest leaf. Return the bytes freed.

        With a `tenant`, only its own leaves are considered.
        """
        gone, freed = [], 0
        query = (_TENANT_LEAVES, [tenant]) if tenant else (_LEAVES, [])
        with closing(self._db.execute(*query)) as leaves:
            for (leaf, _), (_, next_used) in itertools.pairwise(itertools.chain(leaves, [(None, math.inf)])):
                with closing(self._db.execute(_TAIL, [leaf, next_used])) as tail:
                    for page, position, used, blob, has_tenant in tail:
                        slots = (records := unpack(blob)).values()
                        if self._is_spared(page, position) or any(slot[2] in self._writers for slot in slots):
                            break
                        gone.append((page,))
                        self._pages[page] = {}
                        if not tenant:  # These two say how full the whole store is.
                            self.evicted_values += len(slots)
                            self.evicted_use_ns = max(self.evicted_use_ns, used)
                        for length, number, _ in slots:
                            self.space.release(length, number)
                            freed += slot_cost(length)
                        if has_tenant:
                            self._refund(records)
                        if freed >= size_bytes:
                            break
                if gone:
                    break
        # Parents first, so that they never enter the index of leaves.
        if self._db.executemany("DELETE FROM pages WHERE id = ?", reversed(gone)).rowcount < len(gone):
            raise sqlite3.DatabaseError("the index lacks a page")
        return freed

    def _remove(self, page: int, keys: Sequence[str]) -> None:
        """Remove these values of a page. A slot that is being written stays taken until its put ends."""
        if not keys:
            return
        records = self._pages[page]
        self._refund({key: records[key] for key in keys})
        for key in keys:
            length, number, stamp = records.pop(key)
            if stamp not in self._writers:
                self.space.release(length, number)
        if records:
            self._db.execute("UPDATE pages SET records = ? WHERE id = ?", [pack(records), page])
        elif not self._db.execute("DELETE FROM pages WHERE id = ?", [page]).rowcount:
            raise sqlite3.DatabaseError("the index lacks a page")

    def _refund(self, records: Records) -> None:
        """Subtract these values of one page from their tenant's bytes."""
        if prefix := tenant_of(next(iter(records))):
            self.tenants.added_bytes[prefix] -= sum(slot_cost(slot[0]) for slot in records.values())

    def _end_put(self, stamp: int) -> dict[str, Slot]:
        """Remove a put's row, and return the slots that it had reserved."""
        row = self._db.execute("SELECT slots FROM puts WHERE stamp = ?", [stamp]).fetchone()
        self._db.execute("DELETE FROM puts WHERE stamp = ?", [stamp])
        self._writers.pop(stamp, None)
        return unpack(row and row[0])

    def _records(self, page: int) -> Records:
        self._load([page])
        return self._pages[page]

    def _load(self, pages: Collection[int]) -> None:
        """Read these pages' records into `_pages`. A page that is not stored gets none."""
        for marks, some in id_lists([page for page in pages if page not in self._pages]):
            found = dict(self._db.execute(f"SELECT id, records FROM pages WHERE id IN ({marks})", some))
            self._pages.update({page: unpack(found[page]) if page in found else {} for page in some})
