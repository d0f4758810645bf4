parser CustomParser(packet_in packet, inout Headers hdr, inout Metadata meta) {
    state start {
        transition select(meta.flow.ipv6.next_header, meta.flow.destination_port) {
            (PROTOCOL_UDP, STAMPED_PORT): udp;
            default: accept;
        }
    }

    state udp {
        packet.extract(hdr.custom.udp);
        meta.custom.note = hdr.custom.udp.length;
        transition accept;
    }
}
