"""A connection to Valkey or Redis, with deadlines and with errors that hold no password."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import valkey

from kvtier.backends.base import BackendError
from kvtier.backends.options import describe


class ValkeyServer:
    """A Valkey or Redis server, as a pool of connections. Making one checks that the server answers."""

    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            parts = urlsplit(url)
            has_address = parts.hostname or parts.scheme == "unix"
            if "@" in parts.path + parts.query + parts.fragment or not has_address:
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
        password = self.client.get_connection_kwargs().get("password") or ""
        self._secrets = [unquote(parts.password or ""), password]
        with self.errors("; check the option 'url'"):
            self.client.ping()

    @contextmanager
    def errors(self, advice: str = "") -> Iterator[None]:
        """Turn the client's errors into a `BackendError` that holds no password."""
        try:
            yield
        except (valkey.ValkeyError, OSError) as error:
            raise BackendError(f"{self.location}: {describe(error, self._secrets)}{advice}") from None

    @contextmanager
    def connection(self) -> Iterator[Any]:
        """Lend one raw connection, for commands that need none of its slower conveniences."""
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

    def info(self, section: str) -> dict[str, Any]:
        """Return a section of the server's INFO, or nothing if this user may not ask."""
        with self.errors(), suppress(valkey.ResponseError):
            return dict(self.client.info(section))
        return {}

    def close(self) -> None:
        self.client.connection_pool.disconnect()


def glob_of(prefix: str) -> str:
    """Return the SCAN pattern of every key that starts with `prefix`."""
    return "".join(f"\\{char}" if char in "\\*?[]" else char for char in prefix) + "*"
