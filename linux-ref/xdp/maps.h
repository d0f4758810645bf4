// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Declares the maps, and looks values up in them.
#pragma once

#include <stdbool.h>

#include "arrays.h"
#include "reasons.h"
#include "trie.h"

#include <bpf/bpf_core_read.h>

// Keeps the code of a forwarded packet in one straight line.
#define unlikely(condition) __builtin_expect(!!(condition), 0)

// A field of one of the kernel's structs, for a tracepoint's program.
#define read_field(type, base, offset)                                                             \
    ({                                                                                             \
        type field = 0;                                                                            \
        bpf_probe_read_kernel(&field, sizeof(field), (void *)(base) + (offset));                   \
        field;                                                                                     \
    })

ARRAY(trie, volatile const __u64);
ARRAY(records, const union record);
ARRAY(slices, const struct slice);

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct control);
} control SEC(".maps");

struct counts {
    __u64 packets[COUNTS_IN_BLOCK];
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, COUNTS / COUNTS_IN_BLOCK);
    __type(key, __u32);
    __type(value, struct counts);
} counts SEC(".maps");

// The links that run the program. The kernel itself deletes one that leaves the namespace.
struct {
    __uint(type, BPF_MAP_TYPE_DEVMAP_HASH);
    __uint(max_entries, MAX_LINKS);
    __uint(key_size, sizeof(__u32));
    __uint(value_size, sizeof(__u32));
} present SEC(".maps");

struct upper_key {
    __u32 ifindex;
    __u16 vlan;
    __u8 mac[6];
};

// The ifindex that Linux routes a frame on, unless it is the one that the frame came with.
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, 4 * INTERFACE_IDS);
    __uint(key_size, sizeof(struct upper_key));
    __uint(value_size, sizeof(__u32));
} upper_links SEC(".maps");

// By the ifindex of the way out. The controller makes the entries.
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, MAX_LINKS);
    __type(key, __u32);
    __type(value, struct losses);
} losses SEC(".maps");

// What the controller has written, for the next controller. No packet reads it.
struct {
    __uint(type, BPF_MAP_TYPE_HASH);
    __uint(map_flags, BPF_F_NO_PREALLOC);
    __uint(max_entries, LEDGER_PAGES);
    __uint(key_size, sizeof(__u64));
    __uint(value_size, LEDGER_PAGE_BYTES);
} ledger SEC(".maps");

// Writing to a map of maps waits for every running program to finish. That is this one's only use:
// after a write, no packet can still be in a node that was unlinked before it.
struct grace_token {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, __u32);
} grace_token SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
    __uint(max_entries, 1);
    __uint(key_size, 4);
    __uint(value_size, 4);
    __array(values, struct grace_token);
} grace SEC(".maps");

static __always_inline __u32 tag_of(__u32 value) {
    return value >> TAG_SHIFT;
}

static __always_inline __u32 id_of(__u32 value) {
    return value & ID_MASK;
}

static __always_inline __u32 stop(__u32 reason) {
    return (__u32)TAG_STOP << TAG_SHIFT | reason;
}

static __always_inline __u64 trie_word(__u32 index) {
    volatile const __u64 *word = element_of(trie, index);
    return unlikely(!word) ? 0 : *word;
}

// The root of a table's scope.
#define scope_word(table, scope)                                                                   \
    ({                                                                                             \
        volatile const __u64 *root = element_after(trie, table, scope);                            \
        unlikely(!root) ? 0 : *root;                                                               \
    })

// A `trie_loader`.
static __always_inline __u64 load_word(const void *words __attribute__((unused)), __u32 byte) {
    volatile const __u64 *word = element_with(trie, byte);
    return unlikely(!word) ? 0 : *word;
}

// With the kernel's return mitigations a call costs more than a short lookup. But the verifier
// walks every level of every inline copy, so only the levels that most packets reach are inline.
#define INLINE_LEVELS 10

// Since Linux 6.9 it takes a small part of the steps, and more can be inline.
#ifdef PORTABLE
#define has_steps_to_spare() false
#else
enum bpf_map_type___of_6_9 {
    BPF_MAP_TYPE_ARENA___of_6_9,
};
#define has_steps_to_spare()                                                                       \
    bpf_core_enum_value_exists(enum bpf_map_type___of_6_9, BPF_MAP_TYPE_ARENA___of_6_9)
#endif

