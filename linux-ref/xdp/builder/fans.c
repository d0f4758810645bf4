// SPDX-License-Identifier: Apache-2.0

#include "fans.h"

#include <string.h>

#define IN_RUN (FAN_SLOTS / TRIE_SLOTS)

// Whether it and all below it have just been removed.
static bool is_gone(const struct prefixes *prefixes, const struct prefix *prefix) {
    if (prefix->value || !prefix->dirty)
        return false;
    for (int side = 0; side < 2; side++)
        if (prefix->child[side] && !is_gone(prefixes, &prefixes->pool[prefix->child[side]]))
            return false;
    return true;
}

// Longer prefixes come later, and so cover shorter ones. False if one is too long.
static bool paint(__u32 *values, const struct prefixes *prefixes, const struct prefix *prefix,
                  int depth) {
    int spare = depth + TRIE_FAN_BITS - prefix->length;
    if (spare < 0)
        return is_gone(prefixes, prefix);
    __u32 *first = &values[prefix->key << depth >> (128 - TRIE_FAN_BITS)];
    for (int slot = 0; prefix->value && slot < 1 << spare; slot++)
        first[slot] = prefix->value;
    for (int side = 0; side < 2; side++)
        if (prefix->child[side] &&
            !paint(values, prefixes, &prefixes->pool[prefix->child[side]], depth))
            return false;
    return true;
}

// Makes the values into codes. False if two different ones have no id.
static bool encode(__u32 *values, struct fan *fan) {
    __u32 all = 0, other = 0;
    bool has_other = false;
    for (int slot = 0; slot < FAN_SLOTS; slot++) {
        __u32 code = values[slot] ^ TRIE_FAN_TAG;
        if (!code || code >> 16) {
            if (has_other && other != values[slot])
                return false;
            has_other = true;
            other = values[slot];
            code = 0;
        }
        all |= values[slot] = code;
    }
    fan->kind = all >> 8 ? TRIE_BROAD_FAN : all >> 5 ? TRIE_BYTE_FAN : TRIE_FAN;
    fan->block[0] = make_leaf(other);
    return true;
}

bool fan_make(struct fan *fan, const struct prefixes *prefixes, const struct prefix *top, int depth,
              __u32 value) {
    __u32 codes[FAN_SLOTS];
    if (top->length > depth + TRIE_FAN_BITS)
        return false;
    for (int slot = 0; slot < FAN_SLOTS; slot++)
        codes[slot] = value;
    if (!paint(codes, prefixes, top, depth))
        return false;
    bool uniform = !memcmp(codes, codes + 1, sizeof(codes) - sizeof(*codes));
    if (uniform || !encode(codes, fan))
        return false;
    __u64 pitch = trie_fan_pitch(fan->kind), place = 0;
    __u64 *packed = memset(fan->block + 1, 0, sizeof(fan->block) - sizeof(__u64));
    fan->starts = 0;
    for (int slot = 0; slot < TRIE_SLOTS; slot++) {
        const __u32 *run = &codes[slot * IN_RUN];
        if (slot && !memcmp(run, run - IN_RUN, IN_RUN * sizeof(*run)))
            continue;
        for (int at = 0; at < IN_RUN; at++, place += pitch)
            packed[(place >> 8) / 64] |= (__u64)run[at] << (place >> 8) % 64;
        fan->starts |= 1u << slot;
    }
    fan->size = fan_words(fan->kind, __builtin_popcount(fan->starts));
    return true;
}

bool fan_is(const struct fan *fan, const struct nodes *nodes, __u64 word) {
    return trie_kind(word) == fan->kind && trie_payload(word) == fan->starts &&
           nodes_block(nodes, word).size &&
           !memcmp(&nodes->words[trie_base(word)], fan->block, fan->size * sizeof(__u64));
}

__u64 fan_place(const struct fan *fan, struct nodes *nodes) {
    __u32 base = arena_take(&nodes->arena, fan->size);
    if (!base) {
        nodes->starved = true;
        return make_leaf(nodes->full);
    }
    memcpy(&nodes->words[base], fan->block, fan->size * sizeof(__u64));
    return make_word(fan->kind, base, fan->starts);
}
