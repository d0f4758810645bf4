// The pipeline on Tofino, all of it in ingress.

#include <core.p4>
#include <tna.p4>

#include "../reasons.p4"
#include "../headers.p4"
#include "sizes.p4"

#ifndef CPU_PORT
#define CPU_PORT 192  // PCIe on a two-pipe chip; 320 on one with four
#endif

#define DECLARE_SELECTOR(name) \
    Hash<bit<16>>(HashAlgorithm_t.IDENTITY) name##_hash; \
    ActionProfile(MEMBERS_SIZE) name##_members; \
    ActionSelector(name##_members, name##_hash, SelectorMode_t.FAIR, MAX_GROUP_SIZE, \
                   NEXTHOPS_SIZE) name;
#define DECLARE_DIRECT_COUNTER(name) DirectCounter<bit<32>>(CounterType_t.PACKETS) name;
#define DECLARE_IPV4_VERIFIER Checksum() checksum;
#define VERIFY_IPV4 checksum.add(hdr.ipv4); meta.bad_checksum = checksum.verify();

// The fields of fib_multipath_hash_policy 0 or 1.
control FlowHash(in Headers hdr, inout Metadata meta) {
    Hash<bit<16>>(HashAlgorithm_t.CRC16) ipv4_layer3;
    Hash<bit<16>>(HashAlgorithm_t.CRC16) ipv4_layer4;
    Hash<bit<16>>(HashAlgorithm_t.CRC16) ipv6_layer3;
    Hash<bit<16>>(HashAlgorithm_t.CRC16) ipv6_layer4;

    apply {
        if (hdr.ipv4.isValid()) {
            if (meta.hash_ports == 1) {
                meta.flow_hash = ipv4_layer4.get({ hdr.ipv4.source, hdr.ipv4.destination,
                    hdr.ipv4.protocol, meta.source_port, meta.destination_port });
            } else {
                meta.flow_hash = ipv4_layer3.get({ hdr.ipv4.source, hdr.ipv4.destination });
            }
        } else if (meta.hash_ports == 1) {
            meta.flow_hash = ipv6_layer4.get({ hdr.ipv6.source, hdr.ipv6.destination,
                hdr.ipv6.next_header, meta.source_port, meta.destination_port });
        } else {
            meta.flow_hash = ipv6_layer3.get({ hdr.ipv6.source, hdr.ipv6.destination,
                hdr.ipv6.next_header, hdr.ipv6.flow_label });
        }
        // A CRC is linear, and the carries of an addition are not.
        meta.flow_hash = meta.flow_hash + meta.hash_seed[15:0];
    }
}

#include "../pipeline.p4"

parser SwitchIngressParser(packet_in packet, out Headers hdr, out Metadata meta,
                           out ingress_intrinsic_metadata_t intrinsic) {
    FrameParser() frame;

    state start {
        meta = ...;
        packet.extract(intrinsic);
        packet.advance(PORT_METADATA_SIZE);
        meta.ingress_port = intrinsic.ingress_port;
        transition select(intrinsic.ingress_port) {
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

control SwitchIngress(inout Headers hdr, inout Metadata meta,
                      in ingress_intrinsic_metadata_t intrinsic,
                      in ingress_intrinsic_metadata_from_parser_t from_parser,
                      inout ingress_intrinsic_metadata_for_deparser_t for_deparser,
                      inout ingress_intrinsic_metadata_for_tm_t for_traffic_manager) {
    Decide() decide;
    Rewrite() rewrite;
    Punt() punt;
    Counter<bit<64>, bit<8>>(REASON_COUNT, CounterType_t.PACKETS) verdicts;

    apply {
        for_traffic_manager.bypass_egress = 1;
        if (hdr.packet_out.isValid()) {
            for_traffic_manager.ucast_egress_port = hdr.packet_out.port;
            hdr.packet_out.setInvalid();
        } else {
            if (from_parser.parser_err != 0) {
                meta.malformed = true;
            }

            decide.apply(hdr, meta);

            verdicts.count((bit<8>)meta.reason);
            if (meta.reason == Reason.FORWARDED) {
                rewrite.apply(hdr, meta);
                for_traffic_manager.ucast_egress_port = meta.egress_port;
            } else if (DROPS(meta.reason)) {
                for_deparser.drop_ctl = 1;
            } else {
                punt.apply(hdr, meta);
                for_traffic_manager.ucast_egress_port = CPU_PORT;
            }
        }
    }
}

control SwitchIngressDeparser(packet_out packet, inout Headers hdr, in Metadata meta,
                              in ingress_intrinsic_metadata_for_deparser_t for_deparser) {
    FrameDeparser() frame;

    apply {
        frame.apply(packet, hdr);
    }
}

struct Nothing {}

parser SwitchEgressParser(packet_in packet, out Nothing hdr, out Nothing meta,
                          out egress_intrinsic_metadata_t intrinsic) {
    state start {
        packet.extract(intrinsic);
        transition accept;
    }
}

control SwitchEgress(inout Nothing hdr, inout Nothing meta,
                     in egress_intrinsic_metadata_t intrinsic,
                     in egress_intrinsic_metadata_from_parser_t from_parser,
                     inout egress_intrinsic_metadata_for_deparser_t for_deparser,
                     inout egress_intrinsic_metadata_for_output_port_t for_port) {
    apply {}
}

control SwitchEgressDeparser(packet_out packet, inout Nothing hdr, in Nothing meta,
                             in egress_intrinsic_metadata_for_deparser_t for_deparser) {
    apply {}
}

Pipeline(SwitchIngressParser(), SwitchIngress(), SwitchIngressDeparser(),
         SwitchEgressParser(), SwitchEgress(), SwitchEgressDeparser()) pipe;
Switch(pipe) main;
