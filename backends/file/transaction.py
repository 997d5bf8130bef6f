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
from kvtier.backends.file import tenants
from kvtier.backends.file.rows import (
    CREDITS,
    FREE_SLOTS,
    HAS_TABLE,
    NOTES,
    Records,
    cost_of,
    id_lists,
    pack,
    page_id,
    slot_cost,
    unpack,
)
from kvtier.backends.file.space import Space
from kvtier.backends.slots.files import Slot, SlotFiles, new_stamp
from kvtier.backends.slots.pages import Chain, Page, page_of
from kvtier.backends.slots.uses import Use

_SHRINK_STEP_BYTES, _ERASE_STEP_BYTES = 64 << 20, 16 << 20
_PAGES_AT_ONCE = 512
_SAVE_PAGE = """
INSERT INTO pages
VALUES (?1, ?2, ?3, ?4, NOT EXISTS (SELECT 1 FROM pages WHERE parent = ?1 AND position > ?3), ?5)
ON CONFLICT (id) DO UPDATE SET used = ?4, records = ?5"""
# Notes stay within the room that the capacity has for the index. The large and the old go first.
_TRIM_NOTES = """
DELETE FROM notes WHERE rowid IN (SELECT id FROM (
    SELECT rowid AS id, sum(length(note) + 128) OVER (ORDER BY length(note) > 1024, rowid DESC) AS bytes
    FROM notes) WHERE bytes > 131072)"""
_LEAVES = "SELECT id, used FROM pages INDEXED BY leaves WHERE leaf ORDER BY used, position DESC"
# A leaf, and then each parent that would be a leaf without it, if that was last used no later than ?2.
_TAIL = """
WITH RECURSIVE tail AS (
    SELECT id, parent, position, used, records FROM pages WHERE id = ?1
    UNION ALL
    SELECT up.id, up.parent, up.position, up.used, up.records
    FROM tail JOIN pages AS up ON up.id = tail.parent
    WHERE up.position < tail.position AND up.used <= ?2 AND NOT EXISTS (
        SELECT 1 FROM pages WHERE parent = up.id AND position > up.position AND id != tail.id))
SELECT id, position, used, records FROM tail"""

Spared = Callable[[int, int], bool]
"""Whether the page with this id and position must stay."""


@dataclass
class Reservation:
    """What became of each key of a put. A key that is in neither collection is not stored."""

    stamp: int = field(default_factory=new_stamp)
    slots: dict[str, Slot] = field(default_factory=dict)
    settled: set[str] = field(default_factory=set)
    """Keys that are there already, or that would be the first to be evicted."""
    delayed: bool = False
    """Another put is in the way of some keys, so asking again soon may help."""


