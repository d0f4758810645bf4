// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Resolves a nexthop id to an adjacency. A group is a trie over the flow's hash.
#pragma once

#include "hash.h"
#include "ports.h"
#include "watches.h"

// The trie word of a nexthop, which is a leaf unless there is a choice.
static __always_inline __u64 group_of(__u32 nexthop) {
    __u64 group = scope_word(NEXTHOPS, nexthop);
    return unlikely(!group) ? scope_word(BUCKETS, nexthop) : group;
}

// Only Linux's own ranges have edges past the first bits of the hash.
static __always_inline __u32 member_of(__u64 group, __u64 hash) {
    struct trie_key key = {hash, 0};
    int levels = (HASH_BITS + TRIE_STRIDE - 1) / TRIE_STRIDE;
    __u64 word = trie_follow(load_word, NULL, group, &key, levels, false);
    return unlikely(trie_kind(word) != TRIE_LEAF) ? follow_to_the_end(word, key.high, 0)
                                                  : trie_payload(word);
}

// A bucket of a resilient group has a range too, and this finds its middle.
static __always_inline __u32 linux_member(__u32 nexthop, __u64 group, __u32 hash) {
    __u32 modulo = lookup_scope(BUCKET_COUNTS, nexthop), buckets = modulo_buckets(modulo);
    if (tag_of(modulo) == TAG_STOP)
        return modulo;
    if (buckets)
        hash = ((2ULL * ((hash >> 1) % buckets) + 1) << 31) / buckets;
    return follow_to_the_end(group, (__u64)hash << 32, 0);
}

// Under Linux's seed.
__noinline __u32 member_as_linux(__u32 nexthop, __u64 group, __u32 hash) {
    return linux_member(nexthop, group, hash);
}

// A *way* is a hop, or else an SRv6 policy's member above the stop for an encapsulation.
#define FAILED_WAY (~0ULL)
#define RANDOM_TRIES 24
#define MAX_SWEEP_BITS 8
#define USUAL_SWEEP_BITS 4

static __always_inline __u64 policy_key(__u32 view, __u64 hash) {
    return (__u64)view << (64 - VIEW_BITS) | hash >> VIEW_BITS;
}

static __always_inline __u64 policy_way(__u32 member) {
    if (unlikely(!member))
        return stop(REASON_ENCAPSULATION);
    return (member ^ stop(0)) >> ID_BITS ? (__u64)member << 32 | stop(REASON_ENCAPSULATION)
                                         : member;
}

// The way that a nexthop has for this hash, or FAILED_WAY.
__noinline __u64 try_way(__u32 nexthop, __u64 hash, __u32 view, __u32 linux_seed) {
    __u64 group = group_of(nexthop);
    __u32 hop = linux_seed ? linux_member(nexthop, group, hash >> 32)
                           : (__u32)follow_to_the_end(group, hash, 0);
    __u64 way = hop;
    __u32 watch = 0;
    if (is_watched(hop)) {
        watch = lookup_scope(ADJACENCY_WATCHES, id_of(hop));
        way = as_via(hop);
    } else if (hop == stop(REASON_ENCAPSULATION) && view) {
        way =
            policy_way(follow_to_the_end(scope_word(POLICIES, nexthop), policy_key(view, hash), 0));
        watch = lookup_scope(TUNNEL_WATCHES, id_of(way >> 32));
    }
    int health = watch ? health_of(watch) : HOP_WORKS;
    return health == HOP_WORKS ? way : health == HOP_FAILED ? FAILED_WAY : stop(REASON_SYNCING);
}

// Drawing again shares a failed member's flows out by the others' weights. The sweep after that
// meets every member that has more than 2^-bits of the hashes.
static __always_inline __u64 working_way(__u32 nexthop, __u64 hash, __u32 view, __u32 linux_seed,
                                         __u32 bits) {
    __u64 way = try_way(nexthop, hash, view, linux_seed);
    if (way != FAILED_WAY || !bits)
        return way;
#pragma nounroll
    for (__u32 step = 0; step < RANDOM_TRIES + (1 << MAX_SWEEP_BITS); step++) {
        if (step < RANDOM_TRIES)
            hash = (hash ^ hash >> 29) * 0x9e3779b97f4a7c15 + 1;
        else if ((step - RANDOM_TRIES) >> bits)
            break;
        else
            hash = (__u64)(step - RANDOM_TRIES) << (64 - bits);
        if ((way = try_way(nexthop, hash, view, 0)) != FAILED_WAY)
            break;
    }
    return way;
}

// A group whose members have all failed costs a packet the whole sweep, so it is no longer than the
// group needs.
static __always_inline __u32 sweep_bits(__u32 backup) {
    return backup ? backup_sweep_bits(backup) : USUAL_SWEEP_BITS;
}

// For a flow whose own way may have failed: that one, another member, or else the backup's.
__noinline __u64 detour(__u32 nexthop, __u64 hash, __u32 view, __u32 linux_seed) {
    __u32 backup = lookup_scope(BACKUPS, nexthop);
    __u64 way = working_way(nexthop, hash, view, linux_seed, sweep_bits(backup));
    if (way == FAILED_WAY && (nexthop = backup_nexthop(backup)))
        way = working_way(nexthop, hash, view, linux_seed,
                          sweep_bits(lookup_scope(BACKUPS, nexthop)));
    return way == FAILED_WAY ? stop(REASON_LINK_DOWN) : way;
}

