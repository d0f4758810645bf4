// Packets that need Linux whatever their route. The first test that fails names the reason.

control Screen(in Headers hdr, inout Metadata meta) {
    action stop(Reason reason) {
        meta.screened = reason;
    }

    // Lengths too small for the headers that were parsed, and other versions.
    table ipv4_sanity {
        key = {
            hdr.ipv4.version: ternary @name("version");
            hdr.ipv4.ihl: range @name("ihl");
            hdr.ipv4.total_length: range @name("total_length");
            hdr.ports.isValid(): ternary @name("has_ports");
        }
        actions = { stop; NoAction; }
        const entries = {
            (4, 5..15, 24..65535, _): NoAction();
            (4, 5..15, 20..23, false): NoAction();
        }
        const default_action = stop(Reason.MALFORMED);
    }

    table ipv6_sanity {
        key = {
            hdr.ipv6.version: ternary @name("version");
            hdr.ipv6.payload_length: ternary @name("payload_length");
            hdr.ports.isValid(): ternary @name("has_ports");
        }
        actions = { stop; NoAction; }
        const entries = {
            (6, 0 &&& 0xfffc, true): stop(Reason.MALFORMED);
            (6, _, _): NoAction();
        }
        const default_action = stop(Reason.MALFORMED);
    }

    // Martians, multicast, link-local addresses and the kernel's local table.
    table ipv4_destination_screen {
        key = { hdr.ipv4.destination: lpm @name("destination"); }
        actions = { stop; NoAction; }
        const default_action = NoAction();
        size = SCREEN_SIZE;
    }

    table ipv6_destination_screen {
        key = { hdr.ipv6.destination: lpm @name("destination"); }
        actions = { stop; NoAction; }
        const default_action = NoAction();
        size = SCREEN_SIZE;
    }

    // Martians, and for IPv4 our own addresses.
    table ipv4_source_screen {
        key = { hdr.ipv4.source: lpm @name("source"); }
        actions = { stop; NoAction; }
        const default_action = NoAction();
        size = SCREEN_SIZE;
    }

    table ipv6_source_screen {
        key = { hdr.ipv6.source: lpm @name("source"); }
        actions = { stop; NoAction; }
        const default_action = NoAction();
        size = 16;
    }

    // Our own addresses in one VRF, which a host may have in another.
    table ipv4_vrf_screen {
        key = {
            meta.vrf: exact @name("table");
            hdr.ipv4.source: lpm @name("source");
        }
        actions = { stop; NoAction; }
        const default_action = NoAction();
        size = SCREEN_SIZE;
    }

    apply {
        if (meta.malformed) {
            stop(Reason.MALFORMED);
        } else if (hdr.ipv4.isValid()) {
            switch (ipv4_sanity.apply().action_run) {
                NoAction: {
                    if (hdr.ipv4.ihl == 5 && meta.bad_checksum) {
                        stop(Reason.BAD_CHECKSUM);
                    } else if (ipv4_destination_screen.apply().miss) {
                        if (hdr.ipv4.ihl != 5) {
                            stop(Reason.IP_OPTIONS);
                        } else if (ipv4_source_screen.apply().miss) {
                            if (ipv4_vrf_screen.apply().miss) {
                                // RFC 1812 §5.3.1: Linux sends the Time Exceeded.
                                if (hdr.ipv4.ttl[7:1] == 0) { stop(Reason.TTL_EXPIRED); }
                            }
                        }
                    }
                }
            }
        } else if (hdr.ipv6.isValid()) {
            switch (ipv6_sanity.apply().action_run) {
                NoAction: {
                    if (ipv6_destination_screen.apply().miss) {
                        if (hdr.ipv6.next_header == PROTOCOL_HOP_BY_HOP) {
                            stop(Reason.IP_OPTIONS);
                        } else if (ipv6_source_screen.apply().miss) {
                            // RFC 8200 §3.
                            if (hdr.ipv6.hop_limit[7:1] == 0) { stop(Reason.TTL_EXPIRED); }
                        }
                    }
                }
            }
        }
    }
}
