"""The options of the `s3` backend: inline, or else from `AWS_*` variables."""

import os
import re
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, AnyHttpUrl, Field

from kvtier.backends.options import BackendOptions, Seconds

_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN", "AWS_TOKEN"),
}


def _like(pattern: str, expected: str) -> AfterValidator:
    """Require an option to match `pattern`, as the client panics on text unfit for a URL or a header."""

    def check(value: object) -> object:
        if not re.fullmatch(pattern, str(value), re.ASCII):
            raise ValueError(f"expected {expected}")
        return value

    return AfterValidator(check)


_Name = Annotated[str, _like(r"[\w.-]+", "a name of letters, digits, '.', '-' and '_'")]
_Key = Annotated[str, _like(r"[ -~]+", "one line of ASCII, with no line break at its end")]


class S3Options(BackendOptions):
    """The options of the `s3` backend."""

    bucket: _Name
    endpoint: Annotated[AnyHttpUrl, _like(r"[^@?#]+", "http[s]://HOST[:PORT][/PATH]")] | None = None
    region: _Name | None = None
    access_key_id: _Key | None = None
    secret_access_key: _Key | None = None
    session_token: _Key | None = None
    use_instance_credentials: bool = False
    connections: Annotated[int, Field(ge=1, le=256)] = 32
    timeout_s: Seconds = 5.0

    def url(self) -> str:
        return str(self.endpoint or "").rstrip("/")

    def credentials(self) -> dict[str, str | None]:
        """Return the keys and the token by their options' names, or nothing if a key is missing."""
        keys = self.model_dump(include={"access_key_id", "secret_access_key", "session_token"})
        return keys if self.access_key_id and self.secret_access_key else {}


def read_options(inline: Mapping[str, Any]) -> S3Options:
    options = {name: next(filter(None, map(os.environ.get, each)), None) for name, each in _VARIABLES.items()}
    if inline.get("secret_access_key"):  # The variable's token belongs to other keys.
        del options["session_token"]
    return S3Options.parse(options | {name: value for name, value in inline.items() if value is not None})
