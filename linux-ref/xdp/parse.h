// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Reading an IP header into a flow. Anything unusual is a reason to leave the packet to Linux.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>

#include "maps.h"

#include <bpf/bpf_endian.h>

#define IPV4_FRAGMENT_BITS 0x3fff

struct vlan_tag {
    __be16 control;
    __be16 ether_type;
};

// Addresses are numbers, left-aligned in 128 bits, as the trie takes them.
struct flow {
    __u64 source[2];
    __u64 destination[2];
    __u32 length; // of the IP packet, by its own header
    __u32 label;
    __u16 source_port;
    __u16 destination_port;
    __u8 protocol;
    __u8 tos;
    __u8 ttl;
    bool options;
};

static __always_inline __u32 parse_ports(struct flow *flow, const __be16 *ports, const void *end,
                                         __u32 header_length) {
    if (flow->protocol != IPPROTO_TCP && flow->protocol != IPPROTO_UDP)
        return REASON_FORWARDED;
    if ((void *)(ports + 2) > end || flow->length < header_length + 4)
        return REASON_MALFORMED;
    flow->source_port = bpf_ntohs(ports[0]);
    flow->destination_port = bpf_ntohs(ports[1]);
    return REASON_FORWARDED;
}

static __always_inline __u32 parse_ipv4(struct flow *flow, const struct iphdr *ip,
                                        const void *end) {
    if ((void *)(ip + 1) > end)
        return REASON_MALFORMED;
    flow->length = bpf_ntohs(ip->tot_len);
    if (ip->version != 4 || ip->ihl < 5 || flow->length < sizeof(*ip))
        return REASON_MALFORMED;
    flow->source[0] = (__u64)bpf_ntohl(ip->saddr) << 32;
    flow->destination[0] = (__u64)bpf_ntohl(ip->daddr) << 32;
    flow->protocol = ip->protocol;
    flow->tos = ip->tos;
    flow->ttl = ip->ttl;
    flow->options = ip->ihl != 5;
    if (flow->options)
        return REASON_FORWARDED;

    // Linux reads no ports in any fragment, which keeps a datagram on one path.
    if (!(ip->frag_off & bpf_htons(IPV4_FRAGMENT_BITS)) &&
        parse_ports(flow, (void *)(ip + 1), end, sizeof(*ip)))
        return REASON_MALFORMED;

    const __u32 *words = (const void *)ip;
    __u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];
    sum = (sum & 0xffff) + (sum >> 16 & 0xffff) + (sum >> 32);
    return (sum & 0xffff) + (sum >> 16) == 0xffff ? REASON_FORWARDED : REASON_BAD_CHECKSUM;
}

static __always_inline __u32 parse_ipv6(struct flow *flow, const struct ipv6hdr *ip,
                                        const void *end) {
    if ((void *)(ip + 1) > end || ip->version != 6)
        return REASON_MALFORMED;
    const __be64 *addresses = (const void *)&ip->saddr;
    __u32 first = bpf_ntohl(*(const __be32 *)ip);
    flow->source[0] = bpf_be64_to_cpu(addresses[0]);
    flow->source[1] = bpf_be64_to_cpu(addresses[1]);
    flow->destination[0] = bpf_be64_to_cpu(addresses[2]);
    flow->destination[1] = bpf_be64_to_cpu(addresses[3]);
    flow->length = sizeof(*ip) + bpf_ntohs(ip->payload_len);
    flow->label = first & 0xfffff;
    flow->tos = first >> 20;
    flow->protocol = ip->nexthdr;
    flow->ttl = ip->hop_limit;
    flow->options = ip->nexthdr == IPPROTO_HOPOPTS;
    return parse_ports(flow, (void *)(ip + 1), end, sizeof(*ip));
}
