control CustomEgress(inout Headers hdr, inout Metadata meta, inout standard_metadata_t standard) {
    apply {
        if (hdr.custom.udp.isValid()) {
            hdr.custom.stamp = { meta.custom.note, (bit<16>)standard.egress_port };
            hdr.ipv6.payload_length = hdr.ipv6.payload_length + 4;
        }
    }
}
