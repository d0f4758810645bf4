// SPDX-License-Identifier: Apache-2.0
// Declares the compressor's interface. The controller reads this file as C declarations.
//
// A prefix is `key_bytes` of address and one byte of length. A label stands for an action, and the
// label 0 for no entry. A function that returns -1 is out of memory, and the tree is then of no
// use.
#pragma once

#include <stdint.h>

enum {
    BLOCK_ROUTES = 256, // the most routes that are compressed together
    MAX_LABEL = 0xffffff,
};

enum list_kind {
    ROUTES,  // what is to be compressed
    ENTRIES, // what came of it
    COVERS,  // the prefixes inside which a full table punts
    PIECES,  // those inside covers which it forwards all the same
};

struct tree;

struct tree *tree_new(uint32_t key_bytes);
void tree_free(struct tree *tree);

// Sets or removes anything but entries.
int tree_set(struct tree *tree, enum list_kind kind, const char *prefixes, const uint32_t *labels,
             uint32_t count);

// Brings blocks up to date until about `work` routes and changes are done, and returns the number
// of changes to the entries. A later change replaces an earlier one to the same prefix. The buffers
// must hold `work` + 4 * BLOCK_ROUTES.
int tree_flush(struct tree *tree, uint32_t work, char *prefixes, uint32_t *labels);
int tree_is_flushed(const struct tree *tree);

uint32_t tree_routes(const struct tree *tree);
uint32_t tree_label(const struct tree *tree, const char *prefix);
// The routes whose labels have a nonzero byte in `chosen`.
uint32_t tree_count(const struct tree *tree, const char *chosen);

// A route is covered if it, or an entry that stands for a part of it, lies in a cover and no piece.
int tree_is_covered(const struct tree *tree, const char *prefix);
uint32_t tree_covered(const struct tree *tree);
