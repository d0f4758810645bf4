// SPDX-License-Identifier: Apache-2.0
// Divides a table into blocks, and compresses again those whose routes have changed.
//
// A block is a largest prefix that holds no more than BLOCK_ROUTES routes. Above the blocks are
// forks, whose lists hold only their own prefix, so a route there is its own entry. Neither depends
// on the order in which the routes came.

#include <endian.h>

#include "api.h"
#include "ortc.h"

#define KINDS (PIECES + 1)

enum staleness {
    FRESH,
    RECOUNT,
    RECOMPRESS,
};

struct node {
    struct node *halves; // two, or NULL for a block
    struct list lists[KINDS];
    uint32_t routes;  // here and below
    uint32_t covered; // of those
    uint32_t spared;  // those that a cover above would not cover
    enum staleness stale;
    struct item changed; // in a block to be compressed again, it encloses the changes
};

struct tree {
    struct node root;
    uint32_t key_bytes;
};

struct output {
    uint32_t key_bytes;
    char *prefixes;
    uint32_t *labels;
    uint32_t count;
    int64_t work; // that is left
};

static struct item decode(const struct tree *tree, const char *prefix, uint32_t label) {
    uint64_t words[2] = {0};
    memcpy(words, prefix, tree->key_bytes);
    address128 address = (address128)be64toh(words[0]) << 64 | be64toh(words[1]);
    return (struct item){address, label, (uint8_t)prefix[tree->key_bytes]};
}

static void emit(struct output *out, const struct item *item, uint32_t label) {
    char *prefix = out->prefixes + out->count * (out->key_bytes + 1);
    uint64_t words[2] = {htobe64(item->address >> 64), htobe64(item->address)};
    memcpy(prefix, words, out->key_bytes);
    prefix[out->key_bytes] = item->length;
    out->labels[out->count++] = label;
    out->work--;
}

static struct node *half_with(const struct node *node, uint32_t depth, const struct item *item) {
    return node->halves && item->length > depth ? &node->halves[!!(item->address & bit_at(depth))]
                                                : NULL;
}

struct tree *tree_new(uint32_t key_bytes) {
    struct tree *tree = calloc(1, sizeof *tree);
    if (tree)
        tree->key_bytes = key_bytes;
    return tree;
}

static void clear(struct node *node) {
    for (int half = 0; node->halves && half < 2; half++)
        clear(&node->halves[half]);
    for (int kind = 0; kind < KINDS; kind++)
        free(node->lists[kind].items);
    free(node->halves);
}

void tree_free(struct tree *tree) {
    clear(&tree->root);
    free(tree);
}

static bool split(struct node *node, uint32_t depth) {
    if (node->halves || node->routes <= BLOCK_ROUTES)
        return true;
    struct item upper = {.address =
                             network(node->lists[ROUTES].items->address, depth) | bit_at(depth)};
    if (!(node->halves = calloc(2, sizeof *node)))
        return false;
    for (int kind = 0; kind < KINDS; kind++) {
        struct list *list = &node->lists[kind];
        if (!list->count)
            continue;
        uint32_t own = list->items->length == depth;
        uint32_t middle = rank(list->items, list->count, &upper);
        if (!append(&node->halves[0].lists[kind], list->items + own, middle - own) ||
            !append(&node->halves[1].lists[kind], list->items + middle, list->count - middle) ||
            !resize(list, own))
            return false;
    }
    for (struct node *half = node->halves; half < node->halves + 2; half++) {
        half->routes = half->lists[ROUTES].count;
        half->stale = RECOMPRESS; // and `changed` is everything
        if (!split(half, depth + 1))
            return false;
    }
    return true;
}

// The halves are blocks.
static bool join(struct node *node) {
    for (struct node *half = node->halves; half < node->halves + 2; half++)
        for (int kind = 0; kind < KINDS; kind++)
            if (!append(&node->lists[kind], half->lists[kind].items, half->lists[kind].count))
                return false;
    clear(&node->halves[0]);
    clear(&node->halves[1]);
    free(node->halves);
    node->halves = NULL;
    node->changed = (struct item){0};
    return true;
}

