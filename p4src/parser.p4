// Parses from Ethernet to the ports, through an SRH and one inner header. The rest stays in the
// payload, untouched.

#if WITH_CUSTOM_LINK_PARSER
#include "custom_link_parser.p4"
#define NOT_IP_STATE(name) name
#else
#define NOT_IP_STATE(name) accept
#endif
#if WITH_FIREWALL
#define TCP_STATE tcp
#define ICMP_STATE(name) name
#else
#define TCP_STATE ports
#define ICMP_STATE(name) name##_type
#endif
#if WITH_CUSTOM_PARSER
#include "custom_parser.p4"
#endif

parser FrameParser(packet_in packet, out Headers hdr, inout Metadata meta) {
    DECLARE_IPV4_VERIFIER(outer_sum)
#if WITH_ENDPOINTS
    DECLARE_IPV4_VERIFIER(inner_sum)
#endif
#if WITH_CUSTOM_LINK_PARSER
    bit<16> ether_type;
#endif

    state start {
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.ether_type) {
            ETHER_VLAN: vlan;
            ETHER_IPV4: ipv4;
            ETHER_IPV6: ipv6;
            default: NOT_IP_STATE(custom_link);
        }
    }

    state vlan {
        packet.extract(hdr.vlan);
        meta.vlan = hdr.vlan.id;
        transition select(hdr.vlan.id, hdr.vlan.ether_type) {
            (0, _): accept;  // a priority tag, which would pass for no tag
            (_, ETHER_IPV4): ipv4;
            (_, ETHER_IPV6): ipv6;
            default: NOT_IP_STATE(custom_link_tagged);
        }
    }

#if WITH_CUSTOM_LINK_PARSER
    state custom_link {
        ether_type = hdr.ethernet.ether_type;
        transition link_headers;
    }

    state custom_link_tagged {
        ether_type = hdr.vlan.ether_type;
        transition link_headers;
    }

    state link_headers {
        CustomLinkParser.apply(packet, hdr.link, meta, ether_type);
        transition select(ether_type) {
            ETHER_IPV4: ipv4;
            ETHER_IPV6: ipv6;
            default: accept;
        }
    }
#endif

    state ipv4 {
        meta.ether_type = ETHER_IPV4;
        meta.flow.is_ipv4 = 1;
        packet.extract(hdr.ipv4);
        VERIFY_IPV4(outer_sum, hdr.ipv4, meta.outer)
        meta.flow.ipv4 = { hdr.ipv4.tos, hdr.ipv4.protocol, hdr.ipv4.source, hdr.ipv4.destination };
        transition select(hdr.ipv4.ihl, hdr.ipv4.fragment, hdr.ipv4.protocol) {
            (5, 0, PROTOCOL_TCP): TCP_STATE;
            (5, 0, PROTOCOL_UDP): ports;
            (5, 0, FIREWALL_ICMP): ICMP_STATE(icmp);
            default: accept;
        }
    }

    state ipv6 {
        meta.ether_type = ETHER_IPV6;
        packet.extract(hdr.ipv6);
        meta.flow.ipv6 = { hdr.ipv6.traffic_class, hdr.ipv6.flow_label, hdr.ipv6.next_header,
                           hdr.ipv6.source, hdr.ipv6.destination };
#if WITH_LONG_ROUTES
        meta.destination_subnet = hdr.ipv6.destination[127:64];
#endif
#if WITH_NEXT_CSID
        // Tofino's parser can copy from any byte, and its stages move only whole words with ease.
        meta.middle_64 = hdr.ipv6.destination[79:16];
        meta.last_64 = hdr.ipv6.destination[63:0];
#endif
        transition select(hdr.ipv6.next_header) {
            PROTOCOL_TCP: TCP_STATE;
            PROTOCOL_UDP: ports;
            FIREWALL_ICMPV6: ICMP_STATE(icmpv6);
#if WITH_ENDPOINTS
            PROTOCOL_ROUTING: routing;
            PROTOCOL_IPV4: inner_ipv4;
            PROTOCOL_IPV6: inner_ipv6;
#endif
            default: accept;
        }
    }

