// SPDX-License-Identifier: Apache-2.0
// Fills the flat table from the trie's words, so it punts whatever did not fit in the trie.

#include "flat.h"

#include <string.h>

#include "layout.h"

// Below a root of this width, one node reaches the /24s.
#define ROOT_BITS (FLAT_BITS - TRIE_STRIDE)
#define WORDS_IN_SLOT (TRIE_SLOTS / FLAT_IDS_IN_WORD)

static bool is_suitable(const struct nodes *nodes, __u64 root) {
    bool routes = root - MAIN_IPV4_ROUTES < TABLE_IDS || root - OTHER_IPV4_ROUTES < TABLE_IDS;
    return routes && root < nodes->roots && nodes_root_bits(nodes, nodes->words[root]) == ROOT_BITS;
}

static void set_owner(struct flat *flat, __u32 root) {
    flat->root = root;
    __atomic_store_n(&flat->words[FLAT_OWNER], root, __ATOMIC_RELEASE);
}

static void flatten(const struct nodes *nodes, __u64 word, __u64 ids[WORDS_IN_SLOT]) {
    __u64 slots[TRIE_SLOTS], nexthop = make_leaf((__u32)TAG_USE_NEXTHOP << TAG_SHIFT);
    nodes_expand(nodes, word, slots);
    memset(ids, 0, WORDS_IN_SLOT * sizeof(*ids));
    for (int slot = 0; slot < TRIE_SLOTS; slot++) {
        __u64 id = trie_payload(slots[slot]) & ID_MASK;
        id *= slots[slot] == (nexthop | make_leaf(id));
        ids[slot / FLAT_IDS_IN_WORD] |= id << slot % FLAT_IDS_IN_WORD * FLAT_ID_BITS;
    }
}

static void store(__u64 *place, const __u64 ids[WORDS_IN_SLOT]) {
    for (int i = 0; i < WORDS_IN_SLOT; i++)
        __atomic_store_n(&place[i], ids[i], __ATOMIC_RELEASE);
}

// NULL unless the slot is in the owner's root.
static __u64 *place_of(const struct flat *flat, const struct nodes *nodes, const __u64 *slot) {
    if (!flat->root)
        return NULL;
    __u64 index = slot - nodes->words - trie_base(nodes->words[flat->root]);
    bool inside = index < 1 << ROOT_BITS && is_suitable(nodes, flat->root);
    return inside ? &flat->words[index * WORDS_IN_SLOT] : NULL;
}

void flat_open(struct flat *flat, const struct nodes *nodes, __u64 *words) {
    flat->words = words;
    set_owner(flat, is_suitable(nodes, words[FLAT_OWNER]) ? words[FLAT_OWNER] : 0);
}

void flat_offer(struct flat *flat, const struct nodes *nodes, __u32 root) {
    if (!flat->words || flat->root || !is_suitable(nodes, root))
        return;
    // A packet may still be reading it for the last owner.
    nodes->arena.grace();
    const __u64 *slots = &nodes->words[trie_base(nodes->words[root])];
    __u64 ids[WORDS_IN_SLOT];
    for (__u32 slot = 0; slot < 1 << ROOT_BITS; slot++) {
        if (!slot || slots[slot] != slots[slot - 1])
            flatten(nodes, slots[slot], ids);
        store(&flat->words[slot * WORDS_IN_SLOT], ids);
    }
    set_owner(flat, root);
}

void flat_withdraw(struct flat *flat, __u32 root) {
    if (flat->words)
        set_owner(flat, flat->root == root ? 0 : flat->root);
}

void flat_follow(const struct flat *flat, const struct nodes *nodes, const __u64 *slot) {
    __u64 *place = place_of(flat, nodes, slot), ids[WORDS_IN_SLOT];
    if (!place)
        return;
    flatten(nodes, *slot, ids);
    store(place, ids);
}

bool flat_is_disputed(const struct flat *flat, __u32 root) {
    return root && flat->words && (flat->words[FLAT_OWNER] == root) != (flat->root == root);
}

bool flat_agrees(const struct flat *flat, const struct nodes *nodes, const __u64 *slot) {
    __u64 *place = place_of(flat, nodes, slot), ids[WORDS_IN_SLOT];
    if (!place)
        return true;
    flatten(nodes, *slot, ids);
    return !memcmp(place, ids, sizeof(ids));
}
