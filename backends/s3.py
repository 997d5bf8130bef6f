"""An S3 bucket: one object per value. S3 never evicts, so give the bucket a rule that expires objects."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Annotated, Any
from urllib.parse import urlsplit

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store as Bucket
from pydantic import Field

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put
from kvtier.backends.buffers import scatter
from kvtier.backends.options import Options, Seconds, describe

_CREDENTIALS = ("access_key_id", "secret_access_key", "session_token")


class S3Options(Options):
    bucket: Annotated[str, Field(pattern=r"^[\w.-]+$")]
    endpoint: Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$")] | None = None
    region: str | None = None
    access_key_id: str | None = None
    secret_access_key: str | None = None
    session_token: str | None = None
    use_instance_credentials: bool = False
    connections: Annotated[int, Field(ge=1, le=256)] = 8
    timeout_s: Seconds = 5.0


class S3Store(Backend):
    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        parsed = S3Options.parse(options)
        config = parsed.model_dump(include={"endpoint", "region", *_CREDENTIALS}, exclude_none=True)
        credentials = {
            name: config.get(name) or os.environ.get(f"AWS_{name.upper()}", "") for name in _CREDENTIALS
        }
        # Without keys the client would ask the cloud's metadata service, unbidden.
        if (
            not (credentials["access_key_id"] and credentials["secret_access_key"])
            and not parsed.use_instance_credentials
        ):
            raise BackendError(
                "give the options 'access_key_id' and 'secret_access_key' or their AWS_* variables, "
                "or set 'use_instance_credentials'"
            )
        self._secrets = list(credentials.values())
        self._location = (
            f"{parsed.endpoint.rstrip('/')}/{parsed.bucket}" if parsed.endpoint else f"s3://{parsed.bucket}"
        )
        timeout = timedelta(seconds=parsed.timeout_s)
        endpoint = parsed.endpoint or os.environ.get("AWS_ENDPOINT_URL", "")
        with self._errors("; check the options 'bucket' and 'endpoint', and the keys"):
            self._bucket = Bucket(
                parsed.bucket,
                config=config,
                client_options={
                    "allow_http": urlsplit(endpoint).scheme == "http",
                    "timeout": timeout,
                    "connect_timeout": timeout,
                },
                retry_config={"max_retries": 1, "retry_timeout": timeout / 2},
            )
            next(iter(self._bucket.list("kvtier/probe", chunk_size=1)), None)
        self._threads = ThreadPoolExecutor(parsed.connections, "kvtier-s3")

    def exists(self, keys: Sequence[str]) -> list[bool]:
        return self._each(lambda index: bool(self._bucket.head(keys[index])), len(keys))

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        def get(index: int) -> bool:
            return scatter(memoryview(self._bucket.get(keys[index]).bytes()), targets[index])

        return self._each(get, len(keys))

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        def put(index: int) -> bool:
            value = values[index]
            mode = "overwrite" if value.replace else "create"
            with suppress(AlreadyExistsError, PreconditionError):
                self._bucket.put(value.key, b"".join(value.buffers), mode=mode, use_multipart=False)
            return True

        return self._each(put, len(values))

    def clear(self, prefix: str) -> None:
        with self._errors():
            for objects in self._bucket.list(prefix.rpartition("/")[0], chunk_size=1000):
                if keys := [each["path"] for each in objects if each["path"].startswith(prefix)]:
                    self._bucket.delete(keys)

    def info(self) -> dict[str, Any]:
        return {"location": self._location}

    def close(self) -> None:
        self._threads.shutdown()

    def _each(self, request: Callable[[int], bool], count: int) -> list[bool]:
        """Make the requests in parallel. The first failure calls off those that have not begun."""
        failed = threading.Event()

        def attempt(index: int) -> bool:
            try:
                return not failed.is_set() and request(index)
            except FileNotFoundError:
                return False
            except BaseException:
                failed.set()
                raise

        futures = [self._threads.submit(attempt, index) for index in range(count)]
        wait(futures)  # None may touch its buffers after this call has ended.
        with self._errors():
            return [future.result() for future in futures]

    @contextmanager
    def _errors(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            raise BackendError(f"{self._location}: {describe(error, self._secrets)}{advice}") from None
