// Hashes the fields of fib_multipath_hash_policy 0 or 1, alike in both directions. Under policy 0
// an ICMP error has the hash of the packet that it quotes, and so follows that packet's flow.
//
// Linux sorts the two ends, which Tofino cannot afford, so each is hashed alone and the two are
// added. With @symmetric, which is an XOR, 10.0.1.n to 10.0.2.n would be one flow for every n.
//
// Every hash is taken, and then one table chooses. On Tofino 1 an `if` would wait for the routes.

control Hashes(inout Metadata meta) {
#define ENDS(name, header) \
    bit<16> name##_from; \
    bit<16> name##_to; \
    bit<16> name; \
    DECLARE_HASH(name##_source, CRC16) \
    DECLARE_HASH(name##_destination, CRC16) \
    action hash_##name() { \
        HASH(name##_source, name##_from, { header.source }); \
        HASH(name##_destination, name##_to, { header.destination }); \
    }

    ENDS(ipv4_ends, meta.flow.ipv4)
    ENDS(ipv6_ends, meta.flow.ipv6)
    // The parser puts a quoted IPv4 address at the end of these. CRC16 ignores leading zeros.
    ENDS(quoted_ends, meta.icmp.ipv6)
#undef ENDS

    bit<16> both_ports;

#define SEED meta.hash_seed[15:0]
#define REST(name, ...) \
    bit<16> name; \
    DECLARE_HASH(name##_hash, CRC16) \
    action hash_##name() { HASH(name##_hash, name, { SEED, __VA_ARGS__ }); }

    REST(label, meta.flow.ipv6.next_header, meta.flow.ipv6.flow_label)
    REST(quoted_label, meta.icmp.ipv6.next_header, meta.icmp.ipv6.flow_label)
    REST(ipv4_ports, meta.flow.ipv4.protocol, both_ports)
    REST(ipv6_ports, meta.flow.ipv6.next_header, both_ports)
#undef REST

    action add_ports() {
        both_ports = meta.flow.source_port + meta.flow.destination_port;
    }

    action add_ends() {
        ipv4_ends = ipv4_ends_from + ipv4_ends_to;
        ipv6_ends = ipv6_ends_from + ipv6_ends_to;
        quoted_ends = quoted_ends_from + quoted_ends_to;
    }

    // A CRC is linear, and the carries of an addition are not. So routers with two seeds disagree.
    action by_ipv4_layer3() { meta.flow_hash = ipv4_ends + SEED; }
    action by_ipv4_quote() { meta.flow_hash = quoted_ends + SEED; }
    action by_ipv4_layer4() { meta.flow_hash = ipv4_ends + ipv4_ports; }
    action by_ipv6_layer3() { meta.flow_hash = ipv6_ends + label; }
    action by_ipv6_quote() { meta.flow_hash = quoted_ends + quoted_label; }
    action by_ipv6_layer4() { meta.flow_hash = ipv6_ends + ipv6_ports; }
#undef SEED

    table hashed_fields {
        key = {
            meta.flow.is_ipv4: ternary @name("is_ipv4");
            meta.hash_ports: ternary @name("hash_ports");
            meta.icmp.quotes: ternary @name("quotes");
            meta.flow.ipv6.next_header: ternary @name("next_header");
        }
        actions = {
            by_ipv4_layer3; by_ipv4_quote; by_ipv4_layer4;
            by_ipv6_layer3; by_ipv6_quote; by_ipv6_layer4;
        }
        const entries = {
            (1, 1, _, _): by_ipv4_layer4();
            (1, 0, 1, _): by_ipv4_quote();
            (1, 0, 0, _): by_ipv4_layer3();
            (0, 1, _, _): by_ipv6_layer4();
            // After another header, a quote is in a packet that this one only carries.
            (0, 0, 1, FIREWALL_ICMPV6): by_ipv6_quote();
        }
        const default_action = by_ipv6_layer3();
    }

#if WITH_HEADEND
    DECLARE_HASH(ipv4_tunnel, CRC32)
    DECLARE_HASH(ipv6_tunnel, CRC32)
#endif

    apply {
        hash_ipv4_ends();
        hash_ipv6_ends();
        hash_quoted_ends();
        add_ports();
        hash_label();
        hash_quoted_label();
        hash_ipv4_ports();
        hash_ipv6_ports();
        add_ends();
        hashed_fields.apply();
#if WITH_HEADEND
#define ENDS(header) header.source, header.destination
#define PORTS meta.flow.source_port, meta.flow.destination_port
        if (meta.flow.is_ipv4 == 1) {
            HASH(ipv4_tunnel, meta.tunnel_hash,
                 { ENDS(meta.flow.ipv4), meta.flow.ipv4.protocol, PORTS });
        } else {
            HASH(ipv6_tunnel, meta.tunnel_hash,
                 { ENDS(meta.flow.ipv6), meta.flow.ipv6.next_header, meta.flow.ipv6.flow_label,
                   PORTS });
        }
#undef ENDS
#undef PORTS
#endif
    }
}
