// Checks the IP headers and the SRH for faults, whatever the tables contain.

// The worst fault of an IP header. It is MALFORMED if its length leaves out what was parsed.
control HeaderSanity(in Ipv4 ipv4, in Ipv6 ipv6, in Noted noted, inout Reason fault) {
    action find(Reason reason) {
        fault = reason;
    }

    table ipv4_sanity {
        key = {
            ipv4.version: ternary @name("version");
            ipv4.ihl: ternary @name("ihl");
            ipv4.total_length: ternary @name("total_length");
            noted.has_ports: ternary @name("has_ports");
            noted.bad_checksum: ternary @name("bad_checksum");
            ipv4.ttl: ternary @name("ttl");
        }
        actions = { find; }
        const entries = {
            (_, 0 &&& 0xc, _, _, _, _): find(Reason.MALFORMED);
            (_, 4, _, _, _, _): find(Reason.MALFORMED);
            (_, _, 0 &&& 0xfff0, _, _, _): find(Reason.MALFORMED);
            (_, _, 16 &&& 0xfffc, _, _, _): find(Reason.MALFORMED);
            (_, _, 20 &&& 0xfffc, 1, _, _): find(Reason.MALFORMED);
            (4, 5, _, _, true, _): find(Reason.BAD_CHECKSUM);
            // RFC 1812 §5.3.1: Linux sends the Time Exceeded.
            (4, 5, _, _, _, 0 &&& 0xfe): find(Reason.TTL_EXPIRED);
            (4, 5, _, _, _, _): find(Reason.FORWARDED);
            (4, _, _, _, _, _): find(Reason.IP_OPTIONS);
        }
        const default_action = find(Reason.MALFORMED);
    }

    table ipv6_sanity {
        key = {
            ipv6.isValid(): ternary @name("whole");
            ipv6.version: ternary @name("version");
            ipv6.payload_length: ternary @name("payload_length");
            noted.has_ports: ternary @name("has_ports");
            ipv6.next_header: ternary @name("next_header");
            ipv6.hop_limit: ternary @name("hop_limit");
        }
        actions = { find; }
        const entries = {
            (_, _, 0 &&& 0xfffc, 1, _, _): find(Reason.MALFORMED);
            (_, _, 0 &&& 0xfff8, _, PROTOCOL_ROUTING, _): find(Reason.MALFORMED);
            (true, 6, _, _, PROTOCOL_HOP_BY_HOP, _): find(Reason.IP_OPTIONS);
            // RFC 8200 §3.
            (true, 6, _, _, _, 0 &&& 0xfe): find(Reason.TTL_EXPIRED);
            (true, 6, _, _, _, _): find(Reason.FORWARDED);
        }
        const default_action = find(Reason.MALFORMED);
    }

    apply {
        if (ipv4.isValid()) {
            ipv4_sanity.apply();
        } else {
            ipv6_sanity.apply();
        }
    }
}

#if WITH_ENDPOINTS
// Measures the SRH, and tests it as seg6_validate_srh does. Tofino cannot compare two fields by
// size, but it can subtract and test for zero.
control SrhLength(in Headers hdr, inout Metadata meta) {
    bit<8> listed;
    bit<8> space;
    bit<8> unlisted;
    bit<8> misplaced;
    bit<16> cut_off;

    // Each action is a stage. The compiler would fold plain statements into one that fits no stage.
    action count_segments() {
        listed = hdr.srh.last_entry |+| 1;
        space = hdr.srh.length >> 1;
        meta.srh_bytes = meta.srh_bytes & 0xff;
    }

    action compare_counts() {
        unlisted = hdr.srh.segments_left |-| listed;
        misplaced = listed |-| space;
        meta.srh_bytes = meta.srh_bytes << 3;
    }

    action compare_lengths() {
        meta.after_srh = hdr.ipv6.payload_length |-| meta.srh_bytes;
        cut_off = meta.srh_bytes |-| hdr.ipv6.payload_length;
    }

    apply {
        count_segments();
        compare_counts();
        if (hdr.srh.isValid()) { meta.srh_bytes = meta.srh_bytes + 8; }
        compare_lengths();
        if (hdr.srh.isValid() && (unlisted != 0 || misplaced != 0 || cut_off != 0)) {
            meta.malformed = 1;
        }
    }
}

// The outer source of a packet to be decapsulated. The source screen will see the inner one, and
// Tofino applies a table only once.
control OuterSource(in bit<128> source, inout bit<1> martian) {
    action refuse() {
        martian = 1;
    }

    table outer_source_screen {
        key = { source: ternary @name("source"); }
        actions = { refuse; NoAction; }
        const entries = {
            0 &&& ~128w1: refuse();
            128w0xfe80 << 112 &&& 128w0xffc0 << 112: refuse();
            128w0xff00 << 112 &&& 128w0xff00 << 112: refuse();
        }
        const default_action = NoAction();
    }

    apply {
        outer_source_screen.apply();
    }
}

// After decapsulation it is the inner header that is checked, and it must fill the outer packet.
control InnerSanity(in Headers hdr, in bit<1> martian, inout Metadata meta) {
    HeaderSanity() inner;
    Reason inner_fault = Reason.FORWARDED;
    bit<16> ipv6_length;

    action measure_ipv6() {
        ipv6_length = hdr.inner_ipv6.payload_length |+| 40;
    }

    apply {
        inner.apply(hdr.inner_ipv4, hdr.inner_ipv6, meta.inner, inner_fault);
        measure_ipv6();
        if (meta.edit == Edit.DECAPSULATE && meta.header_fault != Reason.MALFORMED) {
            if (meta.inner_is_ipv4 == 1 && meta.after_srh != hdr.inner_ipv4.total_length) {
                meta.header_fault = Reason.MALFORMED;
            } else if (meta.inner_is_ipv4 == 0 && meta.after_srh != ipv6_length) {
                meta.header_fault = Reason.MALFORMED;
            } else if (martian == 1) {
                meta.header_fault = Reason.MARTIAN;
            } else {
                meta.header_fault = inner_fault;
            }
        }
    }
}
#endif
