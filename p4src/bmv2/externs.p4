// Defines what the shared stages need, in terms of v1model.

#define DECLARE_SELECTOR(name, members, groups) \
    @max_group_size(MAX_GROUP_SIZE) action_selector(HashAlgorithm.identity, members, 16) name;
#define DECLARE_DIRECT_COUNTER(name) direct_counter(CounterType.packets) name;
#define DECLARE_COUNTER(name, size, index_type) counter(size, CounterType.packets) name;
#define DECLARE_BYTE_COUNTER(name, size, index_type) \
    counter(size, CounterType.packets_and_bytes) name;
#define COUNT(name, index) name.count((bit<32>)index)
#define COUNT_BYTES COUNT
#define DECLARE_METER(name, size) meter(size, MeterType.packets) name;
#define METER(name, index, colour) name.execute_meter((bit<32>)index, colour)
#define DECLARE_RANDOM(name, bits)
#define RANDOM(name, result, bits) random(result, 0, (bit<bits>)((1 << bits) - 1))
#define DECLARE_IPV4_LPM(name, partitions)
#define DECLARE_IPV6_LPM(name, subtrees)
#define USE_LPM(name)
#define FEW_RANGES
// Checksums are verified in ingress.
#define DECLARE_IPV4_VERIFIER(name)
#define VERIFY_IPV4(name, ipv4, noted)

// A packet has one clone in ingress and one in egress, and the last request wins. Ours come before
// the user's hooks, so that watching never takes a clone from them. The clone has the metadata as
// it is at the end of ingress.
#define COPY_SESSION 32w32767
#define CLONE_ARRIVAL(meta) \
    if (COPIES_SAMPLE(meta.due) || COPIES_ARRIVAL(meta.due)) { \
        clone_preserving_field_list(CloneType.I2E, COPY_SESSION, COPY_FIELDS); \
    }

// A CRC is linear, so a seed inside it would leave two routers splitting flows alike.
bit<16> mix(in bit<32> crc, in bit<32> seed) {
    bit<32> mixed = (crc ^ seed) * 0x9e3779b1;
    mixed = (mixed ^ mixed >> 15) * 0x85ebca6b;
    return mixed[31:16];
}

// The flow hash has the fields of fib_multipath_hash_policy 0 or 1, and is alike in both directions.
// Under policy 0 an ICMP error has the hash of the packet that it quotes.
control Hashes(inout Metadata meta) {
    apply {
        Ipv4Flow v4 = meta.flow.ipv4;
        Ipv6Flow v6 = meta.flow.ipv6;
        if (meta.icmp.quotes == 1 && meta.hash_ports == 0) {
            if (v4.protocol == FIREWALL_ICMP) { v4 = meta.icmp.ipv4; }
            if (v6.next_header == FIREWALL_ICMPV6) { v6 = meta.icmp.ipv6; }
        }
        bit<16> from = meta.flow.source_port;
        bit<16> to = meta.flow.destination_port;
        bit<32> ports = from < to ? from ++ to : to ++ from;
        bit<32> layer3;
        bit<32> layer4;
        bit<32> finest;
        if (meta.flow.is_ipv4 == 1) {
            bit<64> ends = v4.source < v4.destination ? v4.source ++ v4.destination
                                                      : v4.destination ++ v4.source;
            hash(layer3, HashAlgorithm.crc32, 32w0, { ends }, 64w1 << 32);
            hash(layer4, HashAlgorithm.crc32, 32w0, { ends, v4.protocol, ports }, 64w1 << 32);
            finest = layer4;
        } else {
            bit<128> low = v6.source;
            bit<128> high = v6.destination;
            if (high < low) {
                low = v6.destination;
                high = v6.source;
            }
            hash(layer3, HashAlgorithm.crc32, 32w0,
                 { low, high, v6.next_header, (bit<32>)v6.flow_label }, 64w1 << 32);
            hash(layer4, HashAlgorithm.crc32, 32w0, { low, high, v6.next_header, ports },
                 64w1 << 32);
            finest = ports == 0 ? layer3 : layer4;
        }
        meta.flow_hash = mix(meta.hash_ports == 1 ? layer4 : layer3, meta.hash_seed);
        meta.tunnel_hash = mix(finest, meta.hash_seed ^ 0x5bd1e995);
    }
}
