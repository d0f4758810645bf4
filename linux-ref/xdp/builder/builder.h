// SPDX-License-Identifier: Apache-2.0
// Defines the builder's state, and the walk over a table's prefixes that builds or checks it.
#pragma once

#include "api.h"
#include "fans.h"
#include "prefixes.h"
#include "sieves.h"

struct table {
    __u32 tree;
    __u32 count;
    __u8 key_bytes;
    __u8 least_bits; // of its root, unless it is empty
    bool starved;
    bool cramped; // its root could not change width, for lack of room
};

struct builder {
    struct nodes nodes;
    struct sieve sieves[SIEVES + 1]; // the last is empty, and stands for any other table's
    bool fanning;                    // the table that is being built may have fans
    bool retrying;                   // only what was left out can change
    struct prefixes prefixes;
    struct table *tables;
    __u64 count; // of the prefixes in all tables
};

enum staleness {
    ONLY_DIRTY,     // the words are right except under dirty prefixes
    VALUE_CHANGED,  // and except where they inherit from a shorter prefix
    NOTHING_STANDS, // the words say nothing
};

// The addresses that share their first `depth` bits.
struct region {
    const struct prefix *top; // the shortest prefix inside it, if any
    int depth;
    __u32 value; // that of the longest prefix around it
    enum staleness staleness;
};

static inline const struct prefix *prefix_at(const struct builder *builder, __u32 index) {
    return index ? &builder->prefixes.pool[index] : NULL;
}

static inline struct sieve *sieve_of(struct builder *builder, __u32 root) {
    return &builder->sieves[root - IPV4_SOURCE_SETS < SIEVES ? root - IPV4_SOURCE_SETS : SIEVES];
}

static inline bool is_of_routes(__u32 root) {
    return root - MAIN_IPV4_ROUTES < 4 * TABLE_IDS;
}

// The program looks for fans only in these.
static inline bool has_fans(__u32 root) {
    return is_of_routes(root) || root - IPV4_SOURCE_SETS < SIEVES;
}

static inline void sweep(struct builder *builder, __u32 root) {
    sieve_sweep(sieve_of(builder, root), &builder->prefixes, builder->tables[root].tree,
                builder->nodes.arena.grace);
}

// Takes in the prefix that is the region itself, if there is one.
static inline struct region enter(struct region region) {
    const struct prefix *top = region.top;
    if (!top || top->length != region.depth)
        return region;
    if (top->value)
        region.value = top->value;
    if (region.staleness != NOTHING_STANDS && (top->changed || top->value))
        region.staleness = top->changed ? VALUE_CHANGED : ONLY_DIRTY;
    return region;
}

static inline struct region half(const struct builder *builder, struct region region, int side) {
    const struct prefix *top = region.top;
    if (top && top->length == region.depth)
        region.top = prefix_at(builder, top->child[side]);
    else if (top && key_bit(top->key, region.depth) != side)
        region.top = NULL;
    region.depth++;
    return enter(region);
}

static inline struct region whole(const struct builder *builder, __u32 root,
                                  enum staleness staleness) {
    return enter((struct region){prefix_at(builder, builder->tables[root].tree), 0, 0, staleness});
}

// Whether all its addresses have one value.
static inline bool is_uniform(struct region region) {
    const struct prefix *top = region.top;
    return !top || (top->length == region.depth && !top->child[0] && !top->child[1]);
}

// For a region that is not uniform. False if it does not fit in a fan.
static inline bool as_fan(const struct builder *builder, struct region region, struct fan *fan) {
    return fan_make(fan, &builder->prefixes, region.top, region.depth, region.value);
}
