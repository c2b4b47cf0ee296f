-- Adds one entry. Its id is its time, and its messages take the nanoseconds after that.
-- A time is two numbers here, because Lua's cannot hold it whole.
local stream, state, checkpoints = KEYS[1], KEYS[2], KEYS[3]
local version, sender, count, data, run, has_moved, least, max_bytes, max_age = unpack(ARGV)
max_bytes, max_age = tonumber(max_bytes), tonumber(max_age)

local function id(ms, ns)
  return string.format('%d-%d', ms + math.floor(ns / 1e6), ns % 1e6)
end

local known = redis.call('HMGET', state, 'end', 'run', 'bytes', 'checked_bytes', 'checked_ms')
local last, bytes = known[1] or '0-0', tonumber(known[3] or 0)
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)
local ms, ns = now, clock[2] % 1000 * 1000
-- A deposed master may go on giving out cursors for a while. They must all fall before this break.
if known[2] and known[2] ~= run then ms = ms + 15000 end
for _, bound in ipairs({ last, least }) do
  local bound_ms, bound_ns = string.match(bound, '(%d+)-(%d+)')
  bound_ms, bound_ns = tonumber(bound_ms), tonumber(bound_ns)
  if bound_ms > ms or (bound_ms == ms and bound_ns >= ns) then
    ms, ns = bound_ms, bound_ns + 1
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
local after = (known[2] == run and has_moved == '0') and last or '0-0'
redis.call('XADD', stream, id(ms, ns), 'version', version, 'after', after, 'count', count, 'sender', sender, 'data', data)
redis.call('HSET', state, 'end', id(ms, ns + count), 'run', run, 'bytes', string.format('%d', bytes + size))

if is_checkpoint then
  if not known[1] then redis.call('DEL', checkpoints) end
  redis.call('RPUSH', checkpoints, string.format('%s %d', id(ms, ns), bytes))
  redis.call('HSET', state, 'checked_bytes', string.format('%d', bytes), 'checked_ms', string.format('%d', now))
  for _, key in ipairs(KEYS) do redis.call('PEXPIRE', key, string.format('%d', max_age)) end
end
