// A probe is a UDP packet to PROBE_PORT. Each router puts a HopRecord at the front of its payload.

const bit<16> PROBE_PORT = 9555;
const bit<16> RECORD_BYTES = 12;

// fibmirror's parser stops after the ports.
header UdpRest {
    bit<16> length;
    bit<16> checksum;
}

header HopRecord {
    Mac port;
    bit<16> queue_depth;  // in packets
    bit<32> queue_time;   // in microseconds
}

struct CustomHeaders { UdpRest udp; HopRecord record; }
struct CustomMetadata {}
