// Carrying out the verdict. No earlier stage changes the packet, so a punted one is as it arrived.

control Rewrite(inout Headers hdr, in Metadata meta) {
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
            // RFC 1624, with the result that ip_decrease_ttl gives. Making the checksum anew in the
            // deparser, for forwarded packets only, would cost Tofino a stage.
            if (hdr.ipv4.checksum[15:8] == 0xff || hdr.ipv4.checksum == 0xfeff) {
                hdr.ipv4.checksum = hdr.ipv4.checksum + 0x0101;
            } else {
                hdr.ipv4.checksum = hdr.ipv4.checksum + 0x0100;
            }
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