class Transaction:
    def __init__(self, db: sqlite3.Connection, files: SlotFiles) -> None:
        self._db = db
        self._files = files
        self.space = Space(db, files)
        self._writers: dict[int, int] = dict(db.execute("SELECT stamp, writer FROM puts"))
        self._pages: dict[int, Records] = {}
        self.evicted_values = 0
        self.evicted_use_ns = 0
        """The latest use, with its credit, of a page that it has evicted."""

    def note_uses(self, uses: Mapping[int, Use]) -> None:
        update = "UPDATE pages SET used = ?2 + ?3 WHERE id = ?1 AND used < ?2"
        self._db.executemany(update, [(page, *use) for page, use in uses.items()])
        self._note_credited([(page, use.at_ns) for page, use in uses.items() if use.credit_ns])

    def _note_credited(self, uses: Sequence[tuple[int, int]]) -> None:
        if uses:
            for statement in CREDITS:
                self._db.execute(statement)
            self._db.executemany("REPLACE INTO uses SELECT id, ?2 FROM pages WHERE id = ?1", uses)

    def put_note(self, key: str, note: bytes) -> None:
        self._db.execute(NOTES)
        self._db.execute("REPLACE INTO notes VALUES (?, ?)", [key, note])
        self._db.execute(_TRIM_NOTES)

    def release_abandoned(self, is_writing: Callable[[int], bool]) -> None:
        """Free the slots of puts that failed or died."""
        for stamp, writer in list(self._writers.items()):
            if not is_writing(writer):
                for key, slot in self._end_put(stamp).items():
                    if not self.forget(key, slot):
                        self.space.release(*slot[:2])

    def reserve(self, chain: Chain, writer: int) -> Reservation:
        """Find slots for the keys that need one, evicting as needed."""
        reservation, pages = Reservation(), chain.pages
        self._writers[reservation.stamp] = writer
        ids = {name: page_id(name) for page in pages for name in (page.name, page.parent) if name is not None}
        own = set(ids.values())
        self._load(own)
        # A gap in the chain leaves an earlier page as a leaf.
        has_gap = bool(pages and pages[0].parent and not self._pages[ids[pages[0].parent]])

        def spared(page: int, position: int) -> bool:
            name = chain.ancestor(position) if has_gap else None
            return page in own or (name is not None and page_id(name) == page)

        now, rows = time.time_ns(), []
        needs = [self._needs(page, ids[page.name], reservation) for page in pages]
        costs = [sum(map(slot_cost, lengths.values())) for lengths in needs]
        if max(costs, default=0) > self.space.budget_bytes:
            return reservation
        tenant, owned_bytes = tenants.account(self._db, chain.tenant) if chain.tenant else (0, 0)
        if chain.tenant_capacity_bytes:
            fitting = self._fit(tenant, chain.tenant_capacity_bytes - owned_bytes, costs, spared)
            reservation.settled.update(key for later in pages[fitting:] for key in later.values)
            pages, costs = pages[:fitting], costs[:fitting]
        for index, page in enumerate(pages):
            has_room = self._reserve_page(needs[index], ids[page.name], costs[index:], spared, reservation)
            if self._pages[ids[page.name]]:
                parent = None if page.parent is None else ids[page.parent]
                rows.append((ids[page.name], parent, page.position))
            if not has_room:
                if not reservation.delayed:  # The chain is longer than the store, which is no fault.
                    reservation.settled.update(key for later in pages[index:] for key in later.values)
                break
        # Children first, so that their parents never enter the index of leaves.
        used = now + int(chain.credit_s * 1e9)
        self._db.executemany(_SAVE_PAGE, [(*row, used, pack(self._pages[row[0]])) for row in reversed(rows)])
        self._note_credited([(row[0], now) for row in rows if used != now])
        if tenant:
            sizes = [sum(slot_cost(slot[0]) for slot in self._pages[row[0]].values()) for row in rows]
            tenants.charge(self._db, tenant, zip((row[0] for row in rows), sizes, strict=True))
        if reservation.slots:
            put = [reservation.stamp, writer, pack(reservation.slots)]
            self._db.execute("INSERT INTO puts VALUES (?, ?, 0, ?)", put)
        return reservation

    def _fit(self, tenant: int, room_bytes: int, costs: Sequence[int], spared: Spared) -> int:
        """Evict a tenant's own pages for these, and return how many of these fit its capacity."""
        counts = self.evicted_values, self.evicted_use_ns  # which say how full the whole store is
        while room_bytes < sum(costs) and (freed := self._evict(sum(costs) - room_bytes, spared, tenant)):
            room_bytes += freed
        self.evicted_values, self.evicted_use_ns = counts
        return bisect_right(list(itertools.accumulate(costs)), room_bytes)

    def confirm_cleared(self, stamp: int) -> list[str]:
        """End a put during which there was a clear. Returns the keys that it still has."""
        kept = []
        for key, slot in self._end_put(stamp).items():
            if self._records(page_id(page_of(key))).get(key) == slot:
                kept.append(key)
            else:
                self._files.erase(slot)
                self.space.release(*slot[:2])
        return kept

    def forget(self, key: str, slot: Slot) -> bool:
        """Drop this value. False if it has been evicted, rewritten or moved since it was found."""
        page = page_id(page_of(key))
        if self._records(page).get(key) != slot:
            return False
        self._remove(page, [key])
        return True

    def clear(self, prefix: str) -> None:
        self._db.execute("UPDATE puts SET cleared = 1")
        if self._db.execute(HAS_TABLE, ["notes"]).fetchall():
            self._db.execute("DELETE FROM notes WHERE substr(key, 1, length(?1)) = ?1", [prefix])
        is_cleared = prefix_pattern(prefix).match
        for (page,) in self._db.execute("SELECT id FROM pages").fetchall():
            self._remove(page, list(filter(is_cleared, self._records(page))))
            del self._pages[page]
        for length in self.space.counts:
            self.space.drop_free_tail(length)

    def clear_some(self, prefix: str, after: int) -> int | None:
        """Of a tenant's pages with later ids. Returns the last that it has seen, if there may be more."""
        self._db.execute("PRAGMA secure_delete = ON")
        self._db.execute("UPDATE puts SET cleared = 1")
        self._load(pages := tenants.pages_of(self._db, tenant_of(prefix), after, _PAGES_AT_ONCE))
        for page in pages:
            self._remove(page, [key for key in self._pages[page] if key.startswith(prefix)])
        if len(pages) == _PAGES_AT_ONCE:
            return pages[-1]
        for length in self.space.counts:
            self.space.drop_free_tail(length)
        return None

    def erase_some(self, after: tuple[int, int]) -> tuple[int, int] | None:
        """Overwrite free slots with a later length and number. Returns the last, if there may be more."""
        query, size_bytes = (
            f"SELECT length, number {FREE_SLOTS} AND (length, number) > (?, ?) ORDER BY 1, 2",
            0,
        )
        for length, number in self._db.execute(f"{query} LIMIT {_PAGES_AT_ONCE}", after).fetchall():
            self._files.erase((length, number, 0))
            after, size_bytes = (length, number), size_bytes + length
            if size_bytes >= _ERASE_STEP_BYTES:
                break
        return after if size_bytes else None

    def shrink(self) -> bool:
        """Move towards the capacity, briefly enough for others to write. True if there is more to do."""
        space = self.space
        goal = max(space.budget_bytes, cost_of(space.counts) - _SHRINK_STEP_BYTES)
        if cost_of(space.counts) <= goal:
            return False
        # Evicting first spares moving values that would leave anyway.
        excess = space.filled_bytes() - space.budget_bytes
        while excess > 0 and (freed := self._evict(excess, lambda page, position: False)):
            excess -= freed
        while cost_of(space.counts) > goal:
            if not any(space.has_free(length) and self._give_up_slot(length) for length in space.counts):
                return False
        return True

    def _needs(self, page: Page, owner: int, reservation: Reservation) -> dict[str, int]:
        """The lengths of the page's keys that need a slot."""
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

    def _reserve_page(
        self,
        lengths: Mapping[str, int],
        owner: int,
        costs: Sequence[int],
        spared: Spared,
        reservation: Reservation,
    ) -> bool:
        """`costs` are the bytes that this page and each later one need."""
        slots: Records = {}
        for key, length in lengths.items():
            while (number := self.space.take(length, owner)) is None:
                taken = sum(slot_cost(slot[0]) for slot in slots.values())
                if not self._make_room(sum(costs) - taken, spared, reservation):
                    for slot in slots.values():
                        self.space.release(*slot[:2])
                    return False
            slots[key] = (length, number, reservation.stamp)
        self._pages[owner].update(slots)
        reservation.slots.update(slots)
        return True

    def _make_room(self, size_bytes: int, spared: Spared, reservation: Reservation) -> bool:
        """Take back a free slot of another length. If there is none, evict."""
        lengths = [length for length in self.space.counts if self.space.has_free(length)]
        if lengths:
            has_room = any(map(self._give_up_slot, lengths))
        else:
            unused = self.space.budget_bytes - cost_of(self.space.counts)
            has_room = self._evict(size_bytes - unused, spared) > 0
        # What is being written can neither move nor leave until its put ends.
        if not has_room and (lengths or len(self._writers) > 1):
            reservation.delayed = True
        return has_room

    def _give_up_slot(self, length: int) -> bool:
        """Drop the last slot of a length that has a free one. False while that last slot is being written."""
        last, page = self.space.counts[length] - 1, self.space.owner_of_last(length)
        if page is not None:
            records = self._records(page)
            key = next((key for key, slot in records.items() if slot[:2] == (length, last)), None)
            if key is None or records[key][2] in self._writers:
                return False
            number = self.space.take(length, page)
            assert number is not None
            old = records[key]
            records[key] = new = (length, number, new_stamp())
            self.space.release(length, last)
            if self._files.copy(old, new):
                self._db.execute("UPDATE pages SET records = ? WHERE id = ?", [pack(records), page])
            else:
                self._remove(page, [key])
        self.space.drop_free_tail(length)
        return True

    def _evict(self, size_bytes: int, spared: Spared, tenant: int = 0) -> int:
        """Cut about this much, at most, off the chain with the oldest leaf. Returns the bytes freed."""
        gone, freed = [], 0
        with closing(
            self._db.execute(tenants.LEAVES, [tenant]) if tenant else self._db.execute(_LEAVES)
        ) as leaves:
            for (leaf, _), (_, next_used) in itertools.pairwise(itertools.chain(leaves, [(None, math.inf)])):
                with closing(self._db.execute(_TAIL, [leaf, next_used])) as tail:
                    for page, position, used, blob in tail:
                        slots = unpack(blob).values()
                        if spared(page, position) or any(slot[2] in self._writers for slot in slots):
                            break
                        gone.append((page,))
                        self._pages[page] = {}
                        self.evicted_values += len(slots)
                        self.evicted_use_ns = max(self.evicted_use_ns, used)
                        for length, number, _ in slots:
                            self.space.release(length, number)
                            freed += slot_cost(length)
                        if freed >= size_bytes:
                            break
                if gone:
                    break
        # Parents first, so that they never enter the index of leaves.
        if self._db.executemany("DELETE FROM pages WHERE id = ?", reversed(gone)).rowcount < len(gone):
            raise sqlite3.DatabaseError("the index lacks a page")
        return freed

    def _remove(self, page: int, keys: Sequence[str]) -> None:
        """A slot that is being written stays taken until its put ends."""
        if not keys:
            return
        records = self._pages[page]
        for key in keys:
            length, number, stamp = records.pop(key)
            if stamp not in self._writers:
                self.space.release(length, number)
        if records:
            self._db.execute("UPDATE pages SET records = ? WHERE id = ?", [pack(records), page])
        elif not self._db.execute("DELETE FROM pages WHERE id = ?", [page]).rowcount:
            raise sqlite3.DatabaseError("the index lacks a page")

    def _end_put(self, stamp: int) -> dict[str, Slot]:
        row = self._db.execute("SELECT slots FROM puts WHERE stamp = ?", [stamp]).fetchone()
        self._db.execute("DELETE FROM puts WHERE stamp = ?", [stamp])
        self._writers.pop(stamp, None)
        slots: Records = unpack(row and row[0])
        return slots

    def _records(self, page: int) -> Records:
        self._load([page])
        return self._pages[page]

    def _load(self, pages: Collection[int]) -> None:
        for marks, some in id_lists([page for page in pages if page not in self._pages]):
            found = dict(self._db.execute(f"SELECT id, records FROM pages WHERE id IN ({marks})", some))
            self._pages.update({page: unpack(found[page]) if page in found else {} for page in some})
