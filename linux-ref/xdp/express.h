// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Forwards the usual packet in half the instructions: one that is sound, comes in on an interface
// with no rule to match, is for no SID, and has a plain route in the first table that is searched.
//
// It never gives a reason of its own. It declines a packet, unchanged, and the whole pipeline then
// starts afresh. So each test here may be stricter than the pipeline's, but never more lenient.
#pragma once

#include "departure.h"
#include "endpoints.h"
#include "prediction.h"
#include "reverse.h"

#define DECLINED (~0U)
#define READY (~1U) // forwarded, and tallied too
#define PLAIN_IPV4_START 0x45

// The header is sound and has no options, and the packet is to go further than here. Gives the
// flow its addresses, length and shape alone.
static __always_inline bool is_usual(struct flow *flow, const void *header, const void *end,
                                     bool ipv6) {
    __u32 least = (ipv6 ? sizeof(struct ipv6hdr) : sizeof(struct iphdr)) + 2 * sizeof(__be16);
    if (header + least > end)
        return false;
    if (ipv6) {
        const struct ipv6hdr *ip = header;
        const __be64 *addresses = (const void *)&ip->saddr;
        for (int half = 0; half < 2; half++) {
            flow->source[half] = bpf_be64_to_cpu(addresses[half]);
            flow->destination[half] = bpf_be64_to_cpu(addresses[2 + half]);
        }
        flow->length = sizeof(*ip) + bpf_ntohs(ip->payload_len);
        flow->shape = shape_of(ip->nexthdr);
        return ip->version == 6 && flow->length >= least && ip->hop_limit > 1 &&
               ip->nexthdr != IPPROTO_HOPOPTS && ip->nexthdr != IPPROTO_ROUTING;
    }
    const struct iphdr *ip = header;
    flow->source[0] = bpf_be64_to_cpu(ip->saddr);
    flow->destination[0] = bpf_be64_to_cpu(ip->daddr);
    flow->length = bpf_ntohs(ip->tot_len);
    return *(const __u8 *)ip == PLAIN_IPV4_START && flow->length >= least && ip->ttl > 1 &&
           has_right_checksum(ip);
}

// Whether it is of no kind that an interface can inspect.
static __always_inline bool is_whole_transport(const void *header, bool ipv6) {
    const struct iphdr *ip = header;
    __u8 protocol = ipv6 ? ((const struct ipv6hdr *)header)->nexthdr : ip->protocol;
    return (protocol == IPPROTO_TCP || protocol == IPPROTO_UDP) && (ipv6 || !ipv4_kinds(ip));
}

static __always_inline const struct interface *express_interface(const struct packet *packet,
                                                                 const struct ethhdr *ethernet,
                                                                 __u32 vlan, bool ipv6) {
    __u32 port = packet->context->ingress_ifindex;
    const union record *record = record_at(first_interface(port, vlan, ipv6));
    if (unlikely(!record))
        return NULL;
    const struct interface *in = &record->interface;
    bool usual = in->express_root && in->port == port && is_plainly_for(in, ethernet) &&
                 !is_closed(packet->control, in->interface);
    return unlikely(!usual) ? NULL : in;
}

// A packet in a tunnel is likely to be, so it is spared a lookup that the pipeline would repeat.
static __always_inline bool may_be_for_sid(const struct flow *flow, __u32 view) {
    if (unlikely(flow->shape != SHAPE_OTHER))
        return trie_word(LOCAL_SIDS + flow->shape * VIEW_IDS + view);
    return find_sid(flow, view);
}

// A screen has the router's own addresses, so the hosts on its subnets go deepest into its trie.
static __always_inline bool is_unscreened(const struct unscreened *screen, __u64 address) {
    __u64 start = address >> (64 - UNSCREENED_START_BITS);
    __u64 end = (address >> 32) % (1 << UNSCREENED_END_BITS);
    return screen->flags[start] & screen->flags[(1 << UNSCREENED_START_BITS) + end];
}

