"""Carries out a cache's storage jobs on the machine's controller, each as one or more `pieces`."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from kvtier.runtime.core import pieces
from kvtier.runtime.core.jobs import Job, Kind, Report
from kvtier.runtime.core.pieces import Moved
from kvtier.runtime.faults import Fault

Submit = Callable[[pieces.OnPiece], Awaitable[Any]]

_QUESTIONS = {Kind.PROBE: pieces.Probe, Kind.SEARCH: pieces.Search, Kind.TOUCH: pieces.Touch}
_PAUSE_S = 0.02
_MOST_PAUSES = 100  # The machine makes room within a second, unless leases hold its whole pool.


async def carry_out(job: Job, submit: Submit, progress: Callable[[Report], None]) -> Report:
    """Return the job's last report. A long read gives earlier ones to `progress`."""
    assert job.key is not None
    if job.kind is Kind.BACKUP:
        return await _back_up(job, submit)
    if job.kind is Kind.PREFETCH:
        return await _prefetch(job, submit, progress)
    question = _QUESTIONS[job.kind](**_rest(job, 0), hashes=bytes(job.hashes), asks_store=job.asks_store)
    return _report(job, Moved(*await submit(question)))


def _rest(job: Job, done: int) -> dict[str, Any]:
    return {"key": job.key, "start": job.start + done, "count": job.count - done, "inquiry": job.inquiry}


def _report(job: Job, moved: Moved, ended: bool = True) -> Report:
    return Report(job.id, ended=ended, **moved._replace(fault=Fault(moved.fault))._asdict())


async def _back_up(job: Job, submit: Submit) -> Report:
    done = pauses = 0
    fields: dict[str, Any] = {"is_kept": job.is_kept, "storable": job.storable, "hits": job.hits}
    fields |= {"priority": job.priority, "age_s": job.tenant.age_s if job.tenant else 0.0}
    while done < job.count and pauses < _MOST_PAUSES and not job.cancelled:
        save = pieces.Save(**_rest(job, done), pages=job.host[done:].tobytes(), **fields)
        done += (more := Moved(*await submit(save)).good)
        if not more:
            pauses += 1
            await asyncio.sleep(_PAUSE_S)
    return Report(job.id, done, fault=Fault.NONE if done == job.count else Fault.FAILED)


async def _prefetch(job: Job, submit: Submit, progress: Callable[[Report], None]) -> Report:
    """Load what the machine's memory has. While it reads the rest from its store, load what arrives."""
    total, pauses = Moved(0), 0
    reading: asyncio.Future[Any] | None = None
    try:
        while not job.cancelled:
            read = Moved(*reading.result()) if reading and reading.done() else None
            load = pieces.Load(
                **_rest(job, total.good), pages=job.host[total.good :].tobytes(), is_kept=job.is_kept
            )
            loaded = Moved(*await submit(load))
            good, age_s = total.good + loaded.good, max(total.age_s, loaded.age_s)
            is_in_memory = total.in_memory == total.good and (not reading or (read and not read.good))
            total = total._replace(
                good=good, age_s=age_s, in_memory=good if is_in_memory else total.in_memory
            )
            if good == job.count and reading and not read:
                read = Moved(*await reading)  # for its counts by level
            if read:
                total = total._replace(
                    local=min(good - total.in_memory, total.local + read.local),
                    from_peers=min(good - total.in_memory, total.from_peers + read.from_peers),
                )
                pauses += not loaded.good
            if good == job.count:
                break
            if read and read.fault != Fault.NONE:
                return _report(job, total._replace(fault=read.fault))
            if not job.asks_store or loaded.fault != Fault.NONE or pauses == _MOST_PAUSES:
                return _report(job, total._replace(fault=Fault.MISSING))
            if loaded.good:
                progress(_report(job, total, ended=False))
            elif read:
                await asyncio.sleep(_PAUSE_S)
            if read or not reading:
                reading = asyncio.ensure_future(submit(pieces.Read(**_rest(job, good))))
            await asyncio.wait([reading], timeout=_PAUSE_S)
    finally:
        if reading and not reading.cancel():
            reading.exception()  # so that asyncio does not log it
    return _report(job, total)
