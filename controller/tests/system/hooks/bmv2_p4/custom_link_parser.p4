parser CustomLinkParser(packet_in packet, out CustomLinkHeaders link, inout Metadata meta,
                        inout bit<16> ether_type) {
    state start {
        transition select(ether_type) {
            ETHER_LABEL: label;
            default: accept;
        }
    }

    state label {
        packet.extract(link.label);
        ether_type = link.label.ether_type;
        transition accept;
    }
}
