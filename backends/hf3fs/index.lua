-- The index of slots on a shared mount. One run is one operation, and so is atomic.
--
-- Each length of value has its own slots, pages and order. Under the root are:
--   counts         length -> slots made
--   free:LENGTH    numbers of free slots
--   pages:LENGTH   name -> {parent, children, time of last use, {end of key -> {slot number, stamp}}}
--                  That time includes a credit. If a page had any, its true last use is a fifth field.
--   leaves:LENGTH  pages that have records and no children, by time of last use
--   leaves:PREFIX:LENGTH  those of one tenant
--   owned:LENGTH   a tenant's prefix -> its records
--   changes        the tenants whose records changed last, by the `version` at which they did
--   reserved       stamp of a put -> {length, slot numbers, prefixes cleared meanwhile}
--   deadlines      those stamps, by the second at which their writers count as dead
--   notes          key -> a note on a model. No script uses it.
-- A page without records stays only to count its children.

local PARENT, CHILDREN, USED, RECORDS, TRULY_USED = 1, 2, 3, 4, 5
local KEPT_CHANGES = 1024
local root, request = KEYS[1], cmsgpack.unpack(ARGV[2])
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- A command costs far more than an argument, so changes gather here until `save`.
local length, pages, changed, listed, freed, had

local function select_length(new)
  length, pages, changed, listed, freed, had = new, {}, {}, {}, {}, {}
end

local function call(command, name, ...)
  return redis.call(command, root .. name .. ':' .. length, ...)
end

-- Lua cannot unpack more than 8,000 values at once.
local function call_on_all(command, name, values)
  for i = 1, #values, 4000 do call(command, name, unpack(values, i, math.min(i + 3999, #values))) end
end

