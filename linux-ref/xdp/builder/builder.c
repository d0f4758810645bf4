// SPDX-License-Identifier: Apache-2.0
// Keeping the shared tries equal to the prefixes.
//
// No node that a packet can reach is ever written to. An update copies the nodes on the paths that
// changed, and publishes each copy with one store into a root.

#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "nodes.h"
#include "prefixes.h"

struct table {
    __u32 tree;
    __u32 count;
    __u8 key_bytes;
    bool starved;
};

struct builder {
    struct nodes nodes;
    struct prefixes prefixes;
    struct table *tables;
    __u32 size;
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

static const struct prefix *prefix_at(const struct builder *builder, __u32 index) {
    return index ? &builder->prefixes.pool[index] : NULL;
}

// Takes in the prefix that is the region itself, if there is one.
static struct region enter(struct region region) {
    const struct prefix *top = region.top;
    if (!top || top->length != region.depth)
        return region;
    if (top->value)
        region.value = top->value;
    if (region.staleness != NOTHING_STANDS && (top->changed || top->value))
        region.staleness = top->changed ? VALUE_CHANGED : ONLY_DIRTY;
    return region;
}

static struct region half(const struct builder *builder, struct region region, int side) {
    const struct prefix *top = region.top;
    if (top && top->length == region.depth)
        region.top = prefix_at(builder, top->child[side]);
    else if (top && key_bit(top->key, region.depth) != side)
        region.top = NULL;
    region.depth++;
    return enter(region);
}

static __u64 rebuild(struct builder *builder, __u64 old, struct region region);

// Brings the 2^bits slots of a region up to date. Those that are `live` are being read meanwhile.
static void refresh(struct builder *builder, __u64 *slots, int bits, struct region region,
                    bool live) {
    if (region.staleness == ONLY_DIRTY && !(region.top && region.top->dirty))
        return;
    if (bits) {
        refresh(builder, slots, bits - 1, half(builder, region, 0), live);
        refresh(builder, slots + (1 << (bits - 1)), bits - 1, half(builder, region, 1), live);
        return;
    }
    __atomic_store_n(slots, rebuild(builder, *slots, region), __ATOMIC_RELEASE);
    if (live)
        arena_published(&builder->nodes.arena);
}

static __u64 rebuild(struct builder *builder, __u64 old, struct region region) {
    const struct prefix *top = region.top;
    if (!top || (top->length == region.depth && !top->child[0] && !top->child[1])) {
        nodes_drop(&builder->nodes, old);
        return make_leaf(region.value);
    }
    __u64 slots[TRIE_SLOTS];
    nodes_unpack(&builder->nodes, old, slots);
    refresh(builder, slots, TRIE_STRIDE, region, false);
    return nodes_pack(&builder->nodes, slots);
}

// The root's width for a number of prefixes. Each makes a level end at /24, or for IPv6 at /48.
static int root_bits(__u64 count, int key_bytes) {
    int bits = count >= 1 << 17 ? 19 : count >= 1 << 12 ? 14 : count >= 1 << 7 ? 9 : 0;
    return bits && key_bytes == 16 ? bits - 1 : bits;
}

// Replaces the whole table by one with a root of another width. False if there is no room for it.
static bool regrow(struct builder *builder, __u64 *root, int bits, struct region all) {
    struct nodes *nodes = &builder->nodes;
    __u64 old = *root, new = make_leaf(0), *slots = &new;
    if (bits) {
        __u32 base = arena_take(&nodes->arena, 1u << bits);
        if (!base)
            return false;
        slots = memset(&nodes->words[base], 0, sizeof(__u64) << bits);
        new = make_word(TRIE_WIDE, base, bits);
    }
    all.staleness = NOTHING_STANDS;
    refresh(builder, slots, bits, all, false);
    __atomic_store_n(root, new, __ATOMIC_RELEASE);
    nodes_drop(nodes, old);
    arena_published(&nodes->arena);
    return true;
}

static void publish(struct builder *builder, __u32 index, enum staleness staleness) {
    struct table *table = &builder->tables[index];
    __u64 *root = &builder->nodes.words[index];
    struct region all = enter((struct region){prefix_at(builder, table->tree), 0, 0, staleness});
    int bits = trie_kind(*root) == TRIE_WIDE ? trie_payload(*root) : 0;
    int wanted = root_bits(table->count, table->key_bytes);
    // A root narrows only once the table is well below its size, so that one route cannot flap it.
    bool resize = wanted > bits || root_bits(4ULL * table->count, table->key_bytes) < bits;

    builder->nodes.starved = table->starved && table->count && staleness != NOTHING_STANDS;
    if (!((resize || !table->count) && regrow(builder, root, wanted, all)))
        refresh(builder, bits ? &builder->nodes.words[trie_base(*root)] : root, bits, all, true);
    table->starved = builder->nodes.starved;
    prefixes_settle(&builder->prefixes, &table->tree);
}

int builder_update(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                   const __u32 *values, __u32 count) {
    struct table *table = &builder->tables[root];
    if (!prefixes_reserve(&builder->prefixes, count))
        return -1;
    table->key_bytes = key_bytes;
    for (__u32 i = 0; i < count; i++) {
        const __u8 *bytes = (const __u8 *)prefixes + (size_t)i * (key_bytes + 1);
        key128 key = 0;
        for (__u32 byte = 0; byte < key_bytes; byte++)
            key |= (key128)bytes[byte] << (120 - 8 * byte);
        __u32 old =
            prefixes_set(&builder->prefixes, &table->tree, key, bytes[key_bytes], values[i]);
        table->count += (values[i] != 0) - (old != 0);
    }
    publish(builder, root, ONLY_DIRTY);
    return 0;
}

void builder_retry(struct builder *builder, __u32 root) {
    publish(builder, root, NOTHING_STANDS);
}

int builder_starved(const struct builder *builder, __u32 root) {
    return builder->tables[root].starved;
}

static __u32 count_left_out(const struct builder *builder, __u32 root, __u32 index) {
    const struct prefix *prefix = prefix_at(builder, index);
    if (!prefix)
        return 0;
    const struct nodes *nodes = &builder->nodes;
    __u32 found = trie_lookup(nodes->words, builder->size, root, prefix->key >> 64, prefix->key);
    return (prefix->value && found == nodes->full) +
           count_left_out(builder, root, prefix->child[0]) +
           count_left_out(builder, root, prefix->child[1]);
}

__u32 builder_left_out(const struct builder *builder, __u32 root) {
    return count_left_out(builder, root, builder->tables[root].tree);
}

__u32 builder_used_words(const struct builder *builder) {
    return builder->nodes.arena.used;
}

struct builder *builder_new(__u64 *words, __u32 size, __u32 roots, __u32 full,
                            void (*grace)(void)) {
    struct builder *builder = calloc(1, sizeof(*builder));
    if (!builder)
        return NULL;
    builder->size = size;
    builder->nodes.words = words;
    builder->nodes.full = full;
    builder->tables = calloc(roots, sizeof(struct table));
    if (builder->tables && arena_open(&builder->nodes.arena, size, roots, grace))
        return builder;
    builder_free(builder);
    return NULL;
}

void builder_free(struct builder *builder) {
    arena_close(&builder->nodes.arena);
    free(builder->prefixes.pool);
    free(builder->tables);
    free(builder);
}
