// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Chooses an SRv6 policy's tunnel, and puts its headers on a packet.
#pragma once

#include "firewall.h"
#include "nexthops.h"
#include "rewrite.h"

// Sets the hash that a tunnel's hop is chosen by apart from the one that chose the tunnel.
#define SECOND_SEED (1ULL << 32)

static __always_inline __u32 srh_bytes(__u32 segments) {
    return segments ? sizeof(struct ipv6_sr_hdr) + SEGMENT_BYTES * segments : 0;
}

static __always_inline void write_srh(struct ipv6_sr_hdr *srh, __u8 next_header, __u8 segments,
                                      __u8 left) {
    *srh = (struct ipv6_sr_hdr){.nexthdr = next_header,
                                .hdrlen = 2 * segments,
                                .type = IPV6_SRCRT_TYPE_4,
                                .segments_left = left,
                                .first_segment = segments - 1};
}

static __always_inline void write_segments(const struct packet *packet, __u64 *to,
                                           const union record *near, const union record *far,
                                           __u32 count) {
    const void *end = (void *)(long)packet->context->data_end;
#pragma unroll
    for (__u32 i = 0; i < MAX_SEGMENTS; i++) {
        const union record *from = i < SEGMENTS_IN_RECORD ? near : far;
        if (i == count || !from || (void *)(to + 2 * i + 2) > end)
            return;
        to[2 * i] = from->segments.list[i % SEGMENTS_IN_RECORD][0];
        to[2 * i + 1] = from->segments.list[i % SEGMENTS_IN_RECORD][1];
    }
}

// `ip` has room for an SRH of one segment after it.
static __always_inline void insert(struct ipv6hdr *ip, const struct flow *flow,
                                   const struct tunnel *tunnel, __u32 overhead) {
    struct ipv6_sr_hdr *srh = (void *)(ip + 1);
    __u64 *destination = (void *)&ip->daddr, *last = (void *)(srh + 1);
    write_ipv6(ip, flow);
    write_srh(srh, flow->protocol, tunnel->count + 1, tunnel->count);
    last[0] = destination[0];
    last[1] = destination[1];
    destination[0] = tunnel->destination[0];
    destination[1] = tunnel->destination[1];
    ip->payload_len = bpf_htons(flow->length + overhead - sizeof(*ip));
    ip->nexthdr = IPPROTO_ROUTING;
    ip->hop_limit = flow->ttl - 1;
}

// `ip` has room for the fixed part of an SRH after it.
static __always_inline void encapsulate(struct ipv6hdr *ip, const struct flow *flow,
                                        const struct tunnel *tunnel, __u32 overhead, __u64 hash,
                                        bool ipv6) {
    __u32 label = tunnel->label == LABEL_COPY ? flow->label : 0;
    // RFC 6437 §2: 0 would say that the packet has no label.
    if (tunnel->label == LABEL_HASH)
        label = hash & LABEL_MASK ?: 1;
    __u8 inner = ipv6 ? IPPROTO_IPV6 : IPPROTO_IPIP;
    *(__be32 *)ip = first_word(ipv6 ? flow->tos : 0, label);
    ip->payload_len = bpf_htons(flow->length + overhead - sizeof(*ip));
    ip->nexthdr = tunnel->count ? IPPROTO_ROUTING : inner;
    ip->hop_limit = ipv6 ? flow->ttl - 1 : tunnel->hop_limit;
    __u64 *addresses = (void *)&ip->saddr;
    addresses[0] = tunnel->source[0];
    addresses[1] = tunnel->source[1];
    addresses[2] = tunnel->destination[0];
    addresses[3] = tunnel->destination[1];
    if (tunnel->count)
        write_srh((void *)(ip + 1), inner, tunnel->count, tunnel->segments_left);
}

// A packet with no ports, such as one that is in a tunnel already, has only its label to go by.
static __always_inline __u64 second_hash(const struct flow *flow, __u32 seed, bool ipv6) {
    struct hash_keys keys = keys_of(flow, true, ipv6);
    keys.label = keys.source_port | keys.destination_port ? 0 : flow->label;
    return own_hash(&keys, seed | SECOND_SEED, ipv6);
}

static __always_inline __u32 tunnel_hop(const struct packet *packet, __u32 nexthop, __u64 hash) {
    __u64 group = group_of(nexthop);
    __u32 hop = trie_kind(group) == TRIE_LEAF ? trie_payload(group) : member_of(group, hash);
    if (!unlikely(is_watched(hop)))
        return hop;
    return hop_works(packet, hop) ? as_via(hop) : detour(nexthop, hash, 0, 0);
}