static __always_inline bool passes_screens(const struct control *settings, const struct flow *flow,
                                           __u32 vrf, bool ipv6) {
    if (ipv6)
        return !(screen_destination(flow, true) || screen_source(flow, true));
    if (unlikely(!is_unscreened(&settings->unscreened_destinations, flow->destination[0])) &&
        screen_destination(flow, false))
        return false;
    return !(unlikely(!is_unscreened(&settings->unscreened_sources, flow->source[0])) &&
             (screen_source(flow, false) ||
              (vrf && lookup_address(IPV4_VRF_SCREEN + vrf, flow->source, false))));
}

// For a nexthop with a choice, or under rp_filter: the hop, or 0. Only these need the whole flow.
static __always_inline __u32 careful_hop(const struct packet *packet, const void *ip, __u32 nexthop,
                                         __u32 mode, bool ipv6) {
    const struct interface *in = packet->in;
    struct flow flow;
    if (parse(packet, &flow, ip, (void *)(long)packet->context->data_end, ipv6))
        return 0;
    __u32 hop = select_hop(packet, nexthop, &flow, 0, in->hash_ports, 0, ipv6);
    if (ipv6 || !mode)
        return hop;
    const union record *out = record_at(resolve(packet, hop, flow.destination, false));
    return out && source_is_routed(&flow, mode, in->interface, out->adjacency.interface) ? hop : 0;
}

static __always_inline __u32 express_tunnel(struct packet *packet, const void *ip, __u64 shortcut,
                                            bool ipv6) {
    struct flow flow;
    bool declined = parse(packet, &flow, ip, (void *)(long)packet->context->data_end, ipv6) ||
                    take_shortcut(packet, &flow, shortcut, ipv6);
    return unlikely(declined) ? DECLINED : REASON_FORWARDED;
}

_Static_assert(TAG_VIA == 1 && via_mtu(1 << ID_BITS) == 1,
               "as a signed number, a leaf with a Via is above all others, and grows with its MTU");

// For a packet that has passed the screens.
static __always_inline __u32 express_routed(struct packet *packet, const struct flow *flow,
                                            void *frame, void *ip, __u32 length, bool ipv6) {
    const struct interface *in = packet->in;
    struct prediction prediction = {};
    if (unlikely(in->firewall))
        predict(packet, &prediction, ipv6);
    __u32 mode = ipv6 ? 0 : lookup_scope(RP_FILTERS, in->interface);
    struct departure plan = plan_departure(packet, ip, length, ipv6);
    __s64 least_via =
        mode ? ~0ULL >> 1 : (__u64)(TAG_VIA << TAG_SHIFT | flow->length << ID_BITS) << 32;
    asm volatile("" : "+r"(least_via) : "r"(&plan) : "memory");

    if (unlikely(in->firewall))
        revise(packet, flow, &prediction, ipv6);

    // A short prefix may be suppressed.
    __u64 nexthop = lookup_nexthop(in->express_root, flow->destination, ipv6);
    asm volatile("" : "+r"(nexthop));
    if (unlikely(nexthop > ID_MASK))
        return DECLINED;
    if (unlikely(packet->control->has_shortcuts)) {
        __u64 shortcut = packet->control->shortcuts[nexthop];
        if ((__u32)shortcut >> SHORTCUT_VIEW_SHIFT == in->view && shortcut && !in->firewall)
            return express_tunnel(packet, ip, shortcut, ipv6);
    }
    __s64 group = scope_word(NEXTHOPS, nexthop);
    __u32 hop = trie_payload(group);
    if (unlikely(group < least_via || (__u32)group)) {
        if ((__u32)group | mode || tag_of(hop) == TAG_PLAIN)
            hop = careful_hop(packet, ip, nexthop, mode, ipv6);
        if (flow->length > via_mtu(hop))
            return DECLINED;
        hop = adjacency_of(hop, flow->destination, ipv6);
        if (!hop || tag_of(hop) == TAG_STOP)
            return DECLINED;
    }

    __u64 adjacency = id_of(hop);
    const union record *record = record_at(use_adjacency(packet, adjacency));
    if (unlikely(!record))
        return DECLINED;
    const struct adjacency *out = &record->adjacency;
    asm volatile("" : "+r"(out));
    __u32 interface = out->interface;
    if (unlikely(is_closed(packet->control, interface) || interface == packet->interface))
        return DECLINED;
    if (unlikely(may_refuse(packet, &plan, out->port)) &&
        check_port(packet, out->port, flow->length, 0))
        return DECLINED;
    if (unlikely(in->firewall)) {
        __u32 reason = confirm(packet, &prediction, interface, ipv6);
        if (unlikely(reason))
            return reason;
    }
    if (unlikely(!rewrite_in_place(&plan, frame, ip, out, ipv6))) {
        packet->tallies->notes.adjacency = adjacency;
        return rewrite(packet, out, 0, ipv6);
    }
    packet->port = out->port;
    tally_forwarded(packet, plan.length, interface, adjacency, plan.length);
    return READY;
}

