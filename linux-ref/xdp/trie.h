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
#include <stdbool.h>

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
    // The last 8 bits of a route, in one load. Each of 32 slots has eight ids, and the payload
    // marks their runs. Base has the leaf for the id 0, and then the runs' ids, twelve to a word.
    TRIE_FAN,
    // The same for greater ids: eight to a word, or four.
    TRIE_BYTE_FAN,
    TRIE_BROAD_FAN,
};

enum {
    TRIE_STRIDE = 5,
    TRIE_SLOTS = 1 << TRIE_STRIDE,
    TRIE_FAN_BITS = 8,
    TRIE_FAN_TAG = 1 << 30, // what makes a value of a fan's id
    TRIE_MAX_SKIP = 25,
    TRIE_IPV4_LEVELS = 7,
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

// Eight times the runs that have started by a slot. BPF has no popcount instruction.
TRIE_INLINE __u32 trie_bytes_through(__u32 starts, __u32 slot) {
    __u32 bits = starts << (TRIE_SLOTS - 1 - slot);
    bits -= bits >> 1 & 0x55555555;
    bits = (bits & 0x33333333) + (bits >> 2 & 0x33333333);
    return ((bits + (bits >> 4)) & 0x0f0f0f0f) * 0x01010101 >> 21;
}

// The run that a slot is in.
TRIE_INLINE __u32 trie_run(__u32 starts, __u32 slot) {
    return trie_bytes_through(starts, slot) / 8 - 1;
}

// What is left of a key, left-aligned in 128 bits.
struct trie_key {
    __u64 high, low;
};

TRIE_INLINE void trie_consume(struct trie_key *key, __u32 bits) {
    key->high = key->high << bits | key->low >> (64 - bits);
    key->low <<= bits;
}

// Reads the word that has a byte. The low half of a word is thus the place of its base as it
// stands.
typedef __u64 (*trie_loader)(const void *words, __u32 byte);

// How far apart a fan's ids are, in 256ths of a bit. Twelve ids of five bits are spread evenly over
// each word, so that one product gives an id's word and its place there, and none straddles two.
TRIE_INLINE __u64 trie_fan_pitch(__u64 kind) {
    return (0x1000ULL << 48 | 0x800ULL << 32 | 0x556ULL << 16) >> kind % 4 * 16 & 0xffff;
}

// The id that a fan has for the first bits of `key`.
TRIE_INLINE __u64 trie_fan_id(trie_loader load, const void *words, __u64 word, __u64 key) {
    __u64 pitch = trie_fan_pitch(word), within = key >> (64 - TRIE_FAN_BITS) | ~7ULL;
    __u64 runs = trie_bytes_through(trie_payload(word), key >> (64 - TRIE_STRIDE));
    __u64 bit = (runs + within) * pitch >> 8;
    __u64 shift = bit % 64, mask = (1ULL << (pitch >> 8)) - 1;
    __asm__ volatile("" : "+r"(shift), "+r"(mask)); // so that they come before the load
    return load(words, (word | 7) + 1 + bit / 8) >> shift & mask;
}

// The slot of a wide root for the first bits of `key`.
TRIE_INLINE __u64 trie_in_wide(trie_loader load, const void *words, __u64 word, __u64 key) {
    return load(words, word + 8 * (key >> (-trie_payload(word) & 63)));
}

// Follows a key down from a word to a leaf, a twig or a fan, or for so many levels below a wide
// root. Only tables of routes and sets have `fans`.
TRIE_INLINE __u64 trie_descend(trie_loader load, const void *words, __u64 word,
                               struct trie_key *key, int levels, bool fans) {
    if (__builtin_expect(trie_kind(word) == TRIE_WIDE, 1)) {
        __u32 bits = trie_payload(word) & 63;
        word = trie_in_wide(load, words, word, key->high);
        // Most keys end here, and most IPv4 routes in the fan that comes next.
        if (!fans && __builtin_expect(!(__u32)word, 1))
            return word;
        trie_consume(key, bits);
        if (fans && levels <= TRIE_IPV4_LEVELS && __builtin_expect(trie_kind(word) >= TRIE_FAN, 1))
            return word;
    }
#ifdef __clang__
#pragma nounroll
#endif
    for (int level = 0; level < levels; level++) {
        __u32 payload = trie_payload(word);
        if (trie_kind(word) == TRIE_BRANCH) {
#ifndef PORTABLE
            // The child is mostly in its block's first line, which is fetched while bits are
            // counted.
            if (fans)
                load(words, word);
#endif
            __u32 runs = trie_bytes_through(payload, key->high >> (64 - TRIE_STRIDE));
            trie_consume(key, TRIE_STRIDE);
            word = load(words, word - 8 + runs);
        } else if (trie_kind(word) == TRIE_SKIP) {
            __u32 bits = payload & 31;
            __u32 difference = (payload ^ (__u32)(key->high >> 32)) >> (32 - bits);
            // A jump, which the processor predicts, keeps the next load from waiting for this.
            if (difference)
                return load(words, word);
            trie_consume(key, bits);
            word = load(words, word + 8);
        } else {
            break;
        }
    }
    return word;
}

// The leaf that a twig or a fan has for the first bits of `key`. Any other word stays as it is.
TRIE_INLINE __u64 trie_finish(trie_loader load, const void *words, __u64 word, __u64 key,
                              bool fans) {
    if (fans && trie_kind(word) >= TRIE_FAN) {
        __u64 id = trie_fan_id(load, words, word, key);
        return __builtin_expect(!id, 0) ? load(words, word) : (TRIE_FAN_TAG | id) << 32;
    }
    if (trie_kind(word) == TRIE_TWIG) {
        __u32 run = trie_run(trie_payload(word), key >> (64 - TRIE_STRIDE));
        return load(words, word + run / 2 * 8) >> run % 2 * 32 << 32;
    }
    return word;
}

TRIE_INLINE __u64 trie_follow(trie_loader load, const void *words, __u64 word, struct trie_key *key,
                              int levels, bool fans) {
    word = trie_descend(load, words, word, key, levels, fans);
    if (!fans && __builtin_expect(!(__u32)word, 1))
        return word;
    return trie_finish(load, words, word, key->high, fans);
}
