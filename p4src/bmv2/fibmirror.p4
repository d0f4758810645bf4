// The pipeline on BMv2's simple_switch_grpc.

#include <core.p4>
#include <v1model.p4>

#include "../reasons.p4"
#include "../headers.p4"
#include "sizes.p4"

const Port CPU_PORT = 255;

#define DECLARE_SELECTOR(name) \
    @max_group_size(MAX_GROUP_SIZE) action_selector(HashAlgorithm.identity, MEMBERS_SIZE, 16) name;
#define DECLARE_DIRECT_COUNTER(name) direct_counter(CounterType.packets) name;
// The checksum is verified in ingress.
#define DECLARE_IPV4_VERIFIER
#define VERIFY_IPV4

// The fields of fib_multipath_hash_policy 0 or 1.
control FlowHash(in Headers hdr, inout Metadata meta) {
    apply {
        bit<8> protocol = 0;
        bit<32> rest = 0;
        if (meta.hash_ports == 1) {
            rest = meta.source_port ++ meta.destination_port;
        }
        bit<32> crc;
        if (hdr.ipv4.isValid()) {
            if (meta.hash_ports == 1) { protocol = hdr.ipv4.protocol; }
            hash(crc, HashAlgorithm.crc32, 32w0,
                 { hdr.ipv4.source, hdr.ipv4.destination, protocol, rest }, 64w1 << 32);
        } else {
            if (meta.hash_ports == 0) { rest = (bit<32>)hdr.ipv6.flow_label; }
            hash(crc, HashAlgorithm.crc32, 32w0,
                 { hdr.ipv6.source, hdr.ipv6.destination, hdr.ipv6.next_header, rest }, 64w1 << 32);
        }
        // A CRC is linear, so a seed inside it would leave two routers splitting flows alike.
        bit<32> mixed = (crc ^ meta.hash_seed) * 0x9e3779b1;
        mixed = (mixed ^ mixed >> 15) * 0x85ebca6b;
        meta.flow_hash = mixed[31:16];
    }
}

#include "../pipeline.p4"

parser SwitchParser(packet_in packet, out Headers hdr, inout Metadata meta,
                    inout standard_metadata_t standard) {
    FrameParser() frame;

    state start {
        transition select(standard.ingress_port) {
            CPU_PORT: from_linux;
            default: from_wire;
        }
    }

    state from_linux {
        packet.extract(hdr.packet_out);
        transition accept;
    }

    state from_wire {
        frame.apply(packet, hdr, meta);
        transition accept;
    }
}

control NoChecksum(inout Headers hdr, inout Metadata meta) {
    apply {}
}

control SwitchIngress(inout Headers hdr, inout Metadata meta, inout standard_metadata_t standard) {
    Decide() decide;
    Rewrite() rewrite;
    Punt() punt;
    counter(REASON_COUNT, CounterType.packets) verdicts;

    apply {
        if (standard.ingress_port == CPU_PORT) {
            standard.egress_spec = hdr.packet_out.port;
            hdr.packet_out.setInvalid();
            return;
        }

        bit<32> ip_length = 0;
        if (hdr.ipv4.isValid()) {
            ip_length = (bit<32>)hdr.ipv4.total_length;
        } else if (hdr.ipv6.isValid()) {
            ip_length = (bit<32>)hdr.ipv6.payload_length + 40;
        }
        meta.ingress_port = standard.ingress_port;
        // verify_checksum compares, and so would refuse 0xffff where the sum gives 0.
        bit<16> sum;
        hash(sum, HashAlgorithm.csum16, 16w0, { hdr.ipv4 }, 32w1 << 16);
        meta.bad_checksum = sum != 0;
        meta.malformed = standard.parser_error != error.NoError ||
            standard.packet_length < ip_length + (meta.vlan == 0 ? 32w14 : 32w18);

        decide.apply(hdr, meta);

        verdicts.count((bit<32>)(bit<8>)meta.reason);
        if (meta.reason == Reason.FORWARDED) {
            rewrite.apply(hdr, meta);
            // Linux trims a frame to the length that its IP header gives.
            truncate(ip_length + (meta.egress_vlan == 0 ? 32w14 : 32w18));
            standard.egress_spec = meta.egress_port;
        } else if (DROPS(meta.reason)) {
            mark_to_drop(standard);
        } else {
            punt.apply(hdr, meta);
            standard.egress_spec = CPU_PORT;
        }
    }
}

control SwitchEgress(inout Headers hdr, inout Metadata meta, inout standard_metadata_t standard) {
    apply {}
}

V1Switch(SwitchParser(), NoChecksum(), SwitchIngress(), SwitchEgress(), NoChecksum(),
         FrameDeparser()) main;
