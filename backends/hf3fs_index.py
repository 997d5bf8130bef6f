"""The index of slots on a shared mount, kept in Valkey. Each operation is one script, and so is atomic.

Pages are evicted whole, leaves first and least recently used first. Each length of value has its own slots
and its own order.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from kvtier.backends.pages import Page
from kvtier.backends.slots import Slot, new_stamp, slot_bytes
from kvtier.backends.valkey_connection import Server, glob_of

_RESERVATION_S = 120  # After this a writer counts as dead, and its slots are taken back.

# records: key -> "length number stamp page". A page is named "length:name".
# pages: page -> {parent, keys}. children: page -> count. used, leaves:LENGTH: page -> time.
# counts: length -> slots made. free:LENGTH: numbers. puts: stamp -> deadline. reserved: stamp -> entries.
_SCRIPT = """
local root, request = KEYS[1], cjson.decode(ARGV[2])
local time = redis.call('TIME')
local now = time[1] .. string.format('%06d', time[2])
local function call(command, name, ...) return redis.call(command, root .. name, ...) end
local function decoded(name, field)
  local text = call('HGET', name, field)
  return text and cjson.decode(text)
end
local function parse(record) return string.match(record, '^(%d+) (%d+) (%d+) (.*)$') end

local function drop(key)
  local record = call('HGET', 'records', key)
  if not record then return end
  local length, number, _, name = parse(record)
  call('HDEL', 'records', key)
  call('RPUSH', 'free:' .. length, number)
  local page = decoded('pages', name)
  page.keys[key] = nil
  if next(page.keys) then return call('HSET', 'pages', name, cjson.encode(page)) end
  call('HDEL', 'pages', name)
  call('HDEL', 'used', name)
  call('ZREM', 'leaves:' .. length, name)
  if page.parent ~= '' and call('HINCRBY', 'children', page.parent, -1) == 0 then
    call('HDEL', 'children', page.parent)
    local used = call('HGET', 'used', page.parent)
    if used then call('ZADD', 'leaves:' .. length, used, page.parent) end
  end
end

local function use(length, name)
  call('HSET', 'used', name, now)
  if call('HEXISTS', 'children', name) == 0 then call('ZADD', 'leaves:' .. length, now, name) end
end

local function take(length, limit, spared)
  while true do
    local number = call('LPOP', 'free:' .. length)
    if number then return number end
    if tonumber(call('HGET', 'counts', length) or 0) < limit then
      return string.format('%d', call('HINCRBY', 'counts', length, 1) - 1)
    end
    local rank, victim = 0, nil
    repeat
      victim, rank = call('ZRANGE', 'leaves:' .. length, rank, rank)[1], rank + 1
    until not victim or not spared[victim]
    if not victim then return false end
    for key in pairs(decoded('pages', victim).keys) do drop(key) end
  end
end

local function end_put(stamp)
  local entries = decoded('reserved', stamp) or {}
  call('HDEL', 'reserved', stamp)
  call('ZREM', 'puts', stamp)
  return entries
end

local function abandon(stamp)
  for _, entry in ipairs(end_put(stamp)) do call('RPUSH', 'free:' .. entry.length, entry.number) end
end

local operations = {}

function operations.find()
  local records, seen = {}, {}
  for i, key in ipairs(request) do
    records[i] = call('HGET', 'records', key)
    if records[i] then
      local length, _, _, name = parse(records[i])
      if not seen[name] then use(length, name) end
      seen[name] = true
    end
  end
  return records
end

function operations.reserve()
  for _, stamp in ipairs(call('ZRANGEBYSCORE', 'puts', 0, time[1])) do abandon(stamp) end
  local numbers, entries, spared = {}, {}, {}
  for _, entry in ipairs(request.entries) do spared[entry.page], spared[entry.parent] = true, true end
  for i, entry in ipairs(request.entries) do
    if entry.replace then drop(entry.key) end
    if call('HEXISTS', 'records', entry.key) == 1 then
      numbers[i] = 'present'
    else
      entry.number = take(entry.length, entry.limit, spared)
      numbers[i] = entry.number
      if entry.number then table.insert(entries, entry) end
    end
  end
  if #entries > 0 then
    call('HSET', 'reserved', request.stamp, cjson.encode(entries))
    call('ZADD', 'puts', time[1] + request.seconds, request.stamp)
  end
  return numbers
