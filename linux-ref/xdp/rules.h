// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Applies the `ip rule`s, which choose the tables to search for a flow.
#pragma once

#include "parse.h"

static __always_inline bool within(const __u64 *address, const __u64 *prefix, __u32 length) {
    __u64 high = address[0] ^ prefix[0], low = address[1] ^ prefix[1];
    if (length > 64)
        return !(high | low >> ((128 - length) & 63));
    return !length || !(high >> ((64 - length) & 63));
}

// Global, so that the verifier checks it once and not once for each turn of the loop.
__noinline int rule_matches(const struct flow *flow, const struct rule *rule) {
    if (!flow || !rule)
        return false;
    return within(flow->source, rule->source, rule->source_length) &&
           within(flow->destination, rule->destination, rule->destination_length) &&
           (flow->tos & rule->tos[1]) == rule->tos[0] &&
           (flow->protocol & rule->protocol[1]) == rule->protocol[0] &&
           flow->source_port >= rule->source_ports[0] &&
           flow->source_port <= rule->source_ports[1] &&
           flow->destination_port >= rule->destination_ports[0] &&
           flow->destination_port <= rule->destination_ports[1];
}

// Overwrites `search` with that of the set's first matching rule, if it has one.
__noinline int apply_rules(__u32 root, const struct flow *flow, struct search *search) {
    __u32 index = trie_payload(trie_word(root));
    if (!search)
        return 0;
    for (int tried = 0; tried < MAX_RULES_IN_SET; tried++) {
        const union record *record = record_at(index);
        if (!record) {
            *search = (struct search){.fallback = reason_in(index)};
            break;
        }
        if (rule_matches(flow, &record->rule)) {
            *search = record->rule.search;
            break;
        }
        if (!(index = record->chain.next))
            break;
    }
    return 0;
}
