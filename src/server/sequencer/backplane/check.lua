-- Returns why append.lua could not work here, or nothing. It writes nothing.
local stream, state, checkpoints = KEYS[1], KEYS[2], KEYS[3]
if not redis.acl_check_cmd then return 'is too old; use Redis 7 or later, or Valkey' end

-- Some of these run only when the stream is first trimmed, long after the start.
local missing = {}
for _, call in ipairs({
  { 'info' }, { 'time' }, { 'xread', 'STREAMS', stream, '$' }, { 'xadd', stream, '*', 'a', 'b' },
  { 'xtrim', stream, 'MINID', '0' }, { 'hmget', state, 'a' }, { 'hset', state, 'a', 'b' },
  { 'lindex', checkpoints, '0' }, { 'lpop', checkpoints }, { 'rpush', checkpoints, 'a' },
  { 'del', checkpoints }, { 'pexpire', stream, '1' },
}) do
  local exists, is_allowed = pcall(redis.acl_check_cmd, unpack(call))
  if not exists then return 'lacks the command ' .. string.upper(call[1]) .. '; check rename-command' end
  if not is_allowed then table.insert(missing, '+' .. call[1]) end
end
if #missing > 0 then
  return 'forbids commands that are needed; allow them with ACL SETUSER: ' .. table.concat(missing, ' ')
end

local server = redis.pcall('INFO', 'server')
if type(server) ~= 'string' or not string.find(server, '\nrun_id:%w') then
  return 'shows scripts no run_id in INFO, so a failover could go unnoticed; use a Redis or Valkey that shows it'
end
