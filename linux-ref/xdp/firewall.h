// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Applies the firewall to a packet whose way out is known, and that is still as it arrived.
#pragma once

#include "classifier.h"
#include "conntrack.h"
#include "ports.h"
#include "routes.h"
#include "sets.h"

#define TCP_FLAGS_OFFSET 13
#define UDP_BYTES 8 // and as many of ICMP
#define IPV4_OFFSET_BITS 0x1fff
// A function takes five arguments, so `hints` has the packet's traits, and above them `unlisted`.
#define UNLISTED_SHIFT 8
#define NO_CONNTRACK 0x80 // beside the traits

static __always_inline void read_transport(struct firewall_key *key, const __u8 *header,
                                           const void *end, __u32 length, __u8 icmp) {
    const __be16 *words = (const void *)header;
    if (key->protocol == IPPROTO_TCP) {
        if (length < TCP_BYTES || (void *)header + TCP_BYTES > end)
            return;
        key->tcp_flags = header[TCP_FLAGS_OFFSET];
    } else if ((key->protocol != IPPROTO_UDP && key->protocol != icmp) || length < UDP_BYTES ||
               (void *)header + UDP_BYTES > end) {
        return;
    }
    key->source_ports = words[0];
    key->destination_ports = words[1];
    key->traits &= ~TRAIT_OPAQUE;
}

// Also gives the addresses as the tries take them. The header has been checked before.
static __always_inline bool read_key(struct firewall_key *key, __u64 *source, __u64 *destination,
                                     const void *header, const void *end, bool ipv6) {
    if (ipv6) {
        const struct ipv6hdr *ip = header;
        if (unlikely((void *)(ip + 1) > end))
            return false;
        const __be64 *addresses = (const void *)&ip->saddr;
        for (int half = 0; half < 2; half++) {
            source[half] = bpf_be64_to_cpu(key->source[half] = addresses[half]);
            destination[half] = bpf_be64_to_cpu(key->destination[half] = addresses[2 + half]);
        }
        key->protocol = ip->nexthdr;
        key->tos = bpf_ntohs(*(const __be16 *)ip) >> 4;
        key->ttl = ip->hop_limit;
        key->length = ip->payload_len;
        read_transport(key, (void *)(ip + 1), end, bpf_ntohs(ip->payload_len), IPPROTO_ICMPV6);
        return true;
    }
    const struct iphdr *ip = header;
    if (unlikely((void *)(ip + 1) > end))
        return false;
    key->source[0] = bpf_cpu_to_be64(source[0] = (__u64)bpf_ntohl(ip->saddr) << 32);
    key->destination[0] = bpf_cpu_to_be64(destination[0] = (__u64)bpf_ntohl(ip->daddr) << 32);
    key->protocol = ip->protocol;
    key->tos = ip->tos;
    key->ttl = ip->ttl;
    key->length = ip->tot_len;
    __u32 fragment = bpf_ntohs(ip->frag_off);
    key->fragment = fragment >> 13 << 1 | ((fragment & IPV4_OFFSET_BITS) + IPV4_OFFSET_BITS) >> 13;
    if (!(fragment & IPV4_FRAGMENT_BITS))
        read_transport(key, (void *)(ip + 1), end, bpf_ntohs(ip->tot_len) - sizeof(*ip),
                       IPPROTO_ICMP);
    return true;
}

// Where the main table's route to the source leads.
__noinline int look_source_up(const struct interface *in, __u64 high, __u64 low, int ipv6) {
    if (!in)
        return REVERSE_UNKNOWN;
    __u64 source[] = {high, low};
    __u32 table = in->search.main_table;
    __u32 found = ipv6 ? lookup_route(MAIN_IPV6_ROUTES + table, source, true)
                       : lookup_route(MAIN_IPV4_ROUTES + table, source, false);
    if (!found || found == stop(REASON_BLACKHOLE) || found == stop(REASON_UNREACHABLE) ||
        found == stop(REASON_PROHIBIT))
        return REVERSE_NOWHERE;
    if (tag_of(found) != TAG_USE_NEXTHOP)
        return REVERSE_UNKNOWN;
    found = lookup(SOURCE_HOPS + id_of(found), (__u64)in->interface << (64 - ID_BITS), ID_BITS);
    return tag_of(found) == TAG_LEADS ? leads_reverse(found) : REVERSE_UNKNOWN;
}

static __always_inline bool has_no_checksum(const struct xdp_md *context, __u32 transport) {
    const __be16 *udp = (void *)(long)context->data + bounded(transport);
    return (void *)(udp + 4) <= (void *)(long)context->data_end && !udp[3];
}

// Classifies the packet again with what conntrack says, which also keeps its flow alive. The stack
// has no room for a frame of its own: Linux 6.1 rounds each up to 32 bytes, of 512 in all.
static __always_inline __u32 classify_by_state(struct xdp_md *context, struct firewall_key *key,
                                               __u32 root, __u32 start, __u32 transport) {
    if (key->traits & TRAIT_OPAQUE)
        return stop(REASON_CONNTRACK);
    __u32 track = lookup(CONNTRACK, (__u64)key->protocol << (64 - ID_BITS), ID_BITS);
    if (tag_of(track) != TAG_TRACK)
        return stop(REASON_CONNTRACK);
    bool unchecked = key->protocol == IPPROTO_UDP && has_no_checksum(context, transport);
    if (track_checksum(track) && !unchecked && !is_finished(context, start))
        return stop(REASON_CONNTRACK);
    __u32 state = ask_conntrack(context, start, track_seconds(track)) & STATE_REPLY;
    if (state == STATE_UNASKED)
        return stop(REASON_CONNTRACK);
    key->traits |= state << TRAIT_STATE_SHIFT;
    __u32 found = classify_from(key, root, 0, NOT_IN_BLOCK);
    bool dropped = tag_of(found) == TAG_INTERCEPT && intercept_reason(found) & REASON_DROP_BIT;
    return state == STATE_ABSENT && !dropped ? stop(REASON_CONNTRACK) : found;
}

