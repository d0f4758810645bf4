control CustomSteer(in Headers hdr, inout Metadata meta, inout bit<32> nexthop) {
    apply {
        if (meta.custom.is_probe == 1) { nexthop = 7; }
    }
}
