// Declares the headers that the parser extracts and the deparser emits.

typedef bit<9> Port;
typedef bit<48> Mac;
typedef bit<12> VlanId;

const bit<16> ETHER_IPV4 = 0x0800;
const bit<16> ETHER_VLAN = 0x8100;
const bit<16> ETHER_IPV6 = 0x86dd;

const bit<8> PROTOCOL_HOP_BY_HOP = 0;
const bit<8> PROTOCOL_IPV4 = 4;
const bit<8> PROTOCOL_TCP = 6;
const bit<8> PROTOCOL_UDP = 17;
const bit<8> PROTOCOL_IPV6 = 41;
const bit<8> PROTOCOL_ROUTING = 43;

// These are macros, so that a user's P4 may have constants with the usual names.
#define FIREWALL_ICMP 8w1
#define FIREWALL_ICMPV6 8w58

const bit<8> ROUTING_TYPE_SRH = 4;

@controller_header("packet_in")
header PacketIn {
    bit<7> padding;
    Port port;
    bit<8> reason;
}

@controller_header("packet_out")
header PacketOut {
    bit<7> padding;
    Port port;
}

#if WITH_TRAFFIC
// Follows the packet-in header of a frame's copy.
header CopyHead {
    bit<8> purposes;
    bit<8> reason;
    bit<16> length;
    bit<16> in_port;
    bit<16> out_port;
    bit<16> in_interface;
    bit<16> out_interface;
    bit<32> weight;
}
#endif

#if WITH_MIRRORS
// With a CopyHead, what Tofino's egress needs in order to count a frame and to copy it.
header ForEgress {
    AdjacencyId adjacency;
    bit<8> copy_session;
}
#endif

header Ethernet {
    Mac destination;
    Mac source;
    bit<16> ether_type;
}

header Vlan {
    bit<4> priority;
    VlanId id;
    bit<16> ether_type;
}

header Ipv4 {
    bit<4> version;
    bit<4> ihl;
    bit<8> tos;
    bit<16> total_length;
    bit<16> identification;
    bit<2> flags;
    bit<14> fragment;  // more fragments, and the offset
    bit<8> ttl;
    bit<8> protocol;
    bit<16> checksum;
    bit<32> source;
    bit<32> destination;
}

header Ipv6 {
    bit<4> version;
    bit<8> traffic_class;
    bit<20> flow_label;
    bit<16> payload_length;
    bit<8> next_header;
    bit<8> hop_limit;
    bit<128> source;
    bit<128> destination;
}

// RFC 8754 §2, up to the segment list.
header Srh {
    bit<8> next_header;
    bit<8> length;  // of the rest, in units of 8 bytes
    bit<8> routing_type;
    bit<8> segments_left;
    bit<8> last_entry;
    bit<8> flags;
    bit<16> tag;
}

header Segment {
    bit<128> address;
}

header Ports {
    bit<16> source;
    bit<16> destination;
}

#if WITH_SHORT_LOOKAHEAD
// An ICMPv6 error up to the addresses that it quotes, which a parser that sees 32 bytes can reach.
header Icmpv6Error {
    bit<64> icmp;
    bit<12> version_and_class;
    bit<20> flow_label;
    bit<16> payload_length;
    bit<8> next_header;
    bit<8> hop_limit;
}
#endif

// All that the rewrite needs to know. Tofino sends it to egress ahead of the frame.
header Departure {
    TunnelId tunnel;
    bit<HASH_BITS> tunnel_hash;
    bit<16> last_byte;
    bit<4> padding;
    VlanId vlan;
}

#if MAX_SEGMENTS != 6 || MAX_PARSED_SEGMENTS != 8
#error "Pushed, Passed and the code that fills them spell out each segment"
#endif

// What a tunnel adds.
struct Pushed {
    Ipv6 ipv6;
    Srh srh;
    Segment old_destination;
    Segment s0;
    Segment s1;
    Segment s2;
    Segment s3;
    Segment s4;
    Segment s5;
}

// Segments that the parser steps over. To step over n of them, it begins at n.
struct Passed {
    Segment n8;
    Segment n7;
    Segment n6;
    Segment n5;
    Segment n4;
    Segment n3;
    Segment n2;
    Segment n1;
}

#if WITH_CUSTOM_TYPES
#include "custom_types.p4"
#endif

struct Headers {
    Departure departure;
    PacketIn packet_in;
    PacketOut packet_out;
#if WITH_TRAFFIC
    CopyHead copy_head;
#endif
#if WITH_MIRRORS
    ForEgress for_egress;
#endif
    Ethernet ethernet;
    Vlan vlan;
    Pushed pushed;
    Ipv4 ipv4;
    Ipv6 ipv6;
    Srh srh;
    Passed passed;
    Ipv4 inner_ipv4;
    Ipv6 inner_ipv6;
    Ports ports;
#if WITH_SHORT_LOOKAHEAD
    Icmpv6Error icmpv6_error;
#endif
#if WITH_CUSTOM_LINK_PARSER
    CustomLinkHeaders link;
#endif
#if WITH_CUSTOM_PARSER
    CustomHeaders custom;
#endif
}
