"""Authentication, and which routes each key may call."""

from __future__ import annotations

import hmac
import ipaddress
from typing import Literal

from starlette.datastructures import Headers

from kvtier.actors.settings.server import Settings
from kvtier.actors.settings.tenants import TenantTable, key_digest
from kvtier.actors.tokenizer.refusal import Refusal

Level = Literal["open", "user", "admin", "admin_key"]
"""What a route requires.

`admin_key` always needs the admin key. `admin` needs it too, except on a loopback server that has neither
that key nor tenants.
"""

_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-host", "x-real-ip")


def tenant_of(tenants: TenantTable | None, headers: Headers) -> str:
    """Return the tenant whose key the request carries, or "" if there is none."""
    return next(filter(None, map(tenants.by_key.get, _digests(headers))), "") if tenants else ""


def denial(settings: Settings, headers: Headers, level: Level, tenant: str = "") -> Refusal | None:
    """Return the error for a request that may not call a route of this level, or None if it may."""
    if level == "open" or _has_key(headers, settings.admin_api_key):
        return None
    is_local = _is_loopback(settings.host)
    if level != "user":
        if settings.admin_api_key:
            return Refusal("this needs the admin key: send 'Authorization: Bearer KEY'", 401)
        if level == "admin_key" or not is_local or settings.tenants_config:
            return Refusal("this needs the admin key, and the server has none: set --admin-api-key", 403)
    if settings.needs_key:
        if tenant or _has_key(headers, settings.api_key):
            return None
        return Refusal("this needs the API key: send 'Authorization: Bearer KEY'", 401)

    if level != "user" and any(name in headers for name in _PROXY_HEADERS):
        return Refusal("this came through a proxy, so it needs the admin key: set --admin-api-key", 403)
    # No key is asked for, so only the browser's own headers tell its user from a page that they visit.
    host, origin = headers.get("host", "localhost"), headers.get("origin")
    is_foreign = origin is not None and origin.partition("://")[2] != host
    if is_foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        return Refusal("a web page from another origin may not call this route", 403)
    # A page can also point its own name at 127.0.0.1, and is then of the same origin.
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    if is_local and (origin or level != "user") and not _is_loopback(name):
        return Refusal("without a key, this must be addressed to localhost, but the Host header differs", 403)
    return None


def is_confined(settings: Settings, headers: Headers) -> bool:
    """Whether the caller may see only what is its own. With tenants, that holds for all but the admin."""
    return bool(settings.tenants_config) and not _has_key(headers, settings.admin_api_key)


def refuse_if_confined(settings: Settings, headers: Headers) -> None:
    """Refuse a tenant the server's totals, from which it could work out the others' traffic."""
    if settings.tenants_config and (refusal := denial(settings, headers, "admin")):
        raise refusal


def _has_key(headers: Headers, key: str | None) -> bool:
    return key is not None and any(
        hmac.compare_digest(each, key_digest(key.encode())) for each in _digests(headers)
    )


def _digests(headers: Headers) -> list[str]:
    """Return the digests of the bearer token and of `x-api-key`. Anthropic's clients send either or both."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
    return [key_digest(text.strip().encode("latin-1")) for text in given]


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
