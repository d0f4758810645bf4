"""Names the contenders and rows that the benchmarks record and the goals refer to."""

KERNEL = "the kernel's stack"
BY_FIB = "XDP on bpf_fib_lookup"
BLIND = "XDP with no lookup"
FIB_LOOKUP = "bpf_fib_lookup"
FIB = "the kernel's FIB"
BATCH = "ip -batch alone"
KERNEL_SRV6 = "the kernel's SRv6"
ONE_CORE = "fibmirror on one core"
WITH_ONE = "fibmirror with one"
NO_RULESET = "fibmirror with no ruleset"
PLAIN_IPV6 = "the kernel's plain IPv6 forwarding"
WITHOUT = "fibmirror without it"

STRUCTURES = "Memory of the lookup structures"
FOLLOWING = "From `ip -batch` until `wait` returns"
COLD_START = "Cold start on a kernel that holds the table"
RESIDENT = "The controller's resident memory"
BARE_WRITER, FIRST_LOAD = "a bare P4Runtime writer", "a first load"
HOLD, NEIGHBOUR_HOLD = "The longest hold of the loop", "The longest hold among many neighbours"
LONGEST_HOLD_MS = 20
NEIGHBOUR_MEMORY = "The controller's memory for neighbours"
NEIGHBOUR_IDLE = "The idle controller's CPU time among many neighbours"
NEIGHBOUR_RESTART = "A restart among many neighbours"
SRV6 = "SRv6 gateway"
GATEWAY = "The gateway with 1,000 tenants"
WORST_SHAPE = "Lookup in the worst shape"
ONE_FLOW, MANY_FLOWS = "one flow by 1,000 routes", "many flows by 1,000 routes"
BORDER, DROP, ESTABLISHED = "under a border ruleset", "flood dropped", "established flows"
DROP_WITH_RIG = "flood made and dropped"
COUNTERS, IDLE_COPIES = "with all counters", "with idle capture and sampling"
SAMPLING = "while sampling 1 in 1,000"
COMPRESSED_LOADING = "Loading with --compress"
OWN_ENTRIES = "Entries for a table with its own nexthops"
WRITES, MOST_WRITES = "Writes for an update that changes forwarding", "Most writes for one update"
DRIFT = "Entries after the updates"
BUSY_STEADY = "Offload below the best fixed choice"
BUSY_MOVED = "Offload below it, a minute after the busy set changes"
BUSY_SHUFFLED = "Offload below it, a minute after every rank changes"
BUSY_CPU, BUSY_TURN = "CPU time for following the traffic", "Longest turn while following it"
RULES, VRFS = "`iif` rules", "VRFs"

# The parts of a run, in the order in which they are taken and shown. Loading is first, since it
# reads the whole machine's memory, and the others leave much to be freed.
PARTS = {
    "loading": "Loading the table",
    "loading-bmv2": "Loading the table into BMv2",
    "holds": "Holds of the event loop",
    "lookup": "Lookup",
    "dpdk": "Lookup beside DPDK",
    "forwarding": "Forwarding",
    "latency": "Latency",
    "cores": "Two cores",
    "sizes": "Packet sizes",
    "firewall": "Firewall",
    "small": "A small table",
    "watching": "Counters, sampling and capture",
    "rules": "Rules and VRFs",
    "gateway": "The gateway beside plain IPv6 forwarding",
    "srv6": "The gateway beside the kernel's SRv6",
    "bmv2": "BMv2's packet rate",
    "compression": "Compression",
    "busy": "Busy routes in a full table",
    "tables": "Table sizes",
    "shapes": "Table shapes",
    "insertion": "Ways of inserting routes",
    "neighbours": "Many neighbours",
}
# Those that judge the speed of the XDP program, and load the table only once.
SPEED = "lookup", "dpdk", "forwarding", "latency", "firewall", "small", "rules", "gateway", "shapes"
OWN_NEXTHOPS, LOSSLESS = "own-nexthops", "lossless"
HEADINGS = PARTS | {
    OWN_NEXTHOPS: "A table with its own nexthops",
    LOSSLESS: "The highest rate with no loss",
}
