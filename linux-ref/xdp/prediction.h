// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Classifies a packet before its route is known, for the reason that departure.h gives.
//
// The packet is taken to be like the last on this CPU, in its way out and in what the sieves say.
// Both are checked afterwards. Until then nothing is counted, and no flow is kept alive.
#pragma once

#include "firewall.h"

struct prediction {
    __u64 verdict; // as `judge` gives it
    __u32 out;
};

// One for each of a few zones that packets come from.
static __always_inline volatile __u16 *last_way_out(const struct packet *packet) {
    return &packet->tallies->notes.ways_out[packet->in->zone % WAYS_OUT];
}

static __always_inline void predict(struct packet *packet, struct prediction *made, bool ipv6) {
    packet->unlisted = packet->tallies->notes.unlisted[ipv6];
    made->out = *last_way_out(packet);
    made->verdict = judge(packet, made->out, NO_CONNTRACK, ipv6);
}

// Asks the sieves, and classifies the packet again if it may be in a set that was passed over.
static __always_inline void revise(struct packet *packet, const struct flow *flow,
                                   struct prediction *made, bool ipv6) {
    __u32 assumed = packet->unlisted;
    packet->unlisted = sift(flow, ipv6);
    if (!unlikely(packet->unlisted != assumed))
        return;
    packet->tallies->notes.unlisted[ipv6] = packet->unlisted;
    if (assumed & ~packet->unlisted)
        made->verdict = judge(packet, made->out, NO_CONNTRACK, ipv6);
}

// As `filter`.
static __always_inline __u32 confirm(const struct packet *packet, const struct prediction *made,
                                     __u32 out, bool ipv6) {
    bool holds = !asks_conntrack(made->verdict);
    if (unlikely(out != made->out)) {
        __u32 zone = zone_of(packet->in, out);
        holds = holds && zone && zone == made->verdict >> 32;
        *last_way_out(packet) = out;
    }
    return carry_out(unlikely(!holds) ? judge(packet, out, 0, ipv6) : made->verdict);
}
