// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Runs the stages of the P4 pipeline in XDP, in the same order and with the same reasons.

#include "copies.h"
#include "endpoints.h"
#include "express.h"
#include "ingress.h"
#include "losses.h"
#include "punts.h"
#include "reverse.h"

// What a build of the program has. Copies need the helpers that came with multi-buffer XDP.
enum part {
    MULTI_BUFFER = 1,
    ALL_TALLIES = 2, // the benchmark's baseline counts only packets, by the way in
    COPIES = 4,
#ifdef PORTABLE
    EXPRESS = 0, // older verifiers have no steps to spare for it
#else
    EXPRESS = 8,
#endif
};

static __always_inline __u32 route(struct packet *packet, const struct flow *flow, bool ipv6) {
    const struct interface *in = packet->in;
    __u32 found = fib_lookup(flow, in->search, in->rule_set, in->vrf, ipv6);
    if (unlikely(in->firewall))
        packet->unlisted = sift(flow, ipv6);
    if (unlikely(tag_of(found) == TAG_STOP))
        return reason_in(found);
    __u64 way = select_hop(packet, id_of(found), flow, 0, in->hash_ports, in->view, ipv6);
    if (way == stop(REASON_ENCAPSULATION))
        way = select_policy(packet, flow, id_of(found), ipv6);
    if (way >> 32)
        return apply_policy(packet, flow, way >> 32, ipv6);
    __u32 hop = way;

    const struct adjacency *out;
    __u32 reason =
        lookup_adjacency(packet, hop, flow, true, flow->destination, flow->length, 0, ipv6, &out);
    if (unlikely(reason))
        return reason;
    if (!ipv6) {
        __u32 mode = lookup_scope(RP_FILTERS, in->interface);
        if (unlikely(mode && !source_is_routed(flow, mode, in->interface, out->interface)))
            return REASON_RP_FILTER;
    }
    reason = filter(packet, out->interface, false, ipv6);
    return unlikely(reason) ? reason : rewrite(packet, out, 0, ipv6);
}

// Readies the packet for its port and returns REASON_FORWARDED, or leaves it alone and says why.
static __always_inline __u32 receive_ip(struct packet *packet, const struct ethhdr *ethernet,
                                        __u32 vlan, bool ipv6, bool multi_buffer) {
    const void *end = (void *)(long)packet->context->data_end;
    __u32 reason = lookup_interface(packet, ethernet, vlan, ipv6);
    if (unlikely(reason))
        return reason;

    struct flow flow;
    const void *ip = (void *)(ethernet + 1) + bounded(packet->tag_bytes);
    reason = parse(packet, &flow, ip, end, ipv6);
    if (unlikely(reason == REASON_MALFORMED))
        return reason;
    __u32 expected = sizeof(*ethernet) + packet->tag_bytes + flow.length;
    __u32 length = end - (const void *)ethernet;
    if (multi_buffer && unlikely(length != expected))
        length = whole_length(packet->context);
    if (unlikely(length < expected))
        return REASON_MALFORMED;
    if (unlikely(reason))
        return reason;
    packet->tallies->notes.length = length;
    packet->padding = length - expected;

    __u32 sid = ipv6 ? find_sid(&flow, packet->in->view) : 0;
    reason = sid ? apply_sid(packet, &flow, sid, ip, end) : route(packet, &flow, ipv6);
    return unlikely(reason) ? filter_unrouted(packet, reason, sid, ipv6) : reason;
}

static __always_inline __u32 receive(struct packet *packet, bool multi_buffer) {
    const struct xdp_md *context = packet->context;
    const struct ethhdr *ethernet = (void *)(long)context->data;
    const struct vlan_tag *tag = (const void *)(ethernet + 1);
    const void *end = (void *)(long)context->data_end;
    if (unlikely((void *)(ethernet + 1) > end))
        return REASON_NOT_IP;
    __u32 vlan = 0, tag_bytes = 0;
    __be16 ether_type = ethernet->h_proto;
    if (ether_type == bpf_htons(ETH_P_8021Q)) {
        // A priority tag would pass for no tag.
        if (unlikely((void *)(tag + 1) > end || !(vlan = bpf_ntohs(tag->control) & 0xfff)))
            return REASON_NOT_IP;
        ether_type = tag->ether_type;
        tag_bytes = sizeof(*tag);
    }
    __u32 zero = hidden_zero(context->ingress_ifindex);
    packet->tag_bytes = tag_bytes + zero;
    vlan += zero;
    if (ether_type == bpf_htons(ETH_P_IP))
        return receive_ip(packet, ethernet, vlan, false, multi_buffer);
    if (ether_type == bpf_htons(ETH_P_IPV6))
        return receive_ip(packet, ethernet, vlan, true, multi_buffer);
    return REASON_NOT_IP;
}

