// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Implements the reflector, which checks each packet and sends it round again, and the two XDP
// forwarders that the product is compared with. A ring stays on one core, so its counters need no
// atomics.
#include "bench.h"

#include <linux/in.h>
#include <linux/ip.h>
#include <linux/ipv6.h>
#include <linux/udp.h>

// The UDP payload. All zeros in a packet that is joining the ring.
struct note {
    __u32 buffer; // where the packet lay in memory a lap ago; never 0, as headers come before it
    __u16 hop;    // the gateway that it must be sent to
    __be16 tenant;
} __attribute__((packed));

struct ipv4_frame {
    struct ethhdr eth;
    struct iphdr ip;
    struct udphdr udp;
    struct note note;
} __attribute__((packed, aligned(2)));

struct ipv6_frame {
    struct ethhdr eth;
    struct ipv6hdr ip;
    struct udphdr udp;
    struct note note;
} __attribute__((packed, aligned(2)));

// ring.py has the same layout.
struct ring {
    __u64 entry;    // the link to the contender
    __u64 exit;     // the router's way out, for the forwarder that looks nothing up
    __u64 apart[6]; // another core reads `exit`, so the counters have a cache line of their own
    __u64 joined;
    __u64 laps;  // packets that have come back from the router
    __u64 first; // the laps between which time is taken
    __u64 last;
    __u64 stop; // the lap at which the ring empties
    __u64 started;
    __u64 ended;
    __u64 retired;
    __u64 wrong;
    __u64 copied;
    __u64 owed;      // copies that the generator of a flood has still to make
    __u64 handed_at; // when it made the last of them
    __u64 taken;     // the router's time between the marks
    struct destinations destinations;
} rings[2]; // the second is for a second core

static __always_inline void *frame_of(struct xdp_md *ctx, __u32 size) {
    void *data = (void *)(long)ctx->data;

    return data + size <= (void *)(long)ctx->data_end ? data : NULL;
}

static __always_inline struct ipv4_frame *as_ipv4(struct xdp_md *ctx) {
    struct ipv4_frame *frame = frame_of(ctx, sizeof(*frame));

    return frame && frame->eth.h_proto == bpf_htons(ETH_P_IP) ? frame : NULL;
}

static __always_inline struct ipv6_frame *as_ipv6(struct xdp_md *ctx) {
    struct ipv6_frame *frame = frame_of(ctx, sizeof(*frame));

    return frame && frame->eth.h_proto == bpf_htons(ETH_P_IPV6) ? frame : NULL;
}

// Both MACs, as three words.
union macs {
    struct {
        __u8 to[ETH_ALEN];
        __u8 from[ETH_ALEN];
    };
    __u32 words[3];
};

static __always_inline void set_macs(void *frame, union macs macs) {
    *(union macs *)frame = macs;
}

static __always_inline int has_macs(void *frame, union macs macs) {
    __u32 *words = frame;

    return words[0] == macs.words[0] && words[1] == macs.words[1] && words[2] == macs.words[2];
}

static __always_inline union macs toward_gateway(__u16 hop) {
    return (union macs){.to = GATEWAY_MAC(hop), .from = ROUTER_MAC};
}

// A 32-bit move makes a plain number of the pointer, which older verifiers would not let us shift.
static __always_inline __u32 place_of(struct note *note) {
    __u32 place;

    asm("%0 = %1" : "=w"(place) : "w"((__u32)(long)note));
    return place;
}

// False once the run is over.
static __always_inline int lap(struct ring *ring) {
    __u64 number = ++ring->laps;

    if (number == ring->first)
        ring->started = bpf_ktime_get_ns();
    if (number == ring->last)
        ring->ended = bpf_ktime_get_ns();
    if (number >= ring->stop)
        ring->retired++;
    return number < ring->stop;
}

// Counts a received packet that was to go to `hop`. False once the run is over.
static __always_inline int book(struct ring *ring, void *frame, struct note *note, int header_ok,
                                __u16 hop) {
    if (note->buffer) {
        if (!header_ok || !has_macs(frame, toward_gateway(hop)))
            ring->wrong++;
        // A copy on the way out of the kernel's stack would be a cost that XDP is spared.
        if (note->buffer != place_of(note))
            ring->copied++;
        if (!lap(ring))
            return 0;
    } else {
        ring->joined++;
    }
    set_macs(frame, (union macs){.to = ROUTER_MAC, .from = SENDER_MAC});
    return 1;
}