__noinline int follow_to_the_end(__u64 word, __u64 high, __u64 low) {
    struct trie_key key = {high, low};
    return trie_payload(trie_follow(load_word, NULL, word, &key, TRIE_MAX_LEVELS, true));
}

// For a key of a few bits, in a table that has no fans.
static __always_inline __u32 follow(__u64 word, __u64 key, int key_bits) {
    if (unlikely(!(__u32)word))
        return trie_payload(word);
    int levels = (key_bits + TRIE_STRIDE - 1) / TRIE_STRIDE;
    return trie_payload(
        trie_follow(load_word, NULL, word, &(struct trie_key){key, 0}, levels, false));
}

static __always_inline __u32 lookup(__u32 root, __u64 key, int key_bits) {
    return follow(trie_word(root), key, key_bits);
}

// For the lookups that few packets need.
static __always_inline __u32 lookup_by_call(__u32 root, const __u64 *address) {
    return follow_to_the_end(trie_word(root), address[0], address[1]);
}

// For a table of hosts or SIDs, whose keys go deep.
static __always_inline __u32 lookup_address(__u32 root, const __u64 *address, bool ipv6) {
    struct trie_key key = {address[0], ipv6 ? address[1] : 0};
    if (!has_steps_to_spare())
        return follow_to_the_end(trie_word(root), key.high, key.low);
    int levels = ipv6 ? INLINE_LEVELS : TRIE_IPV4_LEVELS;
    __u64 word = trie_follow(load_word, NULL, trie_word(root), &key, levels, false);
    return ipv6 && unlikely((__u32)word) ? (__u32)follow_to_the_end(word, key.high, key.low)
                                         : trie_payload(word);
}

// For any table of addresses. It makes a call unless the root has the answer.
static __always_inline __u32 lookup_in_root(__u32 root, const __u64 *address, bool ipv6) {
    __u64 word = trie_word(root), high = address[0];
    __u64 first = trie_kind(word) == TRIE_WIDE ? trie_in_wide(load_word, NULL, word, high) : word;
    return unlikely((__u32)first) ? (__u32)follow_to_the_end(word, high, ipv6 ? address[1] : 0)
                                  : trie_payload(first);
}

// For a large table of routes or of sets. Gives a nexthop's id, or a greater number for any other
// value.
static __always_inline __u64 lookup_nexthop(__u32 root, const __u64 *address, bool ipv6) {
    struct trie_key key = {address[0], ipv6 ? address[1] : 0};
    int levels = ipv6 ? INLINE_LEVELS : TRIE_IPV4_LEVELS;
    __u64 word = trie_descend(load_word, NULL, trie_word(root), &key, levels, true);
    if (!unlikely(trie_kind(word) < TRIE_FAN)) {
        __u64 id = trie_fan_id(load_word, NULL, word, key.high);
        if (!unlikely(!id))
            return id;
        word = load_word(NULL, word);
    }
    word = trie_finish(load_word, NULL, word, key.high, false);
    __u32 found = trie_payload(word);
    if (ipv6 && unlikely(trie_kind(word) != TRIE_LEAF))
        found = follow_to_the_end(word, key.high, key.low);
    return found ^ TRIE_FAN_TAG;
}

// The same, which gives the value.
static __always_inline __u32 lookup_route(__u32 root, const __u64 *address, bool ipv6) {
    return lookup_nexthop(root, address, ipv6) ^ TRIE_FAN_TAG;
}

// For a table whose whole key is the scope.
#define lookup_scope(table, scope) trie_payload(scope_word(table, scope))

// NULL for a miss or a stop.
static __always_inline const union record *record_at(__u32 index) {
    return unlikely(index - 1 >= RECORDS - 1) ? NULL : element_of(records, index);
}

// The reason that a value gives in place of what a packet needs.
static __always_inline __u32 reason_in(__u32 value) {
    return tag_of(value) == TAG_STOP && id_of(value) ? id_of(value) : REASON_SYNCING;
}

static __always_inline bool is_closed(const struct control *settings, __u32 interface) {
    return unlikely(settings->closed[interface % INTERFACE_IDS]);
}

static __always_inline struct port *port_of(struct control *settings, __u32 ifindex) {
    return &settings->ports[ifindex % PORT_SCOPES];
}

static __always_inline void count(__u32 counter) {
    __u32 index = counter / COUNTS_IN_BLOCK;
    struct counts *block = bpf_map_lookup_elem(&counts, &index);
    if (unlikely(!block))
        return;
    block->packets[counter % COUNTS_IN_BLOCK]++;
}