static bool set(struct node *node, uint32_t depth, enum list_kind kind, const struct item *item) {
    enum staleness stale = kind == ROUTES ? RECOMPRESS : RECOUNT;
    if (kind == ROUTES)
        node->changed = node->stale == RECOMPRESS ? around(&node->changed, item) : *item;
    node->stale = stale > node->stale ? stale : node->stale;
    struct node *half = half_with(node, depth, item);
    if (!(half ? set(half, depth + 1, kind, item) : put(&node->lists[kind], item)))
        return false;
    node->routes = node->lists[ROUTES].count;
    if (node->halves)
        node->routes += node->halves[0].routes + node->halves[1].routes;
    return split(node, depth);
}

int tree_set(struct tree *tree, enum list_kind kind, const char *prefixes, const uint32_t *labels,
             uint32_t count) {
    for (size_t index = 0; index < count; index++) {
        struct item item = decode(tree, prefixes + index * (tree->key_bytes + 1), labels[index]);
        if (!set(&tree->root, 0, kind, &item))
            return -1;
    }
    return 0;
}

static bool is_all_routed(const struct list *routes, const struct item *prefix) {
    address128 next = prefix->address, last = next | host_bits(prefix->length);
    for (uint32_t place = rank(routes->items, routes->count, prefix);
         place < routes->count && routes->items[place].address <= next; place++) {
        address128 end = routes->items[place].address | host_bits(routes->items[place].length);
        if (end >= last)
            return true;
        next = end >= next ? end + 1 : next;
    }
    return false;
}

// No entry holds an address that has no route, so a change has no effect beyond the nearest one.
static struct item affected(const struct node *node) {
    const struct list *routes = &node->lists[ROUTES];
    struct item scope = {0};
    if (!node->halves)
        scope = node->changed;
    for (uint32_t place = 0; place < routes->count && precedes(&routes->items[place], &scope);
         place++)
        if (encloses(&routes->items[place], &scope))
            scope = routes->items[place];
    while (scope.length) {
        struct item sibling = {scope.address ^ bit_at(scope.length - 1), 0, scope.length};
        if (!is_all_routed(routes, &sibling))
            break;
        scope = around(&scope, &sibling);
    }
    return scope;
}

static bool recompress(struct node *node, struct output *out) {
    struct item fresh[BLOCK_ROUTES], scope = affected(node);
    struct list *entries = &node->lists[ENTRIES];
    struct run routes = run_in(&node->lists[ROUTES], &scope), old = run_in(entries, &scope);
    uint32_t count = routes.end - routes.first;
    out->work -= count;
    if (count)
        count = ortc(node->lists[ROUTES].items + routes.first, count, fresh);
    for (uint32_t was = old.first, now = 0; was < old.end || now < count;) {
        if (now == count || (was < old.end && precedes(&entries->items[was], &fresh[now]))) {
            emit(out, &entries->items[was++], 0);
            continue;
        }
        if (!is_at(entries, was, &fresh[now]) || entries->items[was++].label != fresh[now].label)
            emit(out, &fresh[now], fresh[now].label);
        now++;
    }
    return splice(entries, old.first, old.end, fresh, count);
}

// For a list whose prefixes do not overlap.
static bool lies_in(const struct list *list, const struct item *prefix) {
    uint32_t place = rank(list->items, list->count, prefix);
    return is_at(list, place, prefix) || (place && encloses(&list->items[place - 1], prefix));
}

static bool in_cover(const struct node *node, const struct item *prefix) {
    return lies_in(&node->lists[COVERS], prefix) && !lies_in(&node->lists[PIECES], prefix);
}

