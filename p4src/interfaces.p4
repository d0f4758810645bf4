// Finds the routed interface that a frame is for, and how that interface searches for a route.

control Interfaces(in Headers hdr, inout Metadata meta) {
#if WITH_BRIDGES
    BridgePortId through = 0;

#endif
    action routed(TableId main_table, TableId other_table, bit<ORDER_BITS> order,
                  Reason fallback, InterfaceId interface, TableId vrf, RuleSetId rule_set,
                  bit<1> hash_ports, bit<32> hash_seed, ViewId view, bit<INSPECTED_BITS> inspected
#if WITH_FIREWALL
                  , FirewallId firewall, bit<ZONE_BITS> zone, bit<1> checks_source
#endif
#if WITH_BRIDGES
                  , BridgePortId bridge_port
#endif
#if WITH_PROXY_NDP
                  , bit<1> proxy_ndp
#endif
                  ) {
        meta.main_table = main_table;
        meta.other_table = other_table;
        meta.order = order;
        meta.fallback = fallback;
        meta.interface = interface;
        meta.vrf = vrf;
        meta.rule_set = rule_set;
        meta.hash_ports = hash_ports;
        meta.hash_seed = hash_seed;
        meta.view = view;
        meta.inspected = inspected;
#if WITH_FIREWALL
        meta.firewall = firewall;
        meta.zone = zone;
        meta.checks_source = checks_source;
#endif
#if WITH_BRIDGES
        through = bridge_port;
#endif
#if WITH_PROXY_NDP
        meta.proxy_ndp = proxy_ndp;
#endif
    }

    action stop(Reason reason) {
        meta.refusal = reason;
    }

    table interfaces {
        key = {
            meta.ingress_port: exact @name("port");
            meta.vlan: exact @name("vlan");
            meta.ether_type: exact @name("ether_type");
            hdr.ethernet.destination: exact @name("mac");
        }
        actions = { routed; stop; }
        const default_action = stop(Reason.NOT_ROUTED);
        size = INTERFACES_SIZE;
    }

#if WITH_BRIDGES
    // Tells the controller which stations to keep from ageing.
    DECLARE_COUNTER(station_frames, STATION_MARKS, bit<16>)

    action heard(bit<16> mark) {
        COUNT(station_frames, mark);
    }

    action unknown_station() {
        meta.refusal = Reason.UNKNOWN_STATION;
    }

    // A frame from any other source goes to Linux, whose bridge learns from it or drops it.
    @feature("bridges")
    table stations {
        key = {
            through: exact @name("bridge_port");
            hdr.ethernet.source: lpm @name("source");
        }
        actions = { heard; @defaultonly unknown_station; }
        const default_action = unknown_station();
        size = STATIONS_SIZE;
    }
#endif

    apply {
        if (meta.ether_type == 0) {
            stop(Reason.NOT_IP);
        } else {
            interfaces.apply();
#if WITH_BRIDGES
            if (through != 0) { stations.apply(); }
#endif
        }
    }
}
