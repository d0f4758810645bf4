// SPDX-License-Identifier: Apache-2.0
// Allocates by first fit over a bitmap. Small blocks pack from the bottom, and wide roots come
// from the top, so that the nodes stay dense and a large run stays free.

#include "arena.h"

#include <stdlib.h>
#include <string.h>

#define GROUP 64
// A grace period takes milliseconds, so wait for one only when this share of the arena is retired.
#define RECLAIM_SHARE 16
#define SET_ASIDE_SHARE 64
#define HEADROOM_SHARE 16

bool arena_open(struct arena *arena, __u32 size, __u32 reserved, void (*grace)(void)) {
    *arena = (struct arena){.groups = size / GROUP, .reserved = reserved, .grace = grace};
    if (!reserved || reserved > arena->groups * GROUP)
        return false;
    __u32 roots = (reserved + GROUP - 1) / GROUP;
    arena->first_open = roots + (arena->groups - roots) / HEADROOM_SHARE;
    arena->taken = malloc((arena->groups + 1) * sizeof(__u64));
    if (arena->taken)
        arena_clear(arena);
    return arena->taken;
}

static void search_from_the_start(struct arena *arena) {
    for (int size = 0; size <= SMALL_BLOCK; size++)
        arena->first_fit[size] = arena->first_open;
}

void arena_clear(struct arena *arena) {
    memset(arena->taken, 0, (arena->groups + 1) * sizeof(__u64));
    memset(arena->taken, 0xff, (arena->reserved + GROUP - 1) / GROUP * sizeof(__u64));
    search_from_the_start(arena);
    arena->used = arena->reserved;
    arena->retired_count = arena->unlinked = arena->set_aside = arena->retired_words = 0;
}

bool arena_claim(struct arena *arena, struct block block) {
    __u32 before = arena->used;
    for (__u32 word = block.base; word < block.base + block.size; word++) {
        arena->used += !(arena->taken[word / GROUP] >> word % GROUP & 1);
        arena->taken[word / GROUP] |= 1ULL << word % GROUP;
    }
    return arena->used > before;
}

void arena_close(struct arena *arena) {
    free(arena->taken);
    free(arena->retired);
}

// A block of a group or more starts at the edge of one.
static void flip(struct arena *arena, struct block block) {
    __u64 *taken = &arena->taken[block.base / GROUP];
    for (__u32 group = 0; group < block.size / GROUP; group++)
        *taken++ ^= ~0ULL;
    *taken ^= ((1ULL << block.size % GROUP) - 1) << block.base % GROUP;
}

static __u32 find_small(struct arena *arena, __u32 size) {
    _Static_assert(SMALL_BLOCK == GROUP + 1, "it takes at most one word of the next group");
    __u32 within = size < GROUP ? size : GROUP;
    for (__u32 *group = &arena->first_fit[size]; *group < arena->groups; ++*group) {
        __u64 starts = ~arena->taken[*group];
        for (__u32 length = 1; starts && length < within;) {
            __u32 step = length < within - length ? length : within - length;
            starts &= starts >> step;
            length += step;
        }
        if (size > GROUP && (*group + 1 == arena->groups || arena->taken[*group + 1] & 1))
            continue;
        if (starts)
            return *group * GROUP + __builtin_ctzll(starts);
    }
    return 0;
}

static __u32 find_large(const struct arena *arena, __u32 size) {
    __u32 run = 0;
    for (__u32 group = arena->groups; group-- > arena->first_open;) {
        run = arena->taken[group] ? 0 : run + GROUP;
        if (run == size)
            return group * GROUP;
    }
    return 0;
}

static void free_oldest(struct arena *arena, size_t count) {
    for (size_t i = 0; i < count; i++) {
        flip(arena, arena->retired[i]);
        arena->retired_words -= arena->retired[i].size;
    }
    arena->retired_count -= count;
    memmove(arena->retired, arena->retired + count, arena->retired_count * sizeof(struct block));
    arena->unlinked -= count;
    arena->set_aside = 0;
    search_from_the_start(arena);
}

static void reclaim(struct arena *arena) {
    arena->grace();
    free_oldest(arena, arena->unlinked);
}

bool arena_set_aside(struct arena *arena) {
    if (arena->retired_words > arena->groups * (GROUP / SET_ASIDE_SHARE))
        arena->set_aside = arena->unlinked;
    return arena->set_aside;
}

void arena_free_set_aside(struct arena *arena) {
    if (arena->set_aside)
        free_oldest(arena, arena->set_aside);
}

static __u32 find(struct arena *arena, __u32 size) {
    return size <= SMALL_BLOCK ? find_small(arena, size) : find_large(arena, size);
}

// Each block has half a group to itself, so that the headroom cannot become fragmented.
static __u32 find_in_headroom(const struct arena *arena) {
    for (__u32 base = arena->reserved / GROUP * GROUP; base < arena->first_open * GROUP;
         base += TRIE_SLOTS)
        if (!(__u32)(arena->taken[base / GROUP] >> base % GROUP))
            return base;
    return 0;
}

static __u32 occupy(struct arena *arena, __u32 base, __u32 size) {
    if (base) {
        flip(arena, (struct block){base, size});
        arena->used += size;
    }
    return base;
}

__u32 arena_take(struct arena *arena, __u32 size) {
    __u32 base = find(arena, size);
    // In a full arena, a grace period for each few words freed would stall the controller.
    if (!base && arena->unlinked && arena->retired_words >= arena->groups / RECLAIM_SHARE) {
        reclaim(arena);
        base = find(arena, size);
    }
    return occupy(arena, base, size);
}

__u32 arena_take_headroom(struct arena *arena, __u32 size) {
    if (!find_in_headroom(arena) && arena->unlinked)
        reclaim(arena);
    return occupy(arena, find_in_headroom(arena), size);
}

__u32 arena_spare(const struct arena *arena) {
    __u32 open = (arena->groups - arena->first_open) * GROUP, used = arena->used - arena->reserved;
    return used < open ? open - used : 0;
}

void arena_retire(struct arena *arena, __u32 base, __u32 size) {
    if (arena->retired_count == arena->retired_capacity) {
        size_t capacity = 2 * arena->retired_capacity + 1024;
        struct block *grown = realloc(arena->retired, capacity * sizeof(struct block));
        if (!grown)
            return; // the block stays taken, which is safe
        arena->retired = grown;
        arena->retired_capacity = capacity;
    }
    arena->retired[arena->retired_count++] = (struct block){base, size};
    arena->retired_words += size;
    arena->used -= size;
}

void arena_published(struct arena *arena) {
    arena->unlinked = arena->retired_count;
    if (arena->retired_words > arena->groups * (GROUP / RECLAIM_SHARE))
        reclaim(arena);
}
