// The routes. The main table and one other are searched side by side, so that a VRF or a rule can
// fall through to a full main table without a copy of it.

control RouteLookup(in Headers hdr, in TableId table_id, inout Route route)
                   (bit<32> ipv4_size, bit<32> ipv6_size, bit<32> sources_size) {
    SubtreeId subtree_id = 0;

    action use_nexthop(NexthopId nexthop, bit<1> is_short) {
        route.found = 1;
        route.is_short = is_short;
        route.nexthop = nexthop;
    }

    action stop(Reason reason) {
        route.found = 1;
        route.reason = reason;
    }

    action use_subtree(SubtreeId subtree) {
        subtree_id = subtree;
    }

    action throw() {}

    table ipv4_routes {
        key = {
            table_id: exact @name("table");
            hdr.ipv4.destination: lpm @name("destination");
        }
        actions = { use_nexthop; stop; throw; }
        const default_action = throw();
        size = ipv4_size;
    }

    table ipv6_routes {
        key = {
            table_id: exact @name("table");
            hdr.ipv6.destination: lpm @name("destination");
        }
        actions = { use_nexthop; use_subtree; stop; throw; }
        const default_action = throw();
        size = ipv6_size;
    }

    // A table has one LPM key, so the source takes a second step. The controller fills each subtree
    // with the routes of shorter destinations that Linux would back off to.
    table ipv6_sources {
        key = {
            subtree_id: exact @name("subtree");
            hdr.ipv6.source: lpm @name("source");
        }
        actions = { use_nexthop; stop; throw; }
        const default_action = throw();
        size = sources_size;
    }

    apply {
        if (hdr.ipv4.isValid()) {
            ipv4_routes.apply();
        } else {
            switch (ipv6_routes.apply().action_run) {
                use_subtree: { ipv6_sources.apply(); }
            }
        }
    }
}

// The bits of Metadata.order.
const bit<5> MAIN_FIRST = 1;
const bit<5> MAIN_SKIP = 2;
const bit<5> MAIN_LAST = 4;
const bit<5> OTHER_SKIP = 8;
const bit<5> OTHER_LAST = 16;

control Routes(in Headers hdr, inout Metadata meta) {
    @name("main") RouteLookup(MAIN_IPV4_SIZE, MAIN_IPV6_SIZE, SOURCES_SIZE) main_lookup;
    @name("other") RouteLookup(OTHER_IPV4_SIZE, OTHER_IPV6_SIZE, SOURCES_SIZE) other_lookup;

    Route from_main = { 0, 0, Reason.FORWARDED, 0 };
    Route from_other = { 0, 0, Reason.FORWARDED, 0 };

    action take_main() {
        meta.reason = from_main.reason;
        meta.nexthop = from_main.nexthop;
    }

    action take_other() {
        meta.reason = from_other.reason;
        meta.nexthop = from_other.nexthop;
    }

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
            (MAIN_FIRST &&& MAIN_FIRST, 1, 0, _, _): take_main();
            (MAIN_FIRST &&& (MAIN_FIRST | MAIN_SKIP), 1, _, _, _): take_main();
            (_, _, _, 1, 0): take_other();
            (0 &&& OTHER_SKIP, _, _, 1, _): take_other();
            (_, 1, 0, _, _): take_main();
            (0 &&& MAIN_SKIP, 1, _, _, _): take_main();
            (MAIN_LAST &&& MAIN_LAST, 1, _, _, _): take_main();
            (OTHER_LAST &&& OTHER_LAST, _, _, 1, _): take_other();
        }
        const default_action = fall_back();
    }

    apply {
        main_lookup.apply(hdr, meta.main_table, from_main);
        other_lookup.apply(hdr, meta.other_table, from_other);
        precedence.apply();
    }
}
