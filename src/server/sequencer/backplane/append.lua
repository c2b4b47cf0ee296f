-- Adds one entry. Its id is its time, and its messages take the nanoseconds after that.
-- A time is two numbers here, because Lua's cannot hold it whole.
local stream, state, checkpoints = KEYS[1], KEYS[2], KEYS[3]
local version, sender, count, data, earlier_run, written, reached, lost_before, max_bytes, max_age, delivered = unpack(ARGV)
max_bytes, max_age = tonumber(max_bytes), tonumber(max_age)

local function id(ms, ns)
  return string.format('%d-%d', ms + math.floor(ns / 1e6), ns % 1e6)
end

local function split(id)
  local ms, ns = string.match(id, '(%d+)-(%d+)')
  return tonumber(ms), tonumber(ns)
end

local function is_before(one, other)
  local ms, ns = split(one)
  local other_ms, other_ns = split(other)
  return ms < other_ms or (ms == other_ms and ns < other_ns)
end

-- Asked here, because a proxy can move a node's connection to another server without closing it.
local server = redis.call('INFO', 'server')
local run = string.match(server, 'run_id:(%w+)', string.find(server, '\nrun_id:', 1, true) + 1)
local known = redis.call('HMGET', state, 'end', 'run', 'bytes', 'checked_bytes', 'checked_ms', 'break')
local last, bytes = known[1] or '0-0', tonumber(known[3] or 0)
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local ms, ns = now, clock[2] % 1000 * 1000
-- A deposed master may go on giving out cursors for a while. They must all fall before this break.
if known[2] and known[2] ~= run then ms = ms + 15000 end
for _, bound in ipairs({ last, reached, written ~= '' and written or nil }) do
  if not is_before(bound, id(ms, ns)) then
    ms, ns = split(bound)
    ns = ns + 1
  end
end

-- Trimming comes first, because it must work in a server that is too full to add.
local size = #data + 128
local is_checkpoint = bytes + size - (known[4] or 0) >= max_bytes / 64 or math.abs(now - (known[5] or 0)) >= 200
if is_checkpoint then
  local first, is_trimmed = redis.call('LINDEX', checkpoints, 0), false
  while first do
    local first_ms, first_bytes = string.match(first, '(%d+)-%d+ (%d+)')
    if now - first_ms <= max_age and bytes + size - first_bytes <= max_bytes then break end
    redis.call('LPOP', checkpoints)
    first, is_trimmed = redis.call('LINDEX', checkpoints, 0), true
  end
  if is_trimmed then
    redis.call('XTRIM', stream, 'MINID', first and string.match(first, '%S+') or id(ms, ns))
  end
end

-- After a restart or a failover, nobody can tell what was lost.
local is_break = known[2] ~= run
if not is_break and earlier_run ~= '' and earlier_run ~= run then
  -- Another node has made the break. That is enough, unless this one went past it on the earlier run.
  local latest = known[6] or '0-0'
  is_break = not (is_before(written, latest) and (is_before(reached, latest) or lost_before == latest))
end
local after = is_break and '0-0' or last
redis.call('XADD', stream, id(ms, ns), 'version', version, 'after', after, 'count', count, 'sender', sender,
  'delivered', delivered, 'data', data)
redis.call('HSET', state, 'end', id(ms, ns + count), 'run', run, 'bytes', string.format('%d', bytes + size))
if is_break then redis.call('HSET', state, 'break', id(ms, ns)) end

if is_checkpoint then
  if not known[1] then redis.call('DEL', checkpoints) end
  redis.call('RPUSH', checkpoints, string.format('%s %d', id(ms, ns), bytes))
  redis.call('HSET', state, 'checked_bytes', string.format('%d', bytes), 'checked_ms', string.format('%d', now))
  -- A volatile policy evicts only keys that expire, so there they must not.
  local memory = redis.call('INFO', 'memory')
  local would_evict = string.find(memory, '\nmaxmemory:[1-9]') and string.find(memory, '\nmaxmemory_policy:volatile')
  for _, key in ipairs(KEYS) do
    if would_evict then redis.pcall('PERSIST', key) else redis.call('PEXPIRE', key, string.format('%d', max_age)) end
  end
end
return { run, id(ms, ns + count) }
