// SPDX-License-Identifier: Apache-2.0
// Keeps labelled prefixes sorted by address and then by length, so that each precedes those in it.
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

typedef unsigned __int128 address128; // left-aligned

struct __attribute__((packed, aligned(4))) item {
    address128 address;
    uint32_t label : 24;
    uint32_t length : 8;
};

struct list {
    struct item *items;
    uint32_t count;
    uint32_t room;
};

static inline address128 bit_at(uint32_t depth) {
    return (address128)1 << (127 - depth);
}

static inline address128 host_bits(uint32_t length) {
    return length < 128 ? ~(address128)0 >> length : 0;
}

static inline address128 network(address128 address, uint32_t length) {
    return address & ~host_bits(length);
}

static inline uint32_t shared_bits(address128 one, address128 other) {
    uint64_t high = (one ^ other) >> 64, low = one ^ other;
    return high ? __builtin_clzll(high) : low ? 64 + __builtin_clzll(low) : 128;
}

static inline bool precedes(const struct item *one, const struct item *other) {
    return one->address == other->address ? one->length < other->length
                                          : one->address < other->address;
}

static inline bool encloses(const struct item *outer, const struct item *inner) {
    return outer->length <= inner->length &&
           shared_bits(outer->address, inner->address) >= outer->length;
}

// The smallest prefix that encloses both.
static inline struct item around(const struct item *one, const struct item *other) {
    uint32_t length = shared_bits(one->address, other->address);
    length = one->length < length ? one->length : length;
    length = other->length < length ? other->length : length;
    return (struct item){network(one->address, length), 0, length};
}

// How many of the items precede the prefix.
static inline uint32_t rank(const struct item *items, uint32_t count, const struct item *prefix) {
    uint32_t low = 0;
    while (low < count) {
        uint32_t middle = (low + count) / 2;
        if (precedes(&items[middle], prefix))
            low = middle + 1;
        else
            count = middle;
    }
    return low;
}

static inline bool is_at(const struct list *list, uint32_t place, const struct item *prefix) {
    return place < list->count && !precedes(prefix, &list->items[place]);
}

// Keeps the first `count` items, and has room for no more than a few others.
static inline bool resize(struct list *list, uint32_t count) {
    if (!count) {
        free(list->items);
        *list = (struct list){0};
    } else if (count > list->room || count + 16 < list->room) {
        uint32_t room = count == 1 ? 1 : count + 7;
        struct item *items = realloc(list->items, room * sizeof *items);
        if (!items)
            return false;
        list->items = items;
        list->room = room;
    }
    list->count = count;
    return true;
}

// Puts `count` items in the place of those from `first` up to `end`.
static inline bool splice(struct list *list, uint32_t first, uint32_t end, const struct item *items,
                          uint32_t count) {
    uint32_t after = list->count - end, total = first + count + after;
    if (total > list->count && !resize(list, total))
        return false;
    if (after)
        memmove(list->items + first + count, list->items + end, after * sizeof *items);
    if (count)
        memcpy(list->items + first, items, count * sizeof *items);
    return resize(list, total);
}

static inline bool append(struct list *list, const struct item *items, uint32_t count) {
    return splice(list, list->count, list->count, items, count);
}

// The label 0 removes the prefix.
static inline bool put(struct list *list, const struct item *item) {
    uint32_t place = rank(list->items, list->count, item);
    return splice(list, place, place + is_at(list, place, item), item, item->label != 0);
}

struct run {
    uint32_t first;
    uint32_t end;
};

// The items that the prefix encloses.
static inline struct run run_in(const struct list *list, const struct item *prefix) {
    struct item beyond = {prefix->address | host_bits(prefix->length), 0, 129};
    return (struct run){rank(list->items, list->count, prefix),
                        rank(list->items, list->count, &beyond)};
}
