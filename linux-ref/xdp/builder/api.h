// SPDX-License-Identifier: Apache-2.0
// The trie builder, as the controller calls it. The controller reads this file as C declarations.
//
// A prefix is `key_bytes` of address and one byte of length. The value 0 means no route.
#pragma once

#include <linux/types.h>

struct builder;

struct range {
    __u64 high; // where it starts, left-aligned in 128 bits; it ends where the next one starts
    __u64 low;
    __u64 value;
};

// Builds in `words`, which must be zero and whose first `roots` are the tables' roots. `grace` must
// return only when every lookup that was under way has ended. Addresses that find no room get the
// value `full`.
struct builder *builder_new(__u64 *words, __u32 size, __u32 roots, __u32 full, void (*grace)(void));
void builder_free(struct builder *builder);

// Sets or removes prefixes. A lookup meanwhile gives an address's old value or its new one.
// Returns -1, having changed nothing, if the process is out of memory.
int builder_update(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                   const __u32 *values, __u32 count);

// Whether the table ran out of room, and then how many of its prefixes start at a `full` address.
int builder_starved(const struct builder *builder, __u32 root);
__u32 builder_left_out(const struct builder *builder, __u32 root);
// Builds a starved table again, in whatever room there is now.
void builder_retry(struct builder *builder, __u32 root);

__u32 builder_used_words(const struct builder *builder);

// These read `words` alone, which may be corrupt. `trie_ranges` writes up to `room` ranges, and
// returns how many there are.
__u32 trie_lookup(const __u64 *words, __u32 size, __u32 root, __u64 high, __u64 low);
__u64 trie_ranges(const __u64 *words, __u32 size, __u32 root, struct range *ranges, __u64 room);
