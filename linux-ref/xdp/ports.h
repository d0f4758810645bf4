// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Checks that the egress port can send this frame. The kernel finds that out only after the
// program has returned, when it is too late to punt.
#pragma once

#include "parse.h"

#define CHECKSUM_CHUNK 256

// Adds `size` bytes to a checksum. False if they are not in the frame's first buffer.
static __always_inline bool add_bytes(const struct xdp_md *context, __u64 offset, __u32 size,
                                      __u64 *sum) {
    asm volatile("" : "+r"(offset));
    void *at = (void *)(long)context->data + (offset & (2 * MAX_MTU + 1));
    if (at + size > (void *)(long)context->data_end)
        return false;
    if (size == 1)
        *sum += bpf_htons(*(__u8 *)at << 8);
    else if (size == 2)
        *sum += *(__u16 *)at;
    else
        *sum += (__u32)bpf_csum_diff(NULL, 0, at, size, 0);
    return true;
}

// Whether these bytes, with the sum of their pseudo-header, have a right checksum.
__noinline int checksum_is_right(struct xdp_md *context, __u32 start, __u32 length, __u64 sum) {
    // What is left over after the chunks comes first, so that the verifier walks it only once.
#pragma unroll
    for (__u32 size = 1; size < CHECKSUM_CHUNK; size *= 2)
        if (length & size && !add_bytes(context, start + (length & ~(2 * size - 1)), size, &sum))
            return false;
    for (__u32 done = 0; done < MAX_MTU && done + CHECKSUM_CHUNK <= length; done += CHECKSUM_CHUNK)
        if (!add_bytes(context, start + done, CHECKSUM_CHUNK, &sum))
            return false;
    sum = (sum & 0xffff) + (sum >> 16 & 0xffff) + (sum >> 32);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum == 0xffff;
}

// XDP cannot see skb->ip_summed or gso_size. But a packet whose checksum is left to the device,
// even one inside a UDP tunnel, has a wrong checksum as it stands, and so have merged segments.
__noinline int is_finished(struct xdp_md *context, __u32 start) {
    const void *end = (void *)(long)context->data_end;
    const struct iphdr *ipv4 = (void *)(long)context->data + bounded(start);
    const struct ipv6hdr *ipv6 = (const void *)ipv4;
    __u32 length, protocol;
    __u64 sum;
    if ((void *)(ipv4 + 1) > end)
        return false;
    if (ipv4->version == 4) {
        // Linux finishes a packet before it fragments it.
        if (ipv4->frag_off & bpf_htons(IPV4_FRAGMENT_BITS))
            return true;
        start += sizeof(*ipv4);
        length = bpf_ntohs(ipv4->tot_len) - sizeof(*ipv4);
        protocol = ipv4->protocol;
        sum = (__u64)ipv4->saddr + ipv4->daddr;
    } else {
        if ((void *)(ipv6 + 1) > end)
            return false;
        start += sizeof(*ipv6);
        length = bpf_ntohs(ipv6->payload_len);
        protocol = ipv6->nexthdr;
        sum = (__u32)bpf_csum_diff(NULL, 0, (void *)&ipv6->saddr, 2 * sizeof(ipv6->saddr), 0);
    }
    if (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP)
        return checksum_is_right(context, start, length,
                                 sum + bpf_htons(protocol) + bpf_htons(length));
    // Any other protocol has no checksum to go by, and may carry a packet that is unfinished.
    return protocol == IPPROTO_ICMP || protocol == IPPROTO_ICMPV6 || protocol == IPPROTO_FRAGMENT;
}

// `conflicts` has the traits that the frame may have and the way out refuses.
__noinline int check_traits(struct xdp_md *context, __u32 conflicts, __u32 out, __u32 start) {
    __u32 zero = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &zero);
    if (!settings || conflicts & NATIVE_FRAME)
        return REASON_FOREIGN_LINK;
    if (conflicts & HIGH_CPU && bpf_get_smp_processor_id() >= port_of(settings, out)->queues)
        return REASON_FOREIGN_LINK;
    if (conflicts & (NATIVE_PIECES | GENERIC_PIECES))
        return REASON_TOO_BIG;
    if (!(conflicts & (NATIVE_UNFINISHED | GENERIC_UNFINISHED)) || is_finished(context, start))
        return REASON_FORWARDED;
    __u8 *mark = &settings->unfinished[context->ingress_ifindex % PORT_SCOPES];
    if (!*mark)
        *mark = 1;
    return REASON_UNSUPPORTED_SETTING;
}

// For an IP packet that is to leave with this length, which is `growth` more than it came with.
static __always_inline __u32 check_port(const struct packet *packet, __u32 out, __u32 length,
                                        int growth) {
    struct xdp_md *context = packet->context;
    const struct port *port = port_of(packet->control, out);
    // An skb's note of its merged segments would not know of the headers that come or go.
    __u32 refused = port->refuses | port->failed | (growth ? GENERIC_UNFINISHED : 0);
    __u32 conflicts = refused & port_of(packet->control, context->ingress_ifindex)->traits;
    if (!unlikely(conflicts))
        return REASON_FORWARDED;
    __u32 start = sizeof(struct ethhdr) + packet->tag_bytes;
    if (start + length - growth + packet->padding <= context->data_end - context->data)
        conflicts &= ~(NATIVE_PIECES | GENERIC_PIECES);
    return conflicts ? check_traits(context, conflicts, out, start) : REASON_FORWARDED;
}

// Some drivers pad a short frame only in ndo_start_xmit. The kernel fills the new bytes with zeros.
static __always_inline void pad(const struct packet *packet) {
    struct xdp_md *context = packet->context;
    __u32 length = context->data_end - context->data;
    if (unlikely(length < ETH_ZLEN) &&
        port_of(packet->control, packet->port)->refuses & SHORT_FRAME &&
        port_of(packet->control, context->ingress_ifindex)->traits & NATIVE_FRAME)
        bpf_xdp_adjust_tail(context, ETH_ZLEN - length);
}
