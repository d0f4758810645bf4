// Applies the nftables ruleset, as the controller compiled it, to the packet as it arrived. A switch
// cannot ask conntrack, so a packet that needs it is punted.

// Whether the transport header is one that the rows may test, and is all there.
control TransportSanity(in Headers hdr, inout bit<1> opaque) {
    action readable() {
        opaque = 0;
    }

    table ipv4_transport {
        key = {
            hdr.ipv4.protocol: ternary @name("protocol");
            hdr.ipv4.fragment: ternary @name("fragment");
            hdr.ipv4.total_length: ternary @name("total_length");
        }
        actions = { readable; NoAction; }
        const entries = {
            (_, _, 0 &&& 0xfff0): NoAction();
            (_, _, 16 &&& 0xfff8): NoAction();
            (_, _, 24 &&& 0xfffc): NoAction();
            (PROTOCOL_TCP, _, 0 &&& 0xffe0): NoAction();
            (PROTOCOL_TCP, _, 32 &&& 0xfff8): NoAction();
            (PROTOCOL_TCP, 0, _): readable();
            (PROTOCOL_UDP, 0, _): readable();
            (FIREWALL_ICMP, 0, _): readable();
        }
        const default_action = NoAction();
    }

    table ipv6_transport {
        key = {
            hdr.ipv6.next_header: ternary @name("protocol");
            hdr.ipv6.payload_length: ternary @name("payload_length");
        }
        actions = { readable; NoAction; }
        const entries = {
            (_, 0 &&& 0xfff8): NoAction();
            (PROTOCOL_TCP, 0 &&& 0xfff0): NoAction();
            (PROTOCOL_TCP, 16 &&& 0xfffc): NoAction();
            (PROTOCOL_TCP, _): readable();
            (PROTOCOL_UDP, _): readable();
            (FIREWALL_ICMPV6, _): readable();
        }
        const default_action = NoAction();
    }

    apply {
        if (hdr.ipv4.isValid()) { ipv4_transport.apply(); }
        else { ipv6_transport.apply(); }
    }
}

#if WITH_SOURCE_LOOKUP
// Where the route to the source leads, for `fib saddr`.
control SourceLookup(in Headers hdr, in InterfaceId way_in, inout bit<REVERSE_BITS> found) {
    NexthopId back = 0;

    action use_nexthop(NexthopId nexthop) {
        back = nexthop;
    }

    action stop(Reason reason) {
        if (reason == Reason.BLACKHOLE || reason == Reason.UNREACHABLE ||
            reason == Reason.PROHIBIT) {
            found = REVERSE_NOWHERE;
        }
    }

    action no_route() {
        found = REVERSE_NOWHERE;
    }

    @feature("source_lookup")
    table ipv4_source_routes {
        key = { hdr.ipv4.source: lpm @name("source"); }
        actions = { use_nexthop; stop; @defaultonly no_route; }
        const default_action = no_route();
        size = IPV4_SOURCE_ROUTES_SIZE;
    }

    table ipv6_source_routes {
        key = { hdr.ipv6.source: lpm @name("source"); }
        actions = { use_nexthop; stop; @defaultonly no_route; }
        const default_action = no_route();
        size = IPV6_SOURCE_ROUTES_SIZE;
    }

    action leads(bit<REVERSE_BITS> reverse) {
        found = reverse;
    }

    table source_hops {
        key = {
            back: exact @name("nexthop");
            (bit<16>)way_in: lpm @name("interface");
        }
        actions = { leads; stop; NoAction; }
        const default_action = NoAction();
        size = SOURCE_HOPS_SIZE;
    }

    apply {
        if (hdr.ipv4.isValid()) { ipv4_source_routes.apply(); }
        else { ipv6_source_routes.apply(); }
        if (back != 0) { source_hops.apply(); }
    }
}
#endif

// The result of one table of sets.
struct Membership {
    bit<SET_BITS> sets;
    Reason fault;
}

