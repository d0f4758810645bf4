// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Defines the sieves, for BPF and for user space. Each stands before one table of address sets. It
// answers for most addresses from the cache, and for most others with one miss, where the trie
// takes one for each level.
//
// Each prefix sets some bits, so an address whose bits are all clear is in no set. A short prefix
// has them in a small bitmap. Any other has them in the cache line of its site, which is a /24 or
// a /48, and again in a summary that is small enough to stay in the cache. The line also holds
// shortcuts, which give the sets of prefixes with no other inside.
#pragma once

#include <stdbool.h>

#include "constants.h"
#include "trie.h"

enum {
    SIEVES = IPV6_DESTINATION_SETS - IPV4_SOURCE_SETS + 1,
    LINE_WORDS = 8,
    LINE_BITS = 64 * LINE_WORDS,
    FIRST_SHORTCUT = 4, // the words before it have the line's bits
    SITE_LINES = 1 << 16,
    BITMAP_BITS = 1 << 22, // in the lines after those
    FIRST_SUMMARY = SITE_LINES + BITMAP_BITS / LINE_BITS,
    SUMMARY_ORDER = 15, // it has two to this power of words
    SIEVE_LINES = FIRST_SUMMARY + (1 << SUMMARY_ORDER) / LINE_WORDS,
    // No sieve has the first line, so that a map of one line has no part of any.
    ALL_SIEVES_LINES = 1 + SIEVES * SIEVE_LINES,
};

// A prefix sets a bit for each block that it overlaps. Its length decides which size of block.
enum {
    TOP_LENGTH = 20,
    ALLOCATION_LENGTH = 32, // for IPv6 alone
    SITE_LENGTH = 48,
    // With so many zeros before it, an IPv4 address is aligned: its site is where IPv6 has it.
    IPV4_SHIFT = 24,
};

// A shortcut has a prefix's first 32 bits, those after its site, and a one that marks their end.
// Its line stands for the bits between. The sets are in the low bits.
enum {
    SHORTCUT_SET_BITS = 15,
    LONGEST_SHORTCUT = 64,
};

// From here on, an address is the first 64 bits of one.
TRIE_INLINE __u64 aligned(__u64 address, bool ipv6) {
    return ipv6 ? address : address >> IPV4_SHIFT;
}

// A /28 or a /56, aligned.
TRIE_INLINE int subnet_length(bool ipv6) {
    return ipv6 ? 56 : 52;
}

TRIE_INLINE __u64 sieve_hash(__u64 address, int length) {
    return (address >> (64 - length)) * 0x9e3779b97f4a7c15;
}

TRIE_INLINE __u32 first_line(__u32 root) {
    return 1 + (root - IPV4_SOURCE_SETS) * SIEVE_LINES;
}

TRIE_INLINE __u32 top_bit(__u64 address) {
    return address >> (64 - TOP_LENGTH);
}

TRIE_INLINE __u32 allocation_bit(__u64 address) {
    return ((sieve_hash(address, TOP_LENGTH) >> 42) + (address >> (64 - ALLOCATION_LENGTH))) %
           BITMAP_BITS;
}

// The next six take an aligned address.
TRIE_INLINE __u32 site_line(__u64 address) {
    return ((sieve_hash(address, 32) >> 48) + (address >> (64 - SITE_LENGTH))) % SITE_LINES;
}

TRIE_INLINE __u32 site_bit(__u64 address) {
    return sieve_hash(address, 32) >> 40 & 127;
}

TRIE_INLINE __u32 subnet_bit(__u64 address, bool ipv6) {
    return 128 + (sieve_hash(address, subnet_length(ipv6)) >> 57);
}

TRIE_INLINE __u32 summary_word(__u64 address) {
    return sieve_hash(address, SITE_LENGTH) >> (64 - SUMMARY_ORDER);
}

// Two bits of that word, for the site or for the subnet.
TRIE_INLINE __u64 summary_bits(__u64 address, int length) {
    __u64 hash = sieve_hash(address, length);
    return 1ULL << (hash >> 43 & 63) | 1ULL << (hash >> 37 & 63);
}

TRIE_INLINE __u64 shortcut_key(__u64 address) {
    return address >> 32 << 32 | (address & 0xffff) << 16;
}

// All ones if the shortcut covers the address that has this key, else 0.
TRIE_INLINE __u64 shortcut_covers(__u64 shortcut, __u64 key) {
    __u64 prefix = shortcut >> SHORTCUT_SET_BITS, end = prefix & -prefix;
    return (__s64)(((shortcut ^ key) >> SHORTCUT_SET_BITS) - 2 * end) >> 63;
}

// Gives a line of `lines`, or NULL beyond their end.
typedef volatile const __u64 *(*line_finder)(const void *lines, __u32 index);

TRIE_INLINE __u64 bit_of(volatile const __u64 *line, __u32 bit) {
    return line[bit % LINE_BITS / 64] >> bit % 64 & 1;
}

TRIE_INLINE __u64 bitmap_has(line_finder find, const void *lines, __u32 root, __u32 bit) {
    volatile const __u64 *line = find(lines, first_line(root) + SITE_LINES + bit / LINE_BITS);
    return __builtin_expect(!line, 0) ? 1 : bit_of(line, bit);
}

TRIE_INLINE __u64 bitmaps_have(line_finder find, const void *lines, __u32 root, __u64 address,
                               bool ipv6) {
    return bitmap_has(find, lines, root, top_bit(address)) |
           (ipv6 ? bitmap_has(find, lines, root, allocation_bit(address)) : 0);
}

// The first test, which reads no line of a site.
TRIE_INLINE bool may_be_listed(line_finder find, const void *lines, __u32 root, __u64 address,
                               bool ipv6) {
    __u64 site = aligned(address, ipv6);
    __u32 word = summary_word(site);
    volatile const __u64 *line = find(lines, first_line(root) + FIRST_SUMMARY + word / LINE_WORDS);
    if (__builtin_expect(!line, 0))
        return true;
    __u64 clear = ~line[word % LINE_WORDS];
    return !(clear & summary_bits(site, SITE_LENGTH)) ||
           !(clear & summary_bits(site, subnet_length(ipv6))) ||
           bitmaps_have(find, lines, root, address, ipv6);
}

// The second, which still sorts out most addresses when a set is large enough to fill the summary.
TRIE_INLINE bool line_may_list(line_finder find, const void *lines, __u32 root, __u64 address,
                               bool ipv6) {
    __u64 site = aligned(address, ipv6);
    volatile const __u64 *line = find(lines, first_line(root) + site_line(site));
    return !line || bit_of(line, site_bit(site)) | bit_of(line, subnet_bit(site, ipv6)) |
                        bitmaps_have(find, lines, root, address, ipv6);
}

// The address's sets, or 0 if only the trie knows them.
TRIE_INLINE __u32 shortcut_sets(line_finder find, const void *lines, __u32 root, __u64 address,
                                bool ipv6) {
    __u64 site = aligned(address, ipv6), found = 0;
    volatile const __u64 *line = find(lines, first_line(root) + site_line(site));
    for (int word = FIRST_SHORTCUT; line && word < LINE_WORDS; word++) {
        __u64 shortcut = line[word], covers = shortcut_covers(shortcut, shortcut_key(site));
        // While the line changes, an old shortcut and a new one may both be seen.
        found = (found & ~covers) | (shortcut & covers);
    }
    return found % (1 << SHORTCUT_SET_BITS);
}
