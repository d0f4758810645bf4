// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Carrying out a verdict of forwarding. Nothing before this has changed the packet.
#pragma once

#include "parse.h"

static __always_inline void decrement_ttl(void *header, bool ipv6) {
    if (ipv6) {
        ((struct ipv6hdr *)header)->hop_limit--;
        return;
    }
    // RFC 1624, with the result that ip_decrease_ttl gives.
    struct iphdr *ip = header;
    __u32 check = ip->check + bpf_htons(0x0100);
    ip->check = check + (check >= 0xffff);
    ip->ttl--;
}

// False if the frame could not be resized, in which case it is as it arrived.
static __always_inline bool rewrite(struct xdp_md *context, const struct adjacency *out,
                                    bool was_tagged, __u32 padding, bool ipv6) {
    __u16 vlan = out->vlan;
    int shift = ((int)was_tagged - (vlan != 0)) * (int)sizeof(struct vlan_tag);
    if (shift && bpf_xdp_adjust_head(context, shift))
        return false;
    // Linux trims a frame to the length that its IP header gives.
    if (padding)
        bpf_xdp_adjust_tail(context, -(int)padding);

    struct ethhdr *ethernet = (void *)(long)context->data;
    const void *end = (void *)(long)context->data_end;
    __be16 ether_type = bpf_htons(ipv6 ? ETH_P_IPV6 : ETH_P_IP);
    __u32 ip_length = ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr);
    if (vlan) {
        struct vlan_tag *tag = (void *)(ethernet + 1);
        if ((void *)(tag + 1) + ip_length > end)
            return false;
        ethernet->h_proto = bpf_htons(ETH_P_8021Q);
        tag->control = bpf_htons(vlan);
        tag->ether_type = ether_type;
        decrement_ttl(tag + 1, ipv6);
    } else {
        if ((void *)(ethernet + 1) + ip_length > end)
            return false;
        ethernet->h_proto = ether_type;
        decrement_ttl(ethernet + 1, ipv6);
    }
    __u32 *macs = (void *)ethernet;
    const __u32 *new_macs = (const void *)out;
    macs[0] = new_macs[0];
    macs[1] = new_macs[1];
    macs[2] = new_macs[2];
    return true;
}
