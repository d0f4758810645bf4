// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Polices the punts, and punts everything while the data plane is closed.
#pragma once

#include "parse.h"

#define FAMILY_IPV4 2
#define FAMILY_IPV6 10

// The coarse clock costs far less than the fine one.
static __always_inline bool is_stale(const struct control *settings) {
    __u64 deadline = settings->stale_at;
    return is_closed(settings, 0) || unlikely(deadline && bpf_ktime_get_coarse_ns() > deadline);
}

// What Linux's own tables say of a frame that is still as it arrived.
__noinline int kernel_fib_lookup(struct xdp_md *context) {
    const void *end = (void *)(long)context->data_end;
    const struct ethhdr *ethernet = (void *)(long)context->data;
    const struct vlan_tag *tag = (const void *)(ethernet + 1);
    if ((void *)(tag + 1) > end)
        return -1;
    bool tagged = ethernet->h_proto == bpf_htons(ETH_P_8021Q);
    __u32 key[] = {context->ingress_ifindex, tagged ? bpf_ntohs(tag->control) & 0xfff : 0};
    const __u32 *upper = bpf_map_lookup_elem(&upper_links, key);
    struct bpf_fib_lookup params = {.ifindex = upper ? *upper : key[0]};

    const struct iphdr *ipv4 = (const void *)tag + bounded(tagged ? sizeof(*tag) : 0);
    const struct ipv6hdr *ipv6 = (const void *)ipv4;
    const __be16 *ports;
    if ((void *)(ipv4 + 1) > end)
        return -1;
    if (ipv4->version == 4) {
        params.family = FAMILY_IPV4;
        params.tos = ipv4->tos;
        params.l4_protocol = ipv4->protocol;
        params.ipv4_src = ipv4->saddr;
        params.ipv4_dst = ipv4->daddr;
        ports = ipv4->frag_off & bpf_htons(IPV4_FRAGMENT_BITS) ? NULL : (const void *)(ipv4 + 1);
    } else {
        if ((void *)(ipv6 + 1) > end)
            return -1;
        params.family = FAMILY_IPV6;
        params.flowinfo = *(const __be32 *)ipv6 & bpf_htonl(0x0fffffff);
        params.l4_protocol = ipv6->nexthdr;
        __builtin_memcpy(params.ipv6_src, &ipv6->saddr, sizeof(ipv6->saddr));
        __builtin_memcpy(params.ipv6_dst, &ipv6->daddr, sizeof(ipv6->daddr));
        ports = (const void *)(ipv6 + 1);
    }
    bool ported = params.l4_protocol == IPPROTO_TCP || params.l4_protocol == IPPROTO_UDP;
    if (ported && ports && (void *)(ports + 2) <= end) {
        params.sport = ports[0];
        params.dport = ports[1];
    }
    return bpf_fib_lookup(context, &params, sizeof(params), 0);
}

// Our tables may be behind Linux's, and a route with an encapsulation may not mind the TTL.
static __always_inline bool linux_forwards(struct xdp_md *context, __u32 reason) {
    int result = kernel_fib_lookup(context);
    return result == BPF_FIB_LKUP_RET_UNSUPP_LWT ||
           (result == BPF_FIB_LKUP_RET_SUCCESS && reason != REASON_TTL_EXPIRED);
}

// A leaky bucket that all cores share. Cores that race may each let a packet through on one token,
// and in return a packet that is refused writes nothing.
static __always_inline bool is_policed(struct xdp_md *context, struct control *settings,
                                       __u32 reason) {
    if (reason >= REASON_DROP_BIT || !(settings->policed >> reason & 1))
        return false;
    __u64 now = bpf_ktime_get_ns(), next = settings->next_punt;
    if (next > now + settings->punt_burst)
        return !linux_forwards(context, reason);
    settings->next_punt = (next > now ? next : now) + settings->punt_gap;
    return false;
}
