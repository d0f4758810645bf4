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
            meta.nexthop: exact @name("nexthop");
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
        if (meta.reason == Reason.FORWARDED) {
#if WITH_RESILIENT_GROUPS
            if (nexthops.apply().miss) { buckets.apply(); }
#else
            nexthops.apply();
#endif
        }
    }
}
