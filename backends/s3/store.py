"""An S3 bucket: one object per value. S3 never evicts, so give the bucket a rule that expires objects."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain
from typing import Annotated, Any

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError, PreconditionError
from obstore.store import S3Store as Bucket
from pydantic import AfterValidator, AnyHttpUrl, Field

from kvtier.backends.base import (
    TENANT_MARK,
    Backend,
    BackendError,
    Buffers,
    Context,
    Put,
    Stored,
    prefix_pattern,
    tenant_of,
)
from kvtier.backends.buffers import scatter
from kvtier.backends.options import BackendOptions, Seconds, describe

_VARIABLES = {
    "endpoint": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "region": ("AWS_REGION", "AWS_DEFAULT_REGION"),
    "access_key_id": ("AWS_ACCESS_KEY_ID",),
    "secret_access_key": ("AWS_SECRET_ACCESS_KEY",),
    "session_token": ("AWS_SESSION_TOKEN", "AWS_TOKEN"),
}
_MAX_RETRIES = 1 << 16  # Only time ends the retries.
_FIRST_BACKOFF = timedelta(milliseconds=20)
_BACKOFF = {"init_backoff": _FIRST_BACKOFF, "max_backoff": timedelta(milliseconds=250), "base": 2}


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
    bucket: _Name
    endpoint: Annotated[AnyHttpUrl, _like(r"[^@?#]+", "http[s]://HOST[:PORT][/PATH]")] | None = None
    region: _Name | None = None
    access_key_id: _Key | None = None
    secret_access_key: _Key | None = None
    session_token: _Key | None = None
    use_instance_credentials: bool = False
    connections: Annotated[int, Field(ge=1, le=256)] = 32
    timeout_s: Seconds = 5.0


class S3Store(Backend):
    """Stores each value as one object, with a pool of threads for each kind of request."""

    asks_key_by_key = clears_across_tenants = True

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = _read_options(options)
        keys = {
            "access_key_id": parsed.access_key_id,
            "secret_access_key": parsed.secret_access_key,
            "token": parsed.session_token,
            "expires_at": None,
        }
        has_keys = parsed.access_key_id and parsed.secret_access_key
        # Without keys the client would ask the cloud's metadata service, unbidden.
        if not (has_keys or parsed.use_instance_credentials):
            raise BackendError(
                "give the options 'access_key_id' and 'secret_access_key' or their AWS_* variables, "
                "or set 'use_instance_credentials'"
            )
        self._secrets = list(filter(None, keys.values()))
        endpoint = str(parsed.endpoint or "").rstrip("/")
        self._location = f"{endpoint}/{parsed.bucket}" if endpoint else f"s3://{parsed.bucket}"
        self._options = parsed
        timeout = timedelta(seconds=parsed.timeout_s)
        timeouts = {"timeout": timeout, "connect_timeout": timeout}
        # The client reads the variables too. Only in these forms do our settings outrank them all.
        config = {"aws_endpoint_url_s3": endpoint, "region": parsed.region}
        with self._errors("; check the options 'bucket' and 'endpoint', and the keys"):
            self._bucket = Bucket(
                parsed.bucket,
                config={name: value for name, value in config.items() if value},
                credential_provider=(lambda: keys) if has_keys else None,
                client_options={"allow_http": endpoint.startswith("http:"), **timeouts},
                # A batch takes two rounds of requests, so each may go on trying for half the time.
                retry_config={"max_retries": _MAX_RETRIES, "retry_timeout": timeout / 2, "backoff": _BACKOFF},
            )
            next(iter(self._bucket.list("kvtier/probe", chunk_size=1)), None)
        self.batch_keys = 2 * parsed.connections  # A call takes a few round trips.
        # Puts hang on a full store, and reads and touches are long: none may hold up another kind of request.
        self._probes, self._touches, self._reads, self._writes = (
            ThreadPoolExecutor(parsed.connections, "kvtier-s3") for _ in range(4)
        )

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return self._each(self._probes, self._exists, keys)

    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Do as `exists`. Objects expire by their age, so a use changes nothing."""
        return self._each(self._touches, self._exists, keys)

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        return self._each(self._reads, self._get, keys, targets)

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        return self._each(self._writes, self._put, values)

    def clear(self, prefix: str) -> None:
        """Delete the objects, so that reads miss from now on, and then any versions that the bucket kept."""
        pattern, root = prefix_pattern(prefix), prefix.removesuffix(prefix.split("/", 2)[-1])
        spans_tenants = prefix != root and not tenant_of(prefix)
        with self._errors():
            listings = [self._bucket.list(prefix.rpartition("/")[0], chunk_size=1000)]
            if spans_tenants:  # Tenants' keys sort after all models' own.
                listings.append(self._bucket.list(root, offset=root + TENANT_MARK, chunk_size=1000))
            for objects in chain(*listings):
                if keys := [each["path"] for each in objects if pattern.match(each["path"])]:
                    self._bucket.delete(keys)
            self._remove_versions([prefix, root + TENANT_MARK] if spans_tenants else [prefix], pattern)

    def put_note(self, key: str, note: bytes) -> None:
        with self._errors():
            self._bucket.put(key, note, use_multipart=False)

    def get_note(self, key: str) -> bytes | None:
        with self._errors(), suppress(FileNotFoundError):
            return bytes(self._bucket.get(key).bytes())
        return None

    def list_values(self, prefix: str) -> Iterator[Stored]:
        """List the objects. The time of use that is given is that of the write, the only one S3 knows."""
        with self._errors():
            for objects in self._bucket.list(prefix.rpartition("/")[0], chunk_size=1000):
                for each in objects:
                    if each["path"].startswith(prefix):
                        yield Stored(each["path"], each["size"], each["last_modified"].timestamp())

    def info(self) -> dict[str, Any]:
        return {"location": self._location}

    def close(self) -> None:
        for threads in (self._probes, self._touches, self._reads, self._writes):
            threads.shutdown()

    def _remove_versions(self, prefixes: Sequence[str], pattern: re.Pattern[str]) -> None:
        try:
            from kvtier.backends.s3.versions import remove_versions
        except ImportError:
            raise BackendError(
                "a clear needs botocore to find old versions; install kvtier's extra 's3'"
            ) from None
        options = self._options
        settings = {
            "endpoint_url": str(options.endpoint or "").rstrip("/") or None,
            "region_name": options.region or "us-east-1",
        }
        if options.access_key_id and options.secret_access_key:
            settings["aws_access_key_id"] = options.access_key_id
            settings["aws_secret_access_key"] = options.secret_access_key
            settings["aws_session_token"] = options.session_token
        remove_versions(options.bucket, settings, options.timeout_s, prefixes, pattern)

    def _exists(self, key: str) -> bool:
        with suppress(FileNotFoundError):
            return bool(self._bucket.head(key))
        return False

    def _get(self, key: str, target: Buffers) -> bool:
        with suppress(FileNotFoundError):
            return scatter(memoryview(self._bucket.get(key).bytes()), target)
        return False

    def _put(self, value: Put) -> bool:
        mode = "overwrite" if value.replace else "create"
        deadline = time.monotonic() + self._options.timeout_s / 2
        while True:
            try:
                with suppress(AlreadyExistsError, PreconditionError):
                    self._bucket.put(value.key, b"".join(value.buffers), mode=mode, use_multipart=False)
                return True
            except GenericError as error:
                # The client does not repeat a conditional put whose connection broke. Repeating ours is safe.
                if "HTTP error" not in str(error) or time.monotonic() > deadline:
                    raise
            time.sleep(_FIRST_BACKOFF.total_seconds())

    def _each(self, threads: Executor, request: Callable[..., bool], *columns: Sequence[Any]) -> list[bool]:
        """Make the requests in parallel. The first failure cancels those that have not begun."""
        failed = threading.Event()

        def attempt(*arguments: Any) -> bool:
            try:
                return not failed.is_set() and request(*arguments)
            except BaseException:
                failed.set()
                raise

        futures = [threads.submit(attempt, *row) for row in zip(*columns, strict=True)]
        wait(futures)  # None may touch its buffers after this call has ended.
        with self._errors():
            return [future.result() for future in futures]

    @contextmanager
    def _errors(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except (BaseError, BackendError, OSError) as error:
            raise BackendError(f"{self._location}: {describe(error, self._secrets)}{advice}") from None


def _read_options(inline: Mapping[str, Any]) -> S3Options:
    options = {name: next(filter(None, map(os.environ.get, each)), None) for name, each in _VARIABLES.items()}
    if inline.get("secret_access_key"):  # The variable's token belongs to other keys.
        del options["session_token"]
    return S3Options.parse(options | {name: value for name, value in inline.items() if value is not None})
