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

#ifdef PORTABLE
// It reads no memory of the kernel's, so that it loads without BTF and under lockdown.
static __always_inline bool surely_works(const struct packet *packet, __u32 watch) {
    (void)packet;
    return tag_of(watch) == TAG_WATCH;
}

static __always_inline bool lacks_carrier(__u32 port) {
    (void)port;
    return false;
}
#else
// As much of the kernel's types as CO-RE needs.
struct net_device {
    unsigned long state;
} __attribute__((preserve_access_index));

enum special_kfunc_type {
    KF_bpf_rdonly_cast,
};

extern void *bpf_rdonly_cast(const void *object, __u32 type) __ksym __weak;

// From Linux 6.2 on this is one load. A bad address gives 0.
static __always_inline __u64 state_of(const struct packet *packet, __u64 device) {
    if (bpf_core_enum_value_exists(enum special_kfunc_type, KF_bpf_rdonly_cast)) {
        __u32 type = bpf_core_type_id_kernel(struct net_device);
        return ((const struct net_device *)bpf_rdonly_cast((void *)device, type))->state;
    }
    // The stack has no room for it.
    volatile __u64 *state = &packet->tallies->notes.link_state;
    bpf_probe_read_kernel((void *)state, sizeof(*state),
                          (void *)device + packet->control->carrier_offsets.device_state);
    return *state;
}

// The quick test. It goes by a remembered address, so only `health_of` may say that a hop failed.
static __always_inline bool surely_works(const struct packet *packet, __u32 watch) {
    __u64 port = watch ^ (__u32)TAG_WATCH << TAG_SHIFT;
    asm volatile("" : "+r"(port));
    if (unlikely(port >= PORT_SCOPES))
        return false;
    __u64 state = state_of(packet, packet->control->carriers[port]);
    return (state & (LINK_STARTED | LINK_NO_CARRIER)) == LINK_STARTED;
}

// False too if that cannot be told. It remembers where the device is.
static __always_inline bool lacks_carrier(__u32 port) {
    __u32 key = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &key);
    if (!settings || !settings->carrier_offsets.entry_value)
        return false;
    __u64 slot = key = port, device = 0;
    // The value of a DEVMAP lies inside the kernel's own entry, which starts with the device.
    const void *value = bpf_map_lookup_elem(&present, &key);
    if (value)
        device = read_field(__u64, value, -(__u64)settings->carrier_offsets.entry_value);
    asm volatile("" : "+r"(slot));
    if (slot < PORT_SCOPES && settings->carriers[slot] != device)
        settings->carriers[slot] = device;
    return read_field(__u64, device, settings->carrier_offsets.device_state) & LINK_NO_CARRIER;
}
#endif

__noinline int health_of(__u32 watch) {
    if (tag_of(watch) == TAG_STOP)
        return watch == stop(REASON_LINK_DOWN) ? HOP_FAILED : HOP_CHANGING;
    return watch && lacks_carrier(watch_port(watch)) ? HOP_FAILED : HOP_WORKS;
}
