// SPDX-License-Identifier: Apache-2.0
// Keeps the sieves, which sieve.h describes.
//
// A bit too many or a shortcut too few costs only time. So before a prefix is published, its bits
// are set and the shortcuts around it are withdrawn. Bits are cleared later, many at once.
#pragma once

#include "prefixes.h"
#include "sieve.h"

// The making of a sieve afresh, beside the one in use. Changes meanwhile go to both.
struct sweep {
    __u64 *words; // NULL unless one is under way
    key128 key;   // with `length`, the first prefix that it has yet to take in
    int length;
    bool filled;
    __u32 copied; // of its words, into the sieve in use
};

struct sieve {
    __u64 *words; // NULL if the table has no sieve
    bool ipv6;
    // The bits of the present prefixes, and of those removed since the last sweep, with repeats.
    __u64 wanted, stale;
    struct sweep sweep;
};

// For a prefix whose value is about to change.
void sieve_prepare(struct sieve *sieve, key128 key, int length, __u32 old, __u32 value);
// For one that has been published, and may be NULL.
void sieve_offer(struct sieve *sieve, const struct prefix *prefix);
// Does a few milliseconds of a sweep, if one is under way or so many bits are stale that one is
// worth its cost. Returns whether it did.
bool sieve_sweep_some(struct sieve *sieve, const struct prefixes *prefixes, __u32 tree,
                      void (*grace)(void));
// Makes it afresh from the prefixes of this tree, all at once.
void sieve_sweep(struct sieve *sieve, const struct prefixes *prefixes, __u32 tree,
                 void (*grace)(void));
// Whether it has the bits of the prefixes from `top` down that are shorter than `limit`.
bool sieve_has_bits(const struct sieve *sieve, const struct prefixes *prefixes,
                    const struct prefix *top, int limit);
// Whether each shortcut of this line stands for a prefix of the tree.
bool sieve_line_agrees(const struct sieve *sieve, const struct prefixes *prefixes, __u32 tree,
                       __u32 line);
