"""Removes the old versions of objects, which a bucket with versioning keeps after a delete.

obstore has no calls for versions, so these go through botocore, which is imported only by a clear.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from re import Pattern
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from kvtier.backends.base import BackendError

# The HTTP statuses which say that listing versions is not allowed, or not implemented by this service.
_CANNOT_LIST = (400, 403, 404, 405, 501)
_GONE = ("NoSuchKey", "NoSuchVersion")
_ATTEMPTS = 5

Version = dict[str, str]
"""An object's `Key` and one `VersionId`."""


def remove_versions(
    bucket: str, settings: Mapping[str, Any], timeout_s: float, prefixes: Sequence[str], pattern: Pattern[str]
) -> None:
    """Remove all versions of the keys under `prefixes` that match `pattern`, or raise.

    `settings` has the endpoint, the region and the keys, as botocore's `create_client` takes them.
    """
    config = Config(
        connect_timeout=timeout_s,
        read_timeout=timeout_s,
        retries={"mode": "standard", "total_max_attempts": _ATTEMPTS},
        s3={"addressing_style": "path"},
        ignore_configured_endpoint_urls=True,
        defaults_mode="legacy",  # With `auto` from a profile, it would ask the cloud's metadata service.
    )
    try:
        with closing(botocore.session.Session().create_client("s3", config=config, **settings)) as client:
            client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
            for prefix in prefixes:
                _remove(client, bucket, prefix, pattern)
    except (BotoCoreError, ClientError) as error:
        raise BackendError(f"the bucket may still hold old versions of the records: {error}") from None


def _remove(client: Any, bucket: str, prefix: str, pattern: Pattern[str]) -> None:
    try:
        client.list_object_versions(Bucket=bucket, Prefix=prefix, MaxKeys=1)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] not in _CANNOT_LIST:
            raise
        if _keeps_versions(client, bucket, prefix):
            raise BackendError(
                "the bucket keeps old versions of the records, and they cannot be listed; "
                "allow s3:ListBucketVersions and s3:DeleteObjectVersion, and clear again"
            ) from None
        return
    # To remove a delete marker before the versions behind it would bring the newest of those back.
    for kind in ("Versions", "DeleteMarkers"):
        for versions in _listed(client, bucket, prefix, pattern, kind):
            answer = client.delete_objects(Bucket=bucket, Delete={"Objects": versions, "Quiet": True})
            errors = [each for each in answer.get("Errors", []) if each.get("Code") not in _GONE]
            # A bucket without versioning lists what was written during the clear, as versions without an id.
            has_ids = any(version["VersionId"] != "null" for version in versions)
            if errors and (has_ids or _keeps_versions(client, bucket, prefix)):
                raise BackendError(
                    f"the bucket keeps old versions of the records ({errors[0].get('Code')}); "
                    "allow s3:DeleteObjectVersion, lift any object lock, and clear again"
                )


def _keeps_versions(client: Any, bucket: str, prefix: str) -> bool:
    """Whether versioning is on or suspended. A delete tells, as it then leaves a marker."""
    answer = client.delete_object(Bucket=bucket, Key=prefix + "versioning-probe")
    return bool(answer.get("DeleteMarker") or answer.get("VersionId"))


def _listed(
    client: Any, bucket: str, prefix: str, pattern: Pattern[str], kind: str
) -> Iterator[list[Version]]:
    """Yield each page of the listing only after asking for the next, which starts from its last version."""
    waiting: list[Version] = []
    for page in client.get_paginator("list_object_versions").paginate(Bucket=bucket, Prefix=prefix):
        if waiting:
            yield waiting
        waiting = [
            {"Key": each["Key"], "VersionId": each["VersionId"]}
            for each in page.get(kind, [])
            if pattern.match(each["Key"])
        ]
    if waiting:
        yield waiting


def _add_md5(request: Any, **_: Any) -> None:
    """Add the checksum that many S3-compatible services still require, and botocore no longer sends."""
    if "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
