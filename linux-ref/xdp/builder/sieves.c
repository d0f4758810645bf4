// SPDX-License-Identifier: Apache-2.0

#include "sieves.h"

#include <stdlib.h>

#include "api.h"

// A sweep waits for a grace period, which so few stale bits are not worth.
#define FEW_BITS 4096
// A shorter IPv6 prefix would take too many lines, and sets the bit of its whole allocation.
#define SHORTEST_IPV6_IN_LINES 44
#define SIEVE_WORDS (SIEVE_LINES * LINE_WORDS)
#define BITS_SWEPT_AT_ONCE 8192
#define WORDS_COPIED_AT_ONCE (16384 * LINE_WORDS)

static void store(__u64 *word, __u64 value) {
    __atomic_store_n(word, value, __ATOMIC_RELEASE);
}

static int aligned_length(const struct sieve *sieve, int length) {
    return sieve->ipv6 ? length : length + IPV4_SHIFT;
}

static __u64 *line_for(const struct sieve *sieve, __u64 site) {
    return &sieve->words[site_line(site) * LINE_WORDS];
}

static bool is_in_lines(const struct sieve *sieve, int length) {
    return sieve->ipv6 ? length >= SHORTEST_IPV6_IN_LINES : length > TOP_LENGTH;
}

static __u32 bits_of(const struct sieve *sieve, int length) {
    int spare = is_in_lines(sieve, length)
                    ? SITE_LENGTH - aligned_length(sieve, length)
                    : (length > TOP_LENGTH ? ALLOCATION_LENGTH : TOP_LENGTH) - length;
    return 1u << (spare > 0 ? spare : 0);
}

// Whether these bits of one word were set. With `set`, they are afterwards.
static bool visit_word(__u64 *word, __u64 mask, bool set) {
    __u64 old = *word;
    if (set)
        store(word, old | mask);
    return (old & mask) == mask;
}

static bool visit_bits(__u64 *words, __u32 first, __u32 count, bool set) {
    return visit_word(&words[first / 64], ~0ULL >> (64 - count) << first % 64, set);
}

// The same for all the bits of a prefix.
static bool visit(const struct sieve *sieve, key128 key, int length, bool set) {
    __u64 address = key >> 64, site = aligned(address, sieve->ipv6);
    __u32 left = bits_of(sieve, length);
    bool were_set = true;
    if (is_in_lines(sieve, length)) {
        bool subnet = aligned_length(sieve, length) >= subnet_length(sieve->ipv6);
        __u32 bit = subnet ? subnet_bit(site, sieve->ipv6) : site_bit(site);
        for (; left--; site += 1 << (64 - SITE_LENGTH)) {
            were_set &= visit_bits(line_for(sieve, site), bit, 1, set);
            were_set &= visit_word(
                &sieve->words[FIRST_SUMMARY * LINE_WORDS + summary_word(site)],
                summary_bits(site, subnet ? subnet_length(sieve->ipv6) : SITE_LENGTH), set);
        }
        return were_set;
    }
    __u32 bit = length > TOP_LENGTH ? allocation_bit(address) : top_bit(address);
    for (__u32 run; left; left -= run, bit = (bit + run) % BITMAP_BITS) {
        run = left < 64 - bit % 64 ? left : 64 - bit % 64;
        were_set &= visit_bits(&sieve->words[SITE_LINES * LINE_WORDS], bit, run, set);
    }
    return were_set;
}

// 0 if the prefix cannot have one.
static __u64 shortcut_of(const struct sieve *sieve, const struct prefix *prefix) {
    if (!prefix || prefix->child[0] || prefix->child[1])
        return 0;
    int length = aligned_length(sieve, prefix->length);
    __u32 sets = prefix->value ^ (__u32)TAG_IN_SETS << TAG_SHIFT;
    if (length < SITE_LENGTH || length > LONGEST_SHORTCUT || sets >> SHORTCUT_SET_BITS)
        return 0;
    __u64 end = 1ULL << (SHORTCUT_SET_BITS + LONGEST_SHORTCUT - length);
    return shortcut_key(aligned(prefix->key >> 64, sieve->ipv6)) | end | sets;
}

static struct sieve swept(const struct sieve *sieve) {
    return (struct sieve){.words = sieve->sweep.words, .ipv6 = sieve->ipv6};
}

static void withdraw_shortcuts(const struct sieve *sieve, key128 key) {
    __u64 site = aligned(key >> 64, sieve->ipv6), *line = line_for(sieve, site);
    for (int word = FIRST_SHORTCUT; word < LINE_WORDS; word++)
        if (shortcut_covers(line[word], shortcut_key(site)))
            store(&line[word], 0);
}

void sieve_prepare(struct sieve *sieve, key128 key, int length, __u32 old, __u32 value) {
    if (!sieve->words || old == value)
        return;
    if (!old) {
        visit(sieve, key, length, true);
        sieve->wanted += bits_of(sieve, length);
    } else if (!value) {
        sieve->wanted -= bits_of(sieve, length);
        sieve->stale += bits_of(sieve, length);
    }
    withdraw_shortcuts(sieve, key);
    if (sieve->sweep.words) {
        // A removed prefix keeps its bits too, since the sweep's grace period may be over.
        struct sieve fresh = swept(sieve);
        visit(&fresh, key, length, true);
        withdraw_shortcuts(&fresh, key);
    }
}

static void offer(const struct sieve *sieve, const struct prefix *prefix) {
    __u64 shortcut = sieve->words ? shortcut_of(sieve, prefix) : 0, *vacant = NULL;
    if (!shortcut)
        return;
    __u64 *line = line_for(sieve, aligned(prefix->key >> 64, sieve->ipv6));
    for (int word = FIRST_SHORTCUT; word < LINE_WORDS; word++) {
        if (line[word] == shortcut)
            return;
        vacant = line[word] ? vacant : &line[word];
    }
    if (vacant)
        store(vacant, shortcut);
}