static __always_inline __u32 express_ip(struct packet *packet, struct ethhdr *ethernet, __u32 vlan,
                                        bool ipv6) {
    const struct interface *in = packet->in = express_interface(packet, ethernet, vlan, ipv6);
    if (unlikely(!in))
        return DECLINED;
    packet->interface = in->interface;
    const void *end = (void *)(long)packet->context->data_end;
    void *ip = (void *)(ethernet + 1) + bounded(packet->tag_bytes);
    struct flow flow = {};
    if (unlikely(!is_usual(&flow, ip, end, ipv6) || flow.length > MAX_MTU))
        return DECLINED;
    if (unlikely(in->inspected) && !is_whole_transport(ip, ipv6))
        return DECLINED;
    __u64 length = end - (const void *)ethernet;
    asm volatile("" : "+r"(length)); // or the compiler does 32-bit sums with the pointers
    __u32 expected = sizeof(*ethernet) + packet->tag_bytes + flow.length;
    // A longer frame is padded, unless this is only the first of its buffers.
    if (unlikely(length != expected) &&
        (length < expected || whole_length(packet->context) != length))
        return DECLINED;
    packet->tallies->notes.length = length;
    packet->padding = length - expected;

    if (unlikely((ipv6 && may_be_for_sid(&flow, in->view)) ||
                 !passes_screens(packet->control, &flow, in->vrf, ipv6)))
        return DECLINED;
    return express_routed(packet, &flow, ethernet, ip, length, ipv6);
}

// As `receive`, or DECLINED.
static __always_inline __u32 express(struct packet *packet) {
    const struct xdp_md *context = packet->context;
    struct ethhdr *ethernet = (void *)(long)context->data;
    const struct vlan_tag *tag = (const void *)(ethernet + 1);
    if (unlikely((void *)(tag + 1) > (void *)(long)context->data_end))
        return DECLINED;
    __u32 vlan = 0, tag_bytes = 0;
    __be16 ether_type = *(const __be16 *)((const void *)tag - sizeof(ether_type));
    if (unlikely(ether_type == bpf_htons(ETH_P_8021Q))) {
        if (!(vlan = bpf_ntohs(tag->control) & 0xfff))
            return DECLINED;
        ether_type = tag->ether_type;
        tag_bytes = sizeof(*tag);
    }
    __u32 zero = hidden_zero(context->ingress_ifindex);
    packet->tag_bytes = tag_bytes + zero;
    if (ether_type == bpf_htons(ETH_P_IP))
        return express_ip(packet, ethernet, vlan + zero, false);
    if (ether_type == bpf_htons(ETH_P_IPV6))
        return express_ip(packet, ethernet, vlan + zero, true);
    return DECLINED;
}
