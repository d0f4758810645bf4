// The headers, and the metadata that the stages share.

typedef bit<9> Port;
typedef bit<48> Mac;
typedef bit<12> VlanId;
typedef bit<12> TableId;
typedef bit<13> InterfaceId;
typedef bit<13> RuleSetId;
typedef bit<13> SubtreeId;
typedef bit<16> NexthopId;
typedef bit<16> AdjacencyId;

const bit<16> ETHER_IPV4 = 0x0800;
const bit<16> ETHER_VLAN = 0x8100;
const bit<16> ETHER_IPV6 = 0x86dd;

const bit<8> PROTOCOL_HOP_BY_HOP = 0;
const bit<8> PROTOCOL_TCP = 6;
const bit<8> PROTOCOL_UDP = 17;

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

header Ports {
    bit<16> source;
    bit<16> destination;
}

struct Headers {
    PacketIn packet_in;
    PacketOut packet_out;
    Ethernet ethernet;
    Vlan vlan;
    Ipv4 ipv4;
    Ipv6 ipv6;
    Ports ports;
}

// What one routing table says about a packet.
struct Route {
    bit<1> found;
    bit<1> is_short;  // a rule's suppress_prefixlength would suppress it
    Reason reason;
    NexthopId nexthop;
}

struct Metadata {
    // From the target and the parser.
    Port ingress_port;
    bool malformed;
    bool bad_checksum;
    VlanId vlan;
    bit<16> ether_type;
    bit<16> source_port;  // 0 in a fragment, as for Linux
    bit<16> destination_port;

    // Why the packet is not ours to route. It outranks whatever the lookups say.
    Reason refusal;
    Reason screened;

    InterfaceId interface;
    TableId vrf;
    RuleSetId rule_set;
    bit<1> hash_ports;
    bit<32> hash_seed;
    bit<16> flow_hash;

    TableId main_table;
    TableId other_table;
    bit<5> order;
    Reason fallback;

    // The verdict so far.
    Reason reason;
    NexthopId nexthop;
    bool connected;
    AdjacencyId adjacency;
    bit<16> mtu;

    InterfaceId egress_interface;
    Port egress_port;
    VlanId egress_vlan;
    Mac source_mac;
    Mac destination_mac;
}
