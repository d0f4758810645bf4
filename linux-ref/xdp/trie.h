// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Defines the compressed multibit trie's words and its lookup, for BPF and for user space.
//
// Everything is one array of 64-bit words. A word holds all that is needed to take the next step,
// so each level costs one load, and one aligned store publishes a whole new subtree.
//
//   63        32 31       3 2    0
//   |  payload  |   base   | kind |
#pragma once

#include <linux/types.h>

enum trie_kind {
    // The payload is the value. The word 0 is a miss.
    TRIE_LEAF,
    // 32 slots. Bit i of the payload is set if slot i starts a run, and base has a word a run.
    TRIE_BRANCH,
    // A branch whose slots are all leaves. Base has their values, two to a word.
    TRIE_TWIG,
    // The payload has up to 25 key bits at its top and their count at its bottom. Base has the leaf
    // for a key that differs, and then the word for one that matches.
    TRIE_SKIP,
    // The root of a large table. The payload is a number of key bits, and base has a word a slot.
    TRIE_WIDE,
};

enum {
    TRIE_STRIDE = 5,
    TRIE_SLOTS = 1 << TRIE_STRIDE,
    TRIE_MAX_SKIP = 25,
    TRIE_MAX_LEVELS = 26,
};

#define TRIE_INLINE static inline __attribute__((always_inline))

TRIE_INLINE __u32 trie_kind(__u64 word) {
    return word & 7;
}

TRIE_INLINE __u32 trie_base(__u64 word) {
    return (__u32)word >> 3;
}

TRIE_INLINE __u32 trie_payload(__u64 word) {
    return word >> 32;
}

// The run that a slot is in. BPF has no popcount instruction.
TRIE_INLINE __u32 trie_run(__u32 starts, __u32 slot) {
    __u32 bits = starts << (TRIE_SLOTS - 1 - slot);
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return (((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 24) - 1;
}

// What is left of a key, left-aligned in 128 bits.
struct trie_key {
    __u64 high, low;
};

TRIE_INLINE void trie_consume(struct trie_key *key, __u32 bits) {
    key->high = key->high << bits | key->low >> (64 - bits);
    key->low <<= bits;
}

// Follows a key down from a word, and gives the leaf, or the word reached after so many levels
// below a wide root. `load` reads `words`.
TRIE_INLINE __u64 trie_follow(__u64 (*load)(const void *, __u32), const void *words, __u64 word,
                              struct trie_key *key, int levels) {
    if (trie_kind(word) == TRIE_WIDE) {
        __u32 bits = trie_payload(word) & 31;
        word = load(words, trie_base(word) + (key->high >> (64 - bits)));
        trie_consume(key, bits);
    }
#ifdef __clang__
#pragma nounroll
#endif
    for (int level = 0; level < levels; level++) {
        __u32 payload = trie_payload(word), kind = trie_kind(word);
        if (kind == TRIE_BRANCH) {
            __u32 run = trie_run(payload, key->high >> (64 - TRIE_STRIDE));
            trie_consume(key, TRIE_STRIDE);
            word = load(words, trie_base(word) + run);
        } else if (kind == TRIE_SKIP) {
            __u32 bits = payload & 31;
            __u32 difference = (payload ^ (__u32)(key->high >> 32)) >> (32 - bits);
            // A jump, which the processor predicts, keeps the next load from waiting for this.
            if (difference)
                return load(words, trie_base(word));
            trie_consume(key, bits);
            word = load(words, trie_base(word) + 1);
        } else {
            break;
        }
    }
    if (trie_kind(word) == TRIE_TWIG) {
        __u32 run = trie_run(trie_payload(word), key->high >> (64 - TRIE_STRIDE));
        return load(words, trie_base(word) + run / 2) >> run % 2 * 32 << 32;
    }
    return word;
}
