"""Reads and checks the file of `--tenants-config`. No message quotes an API key."""

from __future__ import annotations

import hashlib
import re
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter, ValidationError

from kvtier.actors.settings.files import read_file, safe_name
from kvtier.actors.settings.server import Settings
from kvtier.runtime.config import MAX_TENANTS, TenantLimits, check_capacities

_NAME = re.compile(r"\w[\w .@+-]{0,63}")
_KEY = re.compile(r"[!-~]{1,1024}")
_LEFT_AS = "tenants.json"
_MAX_FILE_MIB = 8
"""This holds 10,000 tenants with the longest names, all their limits, and five keys of 100 characters."""
_Keys = Annotated[list[str], BeforeValidator(lambda keys: [keys] if isinstance(keys, str) else keys)]


@dataclass(frozen=True)
class TenantTable:
    """The checked table of tenants. It may be megabytes long, so actors share it as a file."""

    limits: dict[str, TenantLimits]
    by_key: dict[str, str]
    """Each tenant's name, by the `key_digest` of each of its API keys."""
    departed: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each tenant with a time limit that has left the file: that limit, and when it left."""

    @cached_property
    def enforced(self) -> dict[str, TenantLimits]:
        """The limits that apply. What a departed tenant has left behind must still expire."""
        return {name: TenantLimits(ttl_s=ttl_s) for name, (ttl_s, _) in self.departed.items()} | self.limits

    @classmethod
    def left_in(cls, run_folder: Path) -> TenantTable:
        return TypeAdapter(cls).validate_json((run_folder / _LEFT_AS).read_bytes())


class _Entry(TenantLimits):
    api_keys: _Keys = Field(repr=False)


class _File(BaseModel, extra="forbid"):
    tenants: dict[str, _Entry] = Field(max_length=MAX_TENANTS)


def key_digest(key: bytes) -> str:
    """Hash an API key, so that the time of a lookup tells nothing about the key."""
    return hashlib.sha256(key).hexdigest()


def share_tenants(settings: Settings, backend: str, run_folder: Path) -> TenantTable:
    """Read and check the file, and leave its table in the run folder. `backend` is the store in use.

    Raises ValueError, with the cause. The table that was there then stays.
    """
    assert settings.tenants_config is not None
    try:
        file = _File.model_validate(read_file(Path(settings.tenants_config), _MAX_FILE_MIB))
        tenants = _checked(file.tenants, settings)
        check_capacities(tenants.limits, backend)
        if (run_folder / _LEFT_AS).exists():
            tenants.departed.update(_departed(TenantTable.left_in(run_folder), tenants))
        with tempfile.NamedTemporaryFile(dir=run_folder, delete=False) as draft:
            draft.write(TypeAdapter(TenantTable).dump_json(tenants))
        Path(draft.name).replace(run_folder / _LEFT_AS)
    except ValidationError as error:
        first = error.errors()[0]
        parts = [part if _NAME.fullmatch(part) else safe_name(part) for part in map(str, first["loc"])]
        why = first["msg"].removeprefix("Value error, ").partition(" or instance of")[0]
        if first["type"] == "extra_forbidden":  # it may be a key whose list lacks its brackets
            fields = (_Entry if len(parts) > 1 else _File).model_fields
            parts[-1] = parts[-1] if get_close_matches(parts[-1], fields) else "?"
            why = f"unknown; the fields are {', '.join(fields)}"
        raise ValueError(f"--tenants-config {settings.tenants_config}: {'.'.join(parts)}: {why}") from None
    except (ValueError, OSError) as error:
        raise ValueError(f"--tenants-config {settings.tenants_config}: {error}") from None
    return tenants


def _departed(before: TenantTable, table: TenantTable) -> Iterable[tuple[str, tuple[float, float]]]:
    """Return the entries of `table.departed`. Each stays until all that its tenant had has expired."""
    now_s = time.monotonic()
    known = before.departed | {name: (it.ttl_s, now_s) for name, it in before.limits.items() if it.ttl_s}
    absent = ((name, entry) for name, entry in known.items() if name not in table.limits)
    due = ((name, (ttl_s, left_s)) for name, (ttl_s, left_s) in absent if now_s <= left_s + ttl_s)
    return islice(due, MAX_TENANTS - len(table.limits))


def _checked(entries: dict[str, _Entry], settings: Settings) -> TenantTable:
    """Check the names and the keys, and build the table."""
    tenants = TenantTable({}, {})
    for name, entry in entries.items():
        if not _NAME.fullmatch(name):
            raise ValueError(f"the name {name!r:.80} must be up to 64 letters, digits, spaces and _.@+-")
        tenants.limits[name] = TenantLimits(**entry.model_dump(exclude={"api_keys"}))
        for key in map(str.strip, entry.api_keys):
            if not _KEY.fullmatch(key):
                raise ValueError(f"a key of {name!r} is not 1 to 1,024 ASCII characters without spaces")
            if key in (settings.api_key, settings.admin_api_key):
                raise ValueError(f"a key of {name!r} is also the server's --api-key or --admin-api-key")
            if (other := tenants.by_key.setdefault(key_digest(key.encode()), name)) != name:
                raise ValueError(f"{other!r} and {name!r} have a key in common")
    return tenants
