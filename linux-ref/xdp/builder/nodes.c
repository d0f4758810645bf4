// SPDX-License-Identifier: Apache-2.0

#include "nodes.h"

#include <string.h>

#define SKIP_LENGTH 31u
#define SLOT_SHIFT (32 - TRIE_STRIDE)
#define WIDEST_ROOT 24
// The words below a node from which it is too costly to lose.
#define LARGE_SUBTREE 1024

static __u32 block_size(__u64 word) {
    __u32 payload = trie_payload(word), length = payload & SKIP_LENGTH;
    __u32 runs = payload & 1 ? trie_run(payload, TRIE_SLOTS - 1) + 1 : 0;
    switch (trie_kind(word)) {
    case TRIE_BRANCH:
        return runs;
    case TRIE_TWIG:
        return (runs + 1) / 2;
    case TRIE_FAN:
    case TRIE_BYTE_FAN:
    case TRIE_BROAD_FAN:
        return runs ? fan_words(word, runs) : 0;
    case TRIE_SKIP:
        return length && length <= TRIE_MAX_SKIP && length % TRIE_STRIDE == 0 ? 2 : 0;
    case TRIE_WIDE:
        return payload && payload <= WIDEST_ROOT ? 1u << payload : 0;
    default:
        return 0;
    }
}

struct block nodes_block(const struct nodes *nodes, __u64 word) {
    struct block block = {trie_base(word), block_size(word)};
    bool inside = block.base >= nodes->roots && block.base + block.size <= nodes->size;
    return inside ? block : (struct block){};
}

int nodes_root_bits(const struct nodes *nodes, __u64 word) {
    return trie_kind(word) == TRIE_WIDE && nodes_block(nodes, word).size ? trie_payload(word) : 0;
}

static void fill(__u64 *slots, __u64 word) {
    for (int slot = 0; slot < TRIE_SLOTS; slot++)
        slots[slot] = word;
}

// The rest of a skip inherits its block.
static bool skips_on(__u64 word) {
    return trie_kind(word) == TRIE_SKIP && (trie_payload(word) & SKIP_LENGTH) != TRIE_STRIDE;
}

void nodes_expand(const struct nodes *nodes, __u64 word, __u64 slots[TRIE_SLOTS]) {
    __u32 kind = trie_kind(word), base = trie_base(word), payload = trie_payload(word);
    if (kind == TRIE_LEAF || kind >= TRIE_WIDE || !nodes_block(nodes, word).size) {
        fill(slots, kind == TRIE_LEAF ? word : make_leaf(nodes->full));
        return;
    }
    const __u64 *block = &nodes->words[base];
    if (kind == TRIE_SKIP) {
        __u32 rest =
            (payload & ~SKIP_LENGTH) << TRIE_STRIDE | ((payload & SKIP_LENGTH) - TRIE_STRIDE);
        fill(slots, block[0]);
        slots[payload >> SLOT_SHIFT] = skips_on(word) ? make_word(TRIE_SKIP, base, rest) : block[1];
        return;
    }
    int run = -1;
    for (int slot = 0; slot < TRIE_SLOTS; slot++) {
        run += payload >> slot & 1;
        slots[slot] = kind == TRIE_TWIG ? make_leaf(block[run / 2] >> run % 2 * 32) : block[run];
    }
}

void nodes_retire(struct nodes *nodes, __u64 word) {
    struct block block = nodes_block(nodes, word);
    if (block.size && !skips_on(word))
        arena_retire(&nodes->arena, block.base, block.size);
}

void nodes_drop(struct nodes *nodes, __u64 word) {
    if (trie_kind(word) == TRIE_LEAF)
        return;
    __u64 slots[TRIE_SLOTS];
    int bits = nodes_root_bits(nodes, word);
    const __u64 *below = bits ? &nodes->words[trie_base(word)] : slots;
    nodes_expand(nodes, word, slots);
    nodes_retire(nodes, word);
    for (__u32 slot = 0; slot < (bits ? 1u << bits : TRIE_SLOTS); slot++)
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

// The words that these slots lead to. It stops counting at `enough`.
static __u32 words_below(const struct nodes *nodes, const __u64 *slots, __u32 enough) {
    __u32 words = 0;
    for (int slot = 0; slot < TRIE_SLOTS && words < enough; slot++) {
        if (trie_kind(slots[slot]) == TRIE_LEAF)
            continue;
        __u64 below[TRIE_SLOTS];
        nodes_expand(nodes, slots[slot], below);
        words += skips_on(slots[slot]) ? 0 : nodes_block(nodes, slots[slot]).size;
        words += words < enough ? words_below(nodes, below, enough - words) : 0;
    }
    return words;
}

// A node with no room takes all below it along, and every update copies the nodes up to the root.
// So the arena keeps headroom for the nodes that have much below them.
static __u64 place(struct nodes *nodes, enum trie_kind kind, __u32 payload, const __u64 *block,
                   __u32 size, const __u64 *slots) {
    __u32 base = arena_take(&nodes->arena, size);
    if (!base && words_below(nodes, slots, LARGE_SUBTREE) >= LARGE_SUBTREE)
        base = arena_take_headroom(&nodes->arena, size);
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