static __always_inline bool hop_works(const struct packet *packet, __u32 hop) {
    return surely_works(packet, lookup_scope(ADJACENCY_WATCHES, id_of(hop)));
}

// Gives a way, which is a policy's only after a detour, and only in a view.
static __always_inline __u64 select_hop(const struct packet *packet, __u32 nexthop,
                                        const struct flow *flow, __u32 skipped, bool ports,
                                        __u32 view, bool ipv6) {
    __u64 group = group_of(nexthop);
    __u32 hop = trie_payload(group);
    if (trie_kind(group) == TRIE_LEAF) {
        if (!unlikely(tag_of(hop) != TAG_VIA) || !is_watched(hop))
            return hop;
        if (hop_works(packet, hop))
            return as_via(hop);
    }
    __u64 hash = flow_hash(packet, flow, skipped, ports, ipv6);
    hop = unlikely(packet->in->linux_seed) ? member_as_linux(nexthop, group, hash >> 32)
                                           : member_of(group, hash);
    if (!is_watched(hop))
        return hop;
    return unlikely(!hop_works(packet, hop)) ? detour(nexthop, hash, view, packet->in->linux_seed)
                                             : as_via(hop);
}

// The adjacency's id under a tag, or a stop, or 0.
static __always_inline __u32 adjacency_of(__u32 hop, const __u64 *destination, bool ipv6) {
    if (tag_of(hop) != TAG_CONNECTED)
        return hop;
    __u32 root = (ipv6 ? IPV6_NEIGHBOURS : IPV4_NEIGHBOURS) + id_of(hop);
    return lookup_address(root, destination, ipv6) ?: stop(REASON_UNRESOLVED);
}

// The index of its record, or a stop.
static __always_inline __u32 use_adjacency(const struct packet *packet, __u64 adjacency) {
    struct control *use = packet->control;
    // Read before writing, so that cores do not fight over the cache line.
    if (unlikely(!use->used[adjacency]))
        use->used[adjacency] = 1;
    return lookup_scope(ADJACENCIES, adjacency);
}

// The same for a hop.
static __always_inline __u32 resolve(const struct packet *packet, __u32 hop,
                                     const __u64 *destination, bool ipv6) {
    hop = adjacency_of(hop, destination, ipv6);
    if (unlikely(!hop || tag_of(hop) == TAG_STOP))
        return hop;
    return use_adjacency(packet, packet->tallies->notes.adjacency = id_of(hop));
}

_Static_assert(via_mtu(~0U) == MAX_MTU && connected_mtu(0x12345678) == via_mtu(0x12345678),
               "both kinds of hop keep their MTU in the same bits");

// Whether Linux might send a redirect for a flow that leaves by the interface that it came in on.
// `gateway` is the adjacency if a route has it as its gateway, and else NULL.
__noinline int redirect_reason(const struct flow *flow, const struct adjacency *gateway,
                               __u32 interface, int ipv6) {
    if (!flow)
        return REASON_SAME_LINK;
    if (gateway && !ipv6 && (flow->source[0] >> 32 & gateway->netmask) != gateway->subnet)
        return REASON_FORWARDED;
    if (gateway && ipv6 && (gateway->gateway[0] | gateway->gateway[1]) &&
        (gateway->gateway[0] != flow->destination[0] ||
         gateway->gateway[1] != flow->destination[1]))
        return REASON_FORWARDED;
    __u32 found = lookup_by_call(ipv6 ? IPV6_ON_LINK : IPV4_ON_LINK + interface, flow->source);
    return found ? reason_in(found) : REASON_FORWARDED;
}

// Finds the adjacency for a packet that is to leave with this destination and length, which is
// `growth` more than it came with. `flow` is NULL if a tunnel gives it another source, and
// `by_route` is false if a SID has named the hop.
static __always_inline __u32 lookup_adjacency(const struct packet *packet, __u32 hop,
                                              const struct flow *flow, bool by_route,
                                              const __u64 *destination, __u32 length, int growth,
                                              bool ipv6, const struct adjacency **out) {
    __u32 found = resolve(packet, hop, destination, ipv6);
    const union record *record = record_at(found);
    if (unlikely(!record))
        return reason_in(found);
    *out = &record->adjacency;
    if (is_closed(packet->control, record->adjacency.interface))
        return REASON_STALE;
    if (unlikely(record->adjacency.interface == packet->interface)) {
        const struct adjacency *gateway = by_route && tag_of(hop) == TAG_VIA ? *out : NULL;
        __u32 reason =
            flow ? redirect_reason(flow, gateway, packet->interface, ipv6) : REASON_SAME_LINK;
        if (reason)
            return reason;
    }
    if (unlikely(length > via_mtu(hop)))
        return REASON_TOO_BIG;
    return check_port(packet, record->adjacency.port, length, growth);
}
