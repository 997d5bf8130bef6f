"""Volcano Engine's Elastic Instant Cache. Its client is not public: this has run only on a stand-in."""

from __future__ import annotations

import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import eic

from kvtier.backends.base import Backend, BackendError, Buffers, Context, Put
from kvtier.backends.buffers import address_of, gather, length_of, scatter
from kvtier.backends.options import BackendOptions

_LENGTH_BYTES = 8  # The client does not say how much it read, so a value starts with its length.


class EicOptions(BackendOptions):
    """The options of the `eic` backend."""

    remote_url: str
    eic_instance_id: str
    eic_namespace: str = ""
    eic_trans_type: int = 3
    eic_log_level: int = 2
    eic_log_dir: str | None = None
    eic_flag_file: str = ""


class EicStore(Backend):
    """Stores values in EIC, each behind a field that holds its length."""

    def __init__(self, options: Mapping[str, Any], context: Context) -> None:
        self._options = parsed = EicOptions.parse(options)
        settings = eic.InitOption()
        settings.log_dir = parsed.eic_log_dir or tempfile.gettempdir()
        settings.log_level = eic.LogLevel(parsed.eic_log_level)
        settings.transport_type = eic.TransportType(parsed.eic_trans_type)
        settings.flag_file = parsed.eic_flag_file
        self._client = eic.Client()
        address = parsed.remote_url.removeprefix("eic://")
        if code := self._client.init(parsed.eic_instance_id, address, settings):
            raise BackendError(
                f"its client failed with code {code}; check 'remote_url' and 'eic_instance_id'"
            )

    def exists(self, keys: Sequence[str]) -> list[bool]:
        if not keys:
            return []
        return _successes(len(keys), *self._client.mexist(_strings(keys), self._scoped(eic.ExistOption())))

    def get(self, keys: Sequence[str], targets: Sequence[Buffers]) -> list[bool]:
        if not keys:
            return []
        areas = [memoryview(bytearray(_LENGTH_BYTES + length_of(buffers))) for buffers in targets]
        settings = self._scoped(eic.GetOption())
        status, _, outcome = self._client.mget(_strings(keys), settings, _io_buffers(areas))
        reads = zip(_successes(len(keys), status, outcome), areas, targets, strict=True)
        return [found and _unpack(area, buffers) for found, area, buffers in reads]

    def put(self, values: Sequence[Put], ancestors: Sequence[str] = ()) -> list[bool]:
        present = self.exists([value.key for value in values])
        needed = [value for value, there in zip(values, present, strict=True) if value.replace or not there]
        if not needed:
            return present
        areas = [memoryview(bytearray(_LENGTH_BYTES + length_of(value.buffers))) for value in needed]
        for value, area in zip(needed, areas, strict=True):
            gather([_length_field(value.buffers), *value.buffers], area)
        settings = self._scoped(eic.SetOption())
        settings.ttl_second = -1
        keys = [value.key for value in needed]
        stored = _successes(len(keys), *self._client.mset(_strings(keys), _io_buffers(areas), settings))
        results = dict(zip(keys, stored, strict=True))
        return [results.get(value.key, True) for value in values]

    def clear(self, prefix: str) -> None:
        raise BackendError("EIC cannot list keys, so it cannot be cleared: change 'extra_backend_tag'")

    def info(self) -> dict[str, Any]:
        return {"location": f"EIC instance {self._options.eic_instance_id}"}

    def _scoped(self, settings: Any) -> Any:
        settings.ns = self._options.eic_namespace
        return settings


def _successes(count: int, status: Any, outcome: Any) -> list[bool]:
    """Return each key's success. Raise if the call failed as a whole, unless all keys were just missing."""
    known, codes = eic.StatusCode, list(outcome.status_codes)
    got_through = status in (known.SUCCESS, known.PARTIAL_FAILED)
    if len(codes) != count or not (got_through or all(code == known.KEY_NOT_EXIST for code in codes)):
        raise BackendError(f"EIC answered {status}")
    return [code == known.SUCCESS for code in codes]


def _unpack(area: memoryview, buffers: Buffers) -> bool:
    return area[:_LENGTH_BYTES] == _length_field(buffers) and scatter(area[_LENGTH_BYTES:], buffers)


def _length_field(buffers: Buffers) -> memoryview:
    return memoryview(length_of(buffers).to_bytes(_LENGTH_BYTES, "little"))


def _strings(keys: Sequence[str]) -> Any:
    vector = eic.StringVector()
    for key in keys:
        vector.append(key)
    return vector


def _io_buffers(areas: Sequence[memoryview]) -> Any:
    buffers = eic.IOBuffers()
    for area in areas:
        buffers.append(address_of(area), area.nbytes, False)  # False: the memory is not registered.
    return buffers
