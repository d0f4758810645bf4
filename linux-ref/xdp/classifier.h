// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds the first row of a ternary table that a key matches.
//
// The rows are in blocks. For each byte of the key that a block's rows test, the block has a slice,
// which gives for each value of that byte the rows that allow it. What all the slices allow
// matches. The search ends as soon as no row that is left tests a later byte.
#pragma once

#include "maps.h"

// Beside the values of actions.
#define NOT_IN_BLOCK 1

static __always_inline __u32 lowest_bit(__u64 word) {
    __u64 below = (word & -word) - 1;
    below -= below >> 1 & 0x5555555555555555;
    below = (below & 0x3333333333333333) + (below >> 2 & 0x3333333333333333);
    return ((below + (below >> 4)) & 0x0f0f0f0f0f0f0f0f) * 0x0101010101010101 >> 56;
}

_Static_assert(BLOCK_WORDS == 4, "match_block spells out each word");

// `index` is that of the block's actions, or a stop.
static __always_inline __u32 match_block(const struct firewall_key *key, __u32 index) {
    __u64 a = ~0ULL, b = ~0ULL, c = ~0ULL, d = ~0ULL;
    const struct slice *head = element_of(slices, index), *slice = head;
    if (unlikely(!index || tag_of(index) != TAG_PLAIN || !head))
        return stop(reason_in(index));
#pragma nounroll
    for (__u32 step = 0; step < sizeof(*key); step++) {
        if (unlikely(!(slice = element_of(slices, slice->next))))
            return stop(REASON_SYNCING);
        __u64 offset = slice->offset;
        if (unlikely(offset >= sizeof(*key)))
            return stop(REASON_SYNCING);
        const __u64 *rows = slice->rows[((const __u8 *)key)[offset]], *open = slice->open;
        a &= rows[0];
        b &= rows[1];
        c &= rows[2];
        d &= rows[3];
        if (!((a & open[0]) | (b & open[1]) | (c & open[2]) | (d & open[3])))
            break;
    }
    __u32 first = a ? 0 : b ? 64 : c ? 128 : 192;
    __u64 word = a ?: b ?: c ?: d;
    if (!word)
        return NOT_IN_BLOCK;
    __u32 row = first + lowest_bit(word);
    asm volatile("" : "+r"(row));
    return head->actions[row % BLOCK_ROWS] ?: stop(REASON_SYNCING);
}

__noinline int match_later_block(const struct firewall_key *key, __u32 root, __u32 block) {
    __u32 index = lookup(root, (__u64)block << (64 - ID_BITS), ID_BITS);
    // The first block has the prefix that covers all numbers.
    if (!key || (block && index == lookup(root, 0, ID_BITS)))
        return stop(REASON_SYNCING);
    return match_block(key, index);
}

// `found` is what the blocks before `block` have given.
static __always_inline __u32 classify_from(const struct firewall_key *key, __u32 root, __u32 block,
                                           __u32 found) {
#pragma nounroll
    for (; unlikely(found == NOT_IN_BLOCK) && block < MAX_BLOCKS; block++)
        found = match_later_block(key, root, block);
    return found;
}

// The value of the row's action. Most rulesets take one block, which costs no call.
static __always_inline __u32 classify(const struct firewall_key *key, __u32 root) {
    return classify_from(key, root, 1, match_block(key, lookup(root, 0, ID_BITS)));
}
