// SPDX-License-Identifier: Apache-2.0
// Updates the shared tries to match the prefixes.
//
// No node that a packet can reach is ever written to. An update copies the nodes on the paths that
// changed, and publishes each copy with one store into a root.

#include <stdlib.h>
#include <string.h>

#include "builder.h"

// An IPv6 host route alone in its /16 takes five skips, a fan, and a slot in the node above them.
#define MOST_WORDS_PER_PREFIX 16
#define LARGE_BATCH 256
#define PIECE 16

static __u64 rebuild(struct builder *builder, __u64 old, struct region region);

// Brings the 2^bits slots of a region up to date. Those that are `live` are being read meanwhile.
static void refresh(struct builder *builder, __u64 *slots, int bits, struct region region,
                    bool live) {
    if (region.staleness == ONLY_DIRTY && !(region.top && region.top->dirty))
        return;
    // Going on would put a few small nodes in the last gaps, at the cost of their parents' copies.
    if (builder->retrying && builder->nodes.starved)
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
    if (is_uniform(region)) {
        nodes_drop(&builder->nodes, old);
        return make_leaf(region.value);
    }
    struct nodes *nodes = &builder->nodes;
    struct fan fan;
    if (builder->fanning && as_fan(builder, region, &fan)) {
        if (fan_is(&fan, nodes, old))
            return old;
        nodes_drop(nodes, old);
        return fan_place(&fan, nodes);
    }
    if (trie_kind(old) >= TRIE_FAN) {
        nodes_retire(nodes, old);
        old = make_leaf(nodes->full);
        region.staleness = NOTHING_STANDS;
    }
    __u64 before[TRIE_SLOTS], slots[TRIE_SLOTS];
    nodes_expand(nodes, old, before);
    memcpy(slots, before, sizeof(slots));
    refresh(builder, slots, TRIE_STRIDE, region, false);
    // An unchanged node is kept, since a full arena has no room for a copy of a whole table.
    bool is_node = trie_kind(old) != TRIE_WIDE && nodes_block(nodes, old).size;
    if (is_node && !memcmp(slots, before, sizeof(slots)))
        return old;
    nodes_retire(nodes, old);
    return nodes_pack(nodes, slots);
}

// The root's width for a number of prefixes. Each makes a fan or a level end at /24, or for IPv6 at
// /48. A table of sets has a wide root only once it is worth its sieve.
static int root_bits(const struct table *table, __u32 root, __u64 count) {
    bool ipv6 = table->key_bytes == 16;
    int bits = count >= 1 << 17 ? 19 : count >= 1 << 12 ? 14 : count >= 1 << 7 ? 9 : 0;
    // Widening rebuilds the table in one step, and a set's sparse addresses make that dearer.
    __u64 large = is_of_routes(root) ? 1 << 13 : 1 << 12;
    if (has_fans(root))
        bits = count >= large ? 16 : count >= 1 << 7 ? 11 : 0;
    if (!bits && !ipv6 && count >= 1 << 4 && is_of_routes(root))
        bits = 1;
    bits -= bits && ipv6;
    return count && bits < table->least_bits ? table->least_bits : bits;
}

// Replaces the whole table by one with a root of another width. False if there is no room for it,
// which includes room for every prefix while the old table can still be kept.
static bool regrow(struct builder *builder, __u64 *root, __u64 old, int bits, struct region all) {
    struct nodes *nodes = &builder->nodes;
    __u64 new = make_leaf(0), *slots = &new;
    if (bits) {
        __u32 base = arena_take(&nodes->arena, 1u << bits);
        if (!base)
            return false;
        slots = memset(&nodes->words[base], 0, sizeof(__u64) << bits);
        new = make_word(TRIE_WIDE, base, bits);
    }
    all.staleness = NOTHING_STANDS;
    bool was_starved = nodes->starved;
    nodes->starved = false;
    refresh(builder, slots, bits, all, false);
    if (nodes->starved && trie_kind(old) != TRIE_LEAF) {
        nodes_drop(nodes, new);
        arena_published(&nodes->arena);
        nodes->starved = was_starved;
        return false;
    }
    __atomic_store_n(root, new, __ATOMIC_RELEASE);
    nodes_drop(nodes, old);
    arena_published(&nodes->arena);
    return true;
}

