"""Which of the file store's slots exist, and which page owns each, during one transaction.

The slot files grow only into slots that are committed here, and shrink before the commit that forgets
slots. So a crash at any point leaves them within the capacity.
"""

from __future__ import annotations

import sqlite3

from kvtier.backends.file.rows import FREE_SLOTS, cost_of, slot_cost, slots_budget
from kvtier.backends.slots.files import SlotFiles


class Space:
    """Changes gather here until `save`, so that a slot that passes from page to page is one update."""

    def __init__(self, db: sqlite3.Connection, files: SlotFiles) -> None:
        self._db = db
        self._files = files
        self.budget_bytes = slots_budget(db.execute("SELECT capacity FROM store").fetchone()[0])
        self.counts: dict[int, int] = dict(db.execute("SELECT length, slots FROM lengths"))
        self._saved_counts = dict(self.counts)
        self._owners: dict[tuple[int, int], int | None] = {}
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

    def take(self, length: int, page: int) -> int | None:
        """A free slot's number, or a new one's if the capacity allows."""
        if self.has_free(length):
            number = self._free[length].pop()
        elif cost_of(self.counts) + slot_cost(length) <= self.budget_bytes:
            number = self.counts.get(length, 0)
            self.counts[length] = number + 1
        else:
            return None
        self._owners[length, number] = page
        return number

    def release(self, length: int, number: int) -> None:
        self._owners[length, number] = None
        self._free.setdefault(length, []).append(number)

    def owner_of_last(self, length: int) -> int | None:
        self._save_owners()
        query = "SELECT page FROM slots WHERE length = ? AND number = ?"
        row = self._db.execute(query, [length, self.counts[length] - 1]).fetchone()
        if row is None:
            raise sqlite3.DatabaseError("the index lacks a slot")
        owner: int | None = row[0]
        return owner

    def drop_free_tail(self, length: int) -> None:
        self._save_owners()
        query = (
            "SELECT number + 1 FROM slots WHERE length = ? AND page IS NOT NULL ORDER BY number DESC LIMIT 1"
        )
        (count,) = self._db.execute(query, [length]).fetchone() or [0]
        self._db.execute("DELETE FROM slots WHERE length = ? AND number >= ?", [length, count])
        self._free[length] = [number for number in self._free.get(length, []) if number < count]
        self.counts[length] = count
        self._has_shrunk = True

    def filled_bytes(self) -> int:
        self._save_owners()
        free = f"SELECT length, count(*) {FREE_SLOTS} GROUP BY 1"
        return cost_of(self.counts) - cost_of(dict(self._db.execute(free)))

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
            upsert = (
                "INSERT INTO slots VALUES (?, ?, ?3) ON CONFLICT (length, number) DO UPDATE SET page = ?3"
            )
            self._db.executemany(upsert, [(*slot, page) for slot, page in self._owners.items()])
            self._owners.clear()
