header UdpRest {
    bit<16> length;
    bit<16> checksum;
}

struct CustomHeaders { UdpRest udp; }
struct CustomMetadata { bit<8> is_probe; }