// A DEVMAP spares the kernel a search for the link. But a link may have left it.
static __always_inline int redirect(__u32 port) {
    int verdict = bpf_redirect_map(&present, port, XDP_ABORTED);
    return unlikely(verdict != XDP_REDIRECT) ? bpf_redirect(port, 0) : verdict;
}

static __always_inline int forward(const struct packet *packet, enum part parts) {
    const volatile struct notes *notes = &packet->tallies->notes;
    tally_forwarded(packet, notes->length, notes->out_interface, notes->adjacency,
                    notes->out_length);
    pad(packet);
    if (parts & COPIES)
        watch_verdict(packet, REASON_FORWARDED);
    return redirect(packet->port);
}

static __always_inline int punt_or_drop(const struct packet *packet, __u32 reason,
                                        enum part parts) {
    if (reason < REASON_DROP_BIT)
        reason = police_and_count(packet->context, reason);
    reason = bounded(reason) % REASON_COUNT;
    count(REASON_COUNTS + reason);
    if (parts & COPIES)
        watch_verdict(packet, reason);
    return reason & REASON_DROP_BIT ? XDP_DROP : XDP_PASS;
}

static __always_inline int run(struct xdp_md *context, enum part parts) {
    __u32 zero = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &zero);
    if (unlikely(!settings))
        return XDP_PASS;
    union tallies *first = block_of_tallies(0);
    if (unlikely(!first))
        return XDP_PASS;
    asm volatile("" : "+r"(first)); // or the compiler adds to it before it tests it
    struct packet packet = {.context = context,
                            .control = settings,
                            .tallies = first,
                            .counts_packets_only = !(parts & ALL_TALLIES)};
    bool copied = parts & COPIES && watch_arrival(&packet);
    __u32 reason = REASON_FORWARDED;
    if (unlikely(!was_checked(context, settings)))
        reason = is_stale(settings) ? REASON_STALE : check_link(context, settings);
    if (parts & EXPRESS && !unlikely(copied || reason)) {
        struct packet usual = packet;
        __u32 result = express(&usual);
        if (!unlikely(result != READY))
            return redirect(usual.port);
        if (!unlikely(result))
            return forward(&usual, parts & ~COPIES);
        if (result != DECLINED)
            return punt_or_drop(&usual, result, parts & ~COPIES);
    }
    // Or the compiler keeps what both ways read, at the cost of the first one's registers.
    asm volatile("" : "+r"(packet.context), "+r"(packet.control), "+r"(packet.tallies)::"memory");
    if (!unlikely(reason))
        reason = receive(&packet, parts & MULTI_BUFFER);
    return unlikely(reason) ? punt_or_drop(&packet, reason, parts) : forward(&packet, parts);
}

#ifdef WITH_CONNTRACK
SEC("xdp.frags")
int fibmirror_ct(struct xdp_md *context) {
    return run(context, MULTI_BUFFER | ALL_TALLIES | COPIES | EXPRESS);
}
#elif !defined(WITH_OTHER_PROGRAMS)
SEC("xdp.frags")
int fibmirror(struct xdp_md *context) {
    return run(context, MULTI_BUFFER | ALL_TALLIES | COPIES | EXPRESS);
}

#ifdef PORTABLE
// For kernels before 5.18, which have no multi-buffer XDP.
SEC("xdp")
int fibmirror_flat(struct xdp_md *context) {
    return run(context, ALL_TALLIES);
}
#endif
#endif

char licence[] SEC("license") = "Dual BSD/GPL";