end

function operations.confirm()
  local stored = {}
  for _, entry in ipairs(end_put(request)) do
    if entry.cleared or call('HEXISTS', 'records', entry.key) == 1 then
      call('RPUSH', 'free:' .. entry.length, entry.number)
    else
      local page = decoded('pages', entry.page)
      if not page then
        page = {parent = entry.parent, keys = {}}
        if page.parent ~= '' then
          call('HINCRBY', 'children', page.parent, 1)
          call('ZREM', 'leaves:' .. entry.length, page.parent)
        end
        use(entry.length, entry.page)
      end
      page.keys[entry.key] = true
      call('HSET', 'pages', entry.page, cjson.encode(page))
      call('HSET', 'records', entry.key, table.concat({entry.length, entry.number, request, entry.page}, ' '))
    end
    if not entry.cleared then table.insert(stored, entry.key) end
  end
  return stored
end

function operations.abandon() abandon(request) end

function operations.drop() for _, key in ipairs(request) do drop(key) end end

function operations.cancel()
  for _, stamp in ipairs(call('HKEYS', 'reserved')) do
    local entries = decoded('reserved', stamp)
    for _, entry in ipairs(entries) do
      if string.sub(entry.key, 1, #request) == request then entry.cleared = true end
    end
    call('HSET', 'reserved', stamp, cjson.encode(entries))
  end
end

function operations.filled()
  local counts = call('HGETALL', 'counts')
  for i = 1, #counts, 2 do counts[i + 1] = counts[i + 1] - call('LLEN', 'free:' .. counts[i]) end
  return counts
end

return operations[ARGV[1]]()
"""


class SharedIndex:
    def __init__(self, server: Server, name: str, capacity_bytes: int) -> None:
        self._server = server
        self._root = f"kvtier-hf3fs-v1:{name}:"
        self._capacity_bytes = capacity_bytes
        self._script = server.client.register_script(_SCRIPT)

    def exists(self, keys: Sequence[str]) -> list[bool]:
        with self._server.errors():
            return [bool(record) for record in self._server.client.hmget(self._root + "records", keys)]

    def find(self, keys: Sequence[str]) -> list[Slot | None]:
        """Finding a key counts as a use."""
        return [record and Slot(*map(int, record.split()[:3])) for record in self._run("find", list(keys))]

    def reserve(self, pages: Sequence[Page]) -> tuple[int, dict[str, Slot], set[str]]:
        """The put's stamp, a slot for each key that needs and finds one, and the keys that are there."""
        stamp = new_stamp()
        # Numbers travel as text, as Lua would round them.
        entries: list[dict[str, Any]] = [
            {
                "key": key,
                "length": str(length),
                "limit": self._capacity_bytes // slot_bytes(length),
                "page": f"{length}:{page.name}",
                "parent": "" if page.parent is None else f"{length}:{page.parent}",
                "replace": page.values[key].replace,
            }
            for page in pages
            for key, length in page.lengths.items()
        ]
        numbers = self._run("reserve", {"stamp": str(stamp), "seconds": _RESERVATION_S, "entries": entries})
        slots, present = {}, set()
        for entry, number in zip(entries, numbers, strict=True):
            if number == b"present":
                present.add(entry["key"])
            elif number is not None:
                slots[entry["key"]] = Slot(int(entry["length"]), int(number), stamp)
        return stamp, slots, present

    def confirm(self, stamp: int) -> set[str]:
        """Publish a put's slots. Returns its keys, less those that were cleared or given up meanwhile."""
        return {key.decode() for key in self._run("confirm", str(stamp))}

    def abandon(self, stamp: int) -> None:
        self._run("abandon", str(stamp))

    def clear(self, prefix: str) -> None:
        self._run("cancel", prefix)
        cursor = None
        while cursor != 0:
            with self._server.errors():
                cursor, records = self._server.client.hscan(
                    self._root + "records", cursor or 0, glob_of(prefix), 1000
                )
            self._run("drop", [key.decode() for key in records])

    def used_bytes(self) -> int:
        counts = [int(number) for number in self._run("filled", None)]
        return sum(
            slot_bytes(length) * count for length, count in zip(counts[::2], counts[1::2], strict=True)
        )

    def _run(self, operation: str, request: object) -> Any:
        with self._server.errors():
            return self._script(keys=[self._root], args=[operation, json.dumps(request)])
