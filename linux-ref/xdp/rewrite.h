// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Rewrites a packet that is to be forwarded. Nothing before this has changed the packet.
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

static __always_inline __be32 first_word(__u32 traffic_class, __u32 label) {
    return bpf_htonl(6 << 28 | traffic_class << 20 | label);
}

// Writes the header that a flow was parsed from, with whatever has changed in the flow since.
static __always_inline void write_ipv6(struct ipv6hdr *ip, const struct flow *flow) {
    __be64 *addresses = (void *)&ip->saddr;
    *(__be32 *)ip = first_word(flow->tos, flow->label);
    ip->payload_len = bpf_htons(flow->length - sizeof(*ip));
    ip->nexthdr = flow->protocol;
    ip->hop_limit = flow->ttl;
    addresses[0] = bpf_cpu_to_be64(flow->source[0]);
    addresses[1] = bpf_cpu_to_be64(flow->source[1]);
    addresses[2] = bpf_cpu_to_be64(flow->destination[0]);
    addresses[3] = bpf_cpu_to_be64(flow->destination[1]);
}

static __always_inline bool in_bounds(const struct packet *packet, const void *start, __u32 bytes) {
    return start + bytes <= (void *)(long)packet->context->data_end;
}

static __always_inline void write_macs(void *frame, const struct adjacency *out) {
    *(__u64 *)frame = *(const __u64 *)out;
    ((__u32 *)frame)[2] = ((const __u32 *)out)[2];
}

// Moves the start of the IP packet back by `growth`, and gives the frame its new Ethernet header.
// Returns that start, or NULL if the frame could not be resized and is as it arrived.
//
// Nothing can fail after the resizing: what is written later lies in the headers that were parsed
// or in the new room, and is checked again only for the verifier.
static __always_inline void *rewrite_ethernet(struct packet *packet, const struct adjacency *out,
                                              int growth, bool ipv6) {
    struct xdp_md *context = packet->context;
    __u16 vlan = out->vlan;
    int shift = packet->tag_bytes - (vlan ? sizeof(struct vlan_tag) : 0) - growth;
    if (unlikely(shift && bpf_xdp_adjust_head(context, shift)))
        return NULL;
    volatile struct notes *notes = &packet->tallies->notes;
    notes->out_length = notes->length - packet->padding - shift;
    // Linux trims a frame to the length that its IP header gives.
    if (unlikely(packet->padding))
        bpf_xdp_adjust_tail(context, -(int)packet->padding);

    struct ethhdr *ethernet = (void *)(long)context->data;
    struct vlan_tag *tag = (void *)(ethernet + 1);
    if (unlikely(!in_bounds(packet, tag, sizeof(*tag))))
        return NULL;
    write_macs(ethernet, out);
    packet->port = out->port;
    notes->out_interface = out->interface;
    __be16 ether_type = bpf_htons(ipv6 ? ETH_P_IPV6 : ETH_P_IP);
    if (!vlan) {
        ethernet->h_proto = ether_type;
        return tag;
    }
    ethernet->h_proto = bpf_htons(ETH_P_8021Q);
    tag->control = bpf_htons(vlan);
    tag->ether_type = ether_type;
    return tag + 1;
}

// Forwards the IP packet that starts `skipped` bytes into the one that arrived.
static __always_inline __u32 rewrite(struct packet *packet, const struct adjacency *out,
                                     __u32 skipped, bool ipv6) {
    void *ip = rewrite_ethernet(packet, out, -(int)skipped, ipv6);
    if (unlikely(!ip ||
                 !in_bounds(packet, ip, ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr))))
        return REASON_TOO_BIG;
    decrement_ttl(ip, ipv6);
    return REASON_FORWARDED;
}
