// Adds the headers of an SRv6 tunnel, as seg6_iptunnel.c makes them.

struct Tunnel {
    bit<1> missing;  // the controller removed it while the packet was on its way
    bit<1> inserted;
    bit<LABEL_BITS> label;
    bit<8> count;
}

// Fills in what does not depend on the packet.
@noWarn("invalid-header")
control Tunnels(in TunnelId id, inout Pushed pushed, inout Tunnel tunnel) {
    action begin(bit<128> destination, bit<8> segments_left) {
        pushed.ipv6.setValid();
        pushed.ipv6.version = 6;
        pushed.ipv6.traffic_class = 0;
        pushed.ipv6.flow_label = 0;
        pushed.ipv6.next_header = PROTOCOL_ROUTING;
        pushed.ipv6.destination = destination;
        pushed.srh.setValid();
        pushed.srh.routing_type = ROUTING_TYPE_SRH;
        pushed.srh.segments_left = segments_left;
        pushed.srh.flags = 0;
        pushed.srh.tag = 0;
    }

    action encapsulate(bit<128> source, bit<128> destination, bit<8> hop_limit,
                       bit<LABEL_BITS> label, bit<8> count, bit<8> segments_left) {
        begin(destination, segments_left);
        pushed.ipv6.source = source;
        pushed.ipv6.hop_limit = hop_limit;
        tunnel.label = label;
        tunnel.count = count;
    }

    @feature("inline")
    action insert(bit<128> destination, bit<8> count) {
        begin(destination, count);
        tunnel.inserted = 1;
        tunnel.count = count;
    }

    action miss() {
        tunnel.missing = 1;
    }

    table tunnels {
        key = { id: exact @name("tunnel"); }
        actions = {
            encapsulate;
#if WITH_INLINE
            insert;
#endif
            @defaultonly miss;
        }
        const default_action = miss();
        size = TUNNELS_SIZE;
    }

    action segments(bit<128> s0, bit<128> s1, bit<128> s2, bit<128> s3, bit<128> s4, bit<128> s5) {
        pushed.s0 = { s0 };
        pushed.s1 = { s1 };
        pushed.s2 = { s2 };
        pushed.s3 = { s3 };
        pushed.s4 = { s4 };
        pushed.s5 = { s5 };
    }

    table segment_lists {
        key = { id: exact @name("tunnel"); }
        actions = { segments; @defaultonly miss; }
        const default_action = miss();
        size = SEGMENT_LISTS_SIZE;
    }

#define SIZES bit<8> length, bit<8> last_entry
    action keep_6(SIZES) { pushed.srh.length = length; pushed.srh.last_entry = last_entry; }
    action keep_5(SIZES) { keep_6(length, last_entry); pushed.s5.setInvalid(); }
    action keep_4(SIZES) { keep_5(length, last_entry); pushed.s4.setInvalid(); }
    action keep_3(SIZES) { keep_4(length, last_entry); pushed.s3.setInvalid(); }
    action keep_2(SIZES) { keep_3(length, last_entry); pushed.s2.setInvalid(); }
    action keep_1(SIZES) { keep_2(length, last_entry); pushed.s1.setInvalid(); }
    action no_srh() { pushed.srh.setInvalid(); }

    // An inserted SRH also holds the old destination.
    table srh_sizes {
        key = {
            tunnel.count: ternary @name("count");
            tunnel.inserted: ternary @name("inserted");
        }
        actions = { keep_1; keep_2; keep_3; keep_4; keep_5; keep_6; no_srh; }
        const entries = {
            (1, 0): keep_1(2, 0);   (1, 1): keep_1(4, 1);
            (2, 0): keep_2(4, 1);   (2, 1): keep_2(6, 2);
            (3, 0): keep_3(6, 2);   (3, 1): keep_3(8, 3);
            (4, 0): keep_4(8, 3);   (4, 1): keep_4(10, 4);
            (5, 0): keep_5(10, 4);  (5, 1): keep_5(12, 5);
            (6, 0): keep_6(12, 5);  (6, 1): keep_6(14, 6);
        }
        const default_action = no_srh();
    }

    apply {
        tunnels.apply();
        if (tunnel.count != 0) { segment_lists.apply(); }
        srh_sizes.apply();
    }
}

// Fills in the rest. Linux leaves the TTL of the inner header as it is.
@noWarn("invalid-header")
control Wrap(inout Headers hdr, in Tunnel tunnel) {
    apply {
        hdr.ethernet.ether_type = ETHER_IPV6;
        hdr.pushed.ipv6.payload_length = hdr.departure.last_byte - 39;
        if (hdr.ipv4.isValid()) {
            hdr.pushed.srh.next_header = PROTOCOL_IPV4;
        } else {
            hdr.pushed.srh.next_header = PROTOCOL_IPV6;
            hdr.pushed.ipv6.traffic_class = hdr.ipv6.traffic_class;
            hdr.pushed.ipv6.hop_limit = hdr.ipv6.hop_limit - 1;
        }
        if (tunnel.count == 0) {
            if (hdr.ipv4.isValid()) {
                hdr.pushed.ipv6.next_header = PROTOCOL_IPV4;
            } else {
                hdr.pushed.ipv6.next_header = PROTOCOL_IPV6;
            }
        }
        if (tunnel.label == LABEL_HASH) {
            // The top bit keeps it from 0, which is no label (RFC 6437 §2).
            hdr.pushed.ipv6.flow_label[19:16] = 8;
            hdr.pushed.ipv6.flow_label[15:0] = hdr.departure.tunnel_hash;
        } else if (hdr.ipv6.isValid() && (tunnel.label == LABEL_COPY || tunnel.inserted == 1)) {
            hdr.pushed.ipv6.flow_label = hdr.ipv6.flow_label;
        }
#if WITH_INLINE
        // The new IPv6 header takes the place of the old one, so the SRH comes after it.
        if (tunnel.inserted == 1) {
            hdr.pushed.ipv6.source = hdr.ipv6.source;
            hdr.pushed.srh.next_header = hdr.ipv6.next_header;
            hdr.pushed.old_destination = { hdr.ipv6.destination };
            hdr.ipv6.setInvalid();
        }
#endif
    }
}
