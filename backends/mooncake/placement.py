"""Chooses the segments for a chain's records.

Left alone, Mooncake puts each record on a random segment. A page is usable only with all its records and all
earlier pages, so the loss of one lender would then break nearly every chain.
"""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException
from typing import Any, NamedTuple

from kvtier.backends.waiting import attempts

log = logging.getLogger(__name__)

_TIMEOUT_S = 1.0  # A put waits for the list, and must not come to count as hung.
_REUSE_S = 5.0  # How long a list of segments is cached.
_RETRY_S = 10.0  # How long after a failure the master is asked again.
_MOST_PREFERRED = 16  # The master tries them in turn for each record, and then chooses at random.


class LentSegment(NamedTuple):
    """The memory that one client lends."""

    name: str
    """The name by which a put prefers this segment."""
    endpoint: str
    """The address by which a stored value's descriptor refers to this segment."""
    used_share: float

    @classmethod
    def of(cls, listed: dict[str, Any]) -> LentSegment:
        used_share = listed["allocator_used_bytes"] / max(listed["allocator_capacity_bytes"], 1)
        return cls(listed["segment_name"], listed["te_endpoint"], used_share)


class SegmentList:
    """The master's list of segments, from its HTTP port. The client has no call for it."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._segments: list[LentSegment] = []
        self._expires_s, self._is_failing = 0.0, False

    def get(self, fresh: bool = False) -> list[LentSegment]:
        """Return the segments that the master last listed, sorted by name. Empty if it never has."""
        if time.monotonic() >= self._expires_s or (fresh and not self._is_failing):
            try:
                self._segments, self._is_failing = self._fetch(), False
            except OSError as error:
                if not (self._is_failing or self._segments):
                    log.warning(
                        "Mooncake's master does not list its segments (%s), so chains go to this rank's own "
                        "segment, or are scattered if it lends none; check the option 'master_metrics_port'",
                        error,
                    )
                self._is_failing = True
            self._expires_s = time.monotonic() + (_RETRY_S if self._is_failing else _REUSE_S)
        return self._segments

    def wait_for_one(self, wait_s: float, timeout_s: float) -> bool:
        """Return whether the master lists a segment within `wait_s`."""
        for _ in attempts(wait_s, 0.2):
            with suppress(OSError):
                if self._fetch(timeout_s):
                    return True
        return False

    def _fetch(self, timeout_s: float = _TIMEOUT_S) -> list[LentSegment]:
        """Ask the master now. Any failure is an `OSError`."""
        if not self._host:
            raise OSError("its address is known only to a coordination service")
        try:
            with closing(HTTPConnection(self._host, self._port, timeout=timeout_s)) as connection:
                connection.request("GET", "/get_segments_detail")
                listed = json.loads(connection.getresponse().read())["segments"]
            return sorted(LentSegment.of(each) for each in listed if each["status"] == "OK")
        except (HTTPException, ValueError, LookupError, TypeError):
            raise OSError(f"port {self._port} gave another answer") from None


def marker_of(first_key: str) -> str:
    """Return the key of a chain's marker, given the key of any record of its first page.

    A marker is one byte, and matters only for where it lies. Mooncake keeps the first put of a key, so all
    ranks, threads and instances that begin a chain at the same time agree on its place.
    """
    return first_key.rsplit("/", 2)[0] + "/placement"


def emptiest_first(segments: Sequence[LentSegment]) -> list[str]:
    """Return the names of the segments to prefer for a new chain."""
    return _names(sorted(segments, key=lambda segment: segment.used_share))


def holders_first(segments: Sequence[LentSegment], endpoints: Sequence[str]) -> list[str]:
    """Return the segment names to prefer for a chain that begins at `endpoints`; empty if those are unknown.

    The other segments follow in an order that is the same for every writer, so that a chain that overflows
    its segment goes on in one other.
    """
    holders = [segment for segment in segments if segment.endpoint in endpoints]
    if not holders:
        return []
    start = segments.index(holders[0])
    return _names([*holders, *segments[start:], *segments[:start]])


def _names(segments: Sequence[LentSegment]) -> list[str]:
    """Return the leading distinct names. A client that lends much memory has several segments of one name."""
    return list(dict.fromkeys(segment.name for segment in segments))[:_MOST_PREFERRED]
