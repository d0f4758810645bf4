// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Counts the packets and bytes that are forwarded, by interface, adjacency and SID.
#pragma once

#include "parse.h"

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, TALLIES / TALLIES_IN_BLOCK);
    __type(key, __u32);
    __type(value, union tallies);
} tallies SEC(".maps");

static __always_inline union tallies *block_of_tallies(__u32 index) {
    return bpf_map_lookup_elem(&tallies, &index);
}

static __always_inline void add_frame(struct tally *tally, __u32 bytes) {
    tally->packets++;
    tally->bytes += bytes;
}

// The kind's first `in_low` ids start at `low` in the first block, and its others at `high`.
static __always_inline void add_to_tally(union tallies *first, __u32 low, __u32 in_low, __u32 high,
                                         __u64 id, __u32 bytes) {
    asm volatile("" : "+r"(id));
    if (!unlikely(id >= in_low)) {
        add_frame(&first->of[low + id], bytes);
        asm volatile("" ::: "memory"); // or the compiler joins the two ways, at a cost to this
        return;
    }
    union tallies *block = block_of_tallies((high + id) / TALLIES_IN_BLOCK);
    if (!block)
        return;
    asm volatile("" : "+r"(block)); // or the compiler adds to it before it tests it
    add_frame(&block->of[(high + id) % TALLIES_IN_BLOCK], bytes);
}

#define tally(packet, kind, id, bytes)                                                             \
    add_to_tally((packet)->tallies, LOW_##kind, IN_LOW_##kind, HIGH_##kind, id, bytes)

_Static_assert(LOW_RECEIVED * sizeof(struct tally) >=
                       sizeof(struct sampler) + sizeof(struct notes) &&
                   LOW_SIDS + IN_LOW_SIDS <= TALLIES_IN_BLOCK,
               "the parts of the first block do not overlap");

static __always_inline void tally_forwarded(const struct packet *packet, __u32 length, __u32 out,
                                            __u32 adjacency, __u32 out_length) {
    if (packet->counts_packets_only) {
        tally(packet, RECEIVED, packet->interface, 0);
        return;
    }
    tally(packet, RECEIVED, packet->interface, length);
    tally(packet, SENT, out, out_length);
    tally(packet, ADJACENCIES, adjacency, out_length);
}
