// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The interface stage and the screen: whether a packet is ours to route at all.
#pragma once

#include "parse.h"

// The record of the routed interface that has this port, VLAN and destination MAC, if there is one.
static __always_inline const struct interface *find_interface(const struct ethhdr *ethernet,
                                                              __u32 port, __u32 vlan, bool ipv6) {
    __u64 key = (__u64)(port >> 16) << 52 | (__u64)ipv6 << 51 | (__u64)vlan << 39;
    __u32 index = lookup(INTERFACES + port % PORT_SCOPES, key, 0);
    const union record *record = index ? record_at(index) : NULL;
    if (!record)
        return NULL;
    const __u8 *own = record->interface.mac, *wanted = ethernet->h_dest;
    if (*(const __u32 *)own != *(const __u32 *)wanted ||
        *(const __u16 *)(own + 4) != *(const __u16 *)(wanted + 4))
        return NULL;
    return &record->interface;
}

static __always_inline __u32 screen(const struct flow *flow, const struct interface *in,
                                    bool ipv6) {
    __u32 found = lookup(ipv6 ? IPV6_DESTINATION_SCREEN : IPV4_DESTINATION_SCREEN,
                         flow->destination[0], flow->destination[1]);
    if (found)
        return id_of(found);
    if (flow->options)
        return REASON_IP_OPTIONS;
    found =
        lookup(ipv6 ? IPV6_SOURCE_SCREEN : IPV4_SOURCE_SCREEN, flow->source[0], flow->source[1]);
    if (!found && !ipv6 && in->vrf)
        found = lookup(IPV4_VRF_SCREEN + in->vrf, flow->source[0], 0);
    if (found)
        return id_of(found);
    // RFC 1812 §5.3.1, RFC 8200 §3: Linux sends the Time Exceeded.
    return flow->ttl <= 1 ? REASON_TTL_EXPIRED : REASON_FORWARDED;
}
