// Lets a user's control choose one of the kernel's nexthop objects in place of the route's nexthop.

#include "custom_steer.p4"

control Steering(in Headers hdr, inout Metadata meta) {
    bit<32> chosen = 0;

    action use_nexthop(NexthopId nexthop) {
        meta.nexthop = nexthop;
    }

    // The controller's own ids change, so these two translate from those of `ip nexthop`.
    table ipv4_nexthop_objects {
        key = { chosen: exact @name("id"); }
        actions = { use_nexthop; @defaultonly NoAction; }
        const default_action = NoAction();
        size = NEXTHOPS_SIZE;
    }

    table ipv6_nexthop_objects {
        key = { chosen: exact @name("id"); }
        actions = { use_nexthop; @defaultonly NoAction; }
        const default_action = NoAction();
        size = NEXTHOPS_SIZE;
    }

    apply {
        if (meta.refusal == Reason.FORWARDED && meta.reason == Reason.FORWARDED) {
            CustomSteer.apply(hdr, meta, chosen);
            if (meta.flow.is_ipv4 == 1) { ipv4_nexthop_objects.apply(); }
            else { ipv6_nexthop_objects.apply(); }
        }
    }
}
