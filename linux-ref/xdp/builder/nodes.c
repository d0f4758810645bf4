// SPDX-License-Identifier: Apache-2.0

#include "nodes.h"

#include <string.h>

#define SKIP_LENGTH 31u
#define SLOT_SHIFT (32 - TRIE_STRIDE)

static void unpack_skip(struct nodes *nodes, __u64 word, __u64 *slots) {
    __u32 base = trie_base(word), payload = trie_payload(word), length = payload & SKIP_LENGTH;
    for (int slot = 0; slot < TRIE_SLOTS; slot++)
        slots[slot] = nodes->words[base];
    __u64 *match = &slots[payload >> SLOT_SHIFT];
    if (length == TRIE_STRIDE) {
        *match = nodes->words[base + 1];
        arena_retire(&nodes->arena, base, 2);
    } else {
        // The rest of the skip inherits the block.
        __u32 rest = (payload & ~SKIP_LENGTH) << TRIE_STRIDE | (length - TRIE_STRIDE);
        *match = make_word(TRIE_SKIP, base, rest);
    }
}

void nodes_unpack(struct nodes *nodes, __u64 word, __u64 slots[TRIE_SLOTS]) {
    if (trie_kind(word) == TRIE_LEAF) {
        for (int slot = 0; slot < TRIE_SLOTS; slot++)
            slots[slot] = word;
        return;
    }
    if (trie_kind(word) == TRIE_SKIP) {
        unpack_skip(nodes, word, slots);
        return;
    }
    const __u64 *block = &nodes->words[trie_base(word)];
    bool twig = trie_kind(word) == TRIE_TWIG;
    int run = -1;
    for (int slot = 0; slot < TRIE_SLOTS; slot++) {
        run += trie_payload(word) >> slot & 1;
        slots[slot] = twig ? make_leaf(block[run / 2] >> run % 2 * 32) : block[run];
    }
    arena_retire(&nodes->arena, trie_base(word), twig ? run / 2 + 1 : run + 1);
}

void nodes_drop(struct nodes *nodes, __u64 word) {
    __u64 slots[TRIE_SLOTS];
    const __u64 *below = slots;
    __u32 count = TRIE_SLOTS;
    if (trie_kind(word) == TRIE_LEAF)
        return;
    if (trie_kind(word) == TRIE_WIDE) {
        below = &nodes->words[trie_base(word)];
        count = 1u << trie_payload(word);
        arena_retire(&nodes->arena, trie_base(word), count);
    } else {
        nodes_unpack(nodes, word, slots);
    }
    for (__u32 slot = 0; slot < count; slot++)
        nodes_drop(nodes, below[slot]);
}

// The only slot that differs from the others, which are all one leaf; or -1.
static int lone_slot(const __u64 *slots, __u64 *rest) {
    int lone = -1;
    *rest = slots[0] == slots[1] ? slots[0] : slots[2];
    for (int slot = 0; slot < TRIE_SLOTS; slot++) {
        if (slots[slot] != *rest) {
            if (lone >= 0)
                return -1;
            lone = slot;
        }
    }
    return lone;
}

static __u64 place(struct nodes *nodes, enum trie_kind kind, __u32 payload, const __u64 *block,
                   __u32 size, const __u64 *slots) {
    __u32 base = arena_take(&nodes->arena, size);
    if (base) {
        memcpy(&nodes->words[base], block, size * sizeof(*block));
        return make_word(kind, base, payload);
    }
    for (int slot = 0; slot < TRIE_SLOTS; slot++)
        nodes_drop(nodes, slots[slot]);
    nodes->starved = true;
    return make_leaf(nodes->full);
}

static __u64 pack_skip(struct nodes *nodes, const __u64 *slots, __u32 lone, __u64 rest) {
    __u64 below = slots[lone];
    __u32 payload = trie_payload(below), length = payload & SKIP_LENGTH;
    if (trie_kind(below) == TRIE_SKIP && length < TRIE_MAX_SKIP &&
        nodes->words[trie_base(below)] == rest) {
        __u32 bits = lone << SLOT_SHIFT | (payload & ~SKIP_LENGTH) >> TRIE_STRIDE;
        return make_word(TRIE_SKIP, trie_base(below), bits | (length + TRIE_STRIDE));
    }
    return place(nodes, TRIE_SKIP, lone << SLOT_SHIFT | TRIE_STRIDE, (__u64[]){rest, below}, 2,
                 slots);
}

__u64 nodes_pack(struct nodes *nodes, const __u64 slots[TRIE_SLOTS]) {
    __u64 runs[TRIE_SLOTS + 1], rest;
    __u32 count = 0, starts = 0;
    bool leaves = true;
    for (int slot = 0; slot < TRIE_SLOTS; slot++) {
        if (slot && slots[slot] == slots[slot - 1])
            continue;
        starts |= 1u << slot;
        runs[count++] = slots[slot];
        leaves &= trie_kind(slots[slot]) == TRIE_LEAF;
    }
    if (count == 1)
        return runs[0];
    int lone = count <= 3 ? lone_slot(slots, &rest) : -1;
    if (lone >= 0)
        return pack_skip(nodes, slots, lone, rest);
    if (!leaves)
        return place(nodes, TRIE_BRANCH, starts, runs, count, slots);
    runs[count] = 0;
    for (__u32 pair = 0; 2 * pair < count; pair++)
        runs[pair] = runs[2 * pair] >> 32 | runs[2 * pair + 1];
    return place(nodes, TRIE_TWIG, starts, runs, (count + 1) / 2, slots);
}
