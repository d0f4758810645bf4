// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Parses an IP header into a flow. Anything unusual is a reason to leave the packet to Linux.
#pragma once

#include <linux/if_ether.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/seg6.h>

#include "maps.h"

#include <bpf/bpf_endian.h>

#define IPV4_FRAGMENT_BITS 0x3fff
#define LABEL_MASK 0xfffff
#define SEGMENT_BYTES 16

// bpf_xdp_get_buff_len, which the headers of libbpf before 0.7 do not declare.
static __u64 (*const whole_length)(struct xdp_md *context) = (void *)188;

struct vlan_tag {
    __be16 control;
    __be16 ether_type;
};

// What is known of a frame whatever becomes of its IP packet.
struct packet {
    struct xdp_md *context;
    struct control *control;
    union tallies *tallies; // this CPU's first block
    const struct interface *in;
    __u32 interface;
    __u32 tag_bytes;
    __u32 padding;            // after the IP packet
    __u32 unlisted;           // its addresses that the sieves have found to be in no set
    __u32 port;               // the way out, once it is forwarded
    bool counts_packets_only; // in the benchmark's baseline
};

// Addresses are numbers, left-aligned in 128 bits, as the trie takes them. A field that only some
// packets set must not start an 8-byte word, where the verifier would keep track of it.
struct flow {
    __u64 source[2];
    __u64 destination[2];
    __u32 length; // of the IP packet, by its own header
    __u32 label;
    __u8 protocol;
    __u8 tos;
    __u8 ttl;
    __u8 options;
    __u16 source_port;
    __u16 destination_port;
    union {
        __u64 whole_word; // clears these in one store
        struct {
            __u16 unused;
            __u8 shape;
            __u8 srh_bytes; // 0 unless it has an SRH that gives it its shape
            __u8 inspected; // nonzero if it is of a kind that its interface punts
        };
    };
};

// A zero that the verifier takes for any number. Older kernels walk all that follows again for each
// thing that they know, such as that a packet has no tag or no ports, so it is added to those.
static __always_inline __u32 hidden_zero(__u32 unknown) {
    asm("%0 -= %0" : "+w"(unknown));
    return unknown;
}

static __always_inline bool has_ports(const struct flow *flow) {
    return flow->protocol == IPPROTO_UDP || flow->protocol == IPPROTO_TCP;
}

static __always_inline __u32 parse_ports(struct flow *flow, const __be16 *ports, const void *end,
                                         __u32 header_length) {
    if (unlikely((void *)(ports + 2) > end || flow->length < header_length + 4))
        return REASON_MALFORMED;
    flow->source_port = bpf_ntohs(ports[0]);
    flow->destination_port = bpf_ntohs(ports[1]);
    return REASON_FORWARDED;
}

// Of a header with no options.
static __always_inline bool has_right_checksum(const struct iphdr *ip) {
    const __u32 *words = (const void *)ip;
    __u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];
    // A multiple of 0xffff is the only number that its inverse takes to so low a product.
    return sum * 0xfffefffefffeffff <= ~0ULL / 0xffff;
}

static __always_inline __u32 parse_ipv4(struct flow *flow, const struct iphdr *ip,
                                        const void *end) {
    if (unlikely((void *)(ip + 1) > end))
        return REASON_MALFORMED;
    flow->length = bpf_ntohs(ip->tot_len);
    if (unlikely(ip->version != 4 || ip->ihl < 5 || flow->length < sizeof(*ip)))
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
    if (unlikely(has_ports(flow) && !(ip->frag_off & bpf_htons(IPV4_FRAGMENT_BITS)) &&
                 parse_ports(flow, (void *)(ip + 1), end, sizeof(*ip))))
        return REASON_MALFORMED;
    return has_right_checksum(ip) ? REASON_FORWARDED : REASON_BAD_CHECKSUM;
}

static __always_inline __u8 shape_of(__u8 protocol) {
    return protocol == IPPROTO_IPIP   ? SHAPE_IPV4
           : protocol == IPPROTO_IPV6 ? SHAPE_IPV6
                                      : SHAPE_OTHER;
}

// The checks of RFC 8754 §4.3.1.1.
static __always_inline __u32 parse_srh(struct flow *flow, const struct ipv6_sr_hdr *srh,
                                       const void *end) {
    if (unlikely((void *)(srh + 1) > end || flow->length < sizeof(struct ipv6hdr) + sizeof(*srh)))
        return REASON_MALFORMED;
    if (srh->type != IPV6_SRCRT_TYPE_4)
        return REASON_FORWARDED;
    __u32 bytes = 8 * (srh->hdrlen + 1), segments = srh->first_segment + 1;
    __u32 least = sizeof(*srh) + SEGMENT_BYTES * segments, left = srh->segments_left;
    if (unlikely(sizeof(struct ipv6hdr) + bytes > flow->length || bytes < least || left > segments))
        return REASON_MALFORMED;
    if (bytes > least || segments > MAX_PARSED_SEGMENTS)
        return REASON_FORWARDED;
    flow->srh_bytes = bytes;
    flow->shape = left > 1 ? SHAPE_MORE_SEGMENTS
                  : left   ? SHAPE_LAST_SEGMENT
                           : shape_of(srh->nexthdr);
    return REASON_FORWARDED;
}

