// SPDX-License-Identifier: Apache-2.0
// Implements the Optimal Routing Table Constructor (Draves, King, Venkatachary and Zill, 1999).
//
// Going up a binary trie, each node learns the labels that it would best inherit. Going down, a
// node that inherits another gets an entry. A node that holds an address with no route gets none,
// so the address is left to whatever lies around the block.
//
// Ties are broken by position and never by a label's value, so renumbering moves no entry.

#include "ortc.h"

#include "api.h"

#define SLOTS (4 * BLOCK_ROUTES)
#define WORDS (BLOCK_ROUTES / 64)

// A block's labels are numbered from 0, so each route may have one of its own.
#define NONE BLOCK_ROUTES

struct label_set {
    uint64_t words[WORDS];
};

struct vertex {
    struct label_set best;
    address128 address;
    // A fork has both halves. A vertex with only the first has the same label everywhere else.
    const struct vertex *below[2];
    uint16_t own;   // the label of the route at this very prefix
    uint16_t outer; // that of the longest route that holds the vertex
    uint8_t length;
    bool open;    // it holds an address with no route, so `best` means nothing
    bool divided; // its halves have no label in common
};

struct solver {
    // Each route and each fork has up to two vertices above it, and a route a leaf below it.
    struct vertex vertices[8 * BLOCK_ROUTES];
    uint32_t used;
    const struct item *routes;
    uint16_t numbers[BLOCK_ROUTES]; // by route
    uint32_t labels[BLOCK_ROUTES];  // by number
    struct item *out;
};

static void number_labels(struct solver *solver, uint32_t count) {
    uint16_t slots[SLOTS] = {0}; // one more than the number
    uint32_t distinct = 0;
    for (uint32_t index = 0; index < count; index++) {
        uint32_t label = solver->routes[index].label, slot = label % SLOTS;
        while (slots[slot] && solver->labels[slots[slot] - 1] != label)
            slot = (slot + 1) % SLOTS;
        if (!slots[slot]) {
            solver->labels[distinct] = label;
            slots[slot] = ++distinct;
        }
        solver->numbers[index] = slots[slot] - 1;
    }
}

static bool has(const struct label_set *set, uint32_t number) {
    return number != NONE && set->words[number / 64] >> number % 64 & 1;
}

// Leaves `set` as it is, and returns false, if the two have nothing in common.
static bool intersect(struct label_set *set, const struct label_set *other) {
    struct label_set common;
    uint64_t any = 0;
    for (int word = 0; word < WORDS; word++)
        any |= common.words[word] = set->words[word] & other->words[word];
    if (any)
        *set = common;
    return any;
}

static const struct vertex *rise(struct solver *solver, uint32_t first, uint32_t end,
                                 address128 address, uint32_t length, uint32_t outer) {
    const struct item *routes = solver->routes;
    struct vertex *vertex = &solver->vertices[solver->used++];
    uint32_t own = NONE;
    if (first < end && routes[first].length == length)
        outer = own = solver->numbers[first++];
    *vertex = (struct vertex){
        .address = address, .own = own, .outer = outer, .length = length, .open = outer == NONE};
    if (!vertex->open)
        vertex->best.words[outer / 64] = 1ull << outer % 64;
    if (first == end)
        return vertex;

    // Two levels with nothing else in them outvote whatever is below.
    struct item inner = around(&routes[first], &routes[end - 1]);
    if (inner.length >= length + 2) {
        vertex->below[0] = rise(solver, first, end, inner.address, inner.length, outer);
        return vertex;
    }
    struct item upper = {.address = address | bit_at(length)};
    uint32_t middle = first + rank(routes + first, end - first, &upper);
    const struct vertex *low = rise(solver, first, middle, address, length + 1, outer);
    const struct vertex *high = rise(solver, middle, end, upper.address, length + 1, outer);
    vertex->below[0] = low;
    vertex->below[1] = high;
    vertex->open = low->open || high->open;
    vertex->best = low->best;
    vertex->divided = !intersect(&vertex->best, &high->best);
    for (int word = 0; vertex->divided && word < WORDS; word++)
        vertex->best.words[word] |= high->best.words[word];
    return vertex;
}

// Of the vertex's best labels, the one that comes first among its addresses.
static uint32_t leftmost(const struct vertex *vertex) {
    struct label_set among = vertex->best;
    while (vertex->below[1])
        vertex = vertex->below[!intersect(&among, &vertex->below[0]->best)];
    return vertex->outer;
}

static void descend(struct solver *solver, const struct vertex *vertex, uint32_t inherited) {
    // An entry at a divided fork saves nothing. Without it, fewer entries change with a route.
    bool own = has(&vertex->best, vertex->own);
    if (!vertex->open && !has(&vertex->best, inherited) && (own || !vertex->divided)) {
        inherited = own ? vertex->own : leftmost(vertex);
        *solver->out++ = (struct item){vertex->address, solver->labels[inherited], vertex->length};
    }
    for (int half = 0; half < 2 && vertex->below[half]; half++)
        descend(solver, vertex->below[half], inherited);
}

uint32_t ortc(const struct item *routes, uint32_t count, struct item *entries) {
    struct solver solver;
    solver.used = 0;
    solver.routes = routes;
    solver.out = entries;
    number_labels(&solver, count);
    struct item top = around(&routes[0], &routes[count - 1]);
    descend(&solver, rise(&solver, 0, count, top.address, top.length, NONE), NONE);
    return solver.out - entries;
}
