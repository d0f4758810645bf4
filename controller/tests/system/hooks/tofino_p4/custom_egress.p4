control CustomEgress(inout Headers hdr, in egress_intrinsic_metadata_t intrinsic,
                     inout egress_intrinsic_metadata_for_deparser_t for_deparser) {
    action congested() { hdr.ipv6.traffic_class[1:0] = 3; }

    table marking {
        key = { intrinsic.deq_qdepth: range @name("depth"); }
        actions = { congested; NoAction; }
        size = 4;
    }

    apply {
        if (hdr.ipv6.isValid()) { marking.apply(); }
    }
}
