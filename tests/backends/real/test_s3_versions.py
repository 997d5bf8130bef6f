"""A clear of a bucket that keeps old versions of its objects."""

import uuid
from contextlib import closing, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest

from kvtier.backends import BackendError, Context
from kvtier.backends.registry import open_backend
from support.store_servers import SeaweedFS, client
from support.stores import chain, fetch, keys_of


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    client("botocore")
    with SeaweedFS(tmp_path_factory.mktemp("seaweedfs")) as server:
        yield server


class Bucket:
    """A new bucket, as its owner sees it."""

    def __init__(self, server):
        from botocore.session import Session

        self.name, options = uuid.uuid4().hex, server.options
        self.options = options | {"bucket": self.name, "timeout_s": 30}
        self.client = Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=options["endpoint"],
            aws_access_key_id=options["access_key_id"],
            aws_secret_access_key=options["secret_access_key"],
        )
        self.client.create_bucket(Bucket=self.name)

    def set_versioning(self, status):
        self.client.put_bucket_versioning(Bucket=self.name, VersioningConfiguration={"Status": status})

    def keys(self):
        """Of every version and delete marker."""
        pages = self.client.get_paginator("list_object_versions").paginate(Bucket=self.name)
        return {
            each["Key"] for page in pages for each in page.get("Versions", []) + page.get("DeleteMarkers", [])
        }


@contextmanager
def denied(right):
    """New clients get Amazon's answers for a user without this right. SeaweedFS has no such rights."""
    from botocore import handlers

    error = {"Code": "AccessDenied"}
    operation, status, answer = {
        "s3:ListBucketVersions": ("ListObjectVersions", 403, {"Error": error}),
        "s3:DeleteObjectVersion": ("DeleteObjects", 200, {"Errors": [error]}),
    }[right]
    response = SimpleNamespace(status_code=status), answer | {"ResponseMetadata": {"HTTPStatusCode": status}}
    refusal = f"before-call.s3.{operation}", lambda **_: response
    with mock.patch.object(handlers, "BUILTIN_HANDLERS", [*handlers.BUILTIN_HANDLERS, refusal]):
        yield


@pytest.fixture
def bucket(server):
    bucket = Bucket(server)
    yield bucket
    bucket.client.delete_bucket(Bucket=bucket.name)  # Each bucket takes one of the server's few volumes.


@pytest.fixture
def store(bucket):
    with closing(open_backend("s3", bucket.options, Context())) as store:
        yield store


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
def test_a_clear_removes_every_version_under_its_prefix_and_no_other(bucket, store, status):
    owners = ["m", "other", "tenant-a/m", "tenant-a/other", "tenant-b/m", "tenant-b/other"]
    chains = {owner: chain("a", 2, length=100, model=owner) for owner in owners}
    everything = [value for values in chains.values() for value in values]
    assert all(store.put(everything[::2]))  # These are from before versioning began.
    for each in "Enabled", status:
        bucket.set_versioning(each)
        assert all(store.put([replace(value, replace=True) for value in everything]))
    store._bucket.delete(chains["m"][0].key)  # As a lifecycle rule does.
    for prefix, gone in ("tenant-a/", ["tenant-a/m", "tenant-a/other"]), ("m/", ["m", "tenant-b/m"]):
        store.clear(f"kvtier/v1/{prefix}")
        assert not any(fetch(store, [value for owner in gone for value in chains.pop(owner)]))
        assert bucket.keys() == {value.key for values in chains.values() for value in values}
    assert all(fetch(store, chains["other"] + chains["tenant-b/other"]))
    store.clear("kvtier/")
    assert not bucket.keys()


def test_a_clear_goes_through_more_versions_than_one_listing_has(bucket, store):
    bucket.set_versioning("Enabled")
    assert all(store.put(chain("a", 550, length=10)))
    store.clear("kvtier/v1/m/")
    assert not bucket.keys()


@pytest.mark.parametrize("status", ["Enabled", "Suspended"])
@pytest.mark.parametrize("right", ["s3:ListBucketVersions", "s3:DeleteObjectVersion"])
def test_a_clear_that_may_not_remove_versions_fails_and_names_the_right(bucket, store, status, right):
    bucket.set_versioning("Enabled")
    assert all(store.put(values := chain("a", 1, length=100)))
    bucket.set_versioning(status)
    with denied(right), pytest.raises(BackendError, match=right):
        store.clear("kvtier/v1/m/")
    assert not any(store.exists(keys_of(values)))
    store.clear("kvtier/v1/m/")
    assert not bucket.keys()


def test_a_bucket_without_versions_needs_no_right_to_list_them(bucket, store):
    assert all(store.put(values := chain("a", 1, length=100)))
    with denied("s3:ListBucketVersions"):
        store.clear("kvtier/v1/m/")
    assert not any(store.exists(keys_of(values)))
