// Adds this hop's queue to a probe, unless the probe is in a tunnel or would outgrow the MTU.

control CustomEgress(inout Headers hdr, inout Metadata meta, inout standard_metadata_t standard) {
    apply {
        if (hdr.custom.udp.isValid() && meta.tunnel == 0 && meta.room > RECORD_BYTES) {
            hdr.custom.record = {
                hdr.ethernet.source, (bit<16>)standard.deq_qdepth, standard.deq_timedelta
            };
            hdr.custom.udp.length = hdr.custom.udp.length + RECORD_BYTES;
            hdr.custom.udp.checksum = 0;  // which means none
            hdr.ipv4.total_length = hdr.ipv4.total_length + RECORD_BYTES;
            hdr.ipv4.checksum = 0;
            hash(hdr.ipv4.checksum, HashAlgorithm.csum16, 16w0, { hdr.ipv4 }, 32w1 << 16);
        }
    }
}
