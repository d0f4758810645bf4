// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds a packet's interface, and screens out the addresses that only Linux may handle.
#pragma once

#include "parse.h"

static __always_inline bool has_mac(const struct interface *in, const struct ethhdr *ethernet) {
    const __u8 *own = in->mac, *wanted = ethernet->h_dest;
    return *(const __u32 *)own == *(const __u32 *)wanted &&
           *(const __u16 *)(own + 4) == *(const __u16 *)(wanted + 4);
}

// The same test, at the same cost, which also fails if the frame comes through a bridge.
static __always_inline bool is_plainly_for(const struct interface *in,
                                           const struct ethhdr *ethernet) {
    const __u8 *own = in->mac, *wanted = ethernet->h_dest;
    union {
        __u16 halves[2];
        __u32 whole;
    } rest = {{*(const __u16 *)(wanted + 4), 0}};
    return *(const __u32 *)own == *(const __u32 *)wanted && *(const __u32 *)(own + 4) == rest.whole;
}

_Static_assert(__builtin_offsetof(struct interface, bridge_port) == ETH_ALEN,
               "is_plainly_for reads it with the end of the MAC");

// Whether the bridge would learn nothing from the frame. Marks its station as heard.
__noinline int is_from_station(struct xdp_md *context, __u32 bridge_port) {
    const struct ethhdr *ethernet = (void *)(long)context->data;
    __u32 zero = 0;
    struct control *settings = bpf_map_lookup_elem(&control, &zero);
    if (!settings || (void *)(ethernet + 1) > (void *)(long)context->data_end)
        return false;
    // The source's six bytes, and then the type's two.
    __u64 source[2] = {bpf_be64_to_cpu(*(const __be64 *)ethernet->h_source) & ~0xffffULL};
    __u32 found = lookup_by_call(STATIONS + bridge_port, source);
    if (tag_of(found) != TAG_HEARD)
        return false;
    // Read before writing, so that cores do not fight over the cache line.
    if (!settings->heard[heard_mark(found)])
        settings->heard[heard_mark(found)] = 1;
    return true;
}

// The interfaces on one VLAN of a port are a chain. Gives the index of the frame's, or a stop.
__noinline int search_interfaces(struct xdp_md *context, __u32 index) {
    const struct ethhdr *ethernet = (void *)(long)context->data;
    if ((void *)(ethernet + 1) > (void *)(long)context->data_end)
        return stop(REASON_NOT_IP);
    for (int tried = 0; tried < MAX_MACS_ON_VLAN; tried++) {
        const union record *record = record_at(index);
        if (!record)
            break;
        if (has_mac(&record->interface, ethernet)) {
            __u32 bridge_port = record->interface.bridge_port;
            bool known = !bridge_port || is_from_station(context, bridge_port);
            return known ? index : stop(REASON_UNKNOWN_STATION);
        }
        index = record->chain.next;
    }
    return stop(REASON_NOT_ROUTED);
}

// The chain of a VLAN. That of a lower ifindex in the same scope stands in for one that is missing.
static __always_inline __u32 first_interface(__u32 port, __u32 vlan, bool ipv6) {
    __u64 key = (vlan << 1 | ipv6) << (INTERFACE_KEY_BITS - VLAN_KEY_BITS) | port / PORT_SCOPES;
    return lookup(INTERFACES + port % PORT_SCOPES, key << (64 - INTERFACE_KEY_BITS),
                  INTERFACE_KEY_BITS);
}

// Finds the routed interface that has this port, VLAN and destination MAC.
static __always_inline __u32 lookup_interface(struct packet *packet, const struct ethhdr *ethernet,
                                              __u32 vlan, bool ipv6) {
    __u32 port = packet->context->ingress_ifindex;
    __u32 found = first_interface(port, vlan, ipv6);
    const union record *record = record_at(found);
    if (unlikely(!record))
        return found ? reason_in(found) : REASON_NOT_ROUTED;
    if (unlikely(record->interface.port != port))
        return REASON_NOT_ROUTED;
    if (unlikely(!is_plainly_for(&record->interface, ethernet))) {
        found = search_interfaces(packet->context, found);
        if (!(record = record_at(found)))
            return reason_in(found);
    }
    packet->in = &record->interface;
    packet->interface = record->interface.interface;
    return is_closed(packet->control, packet->interface) ? REASON_STALE : record->interface.stop;
}

static __always_inline __u32 screen_source(const struct flow *flow, bool ipv6) {
    return lookup_in_root(ipv6 ? IPV6_SOURCE_SCREEN : IPV4_SOURCE_SCREEN, flow->source, ipv6);
}

static __always_inline __u32 screen_destination(const struct flow *flow, bool ipv6) {
    __u32 root = ipv6 ? IPV6_DESTINATION_SCREEN : IPV4_DESTINATION_SCREEN;
    return lookup_in_root(root, flow->destination, ipv6);
}

// A stop, or 0 for a flow that may be routed.
static __always_inline __u32 screen(const struct flow *flow, __u32 vrf, bool ipv6) {
    __u32 found = screen_destination(flow, ipv6);
    if (unlikely(found))
        return found;
    if (unlikely(flow->options))
        return stop(REASON_IP_OPTIONS);
    found = screen_source(flow, ipv6);
    if (!found && !ipv6 && vrf)
        found = lookup_address(IPV4_VRF_SCREEN + vrf, flow->source, false);
    if (unlikely(flow->inspected) && !found)
        return stop(flow->inspected == INSPECTED_DISCOVERY ? REASON_UNSUPPORTED_SETTING
                                                           : REASON_FIREWALL);
    return found;
}
