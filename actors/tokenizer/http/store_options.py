"""Checks the store's options in a request. None that is allowed imports a module or names a file to read."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qs

from kvtier.actors.tokenizer.bodies import read_object
from kvtier.actors.tokenizer.refusal import Refusal
from kvtier.runtime.config import StorageConfig
from kvtier.runtime.store.changes import PORTABLE

# A list of what is allowed, so that a new option, or that of somebody else's backend, starts out closed.
ALLOWED = {*PORTABLE, "access_key_id", "secret_access_key", "session_token", "use_instance_credentials"}
# Valkey's client takes any argument from a URL's query, such as a key file, or a codec to import.
_URL_PARAMETERS = {"db", "username", "password"}


def read_options(backend: str, text: str, at_start: StorageConfig) -> dict[str, Any]:
    """Parse and check the options' JSON.

    A request may also repeat any option exactly as it was given `at_start`, so a detached store can come
    back.
    """
    is_first_backend = backend == at_start.hicache_storage_backend
    if backend == "dynamic" and (text or not is_first_backend):
        raise Refusal("the dynamic backend imports a module, so it can be chosen only at the start", 403)
    if text.lstrip().startswith("@"):
        raise Refusal("a request cannot name a file with @FILE; send the JSON itself", 403)
    options = read_object(text.strip().encode() or b"{}", "hicache_storage_backend_extra_config_json")
    trusted = at_start.hicache_storage_backend_extra_config if is_first_backend else {}
    for spelled, value in options.items():
        if spelled in trusted and trusted[spelled] == value:
            continue
        name = spelled.replace("-", "_")
        if name not in ALLOWED and (name, value) != ("local", None):
            raise Refusal(f"the option {spelled!r:.60} is unknown, or can be set only at the start")
        if isinstance(value, int) and abs(value) >= 2**63:  # no message can carry it
            raise Refusal(f"the option {name!r} is too large")
        if name == "url" and parse_qs(str(value).partition("?")[2]).keys() - _URL_PARAMETERS:
            raise Refusal(
                "the option 'url' can have a query beyond db, username and password only at the start"
            )
    return options
