// SPDX-License-Identifier: Apache-2.0
// Reads a trie as a packet would, with no help from the builder's own records.

#include "api.h"
#include "prefixes.h"
#include "trie.h"

struct view {
    const __u64 *words;
    __u32 size;
};

struct listing {
    struct view view;
    struct range *ranges;
    __u64 capacity, count;
    __u32 last;
    __u64 budget; // a corrupt trie can have cycles
};

static __u64 word_at(const struct view *view, __u32 index) {
    return index < view->size ? __atomic_load_n(&view->words[index], __ATOMIC_ACQUIRE) : 0;
}

static __u64 load(const void *view, __u32 byte) {
    return word_at(view, byte / 8);
}

__u32 trie_lookup(const __u64 *words, __u32 size, __u32 root, __u64 high, __u64 low) {
    struct view view = {words, size};
    struct trie_key key = {high, low};
    return trie_payload(
        trie_follow(load, &view, word_at(&view, root), &key, TRIE_MAX_LEVELS, true));
}

static void emit(struct listing *listing, key128 start, __u32 value) {
    if (listing->count && listing->last == value)
        return;
    if (listing->count < listing->capacity)
        listing->ranges[listing->count] = (struct range){start >> 64, start, value};
    listing->count++;
    listing->last = value;
}

// `bits` of `slot`, placed after the first `depth` bits of a key. Any that fall off its end are
// lost.
static key128 extend(key128 start, int depth, __u32 slot, int bits) {
    return start | (key128)slot << (128 - bits) >> depth;
}

static void list(struct listing *listing, __u64 word, key128 start, int depth) {
    __u32 kind = trie_kind(word), base = trie_base(word), payload = trie_payload(word);
    int bits = kind == TRIE_SKIP || kind == TRIE_WIDE ? payload & 31 : TRIE_STRIDE;
    if (kind == TRIE_LEAF || depth >= 128 || !bits || !listing->budget) {
        emit(listing, start, payload);
        return;
    }
    listing->budget--;
    if (kind == TRIE_SKIP) {
        __u32 match = payload >> (32 - bits), rest = trie_payload(word_at(&listing->view, base));
        if (match)
            emit(listing, start, rest);
        list(listing, word_at(&listing->view, base + 1), extend(start, depth, match, bits),
             depth + bits);
        if (match + 1 < 1u << bits)
            emit(listing, extend(start, depth, match + 1, bits), rest);
        return;
    }
    if (kind >= TRIE_FAN) {
        for (__u64 slot = 0; slot < 1 << TRIE_FAN_BITS; slot++) {
            __u64 leaf =
                trie_finish(load, &listing->view, word, slot << (64 - TRIE_FAN_BITS), true);
            // Near the end of a key, several slots are one address.
            if (!(slot & ((1 << TRIE_FAN_BITS) - 1) >> (128 - depth < 8 ? 128 - depth : 8)))
                emit(listing, extend(start, depth, slot, TRIE_FAN_BITS), trie_payload(leaf));
        }
        return;
    }
    for (__u32 slot = 0; slot < 1u << bits && slot < listing->view.size; slot++) {
        key128 first = extend(start, depth, slot, bits);
        __u32 run = kind == TRIE_WIDE ? slot : trie_run(payload, slot);
        if (kind == TRIE_TWIG)
            emit(listing, first, word_at(&listing->view, base + run / 2) >> run % 2 * 32);
        else
            list(listing, word_at(&listing->view, base + run), first, depth + bits);
    }
}

__u64 trie_ranges(const __u64 *words, __u32 size, __u32 root, struct range *ranges,
                  __u64 capacity) {
    struct listing listing = {{words, size}, ranges, capacity, .budget = size};
    list(&listing, word_at(&listing.view, root), 0, 0);
    return listing.count;
}
