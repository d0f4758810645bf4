// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Applies local SIDs. The flow is changed and looked up first, and the packet is changed last.
#pragma once

#include "policies.h"
#include "routes.h"
#include "traffic.h"

// An endpoint's record, a stop, or 0 for a packet that is routed as any other.
static __always_inline __u32 find_sid(const struct flow *flow, __u32 view) {
    if (!view)
        return 0;
    __u32 found =
        lookup_address(LOCAL_SIDS + flow->shape * VIEW_IDS + view, flow->destination, true);
    return tag_of(found) == TAG_SHADOW ? 0 : found;
}

// The nexthop of a flow that a SID has changed, or a stop.
static __always_inline __u32 route_after(const struct endpoint *sid, const struct flow *flow,
                                         bool ipv6) {
    __u32 found = fib_lookup(flow, sid->search, sid->rule_set, sid->vrf, ipv6);
    return found == stop(REASON_FORWARDED) ? sid->nexthop : found;
}

// RFC 9800 §4.1.1.
static __always_inline void shift_sid(__u64 *address, const struct endpoint *sid) {
    __u32 bits = sid->function_bits & 63;
    __u64 after_block = ~0ULL >> (sid->block_bits & 63);
    __u64 moved = address[0] << bits | address[1] >> ((64 - bits) & 63);
    address[0] = (address[0] & ~after_block) | (moved & after_block);
    address[1] <<= bits;
}

// RFC 8986 §4.1, and with POP_SEGMENT §4.16.1.
static __always_inline __u32 next_segment(struct flow *flow, const struct ipv6_sr_hdr *srh,
                                          const void *end, bool pop) {
    if (unlikely(flow->shape != SHAPE_LAST_SEGMENT && (pop || flow->shape != SHAPE_MORE_SEGMENTS)))
        return REASON_ENCAPSULATION;
    if (unlikely((void *)(srh + 1) > end))
        return REASON_MALFORMED;
    const __be64 *next = (void *)(srh + 1) + bounded(SEGMENT_BYTES * (srh->segments_left - 1));
    if (unlikely((void *)(next + 2) > end || (void *)srh + bounded(flow->srh_bytes) > end))
        return REASON_MALFORMED;
    flow->destination[0] = bpf_be64_to_cpu(next[0]);
    flow->destination[1] = bpf_be64_to_cpu(next[1]);
    if (pop) {
        flow->length -= flow->srh_bytes;
        flow->protocol = srh->nexthdr;
        flow->options = srh->nexthdr == IPPROTO_HOPOPTS;
    }
    return REASON_FORWARDED;
}

// Gives the packet at `ip` the flow's header, and moves its SRH on if it still has to.
static __always_inline __u32 advance(const struct packet *packet, struct ipv6hdr *ip,
                                     const struct flow *flow, bool keeps_srh) {
    if (unlikely(!ip || !in_bounds(packet, ip, sizeof(*ip))))
        return REASON_TOO_BIG;
    write_ipv6(ip, flow);
    struct ipv6_sr_hdr *srh = (void *)(ip + 1);
    if (keeps_srh && in_bounds(packet, srh, sizeof(*srh)))
        srh->segments_left--;
    return REASON_FORWARDED;
}

// The behaviours that keep the packet's IPv6 header.
static __always_inline __u32 update_destination(struct packet *packet, struct flow *flow,
                                                const struct endpoint *sid,
                                                const struct ipv6hdr *ip, const void *end) {
    __u32 behaviour = sid->behaviour, reason, length = flow->length;
    if (behaviour == SHIFT_SID)
        shift_sid(flow->destination, sid);
    else if (unlikely(
                 (reason = next_segment(flow, (void *)(ip + 1), end, behaviour == POP_SEGMENT))))
        return reason;
    __u32 found = route_after(sid, flow, true);
    if (unlikely(tag_of(found) == TAG_STOP))
        return reason_in(found);

    if (behaviour == BIND) {
        void *inner = NULL;
        reason = push(packet, flow, sid->tunnel, id_of(found), true, &inner);
        return reason ? reason : advance(packet, inner, flow, true);
    }
    const struct adjacency *out;
    int growth = flow->length - length;
    __u32 hop = select_hop(packet, id_of(found), flow, -growth, packet->in->hash_ports, 0, true);
    reason = lookup_adjacency(packet, hop, flow, !sid->nexthop, flow->destination, flow->length,
                              growth, true, &out);
    if (unlikely(reason || (reason = filter(packet, out->interface, true, true))))
        return reason;
    flow->ttl--;
    return advance(packet, rewrite_ethernet(packet, out, growth, true), flow,
                   behaviour == NEXT_SEGMENT);
}

// RFC 8986 §4.4 to §4.8. The flow becomes that of the inner packet.
static __always_inline __u32 decapsulate(struct packet *packet, struct flow *flow,
                                         const struct endpoint *sid, const void *ip,
                                         const void *end, bool ipv6) {
    __u32 outer = sizeof(struct ipv6hdr) + flow->srh_bytes, length = flow->length - outer;
    __u32 reason = parse(packet, flow, ip + bounded(outer), end, ipv6);
    if (unlikely(flow->length != length))
        return REASON_MALFORMED;
    if (unlikely(reason))
        return reason;
    __u32 found = route_after(sid, flow, ipv6);
    if (unlikely(tag_of(found) == TAG_STOP))
        return reason_in(found);
    const struct adjacency *out;
    __u32 hop = select_hop(packet, id_of(found), flow, outer, sid->hash_ports, 0, ipv6);
    reason = lookup_adjacency(packet, hop, flow, !sid->nexthop, flow->destination, length,
                              -(int)outer, ipv6, &out);
    reason = reason ?: filter(packet, out->interface, true, true);
    return reason ?: rewrite(packet, out, outer, ipv6);
}

static __always_inline __u32 apply_sid(struct packet *packet, struct flow *flow, __u32 found,
                                       const struct ipv6hdr *ip, const void *end) {
    const union record *record = record_at(found);
    if (unlikely(!record))
        return reason_in(found);
    const struct endpoint *sid = &record->endpoint;
    __u32 reason = REASON_ENCAPSULATION;
    if (sid->behaviour != DECAPSULATE)
        reason = update_destination(packet, flow, sid, ip, end);
    else if ((found = screen_source(flow, true)))
        reason = reason_in(found);
    else if (flow->shape == SHAPE_IPV4)
        reason = decapsulate(packet, flow, sid, ip, end, false);
    else if (flow->shape == SHAPE_IPV6)
        reason = decapsulate(packet, flow, sid, ip, end, true);
    if (reason == REASON_FORWARDED)
        tally(packet, SIDS, sid->sid, packet->tallies->notes.length);
    return reason;
}
