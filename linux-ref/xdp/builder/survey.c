// SPDX-License-Identifier: Apache-2.0
// Lists a table's prefixes, checks its words against them, and finds the words in use.
//
// The words may have been left by a builder that was killed, or changed by someone else.

#include "builder.h"

#define PLACE_BITS 32
#define ANY_LENGTH 129
// A few milliseconds' worth.
#define NODES_IN_A_CHECK 10000
#define LINES_IN_A_CHECK 1024

struct check {
    const struct builder *builder;
    __u32 nodes;
    bool starved, fans;
};

static bool word_agrees(struct check *check, __u64 word, struct region region);

static bool slots_agree(struct check *check, const __u64 *slots, int bits, struct region region) {
    if (!bits)
        return word_agrees(check, *slots, region);
    return slots_agree(check, slots, bits - 1, half(check->builder, region, 0)) &&
           slots_agree(check, slots + (1 << (bits - 1)), bits - 1, half(check->builder, region, 1));
}

static bool word_agrees(struct check *check, __u64 word, struct region region) {
    const struct nodes *nodes = &check->builder->nodes;
    if (is_uniform(region)) {
        if (word == make_leaf(region.value))
            return true;
        check->starved = true;
        return word == make_leaf(nodes->full);
    }
    struct fan fan;
    if (check->fans && trie_kind(word) >= TRIE_FAN) {
        check->nodes += 2;
        return as_fan(check->builder, region, &fan) && fan_is(&fan, nodes, word);
    }
    if (trie_kind(word) >= TRIE_WIDE ||
        (trie_kind(word) != TRIE_LEAF && !nodes_block(nodes, word).size))
        return false;
    __u64 slots[TRIE_SLOTS];
    nodes_expand(nodes, word, slots);
    check->nodes++;
    return slots_agree(check, slots, TRIE_STRIDE, region);
}

static long check_shortcuts(struct builder *builder, __u32 root, __u32 line) {
    const struct sieve *sieve = sieve_of(builder, root);
    if (!sieve->words)
        return CHECK_AGREES;
    for (__u32 end = line + LINES_IN_A_CHECK; line < end; line++)
        if (!sieve_line_agrees(sieve, &builder->prefixes, builder->tables[root].tree, line))
            return CHECK_DIFFERS;
    return line < SITE_LINES ? (1L << PLACE_BITS) + line : CHECK_AGREES;
}

// A place is the first bits of an address, so it keeps its meaning if the root changes its width.
// After those come the lines of the table's sieve.
long builder_check(struct builder *builder, __u32 root, long place) {
    if (place >> PLACE_BITS)
        return check_shortcuts(builder, root, place);
    const __u64 *words = builder->nodes.words;
    const struct sieve *sieve = sieve_of(builder, root);
    struct check check = {.builder = builder, .fans = has_fans(root)};
    int bits = nodes_root_bits(&builder->nodes, words[root]);
    const __u64 *slots = &words[bits ? trie_base(words[root]) : root];
    if (!place &&
        !sieve_has_bits(sieve, &builder->prefixes, whole(builder, root, ONLY_DIRTY).top, bits))
        return CHECK_DIFFERS;
    long slot = place >> (PLACE_BITS - bits);
    for (; slot < 1 << bits && check.nodes < NODES_IN_A_CHECK; slot++, check.nodes++) {
        struct region region = whole(builder, root, ONLY_DIRTY);
        for (int bit = bits; bit-- && region.top;)
            region = half(builder, region, slot >> bit & 1);
        if (!word_agrees(&check, slots[slot], region) ||
            !sieve_has_bits(sieve, &builder->prefixes, region.top, ANY_LENGTH))
            return CHECK_DIFFERS;
    }
    builder->tables[root].starved |= check.starved;
    return slot < 1 << bits ? slot << (PLACE_BITS - bits) : check_shortcuts(builder, root, 0);
}

static void claim(struct nodes *nodes, __u64 word, int depth) {
    struct block block = nodes_block(nodes, word);
    // Only a corrupt trie is that deep, or meets a block twice.
    if (!block.size || depth > 128 || !arena_claim(&nodes->arena, block))
        return;
    bool has_words = trie_kind(word) != TRIE_TWIG && trie_kind(word) < TRIE_FAN;
    for (__u32 i = 0; has_words && i < block.size; i++)
        claim(nodes, nodes->words[block.base + i], depth + TRIE_STRIDE);
}

void builder_claim(struct builder *builder) {
    struct nodes *nodes = &builder->nodes;
    nodes->arena.grace();
    arena_clear(&nodes->arena);
    for (__u32 root = 0; root < nodes->roots; root++)
        claim(nodes, nodes->words[root], 0);
    // Recalling the prefixes withdrew their shortcuts.
    for (__u32 root = IPV4_SOURCE_SETS; root < IPV4_SOURCE_SETS + SIEVES && root < nodes->roots;
         root++)
        if (builder->tables[root].tree)
            sweep(builder, root);
}

__u32 builder_next_table(const struct builder *builder, __u32 root) {
    const struct nodes *nodes = &builder->nodes;
    while (root < nodes->roots && !nodes->words[root] && !builder->tables[root].tree)
        root++;
    return root;
}

struct page {
    key128 after;
    int after_length; // -1 before the first
    __u32 key_bytes, count, capacity;
    char *prefixes;
    __u32 *values;
};

static void list(const struct builder *builder, struct page *page, __u32 index) {
    const struct prefix *prefix = prefix_at(builder, index);
    if (!prefix || page->count == page->capacity)
        return;
    key128 last = prefix->key | (prefix->length < 128 ? ~(key128)0 >> prefix->length : 0);
    if (last < page->after)
        return;
    bool follows = prefix->key > page->after ||
                   (prefix->key == page->after && prefix->length > page->after_length);
    if (prefix->value && follows) {
        char *bytes = page->prefixes + (size_t)page->count * (page->key_bytes + 1);
        for (__u32 byte = 0; byte < page->key_bytes; byte++)
            bytes[byte] = prefix->key >> (120 - 8 * byte);
        bytes[page->key_bytes] = prefix->length;
        page->values[page->count++] = prefix->value;
    }
    list(builder, page, prefix->child[0]);
    list(builder, page, prefix->child[1]);
}

__u32 builder_list(const struct builder *builder, __u32 root, const char *after, char *prefixes,
                   __u32 *values, __u32 capacity) {
    const struct table *table = &builder->tables[root];
    struct page page = {0, -1, table->key_bytes, 0, capacity, prefixes, values};
    if (after) {
        page.after = key_of((const __u8 *)after, table->key_bytes);
        page.after_length = (__u8)after[table->key_bytes];
    }
    list(builder, &page, table->tree);
    return page.count;
}