#define TAKE_PORTS \
    meta.outer.has_ports = 1; \
    packet.extract(hdr.ports); \
    meta.flow.source_port = hdr.ports.source; \
    meta.flow.destination_port = hdr.ports.destination;

    state ports {
        TAKE_PORTS
#if WITH_FIREWALL
        meta.transport.source_port = hdr.ports.source;
        meta.transport.destination_port = hdr.ports.destination;
#endif
        transition accept;
    }

#if WITH_FIREWALL
    state tcp {
        TAKE_PORTS
        meta.transport.source_port = hdr.ports.source;
        meta.transport.destination_port = hdr.ports.destination;
        meta.transport.peeking = 1;
        meta.transport.tcp_flags = packet.lookahead<bit<80>>()[7:0];
        transition accept;
    }

#define PEEK_AT_ICMP \
    meta.transport.peeking = 1; \
    meta.transport.source_port = packet.lookahead<bit<16>>(); \
    meta.transport.destination_port = packet.lookahead<bit<32>>()[15:0];

    state icmp { PEEK_AT_ICMP transition icmp_type; }
    state icmpv6 { PEEK_AT_ICMP transition icmpv6_type; }
#undef PEEK_AT_ICMP
#endif

    // The errors are those of icmp_is_err and icmpv6_is_err. A quote starts 8 bytes in.
    state icmp_type {
        transition select(packet.lookahead<bit<8>>()) {
            3: quoted_ipv4;
            4: quoted_ipv4;
            5: quoted_ipv4;
            11: quoted_ipv4;
            12: quoted_ipv4;
            default: accept;
        }
    }

    state quoted_ipv4 {
        bit<64> addresses = packet.lookahead<bit<224>>()[63:0];
#if WITH_ONE_QUOTE
        meta.icmp.ipv6.source[31:0] = addresses[63:32];
        meta.icmp.ipv6.destination[31:0] = addresses[31:0];
#else
        meta.icmp.ipv4 = { 0, 0, addresses[63:32], addresses[31:0] };
#endif
        meta.icmp.quotes = 1;
        transition accept;
    }

    state icmpv6_type {
#if WITH_FIREWALL && WITH_ENDPOINTS
        meta.transport.peeking = 1;
#endif
        meta.icmp.type = packet.lookahead<bit<8>>();
        transition select(meta.icmp.type) {
            1: quoted_ipv6;
            2: quoted_ipv6;
            3: quoted_ipv6;
            4: quoted_ipv6;
            default: accept;
        }
    }

    state quoted_ipv6 {
#if WITH_SHORT_LOOKAHEAD
        packet.extract(hdr.icmpv6_error);
        meta.icmp.ipv6.flow_label = hdr.icmpv6_error.flow_label;
        meta.icmp.ipv6.next_header = hdr.icmpv6_error.next_header;
        meta.icmp.ipv6.source = packet.lookahead<bit<128>>();
        meta.icmp.ipv6.destination = packet.lookahead<bit<256>>()[127:0];
#else
        bit<320> quoted = packet.lookahead<bit<384>>()[319:0];
        meta.icmp.ipv6 = { 0, quoted[307:288], quoted[271:264], quoted[255:128], quoted[127:0] };
#endif
        meta.icmp.quotes = 1;
        transition accept;
    }
#undef TAKE_PORTS

