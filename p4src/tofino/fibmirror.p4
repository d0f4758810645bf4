// Runs the pipeline on Tofino 1 and 2. Only forwarded packets and copies pass through egress.

#include <core.p4>
#if __TARGET_TOFINO__ == 2
#include <t2na.p4>
#define PCIE_PORT 0
#define CPU_PORTS(next) 0: next; 2 &&& 0x1fe: next; 4 &&& 0x1fe: next;
#else
#include <tna.p4>
#define PCIE_PORT 192  // 320 on a chip with four pipes
#define CPU_PORTS(next) 192: next; 320: next; 64 &&& 0x1fc: next;
#endif

#include "../hooks.p4"
#include "profile.p4"
#include "../constants.p4"
#include "../reasons.p4"
#include "../headers.p4"
#include "../metadata.p4"
#include "externs.p4"
#include "hashes.p4"
#include "../pipeline.p4"
#include "containers.p4"
#if WITH_TRAFFIC
#include "mirrors.p4"
#endif

#if WITH_CUSTOM_LINK_PARSER
#error "custom_link_parser.p4 is for BMv2, since Tofino's egress must find IP after Ethernet"
#endif

parser SwitchIngressParser(packet_in packet, out Headers hdr, out Metadata meta,
                           out ingress_intrinsic_metadata_t intrinsic) {
    state start {
        meta = ...;
        packet.extract(intrinsic);
        packet.advance(PORT_METADATA_SIZE);
        meta.ingress_port = intrinsic.ingress_port;
        transition select(intrinsic.ingress_port) {
            CPU_PORTS(from_linux)
            default: from_wire;
        }
    }

    state from_linux {
        packet.extract(hdr.packet_out);
        transition accept;
    }

    state from_wire {
        FrameParser.apply(packet, hdr, meta);
#if WITH_CUSTOM_PARSER
        CustomParser.apply(packet, hdr, meta);
#endif
        transition accept;
    }
}

control SwitchIngress(inout Headers hdr, inout Metadata meta,
                      in ingress_intrinsic_metadata_t intrinsic,
                      in ingress_intrinsic_metadata_from_parser_t from_parser,
                      inout ingress_intrinsic_metadata_for_deparser_t for_deparser,
                      inout ingress_intrinsic_metadata_for_tm_t for_queue) {
    Port cpu = 0;

    action use_cpu_port(Port port) {
        cpu = port;
    }

    // The controller says which of the ports that can lead to the CPU does.
    table cpu_port {
        actions = { use_cpu_port; }
        default_action = use_cpu_port(PCIE_PORT);
        size = 1;
    }

    apply {
        cpu_port.apply();
        if (!hdr.packet_out.isValid()) {
            if (from_parser.parser_err != 0) { meta.malformed = 1; }
            Decide.apply(hdr, meta);
            Verdict.apply(meta);
            Tally.apply(meta);
#if WITH_TRAFFIC
            NoteCopies.apply(meta);
            MirrorArrival.apply(meta, for_deparser);
#endif
            if (meta.reason == Reason.FORWARDED) {
                Depart.apply(hdr, meta);
#if WITH_TRAFFIC
                TellEgress.apply(hdr, meta);
#endif
                for_queue.ucast_egress_port = meta.egress_port;
            } else if (IS_DROPPED(meta)) {
                for_deparser.drop_ctl = 1;
            } else {
                Punt.apply(hdr, meta);
                for_queue.ucast_egress_port = cpu;
                for_queue.bypass_egress = 1;
            }
#if WITH_CUSTOM_INGRESS
            if (meta.reason == Reason.FORWARDED || meta.reason == REASON_TAKEN) {
                CustomIngress.apply(hdr, meta, for_deparser, for_queue);
            }
#endif
        } else if (meta.ingress_port == cpu) {
            for_queue.ucast_egress_port = hdr.packet_out.port;
            for_queue.bypass_egress = 1;
        } else {
            for_deparser.drop_ctl = 1;
        }
    }
}