void sieve_offer(struct sieve *sieve, const struct prefix *prefix) {
    struct sieve fresh = swept(sieve);
    offer(sieve, prefix);
    offer(&fresh, prefix);
}

// Takes prefixes into the sweep, in order. False if the budget ran out first.
static bool fill(struct sieve *sieve, const struct prefixes *prefixes, __u32 index, long *budget) {
    if (!index)
        return true;
    struct sweep *sweep = &sieve->sweep;
    const struct prefix *prefix = &prefixes->pool[index];
    key128 last = prefix->length < 128 ? prefix->key | ~(key128)0 >> prefix->length : prefix->key;
    if (last < sweep->key)
        return true;
    bool is_due =
        prefix->key > sweep->key || (prefix->key == sweep->key && prefix->length >= sweep->length);
    if (prefix->value && is_due) {
        if (*budget <= 0) {
            sweep->key = prefix->key;
            sweep->length = prefix->length;
            return false;
        }
        struct sieve fresh = swept(sieve);
        visit(&fresh, prefix->key, prefix->length, true);
        offer(&fresh, prefix);
        *budget -= bits_of(sieve, prefix->length);
    }
    return fill(sieve, prefixes, prefix->child[0], budget) &&
           fill(sieve, prefixes, prefix->child[1], budget);
}

static bool begin_sweep(struct sieve *sieve) {
    free(sieve->sweep.words);
    sieve->sweep = (struct sweep){.words = calloc(SIEVE_WORDS, sizeof(__u64))};
    if (sieve->sweep.words)
        sieve->stale = 0;
    return sieve->sweep.words;
}

bool sieve_sweep_some(struct sieve *sieve, const struct prefixes *prefixes, __u32 tree,
                      void (*grace)(void)) {
    struct sweep *sweep = &sieve->sweep;
    bool is_clogged = sieve->stale > sieve->wanted / 2 + FEW_BITS;
    if (!sweep->words && !(is_clogged && begin_sweep(sieve)))
        return false;
    if (!sweep->filled) {
        long budget = BITS_SWEPT_AT_ONCE;
        sweep->filled = fill(sieve, prefixes, tree, &budget);
        return true;
    }
    // A packet may have tested a new prefix's bit too early, and not yet that of one it replaced.
    if (!sweep->copied)
        grace();
    for (__u32 left = WORDS_COPIED_AT_ONCE; left && sweep->copied < SIEVE_WORDS; left--) {
        store(&sieve->words[sweep->copied], sweep->words[sweep->copied]);
        sweep->copied++;
    }
    if (sweep->copied == SIEVE_WORDS) {
        free(sweep->words);
        sweep->words = NULL;
    }
    return true;
}

void sieve_sweep(struct sieve *sieve, const struct prefixes *prefixes, __u32 tree,
                 void (*grace)(void)) {
    if (!sieve->words)
        return;
    if (begin_sweep(sieve)) {
        while (sieve->sweep.words)
            sieve_sweep_some(sieve, prefixes, tree, grace);
        return;
    }
    // With no memory for a copy, it passes every address on to the trie.
    for (__u32 word = 0; word < SIEVE_WORDS; word++) {
        bool is_shortcut = word < SITE_LINES * LINE_WORDS && word % LINE_WORDS >= FIRST_SHORTCUT;
        store(&sieve->words[word], is_shortcut ? 0 : ~0ULL);
    }
}

bool sieve_has_bits(const struct sieve *sieve, const struct prefixes *prefixes,
                    const struct prefix *top, int limit) {
    if (!sieve->words || !top || top->length >= limit)
        return true;
    for (int side = 0; side < 2; side++)
        if (top->child[side] &&
            !sieve_has_bits(sieve, prefixes, &prefixes->pool[top->child[side]], limit))
            return false;
    return !top->value || visit(sieve, top->key, top->length, false);
}

bool sieve_line_agrees(const struct sieve *sieve, const struct prefixes *prefixes, __u32 tree,
                       __u32 line) {
    for (int word = FIRST_SHORTCUT; word < LINE_WORDS; word++) {
        __u64 shortcut = sieve->words[line * LINE_WORDS + word];
        __u64 marked = shortcut >> SHORTCUT_SET_BITS;
        if (!marked)
            continue;
        __u64 site = shortcut >> 32 << 32;
        site |= (line - site_line(site)) % SITE_LINES << 16;
        site |= (marked & (marked - 1)) >> 1 & 0xffff;
        int shift = sieve->ipv6 ? 0 : IPV4_SHIFT;
        int length = LONGEST_SHORTCUT - __builtin_ctzll(marked) - shift;
        key128 key = (key128)(site << shift) << 64;
        if (shortcut != shortcut_of(sieve, prefixes_find(prefixes, tree, key, length)))
            return false;
    }
    return true;
}

static volatile const __u64 *find_line(const void *words, __u32 index) {
    return (const __u64 *)words + index * LINE_WORDS;
}

__u32 sieves_size(void) {
    return ALL_SIEVES_LINES * LINE_WORDS;
}

int sieve_lookup(const __u64 *words, __u32 root, __u64 high) {
    bool ipv6 = root >= IPV6_SOURCE_SETS;
    if (!may_be_listed(find_line, words, root, high, ipv6))
        return 0;
    int sets = shortcut_sets(find_line, words, root, high, ipv6);
    return sets || !line_may_list(find_line, words, root, high, ipv6) ? sets : SIEVE_UNSURE;
}
