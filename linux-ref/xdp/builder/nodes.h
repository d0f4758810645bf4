// SPDX-License-Identifier: Apache-2.0
// Converts between a trie word and the 32 slots that it stands for.
#pragma once

#include "arena.h"

struct nodes {
    __u64 *words;
    __u32 size, roots;
    struct arena arena;
    __u32 full;
    bool starved; // set when a node found no room
};

static inline __u64 make_word(enum trie_kind kind, __u32 base, __u32 payload) {
    return (__u64)payload << 32 | base << 3 | kind;
}

static inline __u64 make_leaf(__u32 value) {
    return make_word(TRIE_LEAF, 0, value);
}

// With its leaf.
static inline __u32 fan_words(__u64 kind, __u32 runs) {
    return 2 + ((8 * runs - 1) * trie_fan_pitch(kind) >> 8) / 64;
}

// The block that a word leads to. It is empty for a leaf, and for a word that we cannot have made.
struct block nodes_block(const struct nodes *nodes, __u64 word);
// How wide a root is, or 0 if it is an ordinary word.
int nodes_root_bits(const struct nodes *nodes, __u64 word);
// The slots of a word. For a wide one, a fan, or one that we cannot have made, they are `full`.
void nodes_expand(const struct nodes *nodes, __u64 word, __u64 slots[TRIE_SLOTS]);
// Retires only the word's own block. Its slots then own what was below it.
void nodes_retire(struct nodes *nodes, __u64 word);
// The smallest word for these slots. With no room, it drops them and gives the leaf `full`.
__u64 nodes_pack(struct nodes *nodes, const __u64 slots[TRIE_SLOTS]);
// Retires a word and all below it.
void nodes_drop(struct nodes *nodes, __u64 word);
