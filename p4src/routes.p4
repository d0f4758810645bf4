// Looks up the route. Main and one other table are searched side by side, so a VRF or a rule can
// fall through to a full main table without a copy of it.

#if WITH_LONG_ROUTES && (WITH_OTHER_TABLES || WITH_SOURCE_ROUTES || WITH_ENDPOINTS)
#error "a table for long routes serves only main, without source routes or local SIDs"
#endif
#if WITH_MAIN_ONLY && (WITH_OTHER_TABLES || WITH_HEADEND || WITH_RESILIENT_GROUPS)
#error "WITH_MAIN_ONLY leads straight from main's routes to the table of nexthops"
#endif

#define ROUTE_ACTIONS \
    action use_nexthop(NexthopId nexthop, bit<1> is_short) { \
        route.found = 1; \
        route.is_short = is_short; \
        route.nexthop = nexthop; \
    } \
    action stop(Reason reason) { \
        route.found = 1; \
        route.reason = reason; \
    } \
    action throw() {}

control Ipv4Lookup(in Ipv4Flow flow, in TableId table_id, inout Route route)
                  (bit<32> routes, bit<32> partitions) {
    DECLARE_IPV4_LPM(trie, partitions)
    ROUTE_ACTIONS

    table ipv4_routes {
        key = {
            table_id: exact @name("table");
            flow.destination: lpm @name("destination");
        }
        actions = { use_nexthop; stop; throw; }
        const default_action = throw();
        size = routes;
        USE_LPM(trie)
    }

    apply {
        ipv4_routes.apply();
    }
}

control Ipv6Lookup(in Ipv6Flow flow,
#if WITH_LONG_ROUTES
                   in bit<64> subnet,
#endif
                   in TableId table_id, inout Route route)
                  (bit<32> routes, bit<32> subtrees, bit<32> sources) {
    SubtreeId subtree_id = 0;

    DECLARE_IPV6_LPM(trie, subtrees)
    ROUTE_ACTIONS

    @feature("source_routes")
    action use_subtree(SubtreeId subtree) {
        subtree_id = subtree;
    }

#if WITH_LONG_ROUTES
    // Prefixes longer than /64, which are few. Without them, the other table needs half the key.
    table ipv6_long_routes {
        key = {
            table_id: exact @name("table");
            flow.destination: lpm @name("destination");
        }
        actions = { use_nexthop; stop; throw; }
        const default_action = throw();
        size = MAIN_IPV6_LONG_ROUTES_SIZE;
    }
#endif

    table ipv6_routes {
        key = {
            table_id: exact @name("table");
#if WITH_LONG_ROUTES
            subnet: lpm @name("destination");
#else
            flow.destination: lpm @name("destination");
#endif
        }
        actions = {
            use_nexthop; stop; throw;
#if WITH_SOURCE_ROUTES
            use_subtree;
#endif
        }
        const default_action = throw();
        size = routes;
        USE_LPM(trie)
    }

#if WITH_SOURCE_ROUTES
    // A table has one LPM key, so the source takes a second step. The controller fills each subtree
    // with the routes of shorter destinations that Linux would back off to.
    table ipv6_sources {
        key = {
            subtree_id: exact @name("subtree");
            flow.source: lpm @name("source");
        }
        actions = { use_nexthop; stop; throw; }
        const default_action = throw();
        size = sources;
    }
#endif

    apply {
#if WITH_LONG_ROUTES
        if (ipv6_long_routes.apply().miss) { ipv6_routes.apply(); }
#else
        ipv6_routes.apply();
#endif
#if WITH_SOURCE_ROUTES
        if (subtree_id != 0) { ipv6_sources.apply(); }
#endif
    }
}

#if WITH_LONG_ROUTES
#define IPV6_KEYS meta.flow.ipv6, meta.destination_subnet
#else
#define IPV6_KEYS meta.flow.ipv6
#endif

control Routes(inout Metadata meta) {
    @name("ipv4.main")
    Ipv4Lookup(MAIN_IPV4_ROUTES_SIZE, MAIN_IPV4_PARTITIONS) main_ipv4;
    @name("ipv6.main")
    Ipv6Lookup(MAIN_IPV6_ROUTES_SIZE, MAIN_IPV6_SUBTREES, MAIN_IPV6_SOURCES_SIZE) main_ipv6;
#if WITH_OTHER_TABLES
    @name("ipv4.other")
    Ipv4Lookup(OTHER_IPV4_ROUTES_SIZE, OTHER_IPV4_PARTITIONS) other_ipv4;
    @name("ipv6.other")
    Ipv6Lookup(OTHER_IPV6_ROUTES_SIZE, OTHER_IPV6_SUBTREES, OTHER_IPV6_SOURCES_SIZE) other_ipv6;
#endif

#if WITH_MAIN_ONLY
    // Nexthops does the work of `precedence`, which leaves one more stage for routes.
    apply {
        if (meta.flow.is_ipv4 == 1) {
            main_ipv4.apply(meta.flow.ipv4, meta.main_table, meta.route);
        } else {
            main_ipv6.apply(IPV6_KEYS, meta.main_table, meta.route);
        }
    }
#else
    Route from_main = { 0, 0, Reason.FORWARDED, 0 };
    Route from_other = { 0, 0, Reason.FORWARDED, 0 };

    action take_main() {
        meta.reason = from_main.reason;
        meta.nexthop = from_main.nexthop;
    }

#if WITH_OTHER_TABLES
    @feature("other_tables")
#endif
    action take_other() {
        meta.reason = from_other.reason;
        meta.nexthop = from_other.nexthop;
    }

    // A SID that names its own nexthop searches no table, and falls back to FORWARDED.
    action fall_back() {
        meta.reason = meta.fallback;
    }

    table precedence {
        key = {
            meta.order: ternary @name("order");
            from_main.found: ternary @name("main_found");
            from_main.is_short: ternary @name("main_is_short");
            from_other.found: ternary @name("other_found");
            from_other.is_short: ternary @name("other_is_short");
        }
        actions = { take_main; take_other; fall_back; }
        const entries = {
            (ORDER_MAIN_FIRST &&& ORDER_MAIN_FIRST, 1, 0, _, _): take_main();
            (ORDER_MAIN_FIRST &&& (ORDER_MAIN_FIRST | ORDER_MAIN_SKIP), 1, _, _, _): take_main();
            (_, _, _, 1, 0): take_other();
            (0 &&& ORDER_OTHER_SKIP, _, _, 1, _): take_other();
            (_, 1, 0, _, _): take_main();
            (0 &&& ORDER_MAIN_SKIP, 1, _, _, _): take_main();
            (ORDER_MAIN_LAST &&& ORDER_MAIN_LAST, 1, _, _, _): take_main();
            (ORDER_OTHER_LAST &&& ORDER_OTHER_LAST, _, _, 1, _): take_other();
        }
        const default_action = fall_back();
    }

    apply {
        // One test for all four lookups: Tofino 1 ends an `if` before it begins the next.
        if (meta.flow.is_ipv4 == 1) {
            main_ipv4.apply(meta.flow.ipv4, meta.main_table, from_main);
#if WITH_OTHER_TABLES
            other_ipv4.apply(meta.flow.ipv4, meta.other_table, from_other);
#endif
        } else {
            main_ipv6.apply(IPV6_KEYS, meta.main_table, from_main);
#if WITH_OTHER_TABLES
            other_ipv6.apply(meta.flow.ipv6, meta.other_table, from_other);
#endif
        }
        precedence.apply();
    }
#endif
}
