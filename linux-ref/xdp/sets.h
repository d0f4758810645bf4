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

// A `line_finder`.
static __always_inline volatile const __u64 *find_line(const void *lines __attribute__((unused)),
                                                       __u32 index) {
    return (volatile const __u64 *)element_of(sieves, index);
}

// A small table stays in the cache, which its sieve would not. A small trie has no sieves.
static __always_inline bool has_sieve(__u64 word) {
    return trie_kind(word) == TRIE_WIDE && has_several(sieves);
}

static __always_inline bool is_unlisted(__u32 root, __u64 address, bool ipv6) {
    __u64 word = trie_word(root);
    if (!has_sieve(word))
        return !word;
    if (!unlikely(may_be_listed(find_line, NULL, root, address, ipv6)))
        return true;
    // BPF has no prefetch instruction, so this loads what it does not use yet.
    volatile const __u64 *line =
        find_line(NULL, first_line(root) + site_line(aligned(address, ipv6)));
    if (line)
        (void)*line;
    return false;
}

// For next to the route lookup, so that the processor waits for the cache misses of both at once.
static __always_inline __u32 sift(const struct flow *flow, bool ipv6) {
    __u32 source = ipv6 ? IPV6_SOURCE_SETS : IPV4_SOURCE_SETS;
    __u32 destination = ipv6 ? IPV6_DESTINATION_SETS : IPV4_DESTINATION_SETS;
    __u32 unlisted = is_unlisted(source, flow->source[0], ipv6) * UNLISTED_SOURCE |
                     is_unlisted(destination, flow->destination[0], ipv6) * UNLISTED_DESTINATION;
    return unlisted + hidden_zero(flow->length);
}

// The value of an action, or 0 for an address that is in no set.
static __always_inline __u32 lookup_sets(__u32 root, const __u64 *address, bool ipv6) {
    __u64 word = trie_word(root);
    if (has_sieve(word)) {
        __u32 sets = shortcut_sets(find_line, NULL, root, address[0], ipv6);
        if (sets)
            return (__u32)TAG_IN_SETS << TAG_SHIFT | sets;
        if (!line_may_list(find_line, NULL, root, address[0], ipv6))
            return 0;
    }
    return lookup_route(root, address, ipv6);
}