// Sends the flow through a tunnel. `*inner` is then where its own header lies, if it was kept.
static __always_inline __u32 push(struct packet *packet, const struct flow *flow, __u32 id,
                                  __u32 nexthop, bool ipv6, void **inner) {
    __u32 found = lookup_scope(TUNNELS, id);
    const union record *record = record_at(found), *near = NULL, *far = NULL;
    if (unlikely(!record))
        return reason_in(found);
    const struct tunnel *tunnel = &record->tunnel;
    __u32 count = tunnel->count;
    bool inserts = tunnel->inserts;
    if (unlikely(count > MAX_SEGMENTS || (inserts && (!ipv6 || inner))))
        return REASON_ENCAPSULATION;
    if (count) {
        if (unlikely(!(near = record_at(found = lookup_scope(SEGMENT_LISTS, id)))))
            return reason_in(found);
        // A list that ends in zeros is stored without them, and record 0 is always empty.
        __u32 next = near->chain.next;
        if (unlikely(count > SEGMENTS_IN_RECORD && !(far = element_of(records, next))))
            return REASON_SYNCING;
    }
    __u32 overhead = inserts ? srh_bytes(count + 1) : sizeof(struct ipv6hdr) + srh_bytes(count);

    __u64 hash = second_hash(flow, packet->in->hash_seed, ipv6);
    __u32 hop = tunnel_hop(packet, nexthop, hash);
    __u64 first[] = {bpf_be64_to_cpu(tunnel->destination[0]),
                     bpf_be64_to_cpu(tunnel->destination[1])};
    const struct adjacency *out;
    __u32 reason = lookup_adjacency(packet, hop, NULL, false, first, flow->length + overhead,
                                    overhead, true, &out);
    if (unlikely(reason || (reason = filter(packet, out->interface, true, ipv6))))
        return reason;

    struct ipv6hdr *ip = rewrite_ethernet(packet, out, overhead, true);
    if (unlikely(!ip || !in_bounds(packet, ip, sizeof(*ip) + sizeof(struct ipv6_sr_hdr))))
        return REASON_TOO_BIG;
    void *segments = (void *)(ip + 1) + sizeof(struct ipv6_sr_hdr);
    if (ipv6 && inserts) {
        if (unlikely(!in_bounds(packet, segments, SEGMENT_BYTES)))
            return REASON_TOO_BIG;
        insert(ip, flow, tunnel, overhead);
        segments += SEGMENT_BYTES;
    } else {
        encapsulate(ip, flow, tunnel, overhead, hash, ipv6);
    }
    write_segments(packet, segments, near, far, count);
    if (inner)
        *inner = (void *)ip + bounded(overhead);
    return REASON_FORWARDED;
}

// As `push`, for a packet that meets no firewall. It takes only a tunnel that has a gateway.
static __always_inline __u32 take_shortcut(struct packet *packet, const struct flow *flow,
                                           __u64 shortcut, bool ipv6) {
    const union record *record = record_at(shortcut % (1 << SHORTCUT_VIEW_SHIFT));
    if (unlikely(!record))
        return REASON_SYNCING;
    const struct tunnel *model = &record->tunnel;
    __u32 overhead = sizeof(struct ipv6hdr) + srh_bytes(model->count & 1);
    __u64 hash = second_hash(flow, packet->in->hash_seed, ipv6);
    __u32 hop = tunnel_hop(packet, model->nexthop, hash);
    if (unlikely(tag_of(hop) != TAG_VIA))
        return REASON_ENCAPSULATION;
    const struct adjacency *out;
    __u32 reason = lookup_adjacency(packet, hop, NULL, false, flow->destination,
                                    flow->length + overhead, overhead, true, &out);
    if (unlikely(reason))
        return reason;

    struct ipv6hdr *ip = rewrite_ethernet(packet, out, overhead, true);
    __u64 *segment = (void *)(ip + 1) + sizeof(struct ipv6_sr_hdr);
    if (unlikely(!ip || !in_bounds(packet, segment, SEGMENT_BYTES)))
        return REASON_TOO_BIG;
    encapsulate(ip, flow, model, overhead, hash, ipv6);
    __u64 *destination = (void *)&ip->daddr;
    for (int half = 0; half < 2; half++) {
        destination[half] |= (shortcut >> SHORTCUT_WORD_SHIFT) * model->places[half];
        if (model->count)
            segment[half] = destination[half];
    }
    return REASON_FORWARDED;
}

// The way of a flow whose nexthop stops it as an encapsulation, which is also what a miss here
// does.
static __always_inline __u64 select_policy(const struct packet *packet, const struct flow *flow,
                                           __u32 nexthop, bool ipv6) {
    const struct interface *in = packet->in;
    __u64 hash = flow_hash(packet, flow, 0, in->hash_ports, ipv6);
    __u32 member =
        in->view ? lookup(POLICIES + nexthop, policy_key(in->view, hash), VIEW_BITS + HASH_BITS)
                 : 0;
    __u32 watch = lookup_scope(TUNNEL_WATCHES, id_of(member));
    if (unlikely(watch && !surely_works(packet, watch)))
        return detour(nexthop, hash, in->view, in->linux_seed);
    return policy_way(member);
}

static __always_inline __u32 apply_policy(struct packet *packet, const struct flow *flow,
                                          __u32 member, bool ipv6) {
    return push(packet, flow, id_of(member), (member ^ stop(0)) >> ID_BITS, ipv6, NULL);
}
