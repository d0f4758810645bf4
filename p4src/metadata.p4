// Declares what the stages tell each other. Every field starts at 0.

// What a local SID does to the packet, if it is forwarded.
enum bit<2> Edit {
    NONE = 0,
    NEXT_SEGMENT = 1,
    SHIFT = 2,
    DECAPSULATE = 3
}

struct Ipv4Flow {
    bit<8> tos;
    bit<8> protocol;
    bit<32> source;
    bit<32> destination;
}

struct Ipv6Flow {
    bit<8> traffic_class;
    bit<20> flow_label;
    bit<8> next_header;
    bit<128> source;
    bit<128> destination;
}

// The packet that is routed: the one that came, and after a local SID the one that it leaves.
struct Flow {
    bit<1> is_ipv4;
    Ipv4Flow ipv4;
    Ipv6Flow ipv6;
    bit<16> source_port;  // 0 in a fragment, as for Linux
    bit<16> destination_port;
}

// What the parser notes about one IP header.
struct Noted {
    bit<1> has_ports;
    bool bad_checksum;
}

#if WITH_FIREWALL
// The start of the transport header of the packet as it arrived, for the firewall.
struct Transport {
    bit<16> source_port;  // for ICMP, the type and the code
    bit<16> destination_port;
    bit<8> tcp_flags;
    bit<1> peeking;  // a parser error means only that the rest of that header is missing
}
#endif

// The ICMP message that ends the parsed headers, and the header that it quotes if it is an error.
struct IcmpMessage {
    bit<8> type;
    bit<1> quotes;
    Ipv4Flow ipv4;
    Ipv6Flow ipv6;
}

// What one routing table says about a packet.
struct Route {
    bit<1> found;
    bit<1> is_short;  // a rule's suppress_prefixlength would suppress it
    Reason reason;
    NexthopId nexthop;
}

#if WITH_TRAFFIC
// The copies that a frame is chosen for. A colour is 0 within its meter's rate.
struct CopiesDue {
    bit<1> sample;
    bit<1> arrival;
    bit<1> departure;
    bit<8> sample_colour;
    bit<8> capture_colour;
}

// What goes with a copy, as in CopyHead. BMv2 keeps the fields of this list in a clone.
#define COPY_FIELDS 255
#if WITH_MIRRORS
#define KEPT_IN_CLONE
#else
#define KEPT_IN_CLONE @field_list(COPY_FIELDS)
#endif
struct CopyNote {
    KEPT_IN_CLONE bit<8> purposes;
    KEPT_IN_CLONE bit<8> reason;
    KEPT_IN_CLONE bit<16> length;
    KEPT_IN_CLONE bit<16> in_port;
    KEPT_IN_CLONE bit<16> out_port;
    KEPT_IN_CLONE bit<16> in_interface;
    KEPT_IN_CLONE bit<16> out_interface;
    KEPT_IN_CLONE bit<32> weight;
}
#endif

struct Metadata {
    // From the target and the parser.
    Port ingress_port;
    bit<1> malformed;
    VlanId vlan;
    bit<16> ether_type;
    Flow flow;
    Noted outer;
#if WITH_LONG_ROUTES
    // A key cannot be a slice of the address. The SDE's server and its driver size one differently.
    bit<64> destination_subnet;
#endif

    // From the parser, for local SIDs.
    Shape shape;
    Noted inner;
    bit<1> inner_is_ipv4;
    bit<16> inner_source_port;
    bit<16> inner_destination_port;
    bit<128> next_segment;
    bit<64> middle_64;  // of the destination, before its last 16 bits
    bit<64> last_64;

    InterfaceId interface;
    TableId vrf;
    RuleSetId rule_set;
    ViewId view;
    bit<1> hash_ports;
    bit<32> hash_seed;
    bit<INSPECTED_BITS> inspected;
    bit<HASH_BITS> flow_hash;
    bit<HASH_BITS> tunnel_hash;  // always has the ports, and is independent of flow_hash

    TableId main_table;
    TableId other_table;
    bit<ORDER_BITS> order;
    Reason fallback;

    SidId sid;
    Edit edit;
    bit<1> pop;
    bit<CSID_BITS> csid;
    TunnelId tunnel;

    bit<16> srh_bytes;
    bit<16> after_srh;  // the rest of the IPv6 payload
    bit<16> overhead;
    bit<16> last_byte;  // the length of the IP packet that leaves, less 1
    bit<16> mtu;
    bit<16> room;  // 0 if the packet is too big

    // Why the packet is not ours to route. `screened` sums the others up, and outranks the lookups.
    Reason refusal;
    Reason header_fault;
    Reason destination_fault;
    Reason screened;

    // What the lookups say, and in the end the verdict.
    Reason reason;
    bit<8> colour;  // of a punt: 0 within the rate of its policer
#if WITH_PORT_PUNTS
    bit<POLICER_BITS> policer;
#endif

#if WITH_MAIN_ONLY
    Route route;
#endif
    NexthopId nexthop;
    bit<1> connected;
    InterfaceId connected_interface;
    AdjacencyId adjacency;

    InterfaceId other_link;  // 0 if Linux may redirect it, as it would leave the way that it came
    Port egress_port;
    VlanId egress_vlan;
    Mac source_mac;
    Mac destination_mac;

#if WITH_FIREWALL
    FirewallId firewall;
    bit<ZONE_BITS> zone;
    bit<1> checks_source;
#endif
#if WITH_FIREWALL || WITH_TRAFFIC
    bit<16> egress_interface;
#endif
#if WITH_FIREWALL
    Transport transport;
#endif

#if WITH_TRAFFIC
    CopiesDue due;
    CopyNote copy;
#endif
#if WITH_MIRRORS
    bit<8> copy_session;
#endif

#if WITH_ONE_ARMED
    bit<128> gateway;
    bit<32> subnet;
    bit<32> netmask;
#endif

#if WITH_PROXY_NDP
    bit<1> proxy_ndp;
#endif
    IcmpMessage icmp;

#if WITH_CUSTOM_TYPES
    CustomMetadata custom;
#endif
}
