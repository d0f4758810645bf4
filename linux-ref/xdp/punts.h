// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// When everything goes to Linux, and how many exceptions may.
#pragma once

#include "maps.h"

// The coarse clock costs far less, but kernels that need the flat program may lack it.
static __always_inline bool is_stale(const struct control *settings, bool coarse) {
    __u64 deadline = settings->stale_at;
    return is_closed(settings, 0) ||
           rarely(deadline && (coarse ? bpf_ktime_get_coarse_ns() : bpf_ktime_get_ns()) > deadline);
}

// A leaky bucket that all cores share. Cores that race may each let a packet through on one token,
// and in return a packet that is refused writes nothing.
static __always_inline bool is_policed(struct control *settings, __u32 reason) {
    if (reason >= REASON_DROP_BIT || !(settings->policed >> reason & 1))
        return false;
    __u64 now = bpf_ktime_get_ns(), next = settings->next_punt;
    if (next > now + settings->punt_burst)
        return true;
    settings->next_punt = (next > now ? next : now) + settings->punt_gap;
    return false;
}
