// Screens out the packets that need Linux whatever their route.

control Screen(in Headers hdr, inout Metadata meta) {
    Reason source_fault = Reason.FORWARDED;
    Reason vrf_fault = Reason.FORWARDED;
    bit<1> inspect = 0;

    // Each screen has a result of its own, so that none waits for another.
    @name("destination.stop")
    action stop_destination(Reason reason) {
        meta.destination_fault = reason;
    }

    @name("source.stop")
    action stop_source(Reason reason) {
        source_fault = reason;
    }

    @name("vrf.stop")
    action stop_in_vrf(Reason reason) {
        vrf_fault = reason;
    }

    // Martians, multicast, link-local addresses and the kernel's local table.
    table ipv4_destination_screen {
        key = { meta.flow.ipv4.destination: lpm @name("destination"); }
        actions = { stop_destination; NoAction; }
        const default_action = NoAction();
        size = IPV4_DESTINATION_SCREEN_SIZE;
    }

    table ipv6_destination_screen {
        key = { meta.flow.ipv6.destination: lpm @name("destination"); }
        actions = { stop_destination; NoAction; }
        const default_action = NoAction();
        size = IPV6_DESTINATION_SCREEN_SIZE;
    }

    // Martians, and for IPv4 our own addresses.
    table ipv4_source_screen {
        key = { meta.flow.ipv4.source: lpm @name("source"); }
        actions = { stop_source; NoAction; }
        const default_action = NoAction();
        size = IPV4_SOURCE_SCREEN_SIZE;
    }

    table ipv6_source_screen {
        key = { meta.flow.ipv6.source: lpm @name("source"); }
        actions = { stop_source; NoAction; }
        const default_action = NoAction();
        size = IPV6_SOURCE_SCREEN_SIZE;
    }

    // Our own addresses in one VRF, which a host may have in another.
    table ipv4_vrf_screen {
        key = {
            meta.vrf: exact @name("table");
            meta.flow.ipv4.source: lpm @name("source");
        }
        actions = { stop_in_vrf; NoAction; }
        const default_action = NoAction();
        size = IPV4_VRF_SCREEN_SIZE;
    }

    action blame_interface() { meta.screened = meta.refusal; }
    action blame_frame() { meta.screened = Reason.MALFORMED; }
    action blame_header() { meta.screened = meta.header_fault; }
    action blame_destination() { meta.screened = meta.destination_fault; }
    action blame_source() { meta.screened = source_fault; }
    action blame_vrf() { meta.screened = vrf_fault; }
    action blame_inspection() { meta.screened = Reason.FIREWALL; }

    // The order is: interface, broken header, destination, options, source, VRF, inspection, TTL.
    table first_fault {
        key = {
            meta.refusal: ternary @name("interface");
            meta.malformed: ternary @name("malformed");
            meta.header_fault: ternary @name("header");
            meta.destination_fault: ternary @name("destination");
            source_fault: ternary @name("source");
            vrf_fault: ternary @name("vrf");
            inspect: ternary @name("inspect");
        }
        actions = {
            blame_interface; blame_frame; blame_header; blame_destination; blame_source; blame_vrf;
            blame_inspection;
        }
#define NONE Reason.FORWARDED
        const entries = {
            (NONE, 1, _, _, _, _, _): blame_frame();
            (NONE, _, NONE, NONE, NONE, NONE, 1): blame_inspection();
            (NONE, _, Reason.TTL_EXPIRED, NONE, NONE, NONE, 1): blame_inspection();
            (NONE, _, _, NONE, NONE, NONE, _): blame_header();
            (NONE, _, Reason.MALFORMED, _, _, _, _): blame_header();
            (NONE, _, Reason.BAD_CHECKSUM, _, _, _, _): blame_header();
            (NONE, _, Reason.MARTIAN, _, _, _, _): blame_header();
            (NONE, _, Reason.IP_OPTIONS, NONE, _, _, _): blame_header();
            (NONE, _, _, NONE, NONE, _, _): blame_vrf();
            (NONE, _, _, NONE, _, _, _): blame_source();
            (NONE, _, _, _, _, _, _): blame_destination();
        }
#undef NONE
        const default_action = blame_interface();
    }

    apply {
        if (meta.flow.is_ipv4 == 1) { ipv4_destination_screen.apply(); }
        else { ipv6_destination_screen.apply(); }
        if (meta.flow.is_ipv4 == 1) { ipv4_source_screen.apply(); }
        else { ipv6_source_screen.apply(); }
        if (meta.flow.is_ipv4 == 1) { ipv4_vrf_screen.apply(); }
        Inspection.apply(hdr, meta, inspect);
        first_fault.apply();
    }
}
