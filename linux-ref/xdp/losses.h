// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Counts the frames that are dropped after a redirect, from the kernel's tracepoints.
// A way out that cannot send a kind of frame is made to refuse that kind at once.
#pragma once

#include <linux/errno.h>

#include "maps.h"

static __always_inline __u32 cause_of(int error) {
    switch (error) {
    case 0:
        return LOSS_QUEUE_FULL;
    case -EOPNOTSUPP:
        return LOSS_UNSUPPORTED;
    case -ENXIO:
        return LOSS_NO_QUEUE;
    case -ENETDOWN:
        return LOSS_LINK_DOWN;
    case -EMSGSIZE:
        return LOSS_TOO_BIG;
    default:
        return LOSS_OTHER;
    }
}

// The way out is `device` itself, or with `out` the link of that index in its namespace.
static __always_inline int note_loss(__u64 device, __u32 out, int error, __u32 frames) {
    __u32 zero = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &zero);
    if (!settings)
        return 0;
    // A tracepoint fires for every namespace, and each numbers its links by itself.
    const struct offsets *offsets = &settings->offsets;
    __u64 net = read_field(__u64, device, offsets->device_net);
    if (read_field(__u32, net, offsets->net_inode) != settings->namespace_inode)
        return 0;
    __u32 ifindex = out ?: read_field(__u32, device, offsets->device_ifindex), key = ifindex;
    struct losses *lost = bpf_map_lookup_elem(&losses, &key);
    __u64 cause = cause_of(error);
    asm volatile("" : "+r"(cause));
    if (!lost || cause >= LOSSES)
        return 0;
    __sync_fetch_and_add(&lost->frames[cause], frames);
    __sync_fetch_and_add(&settings->lost, frames);

    // A full queue or a dead link would drop what Linux sent as well, and Linux is slower. The
    // kernel has one error for a driver that sends no frames in pieces and one that sends none at
    // all, so the narrower is tried first.
    struct port *port = port_of(settings, ifindex);
    if (cause == LOSS_UNSUPPORTED && !((port->refuses | port->failed) & NATIVE_PIECES))
        port->failed |= NATIVE_PIECES;
    else if (cause == LOSS_UNSUPPORTED || cause == LOSS_NO_QUEUE || (cause == LOSS_OTHER && !out))
        port->failed |= NATIVE_FRAME;
    return 0;
}

// The kernel refused the frame. The arguments are those of include/trace/events/xdp.h.
SEC("raw_tp/xdp_redirect_err")
int xdp_redirect_err(struct bpf_raw_tracepoint_args *event) {
    enum {
        FROM,
        PROGRAM,
        TARGET,
        ERROR,
        MAP_TYPE,
        MAP_ID,
        INDEX
    };
    __u32 zero = 0;
    const struct control *settings = bpf_map_lookup_elem(&control, &zero);
    bool by_ifindex = (__u32)event->args[MAP_TYPE] == BPF_MAP_TYPE_UNSPEC ||
                      (settings && (__u32)event->args[MAP_ID] == settings->present_id);
    if (!by_ifindex || !(__u32)event->args[INDEX])
        return 0;
    return note_loss(event->args[FROM], event->args[INDEX], event->args[ERROR], 1);
}

// The driver was given a batch of native frames.
SEC("raw_tp/xdp_devmap_xmit")
int xdp_devmap_xmit(struct bpf_raw_tracepoint_args *event) {
    enum {
        FROM,
        TO,
        SENT,
        DROPS,
        ERROR
    };
    __u32 drops = event->args[DROPS];
    return unlikely(drops) ? note_loss(event->args[TO], 0, event->args[ERROR], drops) : 0;
}

// generic_xdp_tx reports a stopped queue as a failed XDP_TX, which our program never asks for.
SEC("raw_tp/xdp_exception")
int xdp_exception(struct bpf_raw_tracepoint_args *event) {
    enum {
        DEVICE,
        PROGRAM,
        ACTION
    };
    return (__u32)event->args[ACTION] == XDP_TX ? note_loss(event->args[DEVICE], 0, 0, 1) : 0;
}
