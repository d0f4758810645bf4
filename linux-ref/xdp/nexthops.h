// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Resolves a nexthop id to an adjacency. A group is a trie over the flow's hash.
#pragma once

#include "ports.h"

static __always_inline __u64 mix(__u64 hash, __u64 value) {
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

static __always_inline __u64 hash_fields(__u64 seed, const struct flow *flow, __u64 rest,
                                         bool ipv6) {
    __u64 hash = mix(seed, flow->source[0] ^ (ipv6 ? 0 : flow->destination[0] >> 32));
    if (ipv6)
        hash = mix(mix(mix(hash, flow->source[1]), flow->destination[0]), flow->destination[1]);
    return mix(mix(hash, rest), 0);
}

static __always_inline __u64 protocol_and_ports(const struct flow *flow) {
    return (__u64)flow->protocol << 32 | (__u32)flow->source_port << 16 | flow->destination_port;
}

// The fields of fib_multipath_hash_policy 0 or 1. The trie reads the top bits.
static __always_inline __u64 flow_hash(const struct flow *flow, __u32 seed, bool ports, bool ipv6) {
    __u64 rest = ipv6 ? (__u64)flow->protocol << 32 | flow->label : 0;
    return hash_fields(seed, flow, ports ? protocol_and_ports(flow) : rest, ipv6);
}

// The trie word of a nexthop, which is a leaf unless there is a choice.
static __always_inline __u64 group_of(__u32 nexthop) {
    __u64 group = load_word(&trie, NEXTHOPS + nexthop);
    return unlikely(!group) ? load_word(&trie, BUCKETS + nexthop) : group;
}

static __always_inline __u32 select_hop(__u32 nexthop, const struct flow *flow, __u32 seed,
                                        bool ports, bool ipv6) {
    __u64 group = group_of(nexthop);
    return trie_kind(group) == TRIE_LEAF
               ? trie_payload(group)
               : follow(group, flow_hash(flow, seed, ports, ipv6), 0, HASH_BITS);
}

// The index of the hop's adjacency record, or a stop.
static __always_inline __u32 resolve(struct control *use, __u32 hop, const __u64 *destination,
                                     bool ipv6) {
    if (tag_of(hop) == TAG_CONNECTED) {
        hop = lookup_address((ipv6 ? IPV6_NEIGHBOURS : IPV4_NEIGHBOURS) + id_of(hop), destination,
                             ipv6);
        if (unlikely(!hop))
            return stop(REASON_UNRESOLVED);
    }
    if (unlikely(!hop || tag_of(hop) == TAG_STOP))
        return hop;

    __u32 adjacency = id_of(hop);
    // Read before writing, so that cores do not fight over the cache line.
    if (unlikely(!use->used[adjacency]))
        use->used[adjacency] = 1;
    return lookup_scope(ADJACENCIES + adjacency);
}

_Static_assert(via_mtu(~0U) == MAX_MTU && connected_mtu(0x12345678) == via_mtu(0x12345678),
               "both kinds of hop keep their MTU in the same bits");

// Finds the adjacency for a packet that is to leave with this destination and length, which is
// `growth` more than it came with.
static __always_inline __u32 lookup_adjacency(const struct packet *packet, __u32 hop,
                                              const __u64 *destination, __u32 length, int growth,
                                              bool ipv6, const struct adjacency **out) {
    __u32 found = resolve(packet->control, hop, destination, ipv6);
    const union record *record = record_at(found);
    if (unlikely(!record))
        return reason_in(found);
    *out = &record->adjacency;
    if (is_closed(packet->control, record->adjacency.interface))
        return REASON_STALE;
    if (unlikely(record->adjacency.interface == packet->interface))
        return REASON_SAME_LINK;
    if (unlikely(length > via_mtu(hop)))
        return REASON_TOO_BIG;
    return check_port(packet, record->adjacency.port, length, growth);
}
