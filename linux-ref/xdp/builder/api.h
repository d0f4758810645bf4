// SPDX-License-Identifier: Apache-2.0
// Declares the trie builder's interface. The controller reads this file as C declarations.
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

// Builds in `words`, which must be zero or claimed, and whose first `roots` are the tables' roots.
// `grace` must return only when every lookup that was under way has ended. Addresses that find no
// room get the value `full`.
struct builder *builder_new(__u64 *words, __u32 size, __u32 roots, __u32 full, void (*grace)(void));
void builder_free(struct builder *builder);

// The least width of a table's root from its next update on, from 6 to 18 bits, or 0.
void builder_widen(struct builder *builder, __u32 root, __u32 bits);
// Before any prefix is set: the words of the sieves, which may be in use.
void builder_sift(struct builder *builder, __u64 *words);
__u32 sieves_size(void);

// Sets or removes prefixes. A lookup meanwhile gives an address's old value or its new one.
// Returns -1, having changed nothing, if the process is out of memory.
int builder_update(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                   const __u32 *values, __u32 count);

// Does a few milliseconds of clearing the sieves of removed prefixes. Returns whether any was due.
int builder_sweep(struct builder *builder);
// Whether its next step may wait for a grace period. One that begins after this answer serves too.
int builder_sweep_needs_grace(struct builder *builder);

// Sets retired words aside, and returns whether there were enough for that. They may be freed after
// a grace period that begins later. A caller who keeps doing this spares updates their own waits.
int builder_set_aside(struct builder *builder);
void builder_free_set_aside(struct builder *builder);

// Whether the table ran out of room, and then how many of its prefixes start at a `full` address.
int builder_starved(const struct builder *builder, __u32 root);
__u32 builder_left_out(const struct builder *builder, __u32 root);
// Builds a starved table again, in whatever room there is now.
void builder_retry(struct builder *builder, __u32 root);

__u32 builder_used_words(const struct builder *builder);
__u64 builder_prefixes(const struct builder *builder);

// Writes up to `capacity` of a table's prefixes in order, from the one that follows `after`, or
// from the first if that is NULL. Returns how many.
__u32 builder_list(const struct builder *builder, __u32 root, const char *after, char *prefixes,
                   __u32 *values, __u32 capacity);
// The first table from `root` on that has prefixes or a root, or the number of roots if none has.
__u32 builder_next_table(const struct builder *builder, __u32 root);

// Taking over words that are being read. `builder_recall` sets prefixes and writes no trie.
// `builder_claim` waits for a grace period, and then takes the words that a root leads to as used
// and all others as free.
int builder_recall(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                   const __u32 *values, __u32 count);
void builder_claim(struct builder *builder);
// Compares some of a table's words with its prefixes, starting at the place 0. Returns the place to
// go on from, or one of these.
enum {
    CHECK_AGREES = 0,
    CHECK_DIFFERS = -1,
};
long builder_check(struct builder *builder, __u32 root, long place);
// Builds a table with no regard to its old words, which stay taken until `builder_claim`.
void builder_replace(struct builder *builder, __u32 root);

// Stores a word outside the tries, so that a packet which reads it sees all that was written
// before.
void publish_word(__u64 *word, __u64 value);

// The sets that a sieve gives for an address, which may be none.
enum {
    SIEVE_UNSURE = -1,
};
int sieve_lookup(const __u64 *words, __u32 root, __u64 high);

// These read `words` alone, which may be corrupt. `trie_ranges` writes up to `capacity` ranges, and
// returns how many there are.
__u32 trie_lookup(const __u64 *words, __u32 size, __u32 root, __u64 high, __u64 low);
__u64 trie_ranges(const __u64 *words, __u32 size, __u32 root, struct range *ranges, __u64 capacity);
