"""`SlotStore`, the base of the backends that keep values in slot files and evict by an index of their own."""

from collections.abc import Sequence
from itertools import compress

from kvtier.backends.base import Backend, Buffers
from kvtier.backends.slots.pages import page_of
from kvtier.backends.slots.uses import RecentUses


class SlotStore(Backend):
    """A backend that knows each page's parent and last use. A subclass sets `_uses` and has `get_each`."""

    wants_ancestors = takes_credit = clears_across_tenants = True
    batch_bytes = 32 << 20  # Each call has a fixed cost in the index.
    _uses: RecentUses

    def touch(self, keys: Sequence[str]) -> list[bool]:
        return self.touch_with_credit(keys, 0.0)

    def touch_with_credit(self, keys: Sequence[str], credit_s: float) -> list[bool]:
        if any(found := self.exists(keys)):
            self._uses.add(map(page_of, compress(keys, found)), credit_s)
        return found

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        return list(self.get_each(keys, targets))
