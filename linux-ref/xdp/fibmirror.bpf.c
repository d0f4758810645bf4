// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The XDP data plane: the stages of the P4 pipeline, in its order and with its reasons.

#include "endpoints.h"
#include "ingress.h"
#include "losses.h"
#include "punts.h"
#include "reverse.h"

// bpf_xdp_get_buff_len, which the headers of libbpf before 0.7 do not declare.
static __u64 (*const whole_length)(struct xdp_md *context) = (void *)188;

static __always_inline __u32 route(struct arrival *arrival, const struct flow *flow, bool ipv6) {
    const struct interface *in = arrival->in;
    __u32 found = judge(flow, in->search, in->rule_set, in->vrf, ipv6);
    if (rarely(tag_of(found) == TAG_STOP))
        return reason_in(found);
    __u32 hop = select_hop(id_of(found), flow, in->hash_seed, in->hash_ports, ipv6);
    if (hop == stop(REASON_ENCAPSULATION))
        return apply_policy(arrival, flow, id_of(found), ipv6);

    const struct adjacency *out;
    __u32 reason = find_exit(arrival, hop, flow->destination, flow->length, 0, ipv6, &out);
    if (rarely(reason))
        return reason;
    if (!ipv6) {
        __u32 mode = lookup_scope(RP_FILTERS + in->interface);
        if (rarely(mode && !source_is_routed(flow, mode, in->interface, out->interface)))
            return REASON_RP_FILTER;
    }
    return rewrite(arrival, out, 0, ipv6);
}

// Readies the packet for its port and returns REASON_FORWARDED, or leaves it alone and says why.
static __always_inline __u32 receive_ip(struct arrival *arrival, const struct ethhdr *ethernet,
                                        __u32 vlan, bool ipv6, bool multi_buffer) {
    const void *end = (void *)(long)arrival->context->data_end;
    __u32 reason = admit(arrival, ethernet, vlan, ipv6);
    if (rarely(reason))
        return reason;

    struct flow flow;
    const void *ip = (void *)(ethernet + 1) + bounded(arrival->tag_bytes);
    reason = parse(arrival, &flow, ip, end, ipv6);
    if (rarely(reason == REASON_MALFORMED))
        return reason;
    __u32 expected = sizeof(*ethernet) + arrival->tag_bytes + flow.length;
    __u32 length = end - (const void *)ethernet;
    if (multi_buffer && rarely(length != expected))
        length = whole_length(arrival->context);
    if (rarely(length < expected))
        return REASON_MALFORMED;
    if (rarely(reason))
        return reason;
    arrival->padding = length - expected;

    __u32 sid = ipv6 ? find_sid(&flow, arrival->in->view) : 0;
    return sid ? apply_sid(arrival, &flow, sid, ip, end) : route(arrival, &flow, ipv6);
}

static __always_inline __u32 receive(struct arrival *arrival, bool multi_buffer) {
    const struct xdp_md *context = arrival->context;
    const struct ethhdr *ethernet = (void *)(long)context->data;
    const struct vlan_tag *tag = (const void *)(ethernet + 1);
    const void *end = (void *)(long)context->data_end;
    if (rarely((void *)(ethernet + 1) > end))
        return REASON_NOT_IP;
    __u32 vlan = 0, tag_bytes = 0;
    __be16 ether_type = ethernet->h_proto;
    if (ether_type == bpf_htons(ETH_P_8021Q)) {
        // A priority tag would pass for no tag.
        if (rarely((void *)(tag + 1) > end || !(vlan = bpf_ntohs(tag->control) & 0xfff)))
            return REASON_NOT_IP;
        ether_type = tag->ether_type;
        tag_bytes = sizeof(*tag);
    }
    __u32 zero = hidden_zero(context->ingress_ifindex);
    arrival->tag_bytes = tag_bytes + zero;
    vlan += zero;
    if (ether_type == bpf_htons(ETH_P_IP))
        return receive_ip(arrival, ethernet, vlan, false, multi_buffer);
    if (ether_type == bpf_htons(ETH_P_IPV6))
        return receive_ip(arrival, ethernet, vlan, true, multi_buffer);
    return REASON_NOT_IP;
}

static __always_inline int run(struct xdp_md *context, bool multi_buffer) {
    __u32 zero = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &zero);
    if (rarely(!settings))
        return XDP_PASS;
    struct arrival arrival = {.context = context, .control = settings};
    __u32 reason = is_stale(settings, multi_buffer) ? REASON_STALE : check_link(context, settings);
    if (!rarely(reason))
        reason = receive(&arrival, multi_buffer);
    if (!rarely(reason)) {
        count(INTERFACE_COUNTS + arrival.interface);
        pad(&arrival);
        return bpf_redirect(arrival.port, 0);
    }
    reason = is_policed(context, settings, reason) ? REASON_POLICED : reason;
    reason = bounded(reason) % REASON_COUNT;
    count(REASON_COUNTS + reason);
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
