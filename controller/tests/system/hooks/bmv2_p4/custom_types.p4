const bit<16> ETHER_LABEL = 0x88b5;
const bit<16> STAMPED_PORT = 6000;

// With an ether type of 0 it names a port, or from 0x100 on a multicast group.
header Label {
    bit<16> value;
    bit<16> ether_type;
}

header UdpRest {
    bit<16> length;
    bit<16> checksum;
}

header Stamp {
    bit<16> note;
    bit<16> port;
}

struct CustomLinkHeaders { Label label; }
struct CustomHeaders { UdpRest udp; Stamp stamp; }
struct CustomMetadata { bit<16> note; }