// Errs on the safe side, so that a copy which has failed is not tried again at each update.
static bool has_room_for_a_copy(const struct builder *builder, const struct table *table,
                                int bits) {
    const struct arena *arena = &builder->nodes.arena;
    __u64 most = (__u64)table->count * MOST_WORDS_PER_PREFIX, all = arena->used - arena->reserved;
    return (most < all ? most : all) + (1u << bits) <= arena_spare(arena);
}

static void publish(struct builder *builder, __u32 index, enum staleness staleness) {
    struct table *table = &builder->tables[index];
    __u64 *root = &builder->nodes.words[index];
    struct region all = whole(builder, index, staleness);
    int bits = nodes_root_bits(&builder->nodes, *root);
    int wanted = root_bits(table, index, table->count);
    // A root narrows only once the table is well below its size, so that one route cannot flap it.
    bool resize = wanted > bits || root_bits(table, index, 4ULL * table->count) < bits;
    resize = resize && (!table->cramped || has_room_for_a_copy(builder, table, wanted));

    builder->fanning = has_fans(index);
    builder->nodes.starved = table->starved && table->count && staleness != NOTHING_STANDS;
    bool regrown = (resize || !table->count) && regrow(builder, root, *root, wanted, all);
    table->cramped = !regrown && (table->cramped || resize);
    builder->retrying = staleness == NOTHING_STANDS;
    if (!regrown)
        refresh(builder, bits ? &builder->nodes.words[trie_base(*root)] : root, bits, all, true);
    builder->retrying = false;
    table->starved = builder->nodes.starved;
    prefixes_commit(&builder->prefixes, &table->tree);
}

static int note(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                const __u32 *values, __u32 count) {
    struct table *table = &builder->tables[root];
    if (!prefixes_reserve(&builder->prefixes, count))
        return -1;
    table->key_bytes = key_bytes;
    for (__u32 i = 0; i < count; i++) {
        const __u8 *bytes = (const __u8 *)prefixes + (size_t)i * (key_bytes + 1);
        key128 key = key_of(bytes, key_bytes);
        __u32 old =
            prefixes_set(&builder->prefixes, &table->tree, key, bytes[key_bytes], values[i]);
        int gained = (values[i] != 0) - (old != 0);
        table->count += gained;
        builder->count += gained;
        sieve_prepare(sieve_of(builder, root), key, bytes[key_bytes], old, values[i]);
    }
    return 0;
}

int builder_recall(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                   const __u32 *values, __u32 count) {
    if (note(builder, root, key_bytes, prefixes, values, count))
        return -1;
    prefixes_commit(&builder->prefixes, &builder->tables[root].tree);
    return 0;
}

static void offer_shortcuts(struct builder *builder, __u32 root, const char *prefixes,
                            __u32 count) {
    struct sieve *sieve = sieve_of(builder, root);
    const struct table *table = &builder->tables[root];
    for (__u32 i = 0; sieve->words && i < count; i++) {
        const __u8 *bytes = (const __u8 *)prefixes + (size_t)i * (table->key_bytes + 1);
        key128 key = key_of(bytes, table->key_bytes);
        sieve_offer(sieve,
                    prefixes_find(&builder->prefixes, table->tree, key, bytes[table->key_bytes]));
    }
}

int builder_update(struct builder *builder, __u32 root, __u32 key_bytes, const char *prefixes,
                   const __u32 *values, __u32 count) {
    // Nothing that an update retires is free before it is published, so a tight arena takes a
    // large batch in pieces.
    bool tight = arena_spare(&builder->nodes.arena) < (__u64)count * MOST_WORDS_PER_PREFIX;
    __u32 step = tight && builder->tables[root].count && count > LARGE_BATCH ? PIECE : count,
          done = 0;
    do {
        __u32 size = count - done < step ? count - done : step;
        const char *piece = prefixes + (size_t)done * (key_bytes + 1);
        if (note(builder, root, key_bytes, piece, values + done, size))
            return -1;
        publish(builder, root, ONLY_DIRTY);
        done += size;
    } while (done < count);
    offer_shortcuts(builder, root, prefixes, count);
    return 0;
}

