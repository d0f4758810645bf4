// Applies SRv6 endpoints (RFC 8986 §4). A SID changes only the flow that later stages look up, and
// notes the edit that would make the packet match it.

// Every endpoint takes the place of the interface's search, and leaves the packet no view.
#define ENDPOINT_PARAMETERS \
    TableId main_table, TableId other_table, bit<ORDER_BITS> order, Reason fallback, \
    RuleSetId rule_set, NexthopId nexthop, SidId sid
#define ENDPOINT(what) \
    meta.main_table = main_table; \
    meta.other_table = other_table; \
    meta.order = order; \
    meta.fallback = fallback; \
    meta.rule_set = rule_set; \
    meta.nexthop = nexthop; \
    meta.sid = sid; \
    meta.view = 0; \
    meta.edit = what

control LocalSids(in Headers hdr, inout Metadata meta) {
    action shadow() {}

    action stop(Reason reason) {
        meta.main_table = 0;
        meta.other_table = 0;
        meta.rule_set = 0;
        meta.fallback = reason;
    }

    action next_segment(ENDPOINT_PARAMETERS, bit<1> pop) {
        ENDPOINT(Edit.NEXT_SEGMENT);
        meta.flow.ipv6.destination = meta.next_segment;
        meta.pop = pop;
    }

    @feature("binding_sids")
    action bind(ENDPOINT_PARAMETERS, TunnelId tunnel, bit<16> overhead) {
        ENDPOINT(Edit.NEXT_SEGMENT);
        meta.flow.ipv6.destination = meta.next_segment;
        meta.tunnel = tunnel;
        meta.overhead = overhead;
    }

    @feature("next_csid")
    action shift_sid(ENDPOINT_PARAMETERS, bit<CSID_BITS> format) {
        ENDPOINT(Edit.SHIFT);
        meta.csid = format;
    }

    action decapsulate(ENDPOINT_PARAMETERS, TableId vrf, bit<1> hash_ports) {
        ENDPOINT(Edit.DECAPSULATE);
        meta.vrf = vrf;
        meta.hash_ports = hash_ports;
        meta.flow.is_ipv4 = meta.inner_is_ipv4;
        meta.flow.ipv4 = { hdr.inner_ipv4.tos, hdr.inner_ipv4.protocol, hdr.inner_ipv4.source,
                           hdr.inner_ipv4.destination };
        meta.flow.ipv6 = { hdr.inner_ipv6.traffic_class, hdr.inner_ipv6.flow_label,
                           hdr.inner_ipv6.next_header, hdr.inner_ipv6.source,
                           hdr.inner_ipv6.destination };
        meta.flow.source_port = meta.inner_source_port;
        meta.flow.destination_port = meta.inner_destination_port;
    }

    @feature("endpoints")
    table local_sids {
        key = {
            meta.view: exact @name("view");
            meta.shape: exact @name("shape");
            meta.flow.ipv6.destination: lpm @name("destination");
        }
        actions = {
            shadow; stop; next_segment; decapsulate;
#if WITH_BINDING_SIDS
            bind;
#endif
#if WITH_NEXT_CSID
            shift_sid;
#endif
        }
        const default_action = shadow();
        size = LOCAL_SIDS_SIZE;
    }

#if WITH_NEXT_CSID
    // An action of its own, because it needs the result of the step before.
    action end_block(bit<32> function) {
        meta.flow.ipv6.destination[95:64] = meta.flow.ipv6.destination[95:64] | function;
    }
#endif

    apply {
        if (hdr.ipv6.isValid()) { local_sids.apply(); }
#if WITH_PSP
        if (meta.pop == 1) { meta.flow.ipv6.next_header = hdr.srh.next_header; }
#endif
#if WITH_NEXT_CSID
        // In whole words, since a slice would cut every address that this one is copied from or to.
        if (meta.edit == Edit.SHIFT) {
            if (meta.csid == CSID_F32_32) {
                meta.flow.ipv6.destination[95:32] = meta.last_64;
                meta.flow.ipv6.destination[31:0] = 0;
            } else if (meta.csid == CSID_F32_16) {
                meta.flow.ipv6.destination[95:32] = meta.middle_64;
                meta.flow.ipv6.destination[31:0] = hdr.ipv6.destination[31:0] << 16;
            } else if (meta.csid == CSID_F48_16) {
                bit<32> function = meta.middle_64[63:32] & 0xffff;
                meta.flow.ipv6.destination[95:64] = hdr.ipv6.destination[95:64] & 0xffff0000;
                meta.flow.ipv6.destination[63:32] = meta.middle_64[31:0];
                meta.flow.ipv6.destination[31:0] = hdr.ipv6.destination[31:0] << 16;
                end_block(function);
            }
        }
#endif
    }
}
