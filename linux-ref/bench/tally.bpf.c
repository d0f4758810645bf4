// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Checks and counts a trial's packets as they come back from the device under test. A packet is
// found by its length, at the end of the frame, so it may have gained a VLAN tag or a tunnel.
#include "bench.h"

#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

#define MOST_OUTER_BYTES 256
#define VLAN_TAG_BYTES 4

// The start of the UDP payload, as in lossless.py.
struct mark {
    __u32 trial;
    __be32 destination; // the address's last word, as it was sent
};

// lossless.py has the same layout.
struct {
    __u64 trial;
    __u64 length; // of the IP packet
    __u64 ipv6;
    __u64 right;
    __u64 wrong;
} tally;

// Linux's SRv6 leaves the TTL alone as it encapsulates.
static __always_inline int is_routed(__u8 ttl, __u64 outer) {
    return ttl == TTL - 1 || (ttl == TTL && outer > ETH_HLEN + VLAN_TAG_BYTES);
}

SEC("xdp")
int count_trial(struct xdp_md *ctx) {
    void *data = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
    __u64 outer = end - data;
    struct mark *mark;
    int right;

    // Or the compiler adds the length to a pointer, which the verifier refuses.
    asm volatile("" : "+r"(outer));
    outer -= tally.length;
    if (outer < ETH_HLEN || outer > MOST_OUTER_BYTES)
        return XDP_PASS;
    if (tally.ipv6) {
        struct ipv6hdr *ip = data + outer;

        mark = (void *)(ip + 1) + sizeof(struct udphdr);
        if ((void *)(mark + 1) > end || mark->trial != tally.trial)
            return XDP_PASS;
        right =
            is_routed(ip->hop_limit, outer) && ip->daddr.in6_u.u6_addr32[3] == mark->destination;
    } else {
        struct iphdr *ip = data + outer;

        mark = (void *)(ip + 1) + sizeof(struct udphdr);
        if ((void *)(mark + 1) > end || mark->trial != tally.trial)
            return XDP_PASS;
        right =
            is_routed(ip->ttl, outer) && ip->daddr == mark->destination && header_sum(ip) == 0xffff;
    }
    __sync_fetch_and_add(right ? &tally.right : &tally.wrong, 1);
    return XDP_DROP;
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
