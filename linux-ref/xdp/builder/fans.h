// SPDX-License-Identifier: Apache-2.0
// Converts between a fan, which trie.h describes, and the 256 values that it stands for.
#pragma once

#include "nodes.h"
#include "prefixes.h"

#define FAN_SLOTS (1 << TRIE_FAN_BITS)
#define LARGEST_FAN (1 + 2 * TRIE_SLOTS)

// A fan that has no place yet.
struct fan {
    enum trie_kind kind;
    __u32 starts, size;
    __u64 block[LARGEST_FAN];
};

// For the addresses that share their first `depth` bits. `top` is the shortest prefix among them,
// and `value` is that of the prefix around them. False if they do not fit in a fan, or need none.
bool fan_make(struct fan *fan, const struct prefixes *prefixes, const struct prefix *top, int depth,
              __u32 value);
// Whether this word leads to that very fan.
bool fan_is(const struct fan *fan, const struct nodes *nodes, __u64 word);
// With no room, it gives the leaf `full`.
__u64 fan_place(const struct fan *fan, struct nodes *nodes);
