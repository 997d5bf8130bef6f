"""Allocates the file store's slots to pages, during one transaction.

The slot files grow only into slots that are committed here, and shrink before the commit that forgets
slots. So a crash at any point leaves them within the capacity.
"""

from __future__ import annotations

import sqlite3

from kvtier.backends.file.rows import cost_of, slot_cost, slots_budget
from kvtier.backends.slots.files import SlotFiles

FREE_SLOTS = "FROM slots INDEXED BY free WHERE page IS NULL"
DIRTY_SLOTS = "FROM slots INDEXED BY free_and_dirty WHERE page IS NULL AND dirty"
_ERASE_STEP_BYTES = 16 << 20
_SAVE_SLOT = """
INSERT INTO slots VALUES (?1, ?2, ?3, ?4)
ON CONFLICT (length, number) DO UPDATE SET page = ?3, dirty = dirty OR ?4"""


class SlotAllocator:
    """Hands out and takes back slots. Changes are buffered, so a slot that changes pages is one update."""

    def __init__(self, db: sqlite3.Connection, files: SlotFiles) -> None:
        self._db = db
        self._files = files
        self.budget_bytes = slots_budget(db.execute("SELECT capacity FROM store").fetchone()[0])
        self.counts: dict[int, int] = dict(db.execute("SELECT length, slots FROM lengths"))
        """The number of slots, free or not, of each value length."""
        self.size_bytes = cost_of(self.counts)
        """The disk space of all those slots."""
        self._saved_counts = dict(self.counts)
        self._owners: dict[tuple[int, int], int | None] = {}
        self._dirtied: set[tuple[int, int]] = set()
        self._free: dict[int, list[int]] = {}
        self._all_free_known: set[int] = set()
        self._has_shrunk = False

    def has_free(self, length: int) -> bool:
        if not self._free.get(length) and length not in self._all_free_known:
            self._save_owners()
            query = f"SELECT number {FREE_SLOTS} AND length = ? ORDER BY 1 LIMIT 64"
            self._free[length] = [number for (number,) in self._db.execute(query, [length])][::-1]
            if not self._free[length]:
                self._all_free_known.add(length)
        return bool(self._free.get(length))

    def take(self, length: int, page: int, for_tenant: bool) -> int | None:
        """Give the page a free slot, or a new one if the capacity allows, and return its number."""
        if self.has_free(length):
            number = self._free[length].pop()
        elif self.size_bytes + slot_cost(length) <= self.budget_bytes:
            number = self.counts.get(length, 0)
            self.counts[length] = number + 1
            self.size_bytes += slot_cost(length)
        else:
            return None
        self._owners[length, number] = page
        if for_tenant:
            self._dirtied.add((length, number))
        return number

    def release(self, length: int, number: int) -> None:
        self._owners[length, number] = None
        self._free.setdefault(length, []).append(number)

    def owner_of_last(self, length: int) -> int | None:
        """Return the page that has the last slot of this length, or None if that slot is free."""
        self._save_owners()
        query = "SELECT page FROM slots WHERE length = ? AND number = ?"
        row = self._db.execute(query, [length, self.counts[length] - 1]).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("the index lacks a slot")
        owner: int | None = row[0]
        return owner

    def drop_free_tails(self, *lengths: int) -> None:
        """Remove the free slots at the end of the files of these lengths, or of all. `save` cuts them."""
        self._save_owners()
        query = "SELECT number + 1 FROM slots WHERE length = ? AND page NOTNULL ORDER BY number DESC LIMIT 1"
        for length in lengths or self.counts:
            (count,) = self._db.execute(query, [length]).fetchone() or [0]
            self._db.execute("DELETE FROM slots WHERE length = ? AND number >= ?", [length, count])
            self._free[length] = [number for number in self._free.get(length, []) if number < count]
            self.counts[length] = count
        self.size_bytes = cost_of(self.counts)
        self._has_shrunk = True

    def filled_bytes(self) -> int:
        """Return the disk space of the slots that are not free."""
        self._save_owners()
        free = f"SELECT length, count(*) {FREE_SLOTS} GROUP BY 1"
        return self.size_bytes - cost_of(dict(self._db.execute(free)))

    def erase_dirty(self) -> bool:
        """Overwrite some of the free slots that may hold a tenant's bytes. Return whether there were any."""
        erased, size_bytes = [], 0
        for length, number in self._db.execute(f"SELECT length, number {DIRTY_SLOTS} LIMIT 512").fetchall():
            if size_bytes < _ERASE_STEP_BYTES:
                self._files.erase((length, number, 0))
                erased.append((length, number))
                size_bytes += length
        self._db.executemany("UPDATE slots SET dirty = 0 WHERE length = ? AND number = ?", erased)
        return bool(erased)

    def save(self) -> None:
        self._save_owners()
        if self.counts != self._saved_counts:
            self._db.execute("DELETE FROM lengths")
            rows = [(length, count) for length, count in self.counts.items() if count]
            self._db.executemany("INSERT INTO lengths VALUES (?, ?)", rows)
        if self._has_shrunk:
            self._files.trim(self.counts)

    def _save_owners(self) -> None:
        if self._owners:
            rows = [(*slot, page, int(slot in self._dirtied)) for slot, page in self._owners.items()]
            self._db.executemany(_SAVE_SLOT, rows)
            self._owners.clear()
