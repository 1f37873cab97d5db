-- Sends the requests of a file in turn, and prints the result as JSON.
local requests, count, index = {}, 0, 0
local pass = 0

-- A marker in a request is replaced by a number of equal length that changes with each pass.
local function split_at_markers(text)
  local parts, start = {}, 1
  while true do
    local first, last = text:find("@PASS@@@", start, true)
    parts[#parts + 1] = text:sub(start, (first or 0) - 1)
    if not first then return parts end
    start = last + 1
  end
end

function init(arguments)
  local file = assert(io.open(arguments[1], "rb"))
  for length in file:lines() do
    count = count + 1
    requests[count] = split_at_markers(file:read(tonumber(length)))
  end
  index = math.floor(count * tonumber(arguments[2]))
  pass = math.floor(9e7 * tonumber(arguments[2]))
end

function request()
  index = index % count + 1
  if index == 1 then pass = pass + 1 end
  local parts = requests[index]
  return #parts == 1 and parts[1] or table.concat(parts, string.format("%08d", pass))
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format(
    '{"rate": %f, "p50": %d, "p99": %d, "errors": %d}',
    summary.requests / summary.duration * 1e6, latency:percentile(50), latency:percentile(99),
    errors.connect + errors.read + errors.write + errors.status + errors.timeout))
end
