// Resolves a nexthop id to one hop, chosen by the flow's hash.

control Nexthops(inout Metadata meta) {
    DECLARE_SELECTOR(nexthop_selector, MEMBERS_SIZE, GROUPS_SIZE)

    action via(AdjacencyId adjacency, bit<16> mtu) {
        meta.adjacency = adjacency;
        meta.mtu = mtu;
    }

    action connected(InterfaceId interface, bit<16> mtu) {
        meta.connected = 1;
        meta.connected_interface = interface;
        meta.mtu = mtu;
    }

    action stop(Reason reason) {
        meta.reason = reason;
    }

    // A table with a selector can have no default but NoAction.
    table nexthops {
        key = {
#if WITH_MAIN_ONLY
            meta.route.nexthop: exact @name("nexthop");
#else
            meta.nexthop: exact @name("nexthop");
#endif
            meta.flow_hash: selector;
        }
        actions = { via; connected; stop; @defaultonly NoAction; }
        implementation = nexthop_selector;
        size = NEXTHOPS_SIZE;
    }

#if WITH_RESILIENT_GROUPS
    // Resilient groups. A selector would move other flows too when a member changes, so each of
    // the kernel's buckets owns a range of hashes.
    @feature("resilient_groups")
    table buckets {
        key = {
            meta.nexthop: exact @name("nexthop");
            meta.flow_hash: lpm @name("hash");
        }
        actions = { via; connected; stop; }
        const default_action = stop(Reason.SYNCING);
        size = BUCKETS_SIZE;
    }
#endif

    apply {
        // A miss leaves adjacency 0, which has no entry.
#if WITH_MAIN_ONLY
        if (meta.route.found == 0) {
            meta.reason = meta.fallback;
        } else if (meta.route.is_short == 1 &&
                   (meta.order & (ORDER_MAIN_SKIP | ORDER_MAIN_LAST)) == ORDER_MAIN_SKIP) {
            meta.reason = meta.fallback;
        } else if (meta.route.reason != Reason.FORWARDED) {
            meta.reason = meta.route.reason;
        } else {
            meta.nexthop = meta.route.nexthop;
            nexthops.apply();
        }
#else
        if (meta.reason == Reason.FORWARDED) {
#if WITH_RESILIENT_GROUPS
            if (nexthops.apply().miss) { buckets.apply(); }
#else
            nexthops.apply();
#endif
        }
#endif
    }
}