static __always_inline __u32 parse_ipv6(struct flow *flow, const struct ipv6hdr *ip,
                                        const void *end) {
    if (unlikely((void *)(ip + 1) > end || ip->version != 6))
        return REASON_MALFORMED;
    const __be64 *addresses = (const void *)&ip->saddr;
    __u32 first = bpf_ntohl(*(const __be32 *)ip);
    flow->source[0] = bpf_be64_to_cpu(addresses[0]);
    flow->source[1] = bpf_be64_to_cpu(addresses[1]);
    flow->destination[0] = bpf_be64_to_cpu(addresses[2]);
    flow->destination[1] = bpf_be64_to_cpu(addresses[3]);
    flow->length = sizeof(*ip) + bpf_ntohs(ip->payload_len);
    flow->label = first & LABEL_MASK;
    flow->tos = first >> 20;
    flow->protocol = ip->nexthdr;
    flow->ttl = ip->hop_limit;
    flow->options = ip->nexthdr == IPPROTO_HOPOPTS;
    if (has_ports(flow))
        return parse_ports(flow, (void *)(ip + 1), end, sizeof(*ip));
    if (flow->protocol == IPPROTO_ROUTING)
        return parse_srh(flow, (void *)(ip + 1), end);
    flow->shape = shape_of(flow->protocol);
    return REASON_FORWARDED;
}

static __always_inline __u8 ipv4_kinds(const struct iphdr *ip) {
    return (ip->frag_off & bpf_htons(IPV4_FRAGMENT_BITS) ? INSPECTED_IPV4_FRAGMENTS : 0) |
           (ip->protocol == IPPROTO_ICMP ? INSPECTED_IPV4_ICMP : 0);
}

// From a router solicitation to a redirect, as in ip6_forward_proxy_check.
static __always_inline bool is_discovery(__u8 icmp_type) {
    return icmp_type >= 133 && icmp_type <= 137;
}

// Linux looks past any extension header, and we only past an SRH that we know.
static __always_inline __u8 ipv6_kinds(const struct flow *flow, const struct ipv6hdr *ip,
                                       const void *end) {
    const struct ipv6_sr_hdr *srh = (const void *)(ip + 1);
    const __u8 *type = (const void *)(ip + 1);
    switch (flow->srh_bytes && (void *)(srh + 1) <= end ? srh->nexthdr : flow->protocol) {
    case IPPROTO_HOPOPTS:
    case IPPROTO_ROUTING:
    case IPPROTO_FRAGMENT:
    case IPPROTO_AH:
    case IPPROTO_DSTOPTS:
        return INSPECTED_IPV6_FRAGMENTS | INSPECTED_IPV6_ICMP | INSPECTED_DISCOVERY;
    case IPPROTO_ICMPV6:
        if (flow->srh_bytes || ((void *)(type + 1) <= end && is_discovery(*type)))
            return INSPECTED_IPV6_ICMP | INSPECTED_DISCOVERY;
        return INSPECTED_IPV6_ICMP;
    }
    return 0;
}

static __always_inline __u32 parse(const struct packet *packet, struct flow *flow, const void *ip,
                                   const void *end, bool ipv6) {
    __u32 zero = hidden_zero(packet->interface);
    flow->source_port = flow->destination_port = zero;
    flow->whole_word = flow->length = 0;
    __u32 reason = ipv6 ? parse_ipv6(flow, ip, end) : parse_ipv4(flow, ip, end);
    if (unlikely(reason))
        return reason;
    __u32 wanted = packet->in->inspected;
    if (unlikely(wanted))
        flow->inspected = wanted & (ipv6 ? ipv6_kinds(flow, ip, end) : ipv4_kinds(ip));
    flow->options += zero;
    if (ipv6) {
        flow->shape += zero;
        flow->srh_bytes += zero;
    } else {
        flow->source[1] = flow->destination[1] = flow->label = 0;
    }
    asm volatile("" : : "r"(flow) : "memory");
    return REASON_FORWARDED;
}

// An offset into a frame's headers. Without the barrier the compiler drops a mask that it can prove
// idle, and the verifier cannot.
static __always_inline __u64 bounded(__u64 offset) {
    asm volatile("" : "+r"(offset));
    return offset & 0xff;
}
