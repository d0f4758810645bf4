// `ip rule`, compiled by the controller: a match replaces the interface's own search.

control Rules(in Headers hdr, inout Metadata meta) {
    action search(TableId main_table, TableId other_table, bit<5> order, Reason fallback) {
        meta.main_table = main_table;
        meta.other_table = other_table;
        meta.order = order;
        meta.fallback = fallback;
    }

    table ipv4_rules {
        key = {
            meta.rule_set: exact @name("rule_set");
            hdr.ipv4.source: ternary @name("source");
            hdr.ipv4.destination: ternary @name("destination");
            hdr.ipv4.tos: ternary @name("tos");
            hdr.ipv4.protocol: ternary @name("protocol");
            meta.source_port: range @name("source_ports");
            meta.destination_port: range @name("destination_ports");
        }
        actions = { search; NoAction; }
        const default_action = NoAction();
        size = RULES_SIZE;
    }

    table ipv6_rules {
        key = {
            meta.rule_set: exact @name("rule_set");
            hdr.ipv6.source: ternary @name("source");
            hdr.ipv6.destination: ternary @name("destination");
            hdr.ipv6.traffic_class: ternary @name("tos");
            hdr.ipv6.next_header: ternary @name("protocol");
            meta.source_port: range @name("source_ports");
            meta.destination_port: range @name("destination_ports");
        }
        actions = { search; NoAction; }
        const default_action = NoAction();
        size = RULES_SIZE;
    }

    apply {
        if (meta.rule_set != 0) {
            if (hdr.ipv4.isValid()) {
                ipv4_rules.apply();
            } else {
                ipv6_rules.apply();
            }
        }
    }
}