#if WITH_ENDPOINTS
    state routing {
        transition select(packet.lookahead<Srh>().routing_type) {
            ROUTING_TYPE_SRH: srh;
            default: accept;
        }
    }

    // Only an SRH of up to eight segments and no TLV gets a shape.
    state srh {
        meta.srh_bytes = packet.lookahead<bit<16>>();  // SrhLength makes bytes of it
        transition select(packet.lookahead<Srh>().length, packet.lookahead<Srh>().last_entry) {
            (2, 0): plain_srh;
            (4, 1): plain_srh;
            (6, 2): plain_srh;
            (8, 3): plain_srh;
            (10, 4): plain_srh;
            (12, 5): plain_srh;
            (14, 6): plain_srh;
            (16, 7): plain_srh;
            default: other_srh;
        }
    }

    state other_srh {
        packet.extract(hdr.srh);
        transition accept;
    }

    // With two or more left, the SRH stays, so the parser need only reach the next segment.
    state plain_srh {
        packet.extract(hdr.srh);
        transition select(hdr.srh.segments_left) {
            0: whole_list;
            1: last_segment;
            2: pass_1;
            3: pass_2;
            4: pass_3;
            5: pass_4;
            6: pass_5;
            7: pass_6;
            8: pass_7;
            default: accept;
        }
    }

    state last_segment {
        meta.shape = Shape.LAST_SEGMENT;
        meta.next_segment = packet.lookahead<bit<128>>();
        transition whole_list;
    }

    state whole_list {
        transition select(hdr.srh.last_entry) {
            0: pass_1;
            1: pass_2;
            2: pass_3;
            3: pass_4;
            4: pass_5;
            5: pass_6;
            6: pass_7;
            default: pass_8;
        }
    }

    state pass_8 { packet.extract(hdr.passed.n8); transition pass_7; }
    state pass_7 { packet.extract(hdr.passed.n7); transition pass_6; }
    state pass_6 { packet.extract(hdr.passed.n6); transition pass_5; }
    state pass_5 { packet.extract(hdr.passed.n5); transition pass_4; }
    state pass_4 { packet.extract(hdr.passed.n4); transition pass_3; }
    state pass_3 { packet.extract(hdr.passed.n3); transition pass_2; }
    state pass_2 { packet.extract(hdr.passed.n2); transition pass_1; }

    state pass_1 {
        packet.extract(hdr.passed.n1);
        transition select(hdr.srh.segments_left, hdr.srh.next_header) {
            (0, PROTOCOL_IPV4): inner_ipv4;
            (0, PROTOCOL_IPV6): inner_ipv6;
            (1, FIREWALL_ICMPV6): icmpv6_type;
            (0, _): accept;
            (1, _): accept;
            default: more_segments;
        }
    }

    state more_segments {
        meta.shape = Shape.MORE_SEGMENTS;
        meta.next_segment = packet.lookahead<bit<128>>();
        transition accept;
    }

    state inner_ipv4 {
        meta.shape = Shape.IPV4;
        meta.inner_is_ipv4 = 1;
        packet.extract(hdr.inner_ipv4);
        VERIFY_IPV4(inner_sum, hdr.inner_ipv4, meta.inner)
        transition select(hdr.inner_ipv4.ihl, hdr.inner_ipv4.fragment, hdr.inner_ipv4.protocol) {
            (5, 0, PROTOCOL_TCP): inner_ports;
            (5, 0, PROTOCOL_UDP): inner_ports;
            (5, 0, FIREWALL_ICMP): icmp_type;
            default: accept;
        }
    }

    state inner_ipv6 {
        meta.shape = Shape.IPV6;
        packet.extract(hdr.inner_ipv6);
        transition select(hdr.inner_ipv6.next_header) {
            PROTOCOL_TCP: inner_ports;
            PROTOCOL_UDP: inner_ports;
            FIREWALL_ICMPV6: icmpv6_type;
            default: accept;
        }
    }

    state inner_ports {
        meta.inner.has_ports = 1;
        packet.extract(hdr.ports);
        meta.inner_source_port = hdr.ports.source;
        meta.inner_destination_port = hdr.ports.destination;
        transition accept;
    }
#endif
}

// The headers that came after the Ethernet header and its tag.
control PacketDeparser(packet_out packet, in Headers hdr) {
    apply {
        packet.emit(hdr.ipv4);
        packet.emit(hdr.ipv6);
#if WITH_ENDPOINTS
        packet.emit(hdr.srh);
        packet.emit(hdr.passed);
        packet.emit(hdr.inner_ipv4);
        packet.emit(hdr.inner_ipv6);
#endif
        packet.emit(hdr.ports);
#if WITH_SHORT_LOOKAHEAD
        packet.emit(hdr.icmpv6_error);
#endif
#if WITH_CUSTOM_PARSER
        packet.emit(hdr.custom);
#endif
    }
}
