"""Which models a store holds, how much of each, and since when."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field

from kvtier.backends.base import Backend, tenant_of
from kvtier.runtime.store.notes import NAME
from kvtier.runtime.store.records import KEY_ROOT


@dataclass
class StoredModel:
    id: str
    """What follows the root in its keys."""
    name: str = ""
    size_bytes: int = 0
    oldest_s: float = math.inf
    newest_s: float = -math.inf
    """Of the last uses of its records, in Unix time. They are infinite if the store does not know them."""
    roots: set[str] = field(default_factory=lambda: {KEY_ROOT})
    """What precedes its id in keys: the root, and the prefix of each tenant that has records."""


def models_in(store: Backend) -> list[StoredModel] | None:
    """The largest first. None if the store cannot list its values."""
    if (values := store.list_values(KEY_ROOT)) is None:
        return None
    models: dict[str, StoredModel] = {}
    for key, size_bytes, used_s in values:
        root = tenant_of(key) or KEY_ROOT
        number, _, rest = key.removeprefix(root).partition("/")
        if "/" in rest:  # or else it is a note
            model = models.get(number) or models.setdefault(number, StoredModel(number))
            model.roots.add(root)
            model.size_bytes += size_bytes
            if used_s is not None:
                model.oldest_s, model.newest_s = min(model.oldest_s, used_s), max(model.newest_s, used_s)
    for model in models.values():
        model.name = (store.get_note(f"{KEY_ROOT}{model.id}/{NAME}") or b"").decode(errors="replace")
    return sorted(models.values(), key=lambda model: (-model.size_bytes, model.id))


def find(store: Backend, given: str) -> list[StoredModel]:
    """The models with this id or name. A store that cannot list them is taken to have any id."""
    number = given.strip().lower()
    if (models := models_in(store)) is None:
        return [StoredModel(number)] if re.fullmatch("[0-9a-f]{24}", number) else []
    return [model for model in models if model.id == number or (given and model.name == given)]
