// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Runs the lookups under test. Each run of a program looks up the next destination and records the
// answer, so BPF_PROG_TEST_RUN with as many repeats as destinations answers them all.

#include "bench.h"
// The product's own lookup_route(). Its `trie` is swapped for the running controller's.
#include "maps.h"

#define NO_ANSWER 0xffffffff

// lookups.py has the same layout.
struct {
    __u64 root; // of the main table in the trie
    __u64 ifindex;
    __u64 first; // the destinations between which time is taken
    __u64 last;
    __u64 started;
    __u64 ended;
    struct destinations destinations;
} state;

struct lpm_key {
    __u32 length;
    __be32 address[4];
};

#define LPM_TRIE(name, address_bytes)                                                              \
    struct {                                                                                       \
        __uint(type, BPF_MAP_TYPE_LPM_TRIE);                                                       \
        __uint(map_flags, BPF_F_NO_PREALLOC);                                                      \
        __uint(max_entries, 1 << 30);                                                              \
        __uint(key_size, sizeof(__u32) + (address_bytes));                                         \
        __uint(value_size, sizeof(__u32));                                                         \
    } name SEC(".maps")

LPM_TRIE(lpm_ipv4, 4);
LPM_TRIE(lpm_ipv6, 16);

static __always_inline __u32 by_nothing(struct xdp_md *ctx, const __be32 *address, bool ipv6) {
    (void)ctx;
    return ipv6 ? address[0] ^ address[3] : address[0];
}

static __always_inline __u64 number_at(const __be32 *words) {
    return (__u64)bpf_ntohl(words[0]) << 32 | bpf_ntohl(words[1]);
}

static __always_inline __u32 by_fibmirror(struct xdp_md *ctx, const __be32 *address, bool ipv6) {
    (void)ctx;
    __u64 key[2] = {ipv6 ? number_at(address) : (__u64)bpf_ntohl(address[0]) << 32,
                    ipv6 ? number_at(address + 2) : 0};
    __u32 found = lookup_route(state.root, key, ipv6);
    return tag_of(found) == TAG_USE_NEXTHOP ? id_of(found) : NO_ANSWER;
}

static __always_inline __u32 by_fib(struct xdp_md *ctx, const __be32 *address, bool ipv6) {
    struct bpf_fib_lookup query = {.family = ipv6 ? AF_INET6 : AF_INET, .ifindex = state.ifindex};
    __builtin_memcpy(query.ipv6_dst, address, ipv6 ? 16 : 4);
    return bpf_fib_lookup(ctx, &query, sizeof(query), FIB_FLAGS) ? NO_ANSWER
                                                                 : GATEWAY_OF(query.dmac);
}

static __always_inline __u32 by_lpm(struct xdp_md *ctx, const __be32 *address, bool ipv6) {
    (void)ctx;
    struct lpm_key key = {.length = ipv6 ? 128 : 32};
    __builtin_memcpy(key.address, address, ipv6 ? 16 : 4);
    __u32 *hop = bpf_map_lookup_elem(ipv6 ? (void *)&lpm_ipv6 : &lpm_ipv4, &key);
    return hop ? *hop : NO_ANSWER;
}

// The programs keep their own time, since the kernel rounds its average down to a nanosecond.
#define PROGRAM(method, family, ipv6)                                                              \
    SEC("xdp") int method##_##family(struct xdp_md *ctx) {                                         \
        if (state.destinations.next == state.first)                                                \
            state.started = bpf_ktime_get_ns();                                                    \
        struct destination *destination = next_destination(&state.destinations);                   \
        destination->hop = method(ctx, destination->address, ipv6);                                \
        if (state.destinations.next == state.last)                                                 \
            state.ended = bpf_ktime_get_ns();                                                      \
        return XDP_DROP;                                                                           \
    }
#define PROGRAMS(method) PROGRAM(method, ipv4, false) PROGRAM(method, ipv6, true)

PROGRAMS(by_nothing)
PROGRAMS(by_fibmirror)
PROGRAMS(by_fib)
PROGRAMS(by_lpm)

char LICENSE[] SEC("license") = "Dual BSD/GPL";
