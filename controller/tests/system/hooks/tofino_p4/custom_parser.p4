parser CustomParser(packet_in packet, inout Headers hdr, inout Metadata meta) {
    state start {
        transition select(hdr.ports.destination) {
            6000: udp;
            default: accept;
        }
    }

    state udp {
        packet.extract(hdr.custom.udp);
        meta.custom.is_probe = 1;
        transition accept;
    }
}