control SwitchIngressDeparser(packet_out packet, inout Headers hdr, in Metadata meta,
                              in ingress_intrinsic_metadata_for_deparser_t for_deparser) {
#if WITH_TRAFFIC
    Mirror(COPY_MIRROR) arrival;
#endif

    apply {
#if WITH_TRAFFIC
        arrival.emit<CopyHead>(meta.copy_session, COPY_HEAD(meta.copy));
#endif
        packet.emit(hdr.departure);
#if WITH_TRAFFIC
        packet.emit(hdr.copy_head);
        packet.emit(hdr.for_egress);
#endif
        packet.emit(hdr.packet_in);
        packet.emit(hdr.ethernet);
        packet.emit(hdr.vlan);
        PacketDeparser.apply(packet, hdr);
    }
}

parser SwitchEgressParser(packet_in packet, out Headers hdr, out Tunnel tunnel,
                          out egress_intrinsic_metadata_t intrinsic) {
    state start {
        tunnel = ...;
        packet.extract(intrinsic);
#if WITH_TRAFFIC
        transition select(intrinsic.egress_port) {
            CPU_PORTS(copied)
            default: forwarded;
        }
    }

    state copied { transition accept; }

    state forwarded {
#endif
        packet.extract(hdr.departure);
#if WITH_TRAFFIC
        packet.extract(hdr.copy_head);
        packet.extract(hdr.for_egress);
#endif
        packet.extract(hdr.ethernet);
        transition select(hdr.ethernet.ether_type) {
            ETHER_IPV4: ipv4;
            default: ipv6;
        }
    }

    state ipv4 { packet.extract(hdr.ipv4); transition accept; }
    state ipv6 { packet.extract(hdr.ipv6); transition accept; }
}

control SwitchEgress(inout Headers hdr, inout Tunnel tunnel,
                     in egress_intrinsic_metadata_t intrinsic,
                     in egress_intrinsic_metadata_from_parser_t from_parser,
                     inout egress_intrinsic_metadata_for_deparser_t for_deparser,
                     inout egress_intrinsic_metadata_for_output_port_t for_port) {
    apply {
#if WITH_HEADEND
        if (hdr.departure.tunnel != 0) { Tunnels.apply(hdr.departure.tunnel, hdr.pushed, tunnel); }
        // It is too late to punt.
        if (tunnel.missing == 1) { for_deparser.drop_ctl = 1; }
#endif
#if WITH_TRAFFIC
        if (hdr.departure.isValid()) {
            Rewrite.apply(hdr, tunnel);
            WatchDeparture.apply(hdr, for_deparser);
        } else {
            hdr.packet_in = { 0, 0, COPY_REASON };
        }
#else
        Rewrite.apply(hdr, tunnel);
#endif
#if WITH_CUSTOM_EGRESS
        CustomEgress.apply(hdr, intrinsic, for_deparser);
#endif
    }
}

control SwitchEgressDeparser(packet_out packet, inout Headers hdr, in Tunnel tunnel,
                             in egress_intrinsic_metadata_for_deparser_t for_deparser) {
#if WITH_TRAFFIC
    Mirror(COPY_MIRROR) departure;
#endif

    apply {
#if WITH_TRAFFIC
        departure.emit<CopyHead>(hdr.for_egress.copy_session, COPY_HEAD(hdr.copy_head));
        packet.emit(hdr.packet_in);
#endif
        packet.emit(hdr.ethernet);
        packet.emit(hdr.vlan);
#if WITH_HEADEND
        packet.emit(hdr.pushed);
#endif
        packet.emit(hdr.ipv4);
        packet.emit(hdr.ipv6);
    }
}

Pipeline(SwitchIngressParser(), SwitchIngress(), SwitchIngressDeparser(),
         SwitchEgressParser(), SwitchEgress(), SwitchEgressDeparser()) pipe;
Switch(pipe) main;
