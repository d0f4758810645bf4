// Finds the fragments and the ICMP that Linux does more with than route, such as reassemble.
// Tofino can afford one table here, and not a chain of conditions.

control Inspection(in Headers hdr, in Metadata meta, inout bit<1> inspect) {
    // These are local, so that a user's custom.p4 may define the same names.
    const bit<8> PROTOCOL_ICMP = 1;
    const bit<8> PROTOCOL_FRAGMENT = 44;
    const bit<8> PROTOCOL_AH = 51;
    const bit<8> PROTOCOL_ICMPV6 = 58;
    const bit<8> PROTOCOL_DESTINATION_OPTIONS = 60;

    @feature("inspection")
    action hand_over() {
        inspect = 1;
    }

#define WANTS(kind) kind &&& kind
#if WITH_ENDPOINTS
#define OUTER(wanted, protocol, fragment) (wanted, protocol, fragment, _, _)
#else
#define OUTER(wanted, protocol, fragment) (wanted, protocol, fragment)
#endif

    table ipv4_inspection {
        key = {
            meta.inspected: ternary @name("inspected");
            meta.flow.ipv4.protocol: ternary @name("protocol");
            hdr.ipv4.fragment: ternary @name("fragment");
#if WITH_ENDPOINTS
            meta.edit: ternary @name("edit");
            hdr.inner_ipv4.fragment: ternary @name("inner_fragment");
#endif
        }
        actions = { hand_over; NoAction; }
        const entries = {
            OUTER(WANTS(INSPECTED_IPV4_ICMP), PROTOCOL_ICMP, _): hand_over();
#if WITH_ENDPOINTS
            (_, _, _, Edit.DECAPSULATE, 0): NoAction();
            (WANTS(INSPECTED_IPV4_FRAGMENTS), _, _, Edit.DECAPSULATE, _): hand_over();
#endif
            OUTER(_, _, 0): NoAction();
            OUTER(WANTS(INSPECTED_IPV4_FRAGMENTS), _, _): hand_over();
        }
        const default_action = NoAction();
    }
#undef OUTER

// Linux looks past any extension header, so each of them could hide a fragment header or ICMP.
#define BY_NEXT_HEADER(ROW) \
    ROW(WANTS(INSPECTED_IPV6_ICMP), PROTOCOL_ICMPV6): hand_over(); \
    ROW(_, PROTOCOL_HOP_BY_HOP): hand_over(); \
    ROW(_, PROTOCOL_ROUTING): hand_over(); \
    ROW(_, PROTOCOL_FRAGMENT): hand_over(); \
    ROW(_, PROTOCOL_AH): hand_over(); \
    ROW(_, PROTOCOL_DESTINATION_OPTIONS): hand_over(); \
    ROW(_, _): NoAction();
#if WITH_ENDPOINTS
#define INNER(wanted, next) (wanted, next, Edit.DECAPSULATE, _, _)
#define AFTER_SRH(wanted, next) (wanted, _, _, true, next)
#define OUTER(wanted, next) (wanted, next, _, _, _)
#else
#define OUTER(wanted, next) (wanted, next)
#endif

    table ipv6_inspection {
        key = {
            meta.inspected: ternary @name("inspected");
            meta.flow.ipv6.next_header: ternary @name("next_header");
#if WITH_ENDPOINTS
            meta.edit: ternary @name("edit");
            hdr.passed.n1.isValid(): ternary @name("srh_parsed");
            hdr.srh.next_header: ternary @name("after_srh");
#endif
        }
        actions = { hand_over; NoAction; }
        const entries = {
            OUTER(0 &&& (INSPECTED_IPV6_FRAGMENTS | INSPECTED_IPV6_ICMP), _): NoAction();
#if WITH_ENDPOINTS
            BY_NEXT_HEADER(INNER)
            BY_NEXT_HEADER(AFTER_SRH)
#endif
            BY_NEXT_HEADER(OUTER)
        }
        const default_action = NoAction();
    }
#undef WANTS
#undef BY_NEXT_HEADER
#undef INNER
#undef AFTER_SRH
#undef OUTER

    apply {
        if (meta.flow.is_ipv4 == 1) { ipv4_inspection.apply(); }
        else { ipv6_inspection.apply(); }
    }
}
