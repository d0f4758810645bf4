control CustomIngress(inout Headers hdr, inout Metadata meta, inout standard_metadata_t standard) {
    apply {
        if (meta.reason == REASON_TAKEN && hdr.link.label.value >= 0x100) {
            standard.mcast_grp = hdr.link.label.value;
        } else if (meta.reason == REASON_TAKEN) {
            standard.egress_spec = (Port)hdr.link.label.value;
        } else if (hdr.link.label.isValid()) {
            hdr.ethernet.ether_type = ETHER_LABEL;
        }
    }
}