int builder_sweep(struct builder *builder) {
    for (__u32 root = IPV4_SOURCE_SETS;
         root < IPV4_SOURCE_SETS + SIEVES && root < builder->nodes.roots; root++)
        if (sieve_sweep_some(sieve_of(builder, root), &builder->prefixes,
                             builder->tables[root].tree, builder->nodes.arena.grace))
            return true;
    return false;
}

int builder_sweep_needs_grace(struct builder *builder) {
    for (__u32 root = IPV4_SOURCE_SETS;
         root < IPV4_SOURCE_SETS + SIEVES && root < builder->nodes.roots; root++) {
        const struct sweep *sweep = &sieve_of(builder, root)->sweep;
        if (sweep->words && sweep->filled && !sweep->copied)
            return true;
    }
    return false;
}

void builder_retry(struct builder *builder, __u32 root) {
    publish(builder, root, NOTHING_STANDS);
}

void builder_replace(struct builder *builder, __u32 index) {
    struct table *table = &builder->tables[index];
    __u64 *root = &builder->nodes.words[index];
    struct region all = whole(builder, index, NOTHING_STANDS);
    sweep(builder, index);
    builder->fanning = has_fans(index);
    builder->nodes.starved = false;
    if (!regrow(builder, root, make_leaf(0), root_bits(table, index, table->count), all))
        regrow(builder, root, make_leaf(0), 0, all);
    table->starved = builder->nodes.starved;
}

void publish_word(__u64 *word, __u64 value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

void builder_widen(struct builder *builder, __u32 root, __u32 bits) {
    builder->tables[root].least_bits = bits;
}

_Static_assert(OTHER_IPV6_ROUTES == MAIN_IPV4_ROUTES + 3 * TABLE_IDS &&
                   TRIE_FAN_TAG == TAG_USE_NEXTHOP << TAG_SHIFT,
               "the tables of routes have consecutive roots, and their ids fit in fans");
_Static_assert(SIEVES == 4 && IPV6_SOURCE_SETS == IPV4_SOURCE_SETS + 2,
               "the four tables of sets have consecutive roots, those of IPv4 first");

void builder_sift(struct builder *builder, __u64 *words) {
    for (__u32 root = IPV4_SOURCE_SETS; root < IPV4_SOURCE_SETS + SIEVES; root++)
        *sieve_of(builder, root) = (struct sieve){.words = &words[first_line(root) * LINE_WORDS],
                                                  .ipv6 = root >= IPV6_SOURCE_SETS};
}

int builder_starved(const struct builder *builder, __u32 root) {
    return builder->tables[root].starved;
}

static __u32 count_left_out(const struct builder *builder, __u32 root, __u32 index) {
    const struct prefix *prefix = prefix_at(builder, index);
    if (!prefix)
        return 0;
    const struct nodes *nodes = &builder->nodes;
    __u32 found = trie_lookup(nodes->words, nodes->size, root, prefix->key >> 64, prefix->key);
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

int builder_set_aside(struct builder *builder) {
    return arena_set_aside(&builder->nodes.arena);
}

void builder_free_set_aside(struct builder *builder) {
    arena_free_set_aside(&builder->nodes.arena);
}

__u64 builder_prefixes(const struct builder *builder) {
    return builder->count;
}

struct builder *builder_new(__u64 *words, __u32 size, __u32 roots, __u32 full,
                            void (*grace)(void)) {
    struct builder *builder = calloc(1, sizeof(*builder));
    if (!builder)
        return NULL;
    builder->nodes.size = size;
    builder->nodes.roots = roots;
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
    for (int sieve = 0; sieve < SIEVES; sieve++)
        free(builder->sieves[sieve].sweep.words);
    free(builder->prefixes.pool);
    free(builder->tables);
    free(builder);
}