static __always_inline struct destination *send_on(struct ring *ring, struct note *note) {
    struct destination *next = next_destination(&ring->destinations);

    *note = (struct note){.buffer = place_of(note), .hop = next->hop};
    return next;
}

// The packet's next destination, or NULL once the run is over.
static __always_inline struct destination *turn(struct ring *ring, void *frame, struct note *note,
                                                int header_ok) {
    return book(ring, frame, note, header_ok, note->hop) ? send_on(ring, note) : NULL;
}

// With `roving`, a packet's last destination becomes its source.
static __always_inline int reflect_in(struct ring *ring, struct xdp_md *ctx, int roving) {
    struct ipv4_frame *ipv4 = as_ipv4(ctx);
    struct ipv6_frame *ipv6 = as_ipv6(ctx);
    struct destination *next;

    if (ipv4) {
        next = turn(ring, ipv4, &ipv4->note,
                    ipv4->ip.ttl == TTL - 1 && header_sum((void *)ipv4 + ETH_HLEN) == 0xffff);
        if (!next)
            return XDP_DROP;
        if (roving && ipv4->ip.daddr)
            ipv4->ip.saddr = ipv4->ip.daddr;
        ipv4->ip.daddr = next->address[0];
        ipv4->ip.ttl = TTL;
        ipv4->ip.check = 0;
        ipv4->ip.check = ~header_sum((void *)ipv4 + ETH_HLEN);
        return bpf_redirect(ring->entry, 0);
    }
    // The router's own ND and MLD, which are multicast, share the link.
    if (ipv6 && !(ipv6->eth.h_dest[0] & 1)) {
        next = turn(ring, ipv6, &ipv6->note, ipv6->ip.hop_limit == TTL - 1);
        if (!next)
            return XDP_DROP;
        if (roving && ipv6->ip.daddr.in6_u.u6_addr32[0])
            ipv6->ip.saddr = ipv6->ip.daddr;
        __builtin_memcpy(&ipv6->ip.daddr, next->address, sizeof(next->address));
        ipv6->ip.hop_limit = TTL;
        return bpf_redirect(ring->entry, 0);
    }
    return XDP_DROP;
}

SEC("xdp")
int reflect(struct xdp_md *ctx) {
    return reflect_in(rings, ctx, 0);
}

SEC("xdp")
int reflect_roving(struct xdp_md *ctx) {
    return reflect_in(rings, ctx, 1);
}

// A flood never comes back. So a few frames circle on a link of their own, and each lap sends
// copies of them to the router. ring.py fills this with that link, and with the router's once for
// each copy.
#define COPIES 7

struct {
    __uint(type, BPF_MAP_TYPE_DEVMAP);
    __uint(max_entries, COPIES + 1);
    __type(key, __u32);
    __type(value, struct bpf_devmap_val);
} copies SEC(".maps");

// The generator and the router take turns on one core, so all the time from the last copy of a turn
// until the next turn is counted as the router's.
SEC("xdp")
int flood(struct xdp_md *ctx __attribute__((unused))) {
    if (rings->handed_at && rings->started && !rings->ended)
        rings->taken += bpf_ktime_get_ns() - rings->handed_at;
    rings->handed_at = 0;
    if (!lap(rings))
        return XDP_DROP;
    rings->owed += COPIES;
    return bpf_redirect_map(&copies, 0, BPF_F_BROADCAST);
}

// The rig's limit for a flood.
SEC("xdp")
int drop_blindly(struct xdp_md *ctx __attribute__((unused))) {
    return XDP_DROP;
}

// Gives each copy the next address of the list as its source.
SEC("xdp/devmap")
int flood_source(struct xdp_md *ctx) {
    struct destination *next = next_destination(&rings->destinations);
    struct ipv4_frame *ipv4 = as_ipv4(ctx);
    struct ipv6_frame *ipv6 = as_ipv6(ctx);

    if (ipv4) {
        ipv4->ip.saddr = next->address[0];
        ipv4->ip.check = 0;
        ipv4->ip.check = ~header_sum((void *)ipv4 + ETH_HLEN);
    } else if (ipv6) {
        __builtin_memcpy(&ipv6->ip.saddr, next->address, sizeof(next->address));
    }
    if (!--rings->owed)
        rings->handed_at = bpf_ktime_get_ns();
    return XDP_PASS;
}