static bool is_covered(const struct node *node, uint32_t place) {
    const struct list *routes = &node->lists[ROUTES], *entries = &node->lists[ENTRIES];
    const struct item *route = &routes->items[place];
    if (in_cover(node, route))
        return true;
    // The entries that stand for it have its label, and lie in no longer route.
    const struct item *inner = route + 1, *end = routes->items + routes->count, *outermost = NULL;
    for (uint32_t next = rank(entries->items, entries->count, route);
         next < entries->count && encloses(route, &entries->items[next]); next++) {
        const struct item *entry = &entries->items[next];
        for (; inner < end && !precedes(entry, inner); inner++)
            if (!outermost || !encloses(outermost, inner))
                outermost = inner;
        if (entry->label == route->label && !(outermost && encloses(outermost, entry)) &&
            in_cover(node, entry))
            return true;
    }
    return false;
}

static void recount(struct node *node, struct output *out) {
    const struct list *lists = node->lists;
    node->covered = node->spared = 0;
    if (node->halves) {
        node->spared = node->halves[0].spared + node->halves[1].spared;
        node->covered = lists[COVERS].count ? node->routes - node->spared
                                            : node->halves[0].covered + node->halves[1].covered;
    } else if (lists[COVERS].count || lists[PIECES].count) {
        out->work -= node->routes;
        for (uint32_t place = 0; place < node->routes; place++) {
            node->covered += is_covered(node, place);
            node->spared += lies_in(&lists[PIECES], &lists[ROUTES].items[place]);
        }
    }
}

static bool flush(struct node *node, struct output *out) {
    if (node->stale == FRESH)
        return true;
    if (node->halves && !(flush(&node->halves[0], out) && flush(&node->halves[1], out)))
        return false;
    if (out->work <= 0)
        return true;
    if (node->halves && node->routes <= BLOCK_ROUTES && !join(node))
        return false;
    if (node->stale == RECOMPRESS && !recompress(node, out))
        return false;
    out->work--;
    recount(node, out);
    node->stale = FRESH;
    return true;
}

int tree_flush(struct tree *tree, uint32_t work, char *prefixes, uint32_t *labels) {
    struct output out = {tree->key_bytes, prefixes, labels, 0, work};
    return flush(&tree->root, &out) ? (int)out.count : -1;
}

int tree_is_flushed(const struct tree *tree) {
    return tree->root.stale == FRESH;
}

uint32_t tree_routes(const struct tree *tree) {
    return tree->root.routes;
}

uint32_t tree_covered(const struct tree *tree) {
    return tree->root.covered;
}

struct found {
    const struct node *node; // NULL if there is no such route
    uint32_t place;
    bool under_cover; // at a fork above it
};

static struct found find(const struct tree *tree, const char *prefix) {
    struct item item = decode(tree, prefix, 0);
    const struct node *node = &tree->root, *half;
    bool under_cover = false;
    for (uint32_t depth = 0; (half = half_with(node, depth, &item)); depth++, node = half)
        under_cover |= node->lists[COVERS].count;
    const struct list *routes = &node->lists[ROUTES];
    uint32_t place = rank(routes->items, routes->count, &item);
    return (struct found){is_at(routes, place, &item) ? node : NULL, place, under_cover};
}

uint32_t tree_label(const struct tree *tree, const char *prefix) {
    struct found found = find(tree, prefix);
    return found.node ? found.node->lists[ROUTES].items[found.place].label : 0;
}

int tree_is_covered(const struct tree *tree, const char *prefix) {
    struct found found = find(tree, prefix);
    if (!found.node)
        return false;
    const struct list *lists = found.node->lists;
    return found.under_cover ? !lies_in(&lists[PIECES], &lists[ROUTES].items[found.place])
                             : is_covered(found.node, found.place);
}

static uint32_t count_chosen(const struct node *node, const char *chosen) {
    uint32_t count = 0;
    for (uint32_t place = 0; place < node->lists[ROUTES].count; place++)
        count += !!chosen[node->lists[ROUTES].items[place].label];
    for (int half = 0; node->halves && half < 2; half++)
        count += count_chosen(&node->halves[half], chosen);
    return count;
}

uint32_t tree_count(const struct tree *tree, const char *chosen) {
    return count_chosen(&tree->root, chosen);
}
