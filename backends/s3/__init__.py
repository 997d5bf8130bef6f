"""The `s3` backend."""

from kvtier.backends.s3.store import S3Store

__all__ = ["S3Store"]
