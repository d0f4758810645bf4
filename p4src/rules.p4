// Applies `ip rule`, as the controller compiled it: a match replaces the interface's own search.

control Rules(inout Metadata meta) {
    action search(TableId main_table, TableId other_table, bit<ORDER_BITS> order, Reason fallback) {
        meta.main_table = main_table;
        meta.other_table = other_table;
        meta.order = order;
        meta.fallback = fallback;
    }

    @feature("rules")
    table ipv4_rules {
        key = {
            meta.rule_set: exact @name("rule_set");
            meta.flow.ipv4.source: ternary @name("source");
            meta.flow.ipv4.destination: ternary @name("destination");
            meta.flow.ipv4.tos: ternary @name("tos");
            meta.flow.ipv4.protocol: ternary @name("protocol");
            meta.flow.source_port: range @name("source_ports");
            meta.flow.destination_port: range @name("destination_ports");
        }
        actions = { search; NoAction; }
        const default_action = NoAction();
        size = IPV4_RULES_SIZE;
    }

    table ipv6_rules {
        key = {
            meta.rule_set: exact @name("rule_set");
            meta.flow.ipv6.source: ternary @name("source");
            meta.flow.ipv6.destination: ternary @name("destination");
            meta.flow.ipv6.traffic_class: ternary @name("tos");
            meta.flow.ipv6.next_header: ternary @name("protocol");
            meta.flow.source_port: range @name("source_ports");
            meta.flow.destination_port: range @name("destination_ports");
        }
        actions = { search; NoAction; }
        const default_action = NoAction();
        size = IPV6_RULES_SIZE;
    }

    apply {
        if (meta.rule_set != 0) {
            if (meta.flow.is_ipv4 == 1) {
                ipv4_rules.apply();
            } else {
                ipv6_rules.apply();
            }
        }
    }
}
