"""Writes the tables in docs/reference/ from the code. The prose around them is edited in place."""

import re
from pathlib import Path

from kvtier.actors.settings.reader import allowed_values, flag, flags_of
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.sglang import UNNEEDED, UNSUPPORTED
from kvtier.actors.tokenizer.http.monitoring_routes import _LATENCIES
from kvtier.runtime.config import CacheConfig, StorageTuning
from kvtier.runtime.observe.metrics import _TABLE, describe, is_counter

FOLDER = Path(__file__).parents[2] / "docs" / "reference"


def setting_rows(kind, names, spellings):
    for name in names:
        field = kind.model_fields[name]
        default = (
            "" if field.default in (None, {}, [], "") or field.default is False else f"`{field.default}`"
        )
        # The stores on offer depend on the plug-ins that are installed.
        values = (
            "[a store](../storage.md)" if name == "hicache_storage_backend" else allowed_values(name, field)
        )
        yield quoted(spellings(name)), default, values, field.description


def reason_rows(reasons):
    for reason, names in reasons.items():
        yield quoted(map(flag, names.split())), reason


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def setting_tables():
    server = [name for name in Settings.model_fields if name not in CacheConfig.model_fields]
    yield setting_rows(Settings, server, flags_of)
    yield setting_rows(Settings, CacheConfig.model_fields, flags_of)
    yield setting_rows(StorageTuning, StorageTuning.model_fields, lambda name: [name])
    yield reason_rows(UNNEEDED)
    yield reason_rows(UNSUPPORTED)


def metric_rows():
    for name in _TABLE:
        full_name, text, labels = describe(name)
        yield quoted([full_name]), "counter" if is_counter(name) else "gauge", quoted(labels), text
    for name, text in _LATENCIES.values():
        yield quoted([f"kvtier_{name}_seconds"]), "histogram", "", text


TABLES = {"settings.md": setting_tables, "metrics.md": lambda: [metric_rows()]}
"""For each page, a function that gives the rows of each of its tables, in order."""


def current_page(name):
    """Return a page's text with the rows of its tables written anew."""
    tables = iter(TABLES[name]())
    return re.sub(
        r"(\|---.*\n)(\|.*\n)*",
        lambda match: match[1] + "".join(f"| {' | '.join(row)} |\n" for row in next(tables)),
        (FOLDER / name).read_text(),
    )


if __name__ == "__main__":
    for name in TABLES:
        (FOLDER / name).write_text(current_page(name))
