// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Declares what the benchmarks' BPF programs share: the destinations and the testbed's addresses.
#pragma once

#include <linux/bpf.h>
#include <linux/if_ether.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#define AF_INET 2
#define AF_INET6 10

#define DESTINATIONS_MAX (1 << 20)

// An IPv4 address is in the first word. `hop` is the right answer, or the answer given.
struct destination {
    __be32 address[4];
    __u32 hop;
};

// As globals, which cost no helper call, and which user space reaches by mmap.
struct destinations {
    __u32 count;
    __u32 next;
    struct destination list[DESTINATIONS_MAX];
};

static __always_inline struct destination *next_destination(struct destinations *all) {
    __u32 index = all->next;

    all->next = index + 1 < all->count ? index + 1 : 0;
    return &all->list[index & (DESTINATIONS_MAX - 1)];
}

// A gateway's MAC ends in 256 more than its number.
#define GATEWAY_MAC(hop) {0x02, 0, 0, 0, 1 + ((hop) >> 8), (hop) & 0xff}
#define GATEWAY_OF(mac) (((mac)[4] - 1) << 8 | (mac)[5])
#define ROUTER_MAC {0x02, 0, 0, 0, 0, 1}
#define SENDER_MAC {0x02, 0, 0, 0, 0, 2}

#define TTL 64

// RFC 1071. It is 0xffff for an IPv4 header whose checksum is right.
static __always_inline __u16 header_sum(void *header) {
    __u32 *words = header;
    __u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];

    sum = (sum & 0xffff) + (sum >> 16);
    sum = (sum & 0xffff) + (sum >> 16);
    return sum + (sum >> 16);
}

// Searches the main table directly. Skipping the rules and the local table is the fastest way to
// call the helper, and so the hardest baseline.
#define FIB_FLAGS BPF_FIB_LOOKUP_DIRECT
