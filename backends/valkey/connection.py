"""A connection to Valkey or Redis, with deadlines and with errors that hold no password."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import valkey

from kvtier.backends.base import BackendError
from kvtier.backends.options import describe


class Server:
    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment or not (
                parts.hostname or parts.scheme == "unix"
            ):
                raise ValueError  # Part of a password would be taken for the host.
            settings: dict[str, Any] = {"socket_timeout": timeout_s, "socket_connect_timeout": timeout_s}
            if parts.scheme in ("valkeys", "rediss"):  # The client would take any name its authority signed.
                settings["ssl_check_hostname"] = True
            self.client = valkey.Valkey.from_url(url, **settings)
            self.client.connection_pool.make_connection()  # It refuses unknown parameters.
        except (ValueError, TypeError):
            raise BackendError(
                "option 'url': expected valkey://[[USER]:PASSWORD@]HOST[:PORT][/DB], or valkeys:// for TLS, "
                "with any special character of the password percent-encoded"
            ) from None
        self.location = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._secrets = [
            unquote(parts.password or ""),
            self.client.get_connection_kwargs().get("password") or "",
        ]
        with self.errors("; check the option 'url'"):
            self.client.ping()

    @contextmanager
    def errors(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except (valkey.ValkeyError, OSError) as error:
            raise BackendError(f"{self.location}: {describe(error, self._secrets)}{advice}") from None

    @contextmanager
    def connection(self) -> Iterator[Any]:
        """One of the client's connections, for commands that need none of its slower conveniences."""
        pool = self.client.connection_pool
        with self.errors():
            connection = pool.get_connection("")
            try:
                yield connection
            except BaseException:
                connection.disconnect()  # Unread replies must not reach its next user.
                raise
            finally:
                pool.release(connection)

    def facts(self, section: str) -> dict[str, Any]:
        """A section of the server's INFO. Empty if this user may not ask."""
        with self.errors(), suppress(valkey.ResponseError):
            return dict(self.client.info(section))
        return {}

    def close(self) -> None:
        self.client.connection_pool.disconnect()


def glob_of(prefix: str) -> str:
    """The pattern of every key that starts with `prefix`."""
    return "".join(f"\\{char}" if char in "\\*?[]" else char for char in prefix) + "*"