static __always_inline __u32 zone_of(const struct interface *in, __u32 out) {
    return follow(scope_word(FIREWALL_ZONES, in->firewall), (__u64)out << (64 - ID_BITS), ID_BITS);
}

// Counts the hit of the action that a packet has found, and gives its reason.
static __always_inline __u32 carry_out(__u32 found) {
    bool permits = tag_of(found) == TAG_PERMIT;
    if (unlikely(!permits && tag_of(found) != TAG_INTERCEPT))
        return reason_in(found);
    __u32 hits = permits ? permit_hits(found) : intercept_hits(found);
    if (hits)
        count(HITS_COUNTS + hits % HITS_IDS);
    return permits ? REASON_FORWARDED : intercept_reason(found);
}

static __always_inline bool asks_conntrack(__u32 found) {
    return tag_of(found) == TAG_INTERCEPT && intercept_reason(found) == REASON_CONNTRACK;
}

// The action or a stop, below the zone that it is for.
static __always_inline __u64 judge_family(struct xdp_md *context, const struct interface *in,
                                          __u32 out, __u32 start, __u32 hints, bool ipv6) {
    __u32 zone = zone_of(in, out);
    if (unlikely(tag_of(zone) != TAG_IN_ZONE))
        return stop(REASON_SYNCING);
    struct firewall_key key = {
        .in_zone = bpf_htons(in->zone),
        .out_zone = bpf_htons(in_zone_zone(zone)),
        .traits = (hints & TRAIT_TUNNEL) | TRAIT_OPAQUE,
    };
    __u64 source[2] = {}, destination[2] = {};
    const void *header = (void *)(long)context->data + bounded(start);
    if (unlikely(
            !read_key(&key, source, destination, header, (void *)(long)context->data_end, ipv6)))
        return stop(REASON_MALFORMED);
    __u32 sets = 0, unlisted = hints >> UNLISTED_SHIFT;
    if (unlikely(!(unlisted & UNLISTED_SOURCE)))
        sets = lookup_sets(ipv6 ? IPV6_SOURCE_SETS : IPV4_SOURCE_SETS, source, ipv6);
    if (unlikely(tag_of(sets) == TAG_STOP))
        return sets;
    key.source_sets = bpf_htonl(in_sets_sets(sets));
    sets = 0;
    if (unlikely(!(unlisted & UNLISTED_DESTINATION)))
        sets = lookup_sets(ipv6 ? IPV6_DESTINATION_SETS : IPV4_DESTINATION_SETS, destination, ipv6);
    if (unlikely(tag_of(sets) == TAG_STOP))
        return sets;
    key.destination_sets = bpf_htonl(in_sets_sets(sets));
    if (unlikely(in->checks_source))
        key.traits |= look_source_up(in, source[0], source[1], ipv6) << TRAIT_REVERSE_SHIFT;

    __u32 root = (ipv6 ? IPV6_FIREWALL : IPV4_FIREWALL) + in->firewall;
    __u32 found = classify(&key, root);
    if (asks_conntrack(found) && !(hints & NO_CONNTRACK)) {
        __u32 transport = start + (ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr));
        found = classify_by_state(context, &key, root, start, transport);
    }
    zone = TAG_IN_ZONE << TAG_SHIFT | bpf_ntohs(key.out_zone);
    return (__u64)zone << 32 | found;
}

__noinline __u64 judge_ipv4(struct xdp_md *context, const struct interface *in, __u32 out,
                            __u32 start, __u32 hints) {
    return in ? judge_family(context, in, out, start, hints, false) : stop(REASON_SYNCING);
}

__noinline __u64 judge_ipv6(struct xdp_md *context, const struct interface *in, __u32 out,
                            __u32 start, __u32 hints) {
    return in ? judge_family(context, in, out, start, hints, true) : stop(REASON_SYNCING);
}

// `out` is an interface, or 0. `ipv6` is the family that the packet arrived in.
static __always_inline __u64 judge(const struct packet *packet, __u32 out, __u32 hints, bool ipv6) {
    __u32 start = sizeof(struct ethhdr) + packet->tag_bytes;
    hints |= packet->unlisted << UNLISTED_SHIFT;
    return (ipv6 ? judge_ipv6 : judge_ipv4)(packet->context, packet->in, out, start, hints);
}

// `tunnel` says that SRv6 handles the packet.
static __always_inline __u32 filter(const struct packet *packet, __u32 out, bool tunnel,
                                    bool ipv6) {
    if (!unlikely(packet->in->firewall))
        return REASON_FORWARDED;
    return carry_out(judge(packet, out, tunnel ? TRAIT_TUNNEL : 0, ipv6));
}

// Prerouting also sees a packet that has no way out, and may translate it or drop it.
static __always_inline __u32 filter_unrouted(const struct packet *packet, __u32 reason, bool tunnel,
                                             bool ipv6) {
    bool unrouted = reason == REASON_NO_ROUTE || reason == REASON_UNREACHABLE ||
                    reason == REASON_PROHIBIT || reason == REASON_UNRESOLVED ||
                    reason == REASON_BLACKHOLE;
    return (unrouted ? filter(packet, 0, tunnel, ipv6) : 0) ?: reason;
}
