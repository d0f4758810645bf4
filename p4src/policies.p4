// Maps the nexthop id of an `encap seg6` route to a tunnel, and to the nexthop of the
// tunnel's first segment. The nexthops table punts the route's own id, so a miss here is safe.

control Policies(inout Metadata meta) {
    DECLARE_SELECTOR(policy_selector, POLICY_MEMBERS_SIZE, POLICY_GROUPS_SIZE)

    action push(TunnelId tunnel, NexthopId nexthop, bit<16> overhead) {
        meta.tunnel = tunnel;
        meta.nexthop = nexthop;
        meta.overhead = overhead;
        // With the same hash again, each tunnel would use only some of the hops.
        meta.flow_hash = meta.tunnel_hash;
    }

    action stop(Reason reason) {
        meta.reason = reason;
    }

    @feature("headend")
    table policies {
        key = {
            meta.nexthop: exact @name("nexthop");
            meta.view: exact @name("view");
            meta.flow_hash: selector;
        }
        actions = { push; stop; @defaultonly NoAction; }
        implementation = policy_selector;
        size = POLICIES_SIZE;
    }

    apply {
        if (meta.reason == Reason.FORWARDED && meta.view != 0) {
            policies.apply();
        }
#if WITH_BINDING_SIDS
        else if (meta.tunnel != 0) {
            meta.flow_hash = meta.tunnel_hash;
        }
#endif
    }
}
