// SPDX-License-Identifier: GPL-2.0-only OR BSD-2-Clause
// Looks a flow up in the route tables, which gives a nexthop id or a stop.
#pragma once

#include "rules.h"
#include "screen.h"

// Beside a reason: the packet may be for the router itself, and so is never policed.
#define NEVER_POLICED REASON_COUNT

_Static_assert(TAG_THROW == 0, "a miss has the tag of a throw");

// 0 if the table has no route for the flow, or throws it.
static __always_inline __u32 lookup_table(const struct flow *flow, const struct search *search,
                                          bool in_main, bool ipv6) {
    __u32 table = in_main ? search->main_table : search->other_table;
    if (!table)
        return 0;
    __u32 roots = in_main ? (ipv6 ? MAIN_IPV6_ROUTES : MAIN_IPV4_ROUTES)
                          : (ipv6 ? OTHER_IPV6_ROUTES : OTHER_IPV4_ROUTES);
    __u32 found = has_steps_to_spare() ? lookup_route(roots + table, flow->destination, ipv6)
                                       : lookup_by_call(roots + table, flow->destination);
    if (ipv6 && unlikely(tag_of(found) == TAG_USE_SUBTREE))
        found = lookup_by_call((in_main ? MAIN_IPV6_SOURCES : OTHER_IPV6_SOURCES) + id_of(found),
                               flow->source);
    return tag_of(found) == TAG_THROW ? 0 : found;
}

static __always_inline bool is_usable(__u32 found, bool skip_short) {
    return found && !(skip_short && use_nexthop_is_short(found));
}

static __always_inline __u32 find_route(const struct flow *flow, struct search search,
                                        __u32 rule_set, bool ipv6) {
    if (unlikely(rule_set))
        apply_rules((ipv6 ? IPV6_RULES : IPV4_RULES) + rule_set, flow, &search);

    __u32 from_main = 0;
    if (unlikely(search.order & ORDER_MAIN_FIRST)) {
        from_main = lookup_table(flow, &search, true, ipv6);
        if (is_usable(from_main, search.order & ORDER_MAIN_SKIP))
            return from_main;
    }
    __u32 from_other = lookup_table(flow, &search, false, ipv6);
    if (is_usable(from_other, search.order & ORDER_OTHER_SKIP))
        return from_other;
    if (!(search.order & ORDER_MAIN_FIRST))
        from_main = lookup_table(flow, &search, true, ipv6);
    if (is_usable(from_main,
                  (search.order & (ORDER_MAIN_SKIP | ORDER_MAIN_LAST)) == ORDER_MAIN_SKIP))
        return from_main;
    return from_other && search.order & ORDER_OTHER_LAST ? from_other : stop(search.fallback);
}

// Any stop but a rejection may stand for routes that the tables do not hold, local ones included.
static __always_inline bool may_be_local(__u32 found) {
    __u64 rejections = 1 << REASON_NO_ROUTE | 1 << REASON_UNREACHABLE | 1 << REASON_PROHIBIT;
    __u32 reason = found - stop(0);
    return reason < REASON_DROP_BIT && !(rejections >> reason & 1);
}

// The screens, the rules and the routes.
static __always_inline __u32 fib_lookup(const struct flow *flow, struct search search,
                                        __u32 rule_set, __u32 vrf, bool ipv6) {
    __u32 found = screen(flow, vrf, ipv6);
    if (unlikely(found))
        return stop(reason_in(found));
    found = find_route(flow, search, rule_set, ipv6);
    // RFC 1812 §5.3.1, RFC 8200 §3: Linux sends the Time Exceeded. But eBGP comes with a TTL of 1,
    // and only the routes know the addresses of a VRF.
    if (unlikely(flow->ttl <= 1))
        return stop(REASON_TTL_EXPIRED | (may_be_local(found) ? NEVER_POLICED : 0));
    return found;
}
