"""The error that a client is shown."""

from __future__ import annotations

from typing import Any

_TYPES = {401: "authentication_error", 403: "permission_error", 500: "server_error", 503: "unavailable_error"}


class Refusal(Exception):
    """The message names the cause, and quotes no value that could be a secret."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "code": self.status}}
