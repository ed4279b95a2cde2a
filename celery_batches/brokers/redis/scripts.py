"""The Lua scripts that hold messages in Redis. Each has ``PRELUDE`` before it.

They keep kombu's books, so that a stock worker can restore what we hold:

``unacked``
    A hash from delivery tag to ``[message, exchange, routing key]``. We give the queue's name
    and no exchange, so that a restore reaches that queue alone.
``unacked_index``
    The tags, scored by time. Any worker restores those older than its visibility timeout.

kombu reuses the publisher's tag for every delivery, so a late ack deletes the next owner's
entry. Ours are ``<connection>.<number>.<lease in milliseconds, or 0>`` and are used once.

``celery-batches:v1:leases:unacked``
    The leased tags, scored by their deadline in milliseconds on Redis's own clock. It has no
    expiry, or a ``volatile`` eviction policy would take it.
``celery-batches:v1:epoch``
    A hash that counts the calls which recorded messages, for each run of the server. If it has
    fewer than a worker has seen, Redis has lost that record, and no other worker has the message.
``celery-batches:v1:crashes:<task>``
    A hash from a request's fingerprint to its note in ``core.history``, as a JSON list.
``celery-batches:v1:waits:<task>``
    The keys that wait, scored by the end of their wait in seconds.

The other keys are described in ``locks`` and ``parking``.
"""

PRELUDE = """
local unacked, index, leases, epoch_key, tokens, partition_tags = unpack(KEYS, 1, 6)
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function rest(values, first)
  local found = {}
  for i = first, #values do found[#found + 1] = values[i] end
  return found
end

local function words(text)
  local found = {}
  for word in string.gmatch(text, '%S+') do found[#found + 1] = word end
  return found
end

-- At maxmemory, Redis lets a script use more only if its first write is of a kind that frees some.
local function allow_when_full() redis.call('ZREM', leases, '') end

local function forget(tags)
  redis.call('HDEL', unacked, unpack(tags))
  redis.call('ZREM', index, unpack(tags))
  redis.call('ZREM', leases, unpack(tags))
  redis.call('ZREM', partition_tags, unpack(tags))
end

local function add(key, tags, score)
  local members, text = {}, string.format('%.3f', score)
  for i, tag in ipairs(tags) do members[2 * i - 1], members[2 * i] = text, tag end
  redis.call('ZADD', key, unpack(members))
end

local function epoch()
  redis.call('HSETNX', epoch_key, 'created', clock[1] .. '.' .. clock[2])
  local info = redis.pcall('INFO', 'server')
  local run = redis.call('HGET', epoch_key, 'created')
    .. (type(info) == 'string' and info:match('run_id:%x+') or '')
  return {run, redis.call('HINCRBY', epoch_key, run, 1)}
end

-- Say whether a partition's token is still there, and if so, renew it.
local function extend(token, lease)
  if not redis.call('ZSCORE', tokens, token) then return false end
  redis.call('ZADD', tokens, now + lease, token)
  return true
end

-- Start or extend the claims on tags that have the same lease. kombu's score is set a lease
-- ahead of both clocks, to keep off a stock worker whose clock is fast or whose timeout is short.
local function claim(tags, lease, worker_time)
  local score = lease > 0 and (math.max(worker_time, now / 1000) + lease / 1000) or worker_time
  if #tags == 0 then return end
  add(index, tags, score)
  if lease > 0 then
    add(leases, tags, now + lease)
    redis.call('PERSIST', leases)
  end
end
"""

HOLD = """
local worker_time, tag, lease, entry = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3]), ARGV[4]
-- The tag under which the message was recorded until now, or nothing.
local old_tag = ARGV[5]

allow_when_full()
forget({old_tag})
redis.call('HSET', unacked, tag, entry)
claim({tag}, lease, worker_time)
if string.find(tag, ':', 1, true) then add(partition_tags, {tag}, 0) end
return epoch()
"""

# Does what one BRPOP over the lists would, and records the message in the same step. If that is
# plainly for a batch task, so are the like ones behind it. It looks at no more than the task's
# name, so junk cannot abort it. The messages are returned as one string, with their sizes, for
# redis-py takes microseconds to read each item of a reply.
TAKE = """
local worker_time, tag_prefix, bytes_left = tonumber(ARGV[1]), ARGV[2], tonumber(ARGV[3])
-- Has "<name>":<lease>:<1 for a batch task> for each of our tasks.
local tasks = ARGV[4]
-- For each queue: how many messages it may give, how its entries in unacked end, and its token if
-- it is a partition.
local queues = rest(ARGV, 5)
-- By priority, and then in the order of the queues.
local lists = rest(KEYS, 7)

local function any_waiting()
  for first = 1, #lists, 1000 do  -- unpack takes only so many
    if redis.call('EXISTS', unpack(lists, first, math.min(first + 999, #lists))) > 0 then
      return 1
    end
  end
  return 0
end

local known = {}
local function task_of(message)
  local _, stop = string.find(message, '"headers": {"lang": "py", "task": "', 1, true)
  local name = stop and string.match(message, '^[^"]*', stop + 1) or ''
  if not known[name] then
    local _, found = string.find(tasks, '"' .. name .. '":', 1, true)
    local lease, batch
    if found then lease, batch = string.match(tasks, '^(%d+):(%d)', found + 1) end
    known[name] = {lease = lease or '0', is_batch = batch == '1'}
  end
  return known[name]
end

if any_waiting() == 0 then return {0, 0, '', '', '', ''} end
-- Fail on a key of the wrong type now, while that loses nothing.
redis.call('HLEN', unacked); redis.call('ZCARD', index); redis.call('ZCARD', leases)
local place = 1
while redis.call('LLEN', lists[place]) == 0 do place = place + 1 end
local queue = 3 * (place - 1) % #queues
local list, limit, entry_end = lists[place], tonumber(queues[queue + 1]), queues[queue + 2]
local token = queues[queue + 3]
if token ~= '' then
  if not redis.call('ZSCORE', tokens, token) then return {place, 1, '', '', '', ''} end
  tag_prefix = token .. ':' .. tag_prefix
end
local tags, sizes, messages, by_lease = {}, {}, {}, {}
while #tags < limit and bytes_left > 0 do
  local message = redis.call('RPOP', list)
  if not message then break end
  local task = task_of(message)
  if not task.is_batch then
    if #tags > 0 then
      redis.call('RPUSH', list, message)
      break
    end
    limit = 1
  end
  local tag = string.format('%s%03d.%s', tag_prefix, #tags, task.lease)
  redis.call('HSET', unacked, tag, '[' .. message .. entry_end)
  table.insert(tags, tag)
  table.insert(sizes, string.format('%d', #message))
  table.insert(messages, message)
  bytes_left = bytes_left - #message
  by_lease[task.lease] = by_lease[task.lease] or {}
  table.insert(by_lease[task.lease], tag)
end
for lease, group in pairs(by_lease) do
  claim(group, tonumber(lease), worker_time)
  if token ~= '' and lease ~= '0' then extend(token, tonumber(lease)) end
end
if token ~= '' then add(partition_tags, tags, 0) end
return {
  place, any_waiting(), table.concat(tags, ' '), table.concat(sizes, ' '), table.concat(messages),
  epoch(),
}
"""

