// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// From a nexthop id to an adjacency. A group is a trie over the flow's hash.
#pragma once

#include "parse.h"

static __always_inline __u64 mix(__u64 hash, __u64 value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

// The fields of fib_multipath_hash_policy 0 or 1. The trie reads the top 16 bits.
static __always_inline __u64 flow_hash(const struct flow *flow, const struct interface *in,
                                       bool ipv6) {
    __u64 hash = mix(in->hash_seed, flow->source[0] ^ (ipv6 ? 0 : flow->destination[0] >> 32));
    if (ipv6)
        hash = mix(mix(mix(hash, flow->source[1]), flow->destination[0]), flow->destination[1]);
    __u64 rest = ipv6 ? (__u64)flow->protocol << 32 | flow->label : 0;
    if (in->hash_ports)
        rest =
            (__u64)flow->protocol << 32 | (__u32)flow->source_port << 16 | flow->destination_port;
    return mix(mix(hash, rest), 0);
}

static __always_inline __u32 select_hop(__u32 nexthop, const struct flow *flow,
                                        const struct interface *in, bool ipv6) {
    __u64 group = load_word(&trie, NEXTHOPS + nexthop);
    if (!group)
        group = load_word(&trie, BUCKETS + nexthop);
    __u32 hop = trie_kind(group) == TRIE_LEAF ? trie_payload(group)
                                              : follow(group, flow_hash(flow, in, ipv6), 0);
    return hop ? hop : stop(REASON_SYNCING);
}

// The index of the hop's adjacency record, or a stop.
static __always_inline __u32 resolve(__u32 hop, const struct flow *flow, bool ipv6) {
    if (tag_of(hop) == TAG_CONNECTED) {
        hop = lookup((ipv6 ? IPV6_NEIGHBOURS : IPV4_NEIGHBOURS) + id_of(hop), flow->destination[0],
                     flow->destination[1]);
        if (!hop)
            return stop(REASON_UNRESOLVED);
    }
    if (tag_of(hop) == TAG_STOP)
        return hop;

    __u32 zero = 0, adjacency = id_of(hop);
    struct adjacency_use *use = bpf_map_lookup_elem(&adjacency_use, &zero);
    // Read before writing, so that cores do not fight over the cache line.
    if (use && !use->used[adjacency])
        use->used[adjacency] = 1;
    __u32 found = lookup_scope(ADJACENCIES + adjacency);
    return found ? found : stop(REASON_SYNCING);
}
