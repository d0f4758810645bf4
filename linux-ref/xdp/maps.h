// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// The maps, and lookups in them.
#pragma once

#include <linux/bpf.h>
#include <stdbool.h>

#include <bpf/bpf_helpers.h>

#include "layout.h"
#include "reasons.h"
#include "trie.h"

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, DIRECTORY_WORDS); // the controller sets the real size
    __type(key, __u32);
    __type(value, __u64);
} trie SEC(".maps");

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, RECORDS);
    __type(key, __u32);
    __type(value, union record);
} records SEC(".maps");

// Set by each packet and cleared by the controller, which keeps the neighbours in use fresh.
struct adjacency_use {
    __u8 used[ADJACENCY_IDS];
};

struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(map_flags, BPF_F_MMAPABLE);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct adjacency_use);
} adjacency_use SEC(".maps");

struct verdicts {
    __u64 packets[REASON_COUNT];
};

struct {
    __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY);
    __uint(max_entries, 1);
    __type(key, __u32);
    __type(value, struct verdicts);
} verdicts SEC(".maps");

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

static __always_inline __u32 extra_of(__u32 value) {
    return value >> EXTRA_SHIFT & EXTRA_MASK;
}

static __always_inline __u32 stop(__u32 reason) {
    return (__u32)TAG_STOP << TAG_SHIFT | reason;
}

static __always_inline __u64 load_word(const void *map, __u32 index) {
    volatile const __u64 *word = bpf_map_lookup_elem((void *)map, &index);
    return word ? *word : 0;
}

// Inline, because with the kernel's return mitigations a call costs more than a short lookup.
static __always_inline __u32 follow(__u64 word, __u64 high, __u64 low) {
    return trie_follow(load_word, &trie, word, high, low);
}

static __always_inline __u32 lookup(__u32 root, __u64 high, __u64 low) {
    __u64 word = load_word(&trie, root);
    return trie_kind(word) == TRIE_LEAF ? trie_payload(word) : follow(word, high, low);
}

// For a table whose whole key is the scope.
static __always_inline __u32 lookup_scope(__u32 root) {
    return trie_payload(load_word(&trie, root));
}

static __always_inline const union record *record_at(__u32 index) {
    return bpf_map_lookup_elem(&records, &index);
}
