// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Finds the firewall's address sets that a packet's source and destination are in.
#pragma once

#include "parse.h"
#include "sieve.h"

struct line {
    __u64 words[LINE_WORDS];
};

ARRAY(sieves, volatile const struct line);

// The addresses that are known to be in no set.
enum unlisted {
    UNLISTED_SOURCE = 1,
    UNLISTED_DESTINATION = 2,
};

// A `line_finder`. Beside a small trie there is one line, which lets every address through.
static __always_inline volatile const __u64 *find_line(const void *lines __attribute__((unused)),
                                                       __u32 index) {
    return (volatile const __u64 *)element_of(sieves, index);
}

// A small table stays in the cache, which its sieve would not.
static __always_inline __u32 is_unlisted(__u32 root, __u64 address, bool ipv6) {
    __u64 word = trie_word(root);
    if (trie_kind(word) != TRIE_WIDE)
        return !word;
    return may_be_listed(find_line, NULL, root, address, ipv6) ^ 1;
}

// For just after the route lookup, so that the processor waits for the cache misses of both at
// once.
static __always_inline __u32 sift(const struct flow *flow, bool ipv6) {
    __u32 source = ipv6 ? IPV6_SOURCE_SETS : IPV4_SOURCE_SETS;
    __u32 destination = ipv6 ? IPV6_DESTINATION_SETS : IPV4_DESTINATION_SETS;
    return is_unlisted(source, flow->source[0], ipv6) * UNLISTED_SOURCE |
           is_unlisted(destination, flow->destination[0], ipv6) * UNLISTED_DESTINATION;
}

static __always_inline void prefetch_line(__u32 root, __u64 site) {
    if (trie_kind(trie_word(root)) != TRIE_WIDE)
        return;
    volatile const __u64 *line = find_line(NULL, first_line(root) + site_line(site));
    if (line)
        (void)*line;
}

// For an IPv6 flow. BPF has no prefetch instruction, so this loads what it does not use.
static __always_inline void prefetch_sieves(const struct flow *flow) {
    prefetch_line(IPV6_SOURCE_SETS, flow->source[0]);
    prefetch_line(IPV6_DESTINATION_SETS, flow->destination[0]);
}

// The value of an action, or 0 for an address that is in no set.
static __always_inline __u32 lookup_sets(__u32 root, const __u64 *address, bool ipv6) {
    __u64 word = trie_word(root);
    __u32 sets = 0;
    if (trie_kind(word) == TRIE_WIDE)
        sets = shortcut_sets(find_line, NULL, root, address[0], ipv6);
    return sets ? (__u32)TAG_IN_SETS << TAG_SHIFT | sets : lookup_route(root, address, ipv6);
}
