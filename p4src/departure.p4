// Makes the first changes to a packet, once its verdict is final. A punted packet is unchanged.

// Takes off what the packet loses, and gives it its MACs. It is then an untagged IP packet.
control Depart(inout Headers hdr, in Metadata meta) {
    action leave_as(bit<16> ether_type) {
        hdr.departure.setValid();
        hdr.departure.tunnel = meta.tunnel;
        hdr.departure.tunnel_hash = meta.tunnel_hash;
        hdr.departure.last_byte = meta.last_byte;
        hdr.departure.vlan = meta.egress_vlan;
        hdr.ethernet = { meta.destination_mac, meta.source_mac, ether_type };
        hdr.vlan.setInvalid();
    }

#if WITH_ENDPOINTS
    action remove_srh() {
        hdr.srh.setInvalid();
        hdr.passed.n1.setInvalid();
        hdr.passed.n2.setInvalid();
        hdr.passed.n3.setInvalid();
        hdr.passed.n4.setInvalid();
        hdr.passed.n5.setInvalid();
        hdr.passed.n6.setInvalid();
        hdr.passed.n7.setInvalid();
        hdr.passed.n8.setInvalid();
    }

    action readdress() {
        leave_as(ETHER_IPV6);
        hdr.ipv6.destination = meta.flow.ipv6.destination;
    }

    action advance() {
        readdress();
        hdr.srh.segments_left = hdr.srh.segments_left - 1;
    }

    // RFC 8986 §4.16.1.
    @feature("psp")
    action advance_and_pop() {
        readdress();
        hdr.ipv6.next_header = hdr.srh.next_header;
        hdr.ipv6.payload_length = meta.after_srh;
        remove_srh();
    }

    action unwrap(bit<16> ether_type) {
        leave_as(ether_type);
        hdr.ipv6.setInvalid();
        remove_srh();
    }

    // One table, since Tofino does all of this in its last stage.
    table edits {
        key = {
            meta.edit: ternary @name("edit");
            meta.pop: ternary @name("pop");
            meta.flow.is_ipv4: ternary @name("is_ipv4");
        }
        actions = {
            leave_as; readdress; advance; unwrap;
#if WITH_PSP
            advance_and_pop;
#endif
        }
        const entries = {
#if WITH_PSP
            (Edit.NEXT_SEGMENT, 1, _): advance_and_pop();
#endif
            (Edit.NEXT_SEGMENT, _, _): advance();
            (Edit.SHIFT, _, _): readdress();
            (Edit.DECAPSULATE, _, 1): unwrap(ETHER_IPV4);
            (Edit.DECAPSULATE, _, 0): unwrap(ETHER_IPV6);
            (_, _, 1): leave_as(ETHER_IPV4);
        }
        const default_action = leave_as(ETHER_IPV6);
    }

    apply {
        edits.apply();
    }
#else
    apply {
        leave_as(meta.ether_type);
    }
#endif
}

control Punt(inout Headers hdr, in Metadata meta) {
    apply {
        hdr.packet_in.setValid();
        hdr.packet_in.padding = 0;
        hdr.packet_in.port = meta.ingress_port;
        hdr.packet_in.reason = (bit<8>)meta.reason;
    }
}