local function rows_of(names)
  local rows = {}
  for i = 1, #names, 4000 do
    for j, row in ipairs(call('HMGET', 'pages', unpack(names, i, math.min(i + 3999, #names)))) do
      rows[i + j - 1] = row
    end
  end
  return rows
end

local function is_leaf(page) return page[CHILDREN] == 0 and next(page[RECORDS]) ~= nil end

local function tenant_of(name) return string.match(name, '^[^/]*/[^/]*/tenant%-[^/]*/') end

local function size(page)
  local count = 0
  for _ in pairs(page[RECORDS]) do count = count + 1 end
  return count
end

local function remember(name, row)
  pages[name] = row and cmsgpack.unpack(row) or {false, 0, 0, {}}
  listed[name] = row and is_leaf(pages[name])
  had[name] = tenant_of(name) and size(pages[name])
  return pages[name]
end

local function page_of(name) return pages[name] or remember(name, call('HGET', 'pages', name)) end

local function change(name)
  changed[name] = true
  return page_of(name)
end

local function use(page, credit)
  page[USED] = now + credit
  if credit ~= 0 then page[TRULY_USED] = now end
end

local function save()
  local rows, gone, leaves, inner, added = {}, {}, {}, {}, {}
  for name in pairs(changed) do
    local page = pages[name]
    if page[CHILDREN] > 0 or next(page[RECORDS]) then
      rows[#rows + 1], rows[#rows + 2] = name, cmsgpack.pack(page)
    else
      gone[#gone + 1] = name
    end
    if is_leaf(page) then
      leaves[#leaves + 1], leaves[#leaves + 2] = page[USED], name
    elseif listed[name] then
      inner[#inner + 1] = name
    end
    if had[name] then
      local tenant, count = tenant_of(name), size(page)
      if count ~= had[name] then added[tenant] = (added[tenant] or 0) + count - had[name] end
      had[name] = count
      local own = 'leaves:' .. tenant
      if is_leaf(page) then call('ZADD', own, page[USED], name) else call('ZREM', own, name) end
    end
  end
  for tenant, count in pairs(added) do
    if call('HINCRBY', 'owned', tenant, count) <= 0 then call('HDEL', 'owned', tenant) end
    redis.call('ZADD', root .. 'changes', redis.call('INCR', root .. 'version'), tenant)
    redis.call('ZREMRANGEBYRANK', root .. 'changes', 0, -KEPT_CHANGES - 1)
  end
  call_on_all('HSET', 'pages', rows)
  call_on_all('HDEL', 'pages', gone)
  call_on_all('ZADD', 'leaves', leaves)
  call_on_all('ZREM', 'leaves', inner)
  call_on_all('RPUSH', 'free', freed)
  changed, freed = {}, {}
end

local function drop(name, endings)
  local page = change(name)
  for ending in pairs(endings) do
    local record = page[RECORDS][ending]
    if record then freed[#freed + 1], page[RECORDS][ending] = record[1], nil end
  end
  if page[PARENT] and not next(page[RECORDS]) then
    local parent = change(page[PARENT])
    parent[CHILDREN], page[PARENT] = parent[CHILDREN] - 1, false
  end
end

local evicted, evicted_use = 0, 0

-- Evict the oldest leaves until `count` slots are freed, and hand those over.
local function evict(count, spared, numbers, leaves)
  local rank = 0
  while #numbers < count do
    local oldest = call('ZRANGE', leaves or 'leaves', rank, rank + 1, 'WITHSCORES')
    local name, next_used = oldest[1], tonumber(oldest[4]) or math.huge
    if not name then return end
    if spared[name] then rank = rank + 1 end
    page_of(name)
    listed[name] = true -- Also if its row is lost, or this loop would never end.
    while name and not spared[name] and #numbers + #freed < count do
      local page = page_of(name)
      local parent = page[PARENT]
      for _ in pairs(page[RECORDS]) do evicted = evicted + 1 end
      evicted_use = math.max(evicted_use, page[USED])
      drop(name, page[RECORDS])
      name = parent and is_leaf(pages[parent]) and pages[parent][USED] <= next_used and parent
    end
    while #freed > 0 and #numbers < count do numbers[#numbers + 1] = table.remove(freed) end
    save()
  end
end

local function end_put(stamp)
  local row = redis.call('HGET', root .. 'reserved', stamp)
  if not row then return end
  redis.call('HDEL', root .. 'reserved', stamp)
  redis.call('ZREM', root .. 'deadlines', stamp)
  local put = cmsgpack.unpack(row)
  select_length(put[1])
  return put[2], put[3]
end

local function abandon(stamp)
  call_on_all('RPUSH', 'free', end_put(stamp) or {})
end

local function abandon_dead()
  for _, dead in ipairs(redis.call('ZRANGEBYSCORE', root .. 'deadlines', 0, time[1])) do abandon(dead) end
end

local function take_free(count)
  local numbers = call('LPOP', 'free', count) or {}
  for i, number in ipairs(numbers) do numbers[i] = tonumber(number) end
  return numbers
end

local function begin_put(stamp, seconds, numbers)
  redis.call('HSET', root .. 'reserved', stamp, cmsgpack.pack({length, numbers, {}}))
  redis.call('ZADD', root .. 'deadlines', time[1] + seconds, stamp)
end

local function lengths() return redis.call('HKEYS', root .. 'counts') end

local operations = {}

function operations.peek(names)
  local rows = {}
  for i, each in ipairs(lengths()) do
    select_length(each)
    rows[i] = rows_of(names)
  end
  return rows
end

function operations.use(names, credits)
  for _, each in ipairs(lengths()) do
    select_length(each)
    for i, row in ipairs(rows_of(names)) do
      if row then
        use(remember(names[i], row), credits[i])
        changed[names[i]] = true
      end
    end
    save()
  end
end

-- Returns the slots, how many values were evicted, and how long ago the latest of those was used.
function operations.reserve(stamp, seconds, wanted_length, limit, count, parent, names)
  abandon_dead()
  select_length(wanted_length)
  if parent then -- It stays a leaf until the put is confirmed, so it must not be the oldest.
    change(parent)[USED] = now
    save()
  end
  local numbers, spared = take_free(count), {}
  local made = tonumber(redis.call('HGET', root .. 'counts', length) or 0)
  local more = math.min(count - #numbers, limit - made)
  if more > 0 then redis.call('HSET', root .. 'counts', length, made + more) end
  for number = made, made + more - 1 do numbers[#numbers + 1] = number end
  for _, name in ipairs(names) do spared[name] = true end
  evict(count, spared, numbers)
  begin_put(stamp, seconds, numbers)
  return {numbers, evicted, now - evicted_use}
end

-- Returns each length with its number of free slots, those of dead writers included.
function operations.count_free()
  abandon_dead()
  local counts = {}
  for i, each in ipairs(lengths()) do
    select_length(each)
    counts[i] = {tonumber(each), call('LLEN', 'free')}
  end
  return counts
end

-- Reserves the slots that have been free for longest. It makes no slot, and evicts nothing.
function operations.reserve_free(stamp, seconds, wanted_length, count)
  select_length(wanted_length)
  local numbers = take_free(count)
  begin_put(stamp, seconds, numbers)
  return numbers
end

local function is_cleared(key, prefixes)
  local without_tenant = string.gsub(key, '^([^/]*/[^/]*/)tenant%-[^/]*/', '%1')
  for _, prefix in ipairs(prefixes) do
    if string.sub(key, 1, #prefix) == prefix or string.sub(without_tenant, 1, #prefix) == prefix then
      return true
    end
  end
end

-- The keys take the put's slots in order. Returns a digit for each that got one: 0 if it was cleared since.
-- Their tenant then gives up its oldest pages, if it has more records than `limit`.
function operations.confirm(stamp, names, parents, endings, credit, limit)
  local numbers, cleared = end_put(stamp)
  if not numbers then return '' end
  local stored = {}
  for i, row in ipairs(rows_of(names)) do remember(names[i], row) end
  for i, name in ipairs(names) do
    local page = change(name)
    local records, was_empty = page[RECORDS], not next(page[RECORDS])
    for _, ending in ipairs(endings[i]) do
      local number = numbers[#stored + 1]
      if not number then break end
      local is_kept = #cleared == 0 or not is_cleared(name .. ending, cleared)
      if is_kept and not records[ending] then
        records[ending] = {number, stamp}
      else
        freed[#freed + 1] = number
      end
      stored[#stored + 1] = is_kept and '1' or '0'
    end
    use(page, credit)
    if was_empty and next(records) and parents[i] then
      local parent = change(parents[i])
      parent[CHILDREN], page[PARENT] = parent[CHILDREN] + 1, parents[i]
    end
  end
  save()
  local tenant = limit and tenant_of(names[1])
  if tenant then
    local excess, gone = (call('HGET', 'owned', tenant) or 0) - limit, {}
    evict(excess, {}, gone, 'leaves:' .. tenant)
    call_on_all('RPUSH', 'free', gone)
    -- It has no record left, so a count that says otherwise is wrong.
    if #gone < excess then call('HDEL', 'owned', tenant) end
  end
  return table.concat(stored)
end

operations.abandon = abandon

function operations.drop(names, endings)
  for _, each in ipairs(lengths()) do
    select_length(each)
    for i, name in ipairs(names) do drop(name, endings[i]) end
    save()
  end
end

function operations.cancel(prefix)
  for _, stamp in ipairs(redis.call('HKEYS', root .. 'reserved')) do
    local put = cmsgpack.unpack(redis.call('HGET', root .. 'reserved', stamp))
    table.insert(put[3], prefix)
    redis.call('HSET', root .. 'reserved', stamp, cmsgpack.pack(put))
  end
end

function operations.owned()
  local owned = {}
  for i, each in ipairs(lengths()) do
    select_length(each)
    owned[i] = {each, call('HGETALL', 'owned')}
  end
  return owned
end

-- Returns the version and, unless some were missed, what `owned` does for the tenants that changed after `seen`.
function operations.changed(seen)
  local version = tonumber(redis.call('GET', root .. 'version') or 0)
  local tenants = redis.call('ZRANGEBYSCORE', root .. 'changes', seen + 1, '+inf')
  if seen < 0 or seen > version or #tenants >= KEPT_CHANGES then return {version, false} end
  local owned = {}
  for i, each in ipairs(lengths()) do
    select_length(each)
    local counts = {}
    for j, tenant in ipairs(tenants) do
      counts[2 * j - 1], counts[2 * j] = tenant, call('HGET', 'owned', tenant) or 0
    end
    owned[i] = {each, counts}
  end
  return {version, owned}
end

function operations.filled()
  local counts = redis.call('HGETALL', root .. 'counts')
  for i = 1, #counts, 2 do
    select_length(counts[i])
    counts[i + 1] = counts[i + 1] - call('LLEN', 'free')
  end
  return counts
end

return operations[ARGV[1]](unpack(request))
