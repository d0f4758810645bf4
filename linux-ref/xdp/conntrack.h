// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Looks a packet up in the kernel's conntrack, and keeps its flow alive.
//
// A program that does so loads only while the kernel has the conntrack module, and pins it.
// The program is therefore built twice, and the controller changes over when a ruleset needs it.
#pragma once

#include <linux/bpf.h>
#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/netfilter/nf_conntrack_common.h>
#include <linux/netfilter/nf_conntrack_tcp.h>
#include <linux/udp.h>
#include <stdbool.h>

#include <bpf/bpf_endian.h>
#include <bpf/bpf_helpers.h>

#include "constants.h"

#define TCP_BYTES 20

#ifdef WITH_CONNTRACK
#define NO_ENTRY -2
#define FLAG_ACK 0x10
// FIN, SYN, RST and ACK.
#define STATE_FLAGS 0x17
// In the kernel's own enum tcp_bit_set.
#define LAST_WAS_ACK 3

// Only what is read of the kernel's structs. libbpf finds where each field is.
#pragma clang attribute push(__attribute__((preserve_access_index)), apply_to = record)
struct ip_ct_tcp {
    __u8 state;
    __u8 last_index;
};

union nf_conntrack_proto {
    struct ip_ct_tcp tcp;
};

struct nf_conn {
    unsigned long status;
    union nf_conntrack_proto proto;
};
#pragma clang attribute pop

struct bpf_ct_opts {
    __s32 netns_id;
    __s32 error;
    __u8 l4proto;
    __u8 dir;
    __u8 reserved[2];
};

extern struct nf_conn *bpf_xdp_ct_lookup(struct xdp_md *, struct bpf_sock_tuple *, __u32,
                                         struct bpf_ct_opts *, __u32) __ksym;
extern int bpf_ct_change_timeout(struct nf_conn *, __u32) __ksym;
extern void bpf_ct_release(struct nf_conn *) __ksym;

// Any other bit stands for NAT, a helper, an expectation, a fixed timeout or a flowtable.
static __always_inline bool is_established(const struct nf_conn *flow, __u8 protocol) {
    if ((flow->status & ~IPS_NAT_DONE_MASK) != (IPS_SEEN_REPLY | IPS_ASSURED | IPS_CONFIRMED))
        return false;
    // After a stray SYN or RST, conntrack must see the next segment to know that the flow goes on.
    return protocol == IPPROTO_UDP || (flow->proto.tcp.state == TCP_CONNTRACK_ESTABLISHED &&
                                       flow->proto.tcp.last_index == LAST_WAS_ACK);
}

// Whether conntrack would take it for valid, and leave its flow's state alone.
static __always_inline bool is_ordinary(const __u8 *header, const void *end, __u8 protocol,
                                        __u32 length) {
    if (protocol == IPPROTO_UDP) {
        __u32 own = bpf_ntohs(((const struct udphdr *)header)->len);
        return own >= sizeof(struct udphdr) && own <= length;
    }
    if ((void *)header + TCP_BYTES > end)
        return false;
    __u32 own = 4 * (header[12] >> 4);
    return own >= TCP_BYTES && own <= length && (header[13] & STATE_FLAGS) == FLAG_ACK;
}

static __always_inline int ask(struct xdp_md *context, struct bpf_sock_tuple *tuple, __u32 size,
                               __u8 protocol, bool ordinary, __u32 seconds) {
    struct bpf_ct_opts options = {.netns_id = BPF_F_CURRENT_NETNS, .l4proto = protocol};
    struct nf_conn *flow = bpf_xdp_ct_lookup(context, tuple, size, &options, sizeof(options));
    if (!flow)
        return options.error == NO_ENTRY ? STATE_ABSENT : STATE_UNASKED;
    bool kept =
        ordinary && is_established(flow, protocol) && !bpf_ct_change_timeout(flow, 1000 * seconds);
    bpf_ct_release(flow);
    return !kept ? STATE_UNASKED : options.dir ? STATE_REPLY : STATE_ORIGINAL;
}

// The packet is TCP or UDP, with its IP header `start` bytes into the frame.
__noinline int ask_conntrack(struct xdp_md *context, __u32 start, __u32 seconds) {
    const void *end = (void *)(long)context->data_end;
    const struct iphdr *ipv4 = (void *)(long)context->data + (start & 0xff);
    const struct ipv6hdr *ipv6 = (const void *)ipv4;
    const struct udphdr *ports = (const void *)(ipv4 + 1);
    struct bpf_sock_tuple tuple = {};
    if ((void *)(ports + 1) > end)
        return STATE_UNASKED;
    if (ipv4->version == 4) {
        tuple.ipv4.saddr = ipv4->saddr;
        tuple.ipv4.daddr = ipv4->daddr;
        tuple.ipv4.sport = ports->source;
        tuple.ipv4.dport = ports->dest;
        __u32 length = bpf_ntohs(ipv4->tot_len) - sizeof(*ipv4);
        bool ordinary = is_ordinary((const void *)ports, end, ipv4->protocol, length);
        return ask(context, &tuple, sizeof(tuple.ipv4), ipv4->protocol, ordinary, seconds);
    }
    ports = (const void *)(ipv6 + 1);
    if ((void *)(ports + 1) > end)
        return STATE_UNASKED;
    __builtin_memcpy(tuple.ipv6.saddr, &ipv6->saddr, sizeof(ipv6->saddr));
    __builtin_memcpy(tuple.ipv6.daddr, &ipv6->daddr, sizeof(ipv6->daddr));
    tuple.ipv6.sport = ports->source;
    tuple.ipv6.dport = ports->dest;
    __u32 length = bpf_ntohs(ipv6->payload_len);
    bool ordinary = is_ordinary((const void *)ports, end, ipv6->nexthdr, length);
    return ask(context, &tuple, sizeof(tuple.ipv6), ipv6->nexthdr, ordinary, seconds);
}
#else
static __always_inline int ask_conntrack(struct xdp_md *context, __u32 start, __u32 seconds) {
    // If clang knew the answer, it would leave out arguments that the verifier expects.
    int state = STATE_UNASKED;
    asm volatile("" : "+r"(state) : "r"(context), "r"(start), "r"(seconds));
    return state;
}
#endif
