// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Tells whether a watched hop has failed, by the controller's word or by its port's carrier.
//
// A driver clears the carrier at once. Linux may take a second to notice, and then flushes the
// link's routes before it sends an event.
#pragma once

#include "parse.h"

// Of net_device.state, from enum netdev_state_t.
#define LINK_STARTED (1 << 0)
#define LINK_NO_CARRIER (1 << 2)

enum hop_health {
    HOP_WORKS,
    HOP_FAILED,
    HOP_CHANGING,
};

// A watched hop is a Via under the plain tag.
static __always_inline bool is_watched(__u32 hop) {
    return hop - 1 < (1U << TAG_SHIFT) - 1;
}

static __always_inline __u32 as_via(__u32 hop) {
    return hop | (__u32)TAG_VIA << TAG_SHIFT;
}

// The quick test. It goes by a remembered address, so only `health_of` may say that a hop failed.
static __always_inline bool surely_works(const struct packet *packet, __u32 watch) {
    __u64 port = watch ^ (__u32)TAG_WATCH << TAG_SHIFT;
    asm volatile("" : "+r"(port));
    if (unlikely(port >= PORT_SCOPES))
        return false;
    volatile __u64 *state = &packet->tallies->notes.link_state;
    bpf_probe_read_kernel((void *)state, sizeof(*state), (void *)packet->control->carriers[port]);
    return (*state & (LINK_STARTED | LINK_NO_CARRIER)) == LINK_STARTED;
}

// A port whose carrier cannot be read works until the controller says otherwise.
__noinline int health_of(__u32 watch) {
    if (tag_of(watch) == TAG_STOP)
        return watch == stop(REASON_LINK_DOWN) ? HOP_FAILED : HOP_CHANGING;
    __u32 key = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &key);
    if (!watch || !settings || !settings->carrier_offsets.entry_value)
        return HOP_WORKS;
    __u64 port = key = watch_port(watch), address = 0;
    // The value of a DEVMAP lies inside the kernel's own entry, which starts with the device.
    const void *value = bpf_map_lookup_elem(&present, &key);
    if (value)
        address = read_field(__u64, value, -(__u64)settings->carrier_offsets.entry_value) +
                  settings->carrier_offsets.device_state;
    asm volatile("" : "+r"(port));
    if (port < PORT_SCOPES && settings->carriers[port] != address)
        settings->carriers[port] = address;
    return read_field(__u64, address, 0) & LINK_NO_CARRIER ? HOP_FAILED : HOP_WORKS;
}
