"""Writes the tables in docs/settings.md from the declared settings."""

import re
from pathlib import Path

from kvtier.actors.settings.reader import allowed_values, flag, flags_of
from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.sglang import UNNEEDED, UNSUPPORTED
from kvtier.runtime.config import CacheConfig, StorageTuning

PAGE = Path(__file__).parents[2] / "docs" / "settings.md"


def setting_rows(kind, names, spellings):
    for name in names:
        field = kind.model_fields[name]
        default = (
            "" if field.default in (None, {}, [], "") or field.default is False else f"`{field.default}`"
        )
        # The stores on offer depend on the plug-ins that are installed.
        values = "[a store](storage.md)" if name == "hicache_storage_backend" else allowed_values(name, field)
        yield quoted(spellings(name)), default, values, field.description


def reason_rows(reasons):
    for reason in dict.fromkeys(reasons.values()):
        yield quoted(flag(name) for name in reasons if reasons[name] == reason), reason


def quoted(names):
    return ", ".join(f"`{name}`" for name in names)


def current_page():
    server = [name for name in Settings.model_fields if name not in CacheConfig.model_fields]
    tables = iter(
        [
            setting_rows(Settings, server, flags_of),
            setting_rows(Settings, CacheConfig.model_fields, flags_of),
            setting_rows(StorageTuning, StorageTuning.model_fields, lambda name: [name]),
            reason_rows(UNNEEDED),
            reason_rows(UNSUPPORTED),
        ]
    )
    return re.sub(
        r"(\| (?:flags?|option) \|.*\n\|---.*\n)(\|.*\n)*",
        lambda match: match[1] + "".join(f"| {' | '.join(row)} |\n" for row in next(tables)),
        PAGE.read_text(),
    )


if __name__ == "__main__":
    PAGE.write_text(current_page())
