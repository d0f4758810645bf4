// The stages in order. They leave a verdict in Metadata.reason, which the target carries out.
//
// A target first defines the table sizes, FlowHash, and the macros that stand for its externs.

#include "parser.p4"
#include "interfaces.p4"
#include "screen.p4"
#include "rules.p4"
#include "routes.p4"
#include "nexthops.p4"
#include "adjacencies.p4"
#include "rewrite.p4"

#define DROPS(reason) (((bit<8>)reason)[REASON_DROP_POSITION:REASON_DROP_POSITION] == 1)

control Decide(in Headers hdr, inout Metadata meta) {
    Interfaces() interfaces;
    Screen() screen;
    FlowHash() flow_hash;
    Rules() rules;
    Routes() routes;
    Nexthops() nexthops;
    Adjacencies() adjacencies;

    // Tofino cannot compare two fields by size, but it can subtract and test for zero.
    bit<16> last_byte;
    bit<16> room = 0;

    apply {
        if (hdr.ipv4.isValid()) {
            last_byte = hdr.ipv4.total_length - 1;
        } else {
            last_byte = hdr.ipv6.payload_length |+| 39;
        }

        interfaces.apply(hdr, meta);
        if (meta.refusal == Reason.FORWARDED) {
            rules.apply(hdr, meta);
            routes.apply(hdr, meta);
            flow_hash.apply(hdr, meta);
            if (meta.reason == Reason.FORWARDED) {
                nexthops.apply(meta);
                room = meta.mtu |-| last_byte;
                adjacencies.apply(hdr, meta);
            }
        }
        // No lookup waits for the screen, so Tofino can fit it in wherever it has room.
        screen.apply(hdr, meta);

        if (meta.refusal != Reason.FORWARDED) {
            meta.reason = meta.refusal;
        } else if (meta.screened != Reason.FORWARDED) {
            meta.reason = meta.screened;
        } else if (meta.reason == Reason.FORWARDED) {
            if (meta.egress_interface == meta.interface) {
                // RFC 1812 §5.2.7.2, RFC 4861 §8.2: Linux may have a redirect to send.
                meta.reason = Reason.SAME_LINK;
            } else if (room == 0) {
                meta.reason = Reason.TOO_BIG;
            }
        }
    }
}
