// Recognises a probe.

parser CustomParser(packet_in packet, inout Headers hdr, inout Metadata meta) {
    state start {
        transition select(meta.flow.ipv4.protocol, meta.flow.destination_port) {
            (PROTOCOL_UDP, PROBE_PORT): probe;
            default: accept;
        }
    }

    state probe {
        packet.extract(hdr.custom.udp);
        transition accept;
    }
}
