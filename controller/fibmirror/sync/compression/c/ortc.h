// SPDX-License-Identifier: Apache-2.0
// Finds the fewest entries that give each address of a block the label of its longest route.
#pragma once

#include "lists.h"

// The routes are sorted, and there are from 1 to BLOCK_ROUTES. Returns the number of entries, which
// are sorted too, and never outnumber the routes. No entry holds an address that has no route.
uint32_t ortc(const struct item *routes, uint32_t count, struct item *entries);