// A veth with two queues picks one by the same parity.
SEC("xdp")
int reflect_by_core(struct xdp_md *ctx) {
    if (bpf_get_smp_processor_id() & 1)
        return reflect_in(rings + 1, ctx, 0);
    return reflect_in(rings, ctx, 0);
}

#define DELAYS (1 << 16)

// The nanoseconds of each timed lap. ring.py has the same layout.
struct {
    __u64 sent;
    __u32 laps[DELAYS];
} delays SEC(".data.delays");

// For a ring of one packet. Its own work falls outside the time that it takes.
SEC("xdp")
int reflect_timed(struct xdp_md *ctx) {
    __u64 arrived = bpf_ktime_get_ns(), number = rings->laps;
    int verdict = reflect_in(rings, ctx, 0);

    if (verdict != XDP_REDIRECT)
        return verdict;
    if (number >= rings->first && number < rings->last)
        delays.laps[(number - rings->first) & (DELAYS - 1)] = arrived - delays.sent;
    delays.sent = bpf_ktime_get_ns();
    return verdict;
}

// The gateway's two reflectors, with the addresses of tenants.py. A note's `hop` is a site here.
#define HOST bpf_htonl(0x0a000002)
#define FABRIC_HOP 0
#define HOST_HOP 1

struct tenant_packet {
    struct iphdr ip;
    struct udphdr udp;
    struct note note;
} __attribute__((packed, aligned(2)));

struct tagged_frame {
    struct ethhdr eth;
    __be16 vlan;
    __be16 ether_type;
    struct tenant_packet inner;
} __attribute__((packed, aligned(2)));

struct tunnelled_frame {
    struct ethhdr eth;
    struct ipv6hdr ip;
    struct tenant_packet inner;
} __attribute__((packed, aligned(2)));

static __always_inline struct tagged_frame *as_tagged(struct xdp_md *ctx) {
    struct tagged_frame *frame = frame_of(ctx, sizeof(*frame));

    if (!frame || frame->eth.h_proto != bpf_htons(ETH_P_8021Q) || frame->eth.h_dest[0] & 1)
        return NULL;
    return frame;
}

// Makes the frame one from the next tenant's host.
static __always_inline void send_as_tenant(struct tagged_frame *frame) {
    struct tenant_packet *inner = &frame->inner;
    struct destination *next = send_on(rings, &inner->note);

    frame->vlan = inner->note.tenant = bpf_htons(bpf_ntohl(next->address[1]));
    inner->ip.saddr = HOST;
    inner->ip.daddr = next->address[0];
    inner->ip.ttl = TTL;
    inner->ip.check = 0;
    inner->ip.check = ~header_sum(inner);
}

SEC("xdp")
int reflect_access(struct xdp_md *ctx) {
    struct tagged_frame *frame = as_tagged(ctx);

    if (!frame)
        return XDP_DROP;
    struct tenant_packet *inner = &frame->inner;
    int right = frame->vlan == inner->note.tenant && frame->ether_type == bpf_htons(ETH_P_IP) &&
                inner->ip.daddr == HOST && inner->ip.ttl == TTL - 1 && header_sum(inner) == 0xffff;
    if (!book(rings, frame, &inner->note, right, HOST_HOP))
        return XDP_DROP;
    send_as_tenant(frame);
    return bpf_redirect(ctx->ingress_ifindex, 0);
}

SEC("xdp")
int reflect_fabric(struct xdp_md *ctx) {
    struct tunnelled_frame *frame = frame_of(ctx, sizeof(*frame));

    if (!frame || frame->eth.h_proto != bpf_htons(ETH_P_IPV6) || frame->eth.h_dest[0] & 1)
        return XDP_DROP;
    struct tenant_packet *inner = &frame->inner;
    int right = frame->ip.daddr.in6_u.u6_addr16[3] == bpf_htons(inner->note.hop) &&
                frame->ip.daddr.in6_u.u6_addr16[7] == inner->note.tenant &&
                frame->ip.nexthdr == IPPROTO_IPIP && frame->ip.hop_limit == TTL - 1 &&
                inner->ip.ttl == TTL && header_sum(inner) == 0xffff;
    if (!book(rings, frame, &inner->note, right, FABRIC_HOP))
        return XDP_DROP;
    // The reply, from that site to the same tenant here.
    frame->ip.saddr.in6_u.u6_addr16[3] = frame->ip.daddr.in6_u.u6_addr16[3];
    frame->ip.daddr.in6_u.u6_addr16[3] = 0;
    inner->ip.saddr = inner->ip.daddr;
    inner->ip.daddr = HOST;
    return bpf_redirect(ctx->ingress_ifindex, 0);
}

