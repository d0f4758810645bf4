// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Sends a frame whose headers keep their places, in as few instructions as can follow a lookup.
//
// While a lookup waits for memory, the processor runs a few hundred instructions ahead. Each one
// that the program does not need then is one of the kernel's, which are slower, done for free. So
// all that does not depend on the route is worked out before the lookup.
#pragma once

#include "rewrite.h"
#include "traffic.h"

// Beside the bytes of a tag.
#define NEEDS_RESIZING 1

struct departure {
    __u32 length;   // of the frame
    __u32 layout;   // the bytes of its tag, and whether it is to be trimmed or padded
    __u32 ttl_word; // the four bytes of the IP header that change
    __u32 traits;   // of the way in, once for each of a port's two kinds of refusal
};

static __always_inline __u32 *ttl_word(const void *ip, bool ipv6) {
    return (__u32 *)ip + (ipv6 ? 1 : 2);
}

static __always_inline struct departure plan_departure(const struct packet *packet, const void *ip,
                                                       __u32 length, bool ipv6) {
    union {
        struct iphdr ipv4;
        struct ipv6hdr ipv6;
    } next;
    *ttl_word(&next, ipv6) = *ttl_word(ip, ipv6);
    decrement_ttl(&next, ipv6);
    return (struct departure){
        .length = length,
        .layout = packet->tag_bytes | (packet->padding || length < ETH_ZLEN) * NEEDS_RESIZING,
        .ttl_word = *ttl_word(&next, ipv6),
        .traits = port_of(packet->control, packet->context->ingress_ifindex)->traits * 0x101,
    };
}

// False if the port takes every frame from the way in.
static __always_inline bool may_refuse(const struct packet *packet, const struct departure *plan,
                                       __u32 out) {
    return port_of(packet->control, out)->refusals & plan->traits;
}

// False, with the frame unchanged, if it has to be resized.
static __always_inline bool rewrite_in_place(const struct departure *plan, void *frame, void *ip,
                                             const struct adjacency *out, bool ipv6) {
    __u16 vlan = out->vlan;
    if (unlikely(vlan | plan->layout)) {
        if (!vlan || plan->layout != sizeof(struct vlan_tag))
            return false;
        ((struct vlan_tag *)(frame + sizeof(struct ethhdr)))->control = bpf_htons(vlan);
    }
    write_macs(frame, out);
    *ttl_word(ip, ipv6) = plan->ttl_word;
    return true;
}
