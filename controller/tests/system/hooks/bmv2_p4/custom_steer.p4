// Port 5000 + N asks for nexthop N.
control CustomSteer(in Headers hdr, inout Metadata meta, inout bit<32> nexthop) {
    apply {
        if (meta.flow.destination_port > 5000 && meta.flow.destination_port < 5100) {
            nexthop = (bit<32>)meta.flow.destination_port - 5000;
        }
    }
}
