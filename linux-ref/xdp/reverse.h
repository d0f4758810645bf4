// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Applies rp_filter as __fib_validate_source does. What it does not pass is left to Linux.
#pragma once

#include "routes.h"

static __always_inline const struct reverse_path *reverse_path_of(__u32 interface) {
    const union record *record = record_at(lookup_scope(REVERSE_PATHS, interface));
    return record ? &record->reverse_path : NULL;
}

// Linux takes the `iif` rules of the outgoing interface, and the VRF of the incoming one if it has
// a VRF. NULL if neither interface's own search amounts to that.
static __always_inline const struct reverse_path *select_reverse_path(__u32 in, __u32 out) {
    const struct reverse_path *near = reverse_path_of(in), *far = reverse_path_of(out);
    if (!near || !far)
        return NULL;
    if (!near->vrf || near->vrf == far->vrf)
        return far;
    return near->named_by_rules || far->named_by_rules ? NULL : near;
}

__noinline int source_is_routed(const struct flow *flow, __u32 mode, __u32 in, __u32 out) {
    const struct reverse_path *path = select_reverse_path(in, out);
    if (!flow || !path || tag_of(mode) == TAG_STOP)
        return false;
    struct flow reverse = *flow;
    reverse.source[0] = flow->destination[0];
    reverse.destination[0] = flow->source[0];
    reverse.source_port = flow->destination_port;
    reverse.destination_port = flow->source_port;
    __u32 route = find_route(&reverse, path->search, path->rule_set, false);
    if (tag_of(route) != TAG_USE_NEXTHOP)
        return false;
    __u32 found = lookup(REVERSE_HOPS + (rp_filter_strict(mode) ? in : 0),
                         (__u64)id_of(route) << (64 - ID_BITS), ID_BITS);
    return found && tag_of(found) == TAG_ACCEPT;
}
