"""Removes the old versions of objects, which a bucket with versioning keeps after a delete.

obstore has no calls for versions, so these go through botocore, which is imported only by a clear.
"""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import chain, pairwise
from re import Pattern
from typing import Any

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from botocore.session import Session

from kvtier.backends.base import BackendError
from kvtier.backends.options import reported
from kvtier.backends.s3.options import S3Options

# The HTTP statuses which say that listing versions is not allowed, or not implemented by this service.
_CANNOT_LIST = (400, 403, 404, 405, 501)
_GONE = ("NoSuchKey", "NoSuchVersion")


def remove_versions(options: S3Options, prefixes: Sequence[str], pattern: Pattern[str]) -> None:
    """Remove all versions of the keys under `prefixes` that match `pattern`, or raise."""
    config = Config(
        region_name=options.region or "us-east-1",
        connect_timeout=options.timeout_s,
        read_timeout=options.timeout_s,
        retries={"mode": "standard", "total_max_attempts": 5},
        s3={"addressing_style": "path"},
        ignore_configured_endpoint_urls=True,
        defaults_mode="legacy",  # With `auto` from a profile, it would ask the cloud's metadata service.
    )
    keys = {f"aws_{name}": value for name, value in options.credentials().items()}
    with reported("the bucket may still hold old versions of the records", (BotoCoreError, ClientError)):
        client = Session().create_client("s3", endpoint_url=options.url() or None, config=config, **keys)
        client.meta.events.register("before-sign.s3.DeleteObjects", _add_md5)
        with closing(client):
            for prefix in prefixes:
                _remove(client, options.bucket, prefix, pattern)


def _remove(client: Any, bucket: str, prefix: str, pattern: Pattern[str]) -> None:
    def fail_if_versioned(remedy: str, is_known: bool = False) -> None:
        """A delete tells whether versioning is on or suspended, as it then leaves a marker."""
        answer = {} if is_known else client.delete_object(Bucket=bucket, Key=prefix + "versioning-probe")
        if is_known or answer.get("DeleteMarker") or answer.get("VersionId"):
            raise BackendError(f"the bucket keeps old versions of the records; {remedy}, and clear again")

    listing = {"Bucket": bucket, "Prefix": prefix}
    try:
        client.list_object_versions(**listing, MaxKeys=1)
    except ClientError as error:
        if error.response["ResponseMetadata"]["HTTPStatusCode"] not in _CANNOT_LIST:
            raise
        return fail_if_versioned("allow s3:ListBucketVersions and s3:DeleteObjectVersion")
    # To remove a delete marker before the versions behind it would bring the newest of those back.
    for kind in ("Versions", "DeleteMarkers"):
        pages: Iterable[Any] = chain(client.get_paginator("list_object_versions").paginate(**listing), [None])
        # The next page starts from this one's last version, so it is asked for before that is removed.
        page: dict[str, Any]
        for page, _ in pairwise(pages):
            listed = [each for each in page.get(kind, []) if pattern.match(each["Key"])]
            if not (versions := [{"Key": each["Key"], "VersionId": each["VersionId"]} for each in listed]):
                continue
            answer = client.delete_objects(Bucket=bucket, Delete={"Objects": versions, "Quiet": True})
            if codes := [
                each.get("Code") for each in answer.get("Errors", []) if each.get("Code") not in _GONE
            ]:
                # A bucket without versioning lists what was written during the clear, with the id "null".
                has_ids = any(version["VersionId"] != "null" for version in versions)
                fail_if_versioned(f"allow s3:DeleteObjectVersion, lift any object lock ({codes[0]})", has_ids)


def _add_md5(request: Any, **_: Any) -> None:
    """Add the checksum that many S3-compatible services still require, and botocore no longer sends."""
    if "Content-MD5" not in request.headers:
        digest = hashlib.md5(request.body, usedforsecurity=False).digest()
        request.headers["Content-MD5"] = base64.b64encode(digest).decode()
