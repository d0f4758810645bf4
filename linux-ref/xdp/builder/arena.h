// SPDX-License-Identifier: Apache-2.0
// Allocates blocks in the shared array. A block is reused only once no packet can be in it.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "trie.h"

// The largest that is not a root.
#define SMALL_BLOCK 65

struct block {
    __u32 base;
    __u32 size;
};

struct arena {
    __u64 *taken; // a bit for each word
    __u32 groups; // of 64 words
    __u32 reserved, used;
    __u32 first_open;                 // the groups before it are the roots and the headroom
    __u32 first_fit[SMALL_BLOCK + 1]; // by size: no earlier group has room
    struct block *retired;
    size_t retired_count, retired_capacity;
    size_t unlinked;  // how many of the retired no root leads to any more
    size_t set_aside; // how many of those the caller's own grace period covers
    __u32 retired_words;
    void (*grace)(void);
};

bool arena_open(struct arena *arena, __u32 size, __u32 reserved, void (*grace)(void));
void arena_close(struct arena *arena);

// Forgets every block. Those that are still in use must be claimed before another is taken.
void arena_clear(struct arena *arena);
// False if all of it was taken already.
bool arena_claim(struct arena *arena, struct block block);

// A small block, or one of a multiple of 64 words. Returns 0 if there is no room.
__u32 arena_take(struct arena *arena, __u32 size);
// A block of up to 32 words from the headroom, which `arena_take` never gives out.
__u32 arena_take_headroom(struct arena *arena, __u32 size);
// About how many words `arena_take` could still give out.
__u32 arena_spare(const struct arena *arena);
// Gives up a block that readers may still reach until the next `arena_published`.
void arena_retire(struct arena *arena, __u32 base, __u32 size);
void arena_published(struct arena *arena);
// These free retired blocks well before the arena would wait for a grace period itself. The caller
// waits for one between them, and may use the arena meanwhile. False if too few are retired.
bool arena_set_aside(struct arena *arena);
void arena_free_set_aside(struct arena *arena);
