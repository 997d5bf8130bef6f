"""Writes the table in docs/settings.md from the declared settings."""

import re
from pathlib import Path

from kvtier.actors.settings.reader import allowed_values, flags_of
from kvtier.actors.settings.server import Settings
from kvtier.runtime.config import CacheConfig

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"
HEAD = "| flag | default | values | meaning |\n|---|---|---|---|\n"


def table(names):
    rows = []
    for name in names:
        field = Settings.model_fields[name]
        flags = ", ".join(f"`{each}`" for each in flags_of(name))
        default = "" if field.default in (None, {}) or field.default is False else f"`{field.default}`"
        # The stores on offer depend on the plug-ins that are installed.
        values = "[a store](storage.md)" if name == "hicache_storage_backend" else allowed_values(name, field)
        rows.append(f"| {flags} | {default} | {values} | {field.description} |\n")
    return HEAD + "".join(rows)


def current_page():
    server = [name for name in Settings.model_fields if name not in CacheConfig.model_fields]
    tables = iter([table(server), table(CacheConfig.model_fields)])
    return re.sub(re.escape(HEAD) + r"(\|.*\n)*", lambda _: next(tables), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(current_page())
