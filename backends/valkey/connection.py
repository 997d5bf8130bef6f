"""A connection to Valkey or Redis, with deadlines and with errors that hold no password."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any
from urllib.parse import unquote, urlsplit

import valkey

from kvtier.backends.base import BackendError
from kvtier.backends.options import reported

Tolerated = type[Exception] | tuple[()]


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
        secrets = [unquote(parts.password or ""), self.client.get_connection_kwargs().get("password") or ""]
        self.errors = partial(reported, self.location, (valkey.ValkeyError, OSError), secrets)
        """Gives a context that turns the client's errors into a `BackendError` without the password."""
        with self.errors("; check the option 'url'"):
            self.client.ping()

    def ask(self, *command: object, tolerated: Tolerated = ()) -> Any:
        return self.ask_all([command], tolerated)[0]

    def ask_all(
        self, commands: Sequence[Any], tolerated: Tolerated = (), is_packed: bool = False
    ) -> list[Any]:
        """Send the commands at once, and return their raw replies. A `tolerated` error counts as a reply.

        This skips the client's slower conveniences. A command that `is_packed` is a list of buffers.
        """
        pool, replies = self.client.connection_pool, []
        with self.errors():
            connection = pool.get_connection("")
            try:
                pieces = [*chain(*commands)] if is_packed else connection.pack_commands(commands)
                connection.send_packed_command(pieces)
                for _ in commands:
                    try:
                        replies.append(connection.read_response())
                    except tolerated as error:
                        replies.append(error)
            except BaseException:
                connection.disconnect()  # Unread replies must not reach its next user.
                raise
            finally:
                pool.release(connection)
        return replies

    def info(self, section: str) -> dict[str, Any]:
        """Return a section of the server's INFO, or nothing if this user may not ask."""
        with self.errors(), suppress(valkey.ResponseError):
            return dict(self.client.info(section))
        return {}

    def close(self) -> None:
        self.client.connection_pool.disconnect()
