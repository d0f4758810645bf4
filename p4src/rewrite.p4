// Makes the last changes to a forwarded packet: its tunnel or its TTL, and then its tag.

control Rewrite(inout Headers hdr, in Tunnel tunnel) {
    Wrap() wrap;

    apply {
#if WITH_HEADEND
        if (hdr.pushed.ipv6.isValid()) {
            wrap.apply(hdr, tunnel);
        } else
#endif
        if (hdr.ipv4.isValid()) {
            // RFC 1624, with the result that ip_decrease_ttl gives.
            if (hdr.ipv4.checksum[15:8] == 0xff || hdr.ipv4.checksum == 0xfeff) {
                hdr.ipv4.checksum = hdr.ipv4.checksum + 0x0101;
            } else {
                hdr.ipv4.checksum = hdr.ipv4.checksum + 0x0100;
            }
            hdr.ipv4.ttl = hdr.ipv4.ttl - 1;
        } else {
            hdr.ipv6.hop_limit = hdr.ipv6.hop_limit - 1;
        }
        if (hdr.departure.vlan != 0) {
            hdr.vlan = { 0, hdr.departure.vlan, hdr.ethernet.ether_type };
            hdr.ethernet.ether_type = ETHER_VLAN;
        }
    }
}
