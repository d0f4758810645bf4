// The example's ACL, and one of each thing that a user's own controller can write or receive.

#define Custom Acl
#include "acl.p4"
#undef Custom

struct Seen {
    bit<32> source;
    bit<16> port;
}

control Custom(in Headers hdr, inout Metadata meta) {
    counter(4, CounterType.packets) hits;
    direct_counter(CounterType.packets) matched;
    meter(4, MeterType.packets) limits;
    register<bit<16>>(4) last_port;
    action_profile(4) choices;
    bit<1> reported = 0;

    action report() { reported = 1; }
    action divert() { meta.screened = (Reason)56; }
    action copy(bit<32> session) { clone(CloneType.I2E, session); }
    action limit() {
        bit<2> colour;
        limits.execute_meter(1, colour);
        hits.count(1);
        last_port.write(1, meta.flow.destination_port);
        meta.screened = colour == 0 ? meta.screened : Reason.BLACKHOLE;
    }

    table watch {
        key = { meta.flow.destination_port: exact @name("port"); }
        actions = { report; divert; copy; NoAction; }
        counters = matched;
        size = 4;
    }

    table shared {
        key = { meta.flow.destination_port: exact @name("port"); }
        actions = { limit; NoAction; }
        implementation = choices;
    }

    apply {
        Acl.apply(hdr, meta);
        watch.apply();
        shared.apply();
        if (reported == 1) {
            digest<Seen>(1, { meta.flow.ipv4.source, meta.flow.destination_port });
        }
    }
}