// For tenants that are routed, with no tunnel, to gateways on one VLAN. As in tenants.py.
#define UPLINK_VLAN 1

SEC("xdp")
int reflect_uplink(struct xdp_md *ctx) {
    struct tagged_frame *frame = as_tagged(ctx);

    if (!frame)
        return XDP_DROP;
    struct tenant_packet *inner = &frame->inner;
    int right = frame->vlan == bpf_htons(UPLINK_VLAN) && frame->ether_type == bpf_htons(ETH_P_IP) &&
                inner->ip.ttl == TTL - 1 && header_sum(inner) == 0xffff;
    if (!book(rings, frame, &inner->note, right, inner->note.hop))
        return XDP_DROP;
    send_as_tenant(frame);
    return bpf_redirect(rings->entry, 0);
}

// RFC 1624, for a change of one in the TTL.
static __always_inline void decrement_ttl(struct ipv4_frame *frame) {
    __u32 check = frame->ip.check + bpf_htons(0x0100);

    frame->ip.check = check + (check >= 0xffff);
    frame->ip.ttl--;
}

// The router's ways out, by ifindex. The product redirects through such a map too, which is faster.
struct {
    __uint(type, BPF_MAP_TYPE_DEVMAP_HASH);
    __uint(max_entries, 4096);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(__u32));
} exits SEC(".maps");

// The least that a forwarder on bpf_fib_lookup can do: no VLANs, screening or counters.
SEC("xdp")
int forward_by_fib(struct xdp_md *ctx) {
    struct bpf_fib_lookup query = {.ifindex = ctx->ingress_ifindex};
    struct ipv4_frame *ipv4 = as_ipv4(ctx);
    struct ipv6_frame *ipv6 = as_ipv6(ctx);
    struct ethhdr *eth;

    if (ipv4 && ipv4->ip.ttl > 1) {
        query.family = AF_INET;
        query.tot_len = bpf_ntohs(ipv4->ip.tot_len);
        query.ipv4_src = ipv4->ip.saddr;
        query.ipv4_dst = ipv4->ip.daddr;
        if (bpf_fib_lookup(ctx, &query, sizeof(query), FIB_FLAGS))
            return XDP_PASS;
        decrement_ttl(ipv4);
        eth = (void *)ipv4;
    } else if (ipv6 && ipv6->ip.hop_limit > 1) {
        query.family = AF_INET6;
        query.tot_len = sizeof(ipv6->ip) + bpf_ntohs(ipv6->ip.payload_len);
        __builtin_memcpy(query.ipv6_src, &ipv6->ip.saddr, sizeof(query.ipv6_src));
        __builtin_memcpy(query.ipv6_dst, &ipv6->ip.daddr, sizeof(query.ipv6_dst));
        if (bpf_fib_lookup(ctx, &query, sizeof(query), FIB_FLAGS))
            return XDP_PASS;
        ipv6->ip.hop_limit--;
        eth = (void *)ipv6;
    } else {
        return XDP_PASS;
    }
    __builtin_memcpy(eth->h_dest, query.dmac, ETH_ALEN);
    __builtin_memcpy(eth->h_source, query.smac, ETH_ALEN);
    return bpf_redirect_map(&exits, query.ifindex, 0);
}

// The rig's limit: it reads the right hop from the packet, and so passes the same checks.
SEC("xdp")
int forward_blindly(struct xdp_md *ctx) {
    struct ipv4_frame *ipv4 = as_ipv4(ctx);
    struct ipv6_frame *ipv6 = as_ipv6(ctx);

    if (ipv4) {
        decrement_ttl(ipv4);
        set_macs(ipv4, toward_gateway(ipv4->note.hop));
    } else if (ipv6) {
        ipv6->ip.hop_limit--;
        set_macs(ipv6, toward_gateway(ipv6->note.hop));
    } else {
        return XDP_PASS;
    }
    return bpf_redirect_map(&exits, rings->exit, 0);
}

char LICENSE[] SEC("license") = "Dual BSD/GPL";
