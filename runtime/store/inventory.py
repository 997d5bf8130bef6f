"""Lists the models that a store holds, and removes one of them."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass

from kvtier.backends.base import TENANT_MARK, Backend, prefix_pattern, tenant_of
from kvtier.runtime.store.notes import NAME
from kvtier.runtime.store.records import KEY_ROOT


@dataclass
class StoredModel:
    """One model's records in a store, summed over all tenants."""

    id: str
    """The `<model>` segment of its keys."""
    name: str = ""
    size_bytes: int = 0
    oldest_s: float = math.inf
    newest_s: float = -math.inf
    """The oldest and the newest last use of a record, in Unix time. They are infinite if not known."""


def models_in(store: Backend) -> list[StoredModel] | None:
    """Return the store's models, the largest first, or None if it cannot list its values."""
    if (values := store.list_values(KEY_ROOT)) is None:
        return None
    models: dict[str, StoredModel] = {}
    for key, size_bytes, used_s in values:
        root = tenant_of(key) or KEY_ROOT
        number, _, rest = key.removeprefix(root).partition("/")
        if "/" in rest:  # or else it is a note
            model = models.get(number) or models.setdefault(number, StoredModel(number))
            model.size_bytes += size_bytes
            if used_s is not None:
                model.oldest_s, model.newest_s = min(model.oldest_s, used_s), max(model.newest_s, used_s)
    for model in models.values():
        model.name = (store.get_note(f"{KEY_ROOT}{model.id}/{NAME}") or b"").decode(errors="replace")
    return sorted(models.values(), key=lambda model: (-model.size_bytes, model.id))


def clear_model(store: Backend, prefix: str) -> None:
    """Remove the records of the model with this key prefix, for every tenant that has any.

    A backend that can neither clear across tenants nor list its keys loses all tenants' records, of other
    models too. That costs only misses, whereas a record that outlives a clear could be a wrong page.
    """
    store.clear(prefix)
    if store.clears_across_tenants:
        return
    if (values := store.list_values(KEY_ROOT + TENANT_MARK)) is None:
        return store.clear(KEY_ROOT + TENANT_MARK)
    pattern = prefix_pattern(prefix)
    for tenant_prefix in {match[0] for value in values if (match := pattern.match(value.key))}:
        store.clear(tenant_prefix)


def find(store: Backend, given: str) -> list[StoredModel]:
    """Return the models with this id or name. A store that cannot list them is assumed to have any id."""
    number = given.strip().lower()
    if (models := models_in(store)) is None:
        return [StoredModel(number)] if re.fullmatch("[0-9a-f]{24}", number) else []
    return [model for model in models if model.id == number or (given and model.name == given)]
