// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Checks that a frame is from a link in our namespace, and has no VLAN tag beside it.
#pragma once

#include "parse.h"

// The jiffy in which this CPU's latest skb entered the stack, or 0 if that skb has a tag.
struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u64);
} untagged SEC(".maps");

// XDP cannot see an skb's tag. But __netif_receive_skb_core passes this tracepoint just before it
// runs generic XDP, on the same CPU. A tag that is still in the frame counts too, since it is taken
// out on the way up to a macvlan, or from a VF to its hv_netvsc link.
SEC("raw_tp/netif_receive_skb")
int netif_receive_skb(struct bpf_raw_tracepoint_args *event) {
    __u32 zero = 0;
    const struct control *settings = bpf_map_lookup_elem(&control, &zero);
    __u64 *when = bpf_map_lookup_elem(&untagged, &zero), skb = event->args[0];
    if (!settings || !when)
        return 0;
    __be16 protocol = read_field(__be16, skb, settings->offsets.skb_protocol);
    bool tagged = protocol == bpf_htons(ETH_P_8021Q) || protocol == bpf_htons(ETH_P_8021AD) ||
                  read_field(__be16, skb, settings->offsets.skb_vlan_protocol);
    *when = tagged ? 0 : bpf_jiffies64();
    return 0;
}

// The tracepoint's program ends with the controller, so its note is good for one frame, at once.
static __always_inline bool is_untagged(__u64 now) {
    __u32 zero = 0;
    __u64 *when = bpf_map_lookup_elem(&untagged, &zero);
    if (!when)
        return false;
    __u64 age = now - *when;
    *when = 0;
    return age <= 1;
}

// Changes with each jiffy, and with the lease. The verifier makes a plain load of `now`'s helper.
static __always_inline __u32 stamp(const struct control *settings, __u32 ifindex, __u64 now) {
    return now ^ ifindex ^ settings->stale_at;
}

// Whether the data plane is open, and a frame from this link has passed `check_link` in this jiffy.
static __always_inline bool was_checked(const struct xdp_md *context, struct control *settings) {
    __u64 now = bpf_jiffies64();
    __u32 ifindex = context->ingress_ifindex;
    const struct port *port = port_of(settings, ifindex);
    return port->seen == stamp(settings, ifindex, now) && !(port->traits & HIDDEN_TAG) &&
           !is_closed(settings, 0);
}

// For a frame that has found the lease good.
static __always_inline __u32 check_link(const struct xdp_md *context, struct control *settings) {
    __u32 ifindex = context->ingress_ifindex;
    struct port *port = port_of(settings, ifindex);
    // A link keeps its program when it moves to another namespace. The move takes it down, so one
    // check in each jiffy is enough.
    __u64 now = bpf_jiffies64();
    __u32 seen = stamp(settings, ifindex, now);
    if (unlikely(port->seen != seen)) {
        __u32 key = ifindex;
        if (port->traits && !bpf_map_lookup_elem(&present, &key))
            return REASON_NOT_ROUTED;
        port->seen = seen;
    }
    __u32 traits = port->traits;
    if (unlikely(traits & HIDDEN_TAG) && (traits & NATIVE_FRAME || !is_untagged(now)))
        return REASON_VLAN_STRIPPING;
    return REASON_FORWARDED;
}
