// Carrying out the verdict. No earlier stage changes the packet, so a punted one is as it arrived.

control Rewrite(inout Headers hdr, inout Metadata meta) {
    apply {
        hdr.ethernet.source = meta.source_mac;
        hdr.ethernet.destination = meta.destination_mac;
        if (meta.egress_vlan == 0) {
            hdr.vlan.setInvalid();
            hdr.ethernet.ether_type = meta.ether_type;
        } else {
            hdr.vlan.setValid();
            hdr.vlan.priority = 0;
            hdr.vlan.id = meta.egress_vlan;
            hdr.vlan.ether_type = meta.ether_type;
            hdr.ethernet.ether_type = ETHER_VLAN;
        }
        if (hdr.ipv4.isValid()) {
            hdr.ipv4.ttl = hdr.ipv4.ttl - 1;
            meta.rewrote_ipv4 = true;
        } else {
            hdr.ipv6.hop_limit = hdr.ipv6.hop_limit - 1;
        }
    }
}

control Punt(inout Headers hdr, in Metadata meta) {
    apply {
        hdr.packet_in.setValid();
        hdr.packet_in.padding = 0;
        hdr.packet_in.port = meta.ingress_port;
        hdr.packet_in.reason = (bit<8>)meta.reason;
    }
}