#define SET_TABLE(table_name, address, side, entries) \
    table table_name { \
        key = { address: lpm @name(#side); } \
        actions = { side##_in_sets; side##_stop; NoAction; } \
        const default_action = NoAction(); \
        size = entries; \
    }

#define FIREWALL_TABLE(table_name, ip, protocol, tos, ttl, length, entries) \
    FEW_RANGES \
    table table_name { \
        key = { \
            meta.firewall: exact @name("firewall"); \
            meta.zone: ternary @name("in_zone"); \
            out_zone: ternary @name("out_zone"); \
            ip.source: ternary @name("source"); \
            ip.destination: ternary @name("destination"); \
            source.sets: ternary @name("source_sets"); \
            destination.sets: ternary @name("destination_sets"); \
            ip.protocol: ternary @name("protocol"); \
            ip.tos: ternary @name("tos"); \
            ip.ttl: ternary @name("ttl"); \
            meta.transport.tcp_flags: ternary @name("tcp_flags"); \
            fragment: ternary @name("fragment"); \
            opaque: ternary @name("opaque"); \
            tunnel: ternary @name("tunnel"); \
            unasked: ternary @name("state"); \
            reverse: ternary @name("reverse"); \
            ip.length: range @name("length"); \
            meta.transport.source_port: range @name("source_ports"); \
            meta.transport.destination_port: range @name("destination_ports"); \
        } \
        actions = { permit; intercept; stop; } \
        const default_action = stop(Reason.SYNCING); \
        size = entries; \
    }

control Firewall(in Headers hdr, inout Metadata meta) {
    DECLARE_COUNTER(firewall_hits, HITS_IDS, HitsId)
    Membership source = { 0, Reason.FORWARDED };
    Membership destination = { 0, Reason.FORWARDED };
    bit<ZONE_BITS> out_zone = 0;
    bit<1> zoned = 0;
    bit<4> fragment = 0;
    bit<1> opaque = 1;
    bit<1> tunnel = 0;
    bit<2> unasked = 0;
    bit<REVERSE_BITS> reverse = REVERSE_UNKNOWN;
    HitsId counted = 0;

    @name("source_set.in_sets")
    action source_in_sets(bit<SET_BITS> sets) { source.sets = sets; }
    @name("source_set.stop")
    action source_stop(Reason reason) { source.fault = reason; }
    @name("destination_set.in_sets")
    action destination_in_sets(bit<SET_BITS> sets) { destination.sets = sets; }
    @name("destination_set.stop")
    action destination_stop(Reason reason) { destination.fault = reason; }

    SET_TABLE(ipv4_source_sets, hdr.ipv4.source, source, IPV4_SOURCE_SETS_SIZE)
    SET_TABLE(ipv6_source_sets, hdr.ipv6.source, source, IPV6_SOURCE_SETS_SIZE)
    SET_TABLE(ipv4_destination_sets, hdr.ipv4.destination, destination, IPV4_DESTINATION_SETS_SIZE)
    SET_TABLE(ipv6_destination_sets, hdr.ipv6.destination, destination, IPV6_DESTINATION_SETS_SIZE)

    action in_zone(bit<ZONE_BITS> zone) {
        out_zone = zone;
        zoned = 1;
    }

    table firewall_zones {
        key = {
            meta.firewall: exact @name("firewall");
            meta.egress_interface: exact @name("interface");
        }
        actions = { in_zone; NoAction; }
        const default_action = NoAction();
        size = FIREWALL_ZONES_SIZE;
    }

    @feature("firewall")
    action permit(HitsId hits) {
        counted = hits;
    }

    action intercept(Reason reason, HitsId hits) {
        meta.reason = reason;
        counted = hits;
    }

    action stop(Reason reason) {
        meta.reason = reason;
    }

    FIREWALL_TABLE(ipv4_firewall, hdr.ipv4, protocol, tos, ttl, total_length, IPV4_FIREWALL_SIZE)
    FIREWALL_TABLE(ipv6_firewall, hdr.ipv6, next_header, traffic_class, hop_limit, payload_length,
                   IPV6_FIREWALL_SIZE)

    action to_rows() {}
    action blame_source_sets() { meta.reason = source.fault; }
    action blame_destination_sets() { meta.reason = destination.fault; }

#define NONE Reason.FORWARDED
#define FILTERED_WITH(reason) \
    (NONE, reason, _, _, 1, NONE, NONE): to_rows(); \
    (NONE, reason, _, _, 1, NONE, _): blame_destination_sets(); \
    (NONE, reason, _, _, 1, _, _): blame_source_sets(); \
    (NONE, reason, _, _, _, _, _): stop(Reason.SYNCING);

    // A packet that is punted in any case passes by. Prerouting also sees one that has no way out.
    table firewall_gate {
        key = {
            meta.screened: ternary @name("screened");
            meta.reason: ternary @name("lookups");
            meta.other_link: ternary @name("other_link");
            meta.room: ternary @name("room");
            zoned: ternary @name("zoned");
            source.fault: ternary @name("source");
            destination.fault: ternary @name("destination");
        }
        actions = { to_rows; blame_source_sets; blame_destination_sets; stop; NoAction; }
        const entries = {
            (_, NONE, 0, _, _, _, _): NoAction();
            (_, NONE, _, 0, _, _, _): NoAction();
            FILTERED_WITH(NONE)
            FILTERED_WITH(Reason.NO_ROUTE)
            FILTERED_WITH(Reason.UNREACHABLE)
            FILTERED_WITH(Reason.PROHIBIT)
            FILTERED_WITH(Reason.UNRESOLVED)
            FILTERED_WITH(Reason.BLACKHOLE)
        }
        const default_action = NoAction();
    }
#undef NONE
#undef FILTERED_WITH

    apply {
        // A block of its own, which Tofino can place beside the routes.
        if (meta.firewall != 0) {
            TransportSanity.apply(hdr, opaque);
            if (hdr.ipv4.isValid()) { ipv4_source_sets.apply(); }
            else { ipv6_source_sets.apply(); }
            if (hdr.ipv4.isValid()) { ipv4_destination_sets.apply(); }
            else { ipv6_destination_sets.apply(); }
            if (hdr.ipv4.isValid()) {
                fragment[3:2] = hdr.ipv4.flags;
                fragment[1:1] = hdr.ipv4.fragment[13:13];
            }
            if (hdr.ipv4.isValid() && hdr.ipv4.fragment & 0x1fff != 0) { fragment[0:0] = 1; }
#if WITH_SOURCE_LOOKUP
            if (meta.checks_source == 1) { SourceLookup.apply(hdr, meta.interface, reverse); }
#endif
        }
        if (meta.firewall != 0) {
#if WITH_HEADEND || WITH_ENDPOINTS
            if (meta.edit != Edit.NONE || meta.tunnel != 0) { tunnel = 1; }
#endif
            firewall_zones.apply();
            switch (firewall_gate.apply().action_run) {
                to_rows: {
                    if (hdr.ipv4.isValid()) { ipv4_firewall.apply(); }
                    else { ipv6_firewall.apply(); }
                }
            }
        }
        if (counted != 0) { COUNT(firewall_hits, counted); }
    }
}
#undef SET_TABLE
#undef FIREWALL_TABLE
