// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The XDP data plane: the stages of the P4 pipeline, in its order and with its reasons.

#include "nexthops.h"
#include "reverse.h"
#include "rewrite.h"
#include "screen.h"

// bpf_xdp_get_buff_len, which the headers of libbpf before 0.7 do not declare.
static __u64 (*const whole_length)(struct xdp_md *context) = (void *)188;

// Readies the packet for `*port` and returns REASON_FORWARDED, or leaves it alone and says why.
static __always_inline __u32 route(struct xdp_md *context, const struct ethhdr *ethernet,
                                   const void *ip, __u32 vlan, bool ipv6, bool multi_buffer,
                                   __u32 *port) {
    const void *end = (void *)(long)context->data_end;
    const struct interface *in = find_interface(ethernet, context->ingress_ifindex, vlan, ipv6);
    if (!in)
        return REASON_NOT_ROUTED;
    if (in->stop)
        return in->stop;

    struct flow flow = {};
    __u32 reason = ipv6 ? parse_ipv6(&flow, ip, end) : parse_ipv4(&flow, ip, end);
    if (reason == REASON_MALFORMED)
        return reason;
    __u32 expected = sizeof(*ethernet) + (vlan ? sizeof(struct vlan_tag) : 0) + flow.length;
    __u32 length = end - (const void *)ethernet;
    if (multi_buffer && length != expected)
        length = whole_length(context);
    if (length < expected)
        return REASON_MALFORMED;
    if (reason || (reason = screen(&flow, in, ipv6)))
        return reason;

    __u32 found = find_route(&flow, in->search, in->rule_set, ipv6);
    if (tag_of(found) == TAG_STOP)
        return id_of(found);
    __u32 hop = select_hop(id_of(found), &flow, in, ipv6);
    found = resolve(hop, &flow, ipv6);
    const union record *record = record_at(found);
    if (!record)
        return tag_of(found) == TAG_STOP ? id_of(found) : REASON_SYNCING;

    const struct adjacency *out = &record->adjacency;
    if (out->interface == in->interface)
        return REASON_SAME_LINK;
    if (flow.length > extra_of(hop))
        return REASON_TOO_BIG;
    if (!ipv6) {
        __u32 mode = lookup_scope(RP_FILTERS + in->interface);
        if (mode != RP_OFF && !source_is_routed(&flow, mode, in->interface, out->interface))
            return REASON_RP_FILTER;
    }
    *port = out->port;
    return rewrite(context, out, vlan, length - expected, ipv6) ? REASON_FORWARDED : REASON_TOO_BIG;
}

static __always_inline __u32 receive(struct xdp_md *context, bool multi_buffer, __u32 *port) {
    const struct ethhdr *ethernet = (void *)(long)context->data;
    const struct vlan_tag *tag = (const void *)(ethernet + 1);
    const void *end = (void *)(long)context->data_end;
    if ((void *)(ethernet + 1) > end)
        return REASON_NOT_IP;
    const void *ip = tag;
    __be16 ether_type = ethernet->h_proto;
    __u32 vlan = 0;
    if (ether_type == bpf_htons(ETH_P_8021Q)) {
        // A priority tag would pass for no tag.
        if ((void *)(tag + 1) > end || !(vlan = bpf_ntohs(tag->control) & 0xfff))
            return REASON_NOT_IP;
        ether_type = tag->ether_type;
        ip = tag + 1;
    }
    if (ether_type == bpf_htons(ETH_P_IP))
        return route(context, ethernet, ip, vlan, false, multi_buffer, port);
    if (ether_type == bpf_htons(ETH_P_IPV6))
        return route(context, ethernet, ip, vlan, true, multi_buffer, port);
    return REASON_NOT_IP;
}

static __always_inline int run(struct xdp_md *context, bool multi_buffer) {
    __u32 zero = 0, port = 0;
    __u32 reason = receive(context, multi_buffer, &port) % REASON_COUNT;
    struct verdicts *counts = bpf_map_lookup_elem(&verdicts, &zero);
    if (counts)
        counts->packets[reason]++;
    if (reason == REASON_FORWARDED)
        return bpf_redirect(port, 0);
    return reason & REASON_DROP_BIT ? XDP_DROP : XDP_PASS;
}

SEC("xdp.frags")
int fibmirror(struct xdp_md *context) {
    return run(context, true);
}

// For kernels before 5.18, which have no multi-buffer XDP.
SEC("xdp")
int fibmirror_flat(struct xdp_md *context) {
    return run(context, false);
}

char licence[] SEC("license") = "Dual BSD/GPL";
