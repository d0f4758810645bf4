// An IPv4 ACL, in the place of p4src/custom.p4. The controller knows nothing of this table, and
// fills it from the file that `--entries` names.

control Custom(in Headers hdr, inout Metadata meta) {
    action permit() {}

    action deny() {
        meta.screened = Reason.BLACKHOLE;
    }

    table acl {
        key = {
            meta.flow.ipv4.source: ternary @name("source");
            meta.flow.ipv4.destination: ternary @name("destination");
            meta.flow.ipv4.protocol: ternary @name("protocol");
            meta.flow.destination_port: range @name("destination_port");
        }
        actions = { permit; deny; }
        const default_action = permit();
        size = 256;
    }

    apply {
        // Also for a packet on its way to Linux, which would forward it without asking the ACL.
        if (meta.flow.is_ipv4 == 1) {
            acl.apply();
        }
    }
}
