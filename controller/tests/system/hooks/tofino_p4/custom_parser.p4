parser CustomParser(packet_in packet, inout Headers hdr, inout Metadata meta) {
    state start {
        transition select(packet.lookahead<bit<16>>()) {
            1408: udp;
            default: accept;
        }
    }

    state udp {
        packet.extract(hdr.custom.udp);
        meta.custom.is_probe = 1;
        transition accept;
    }
}
