// SPDX-License-Identifier: Apache-2.0
// Keeps the flat table, which layout.h describes, equal to the trie that it stands for.
#pragma once

#include "nodes.h"

struct flat {
    __u64 *words; // NULL if there is no flat table
    __u32 root;   // what FLAT_OWNER should say
};

// Takes over words that may be in use.
void flat_open(struct flat *flat, const struct nodes *nodes, __u64 *words);
// Gives the flat table to this trie, if it is free and the trie is a large one of IPv4 routes.
void flat_offer(struct flat *flat, const struct nodes *nodes, __u32 root);
// For a trie that is about to get another root.
void flat_withdraw(struct flat *flat, __u32 root);
// For a slot, of any trie's root, that has just been written.
void flat_follow(const struct flat *flat, const struct nodes *nodes, const __u64 *slot);
// Whether someone else has given it to this trie, or taken it away.
bool flat_is_disputed(const struct flat *flat, __u32 root);
// Whether it is right as far as this slot goes.
bool flat_agrees(const struct flat *flat, const struct nodes *nodes, const __u64 *slot);