# Returns the tags that are gone.
RENEW = """
local worker_time, lease, tags = tonumber(ARGV[1]), tonumber(ARGV[2]), words(ARGV[3])

allow_when_full()
local held, gone, is_owned = {}, {}, {[''] = true}
for _, tag in ipairs(tags) do
  local token = string.match(tag, '^(%x+):') or ''
  if is_owned[token] == nil then is_owned[token] = extend(token, lease) end
  table.insert(is_owned[token] and redis.call('HEXISTS', unacked, tag) == 1 and held or gone, tag)
end
claim(held, lease, worker_time)
return gone
"""

# Moves messages back to their lists if they are still held, and counts them.
RESTORE = """
local push_command, only_expired = ARGV[1], ARGV[2] == '1'
-- A tag and a message for each of the lists.
local moves, lists = rest(ARGV, 3), rest(KEYS, 7)

allow_when_full()
local moved = 0
for place, list in ipairs(lists) do
  local tag, message = moves[2 * place - 1], moves[2 * place]
  if not only_expired or (tonumber(redis.call('ZSCORE', leases, tag)) or now) < now then
    if message ~= '' and redis.call('HEXISTS', unacked, tag) == 1 then
      redis.call(push_command, list, message)
      moved = moved + 1
    end
    forget({tag})
  end
end
return moved
"""

REMOVE = """
local tags = words(ARGV[1])

forget(tags)
"""

NOTE = """
local notes, lifetime = KEYS[7], ARGV[1]
-- Fields and their values in turn. An empty value deletes its field.
local changes = rest(ARGV, 2)

allow_when_full()
for i = 1, #changes, 2 do
  local field, value = changes[i], changes[i + 1]
  if value == '' then redis.call('HDEL', notes, field)
  else redis.call('HSET', notes, field, value) end
end
redis.call('EXPIRE', notes, lifetime)
"""

WAIT = """
local waits = KEYS[7]
-- Names and their ends in turn. An empty end deletes its name.
local changes = ARGV

allow_when_full()
for i = 1, #changes, 2 do
  local name, ending = changes[i], changes[i + 1]
  if ending == '' then redis.call('ZREM', waits, name)
  else redis.call('ZADD', waits, ending, name) end
end
-- A minute later, for the ends are on the workers' clocks.
redis.call('ZREMRANGEBYSCORE', waits, '-inf', now / 1000 - 60)
local last = redis.call('ZRANGE', waits, -1, -1, 'WITHSCORES')[2]
if last == 'inf' then redis.call('PERSIST', waits)
elseif last then redis.call('EXPIREAT', waits, string.format('%d', last + 60)) end
"""

# Returns the tokens that are gone.
REVOKE = """
local only_expired, given = ARGV[1] == '1', words(ARGV[2])

local gone = {}
for _, token in ipairs(given) do
  if not only_expired or (tonumber(redis.call('ZSCORE', tokens, token)) or 0) < now then
    redis.call('ZREM', tokens, token)
    table.insert(gone, token)
  end
end
return gone
"""

# Uses each command that the others do, on a spare key. A cluster refuses keys of different slots.
CHECK = """
local key = KEYS[7]

allow_when_full()
for _, call in ipairs({
  {'HLEN', unacked}, {'ZCARD', index}, {'LPUSH', key, 1}, {'EXPIRE', key, 5}, {'RPUSH', key, 1},
  {'LLEN', key}, {'RPOP', key}, {'RPOP', key}, {'HSET', key, 1, 1}, {'HEXISTS', key, 1},
  {'HMGET', key, 1}, {'HGETALL', key}, {'HDEL', key, 1}, {'ZADD', key, 1, 1}, {'PERSIST', key},
  {'ZSCORE', key, 1}, {'ZRANGEBYSCORE', key, 0, 1}, {'ZREM', key, 1}, {'EXISTS', key},
}) do redis.call(unpack(call)) end
epoch()
"""

EXPIRED = """
local function expired(key)
  return redis.call('ZRANGEBYSCORE', key, '-inf', '(' .. now, 'LIMIT', 0, ARGV[1])
end
return {now, expired(leases), expired(tokens)}
"""
