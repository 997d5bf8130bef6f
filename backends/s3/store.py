"""An S3 bucket: one object per value. S3 never evicts, so give the bucket a rule that expires objects."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, wait
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import chain
from typing import Any

from obstore.exceptions import AlreadyExistsError, BaseError, GenericError, PreconditionError
from obstore.store import S3Store as Bucket

from kvtier.backends import Backend, BackendError, Buffers, Context, Put, Stored
from kvtier.backends.base import TENANT_MARK, prefix_pattern
from kvtier.backends.buffers import scatter
from kvtier.backends.options import reported
from kvtier.backends.s3.options import read_options
from kvtier.backends.waiting import attempts

_MAX_RETRIES = 1 << 16  # Only time ends the retries.
_FIRST_BACKOFF = timedelta(milliseconds=20)
_BACKOFF = {"init_backoff": _FIRST_BACKOFF, "max_backoff": timedelta(milliseconds=250), "base": 2}


class S3Store(Backend):
    """Stores each value as one object, with a pool of threads for each kind of request."""

    asks_key_by_key = clears_across_tenants = True

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self._options = parsed = read_options(options)
        keys, endpoint = parsed.credentials(), parsed.url()
        if not (keys or parsed.use_instance_credentials):  # The client would ask the metadata service.
            raise BackendError(
                "give the options 'access_key_id' and 'secret_access_key' or their AWS_* variables, "
                "or set 'use_instance_credentials'"
            )
        self._location = f"{endpoint}/{parsed.bucket}" if endpoint else f"s3://{parsed.bucket}"
        secrets = list(filter(None, (parsed.access_key_id, parsed.secret_access_key, parsed.session_token)))
        self._errors = partial(reported, self._location, (BaseError, BackendError, OSError), secrets)
        credential = keys | {"token": parsed.session_token, "expires_at": None}
        timeout = timedelta(seconds=parsed.timeout_s)
        timeouts = {"timeout": timeout, "connect_timeout": timeout}
        # The client reads the variables too. Only in these forms do our settings outrank them all.
        config = {"aws_endpoint_url_s3": endpoint, "region": parsed.region}
        with self._errors("; check the options 'bucket' and 'endpoint', and the keys"):
            self._bucket = Bucket(
                parsed.bucket,
                config={name: value for name, value in config.items() if value},
                credential_provider=(lambda: credential) if keys else None,
                client_options={"allow_http": endpoint.startswith("http:"), **timeouts},
                # A batch takes two rounds of requests, so each may go on trying for half the time.
                retry_config={"max_retries": _MAX_RETRIES, "retry_timeout": timeout / 2, "backoff": _BACKOFF},
            )
            next(iter(self._bucket.list("kvtier/probe", chunk_size=1)), None)
        self.batch_keys = 2 * parsed.connections  # A call takes a few round trips.
        # Puts hang on a full store, and reads and touches are long: none may hold up another kind of request.
        self._probes, self._touches, self._reads, self._writes = (
            ThreadPoolExecutor(parsed.connections, "kvtier:s3") for _ in range(4)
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
        from kvtier.backends.s3.versions import remove_versions  # botocore is slow to import.

        pattern, (*root, rest) = prefix_pattern(prefix), prefix.split("/", 2)
        spans_tenants = rest and not rest.startswith(TENANT_MARK)
        prefixes = [prefix, "/".join([*root, TENANT_MARK])] if spans_tenants else [prefix]
        with self._errors():
            for objects in chain(*map(self._list, prefixes)):
                if keys := [each["path"] for each in objects if pattern.match(each["path"])]:
                    self._bucket.delete(keys)
            remove_versions(self._options, prefixes, pattern)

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
            for each in chain.from_iterable(self._list(prefix)):
                yield Stored(each["path"], each["size"], each["last_modified"].timestamp())

    def info(self) -> dict[str, Any]:
        return {"location": self._location}

    def close(self) -> None:
        for threads in (self._probes, self._touches, self._reads, self._writes):
            threads.shutdown()

    def _list(self, prefix: str) -> Iterator[list[Any]]:
        """Yield the objects under a prefix, in batches. The client can list only a whole folder."""
        folder, _, name = prefix.rpartition("/")
        for objects in self._bucket.list(folder, offset=prefix[:-1] if name else None, chunk_size=1000):
            yield [each for each in objects if each["path"].startswith(prefix)]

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
        for _ in attempts(self._options.timeout_s / 2, _FIRST_BACKOFF.total_seconds()):
            try:
                with suppress(AlreadyExistsError, PreconditionError):
                    self._bucket.put(value.key, b"".join(value.buffers), mode=mode, use_multipart=False)
                return True
            except GenericError as error:
                # The client does not repeat a conditional put whose connection broke. Repeating ours is safe.
                if "HTTP error" not in str(failure := error):
                    break
        raise failure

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
