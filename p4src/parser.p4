// From Ethernet to the ports. What is not parsed stays in the payload, untouched.

parser FrameParser(packet_in packet, out Headers hdr, inout Metadata meta) {
    DECLARE_IPV4_VERIFIER

    state start {
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.ether_type) {
            ETHER_VLAN: vlan;
            ETHER_IPV4: ipv4;
            ETHER_IPV6: ipv6;
            default: accept;
        }
    }

    state vlan {
        packet.extract(hdr.vlan);
        meta.vlan = hdr.vlan.id;
        transition select(hdr.vlan.id, hdr.vlan.ether_type) {
            (0, _): accept;  // a priority tag, which would pass for no tag
            (_, ETHER_IPV4): ipv4;
            (_, ETHER_IPV6): ipv6;
            default: accept;
        }
    }

    state ipv4 {
        meta.ether_type = ETHER_IPV4;
        packet.extract(hdr.ipv4);
        VERIFY_IPV4
        transition select(hdr.ipv4.ihl, hdr.ipv4.fragment, hdr.ipv4.protocol) {
            (5, 0, PROTOCOL_TCP): ports;
            (5, 0, PROTOCOL_UDP): ports;
            default: accept;
        }
    }

    state ipv6 {
        meta.ether_type = ETHER_IPV6;
        packet.extract(hdr.ipv6);
        transition select(hdr.ipv6.next_header) {
            PROTOCOL_TCP: ports;
            PROTOCOL_UDP: ports;
            default: accept;
        }
    }

    state ports {
        packet.extract(hdr.ports);
        meta.source_port = hdr.ports.source;
        meta.destination_port = hdr.ports.destination;
        transition accept;
    }
}

control FrameDeparser(packet_out packet, in Headers hdr) {
    apply {
        packet.emit(hdr.packet_in);
        packet.emit(hdr.ethernet);
        packet.emit(hdr.vlan);
        packet.emit(hdr.ipv4);
        packet.emit(hdr.ipv6);
        packet.emit(hdr.ports);
    }
}
