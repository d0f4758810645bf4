// Checks whether the packet, as it would leave, fits the MTU of its hop.

control Size(in Headers hdr, inout Metadata meta) {
    action compare() {
        meta.room = meta.mtu |-| meta.last_byte;
    }

    apply {
        if (hdr.ipv4.isValid()) {
            meta.last_byte = hdr.ipv4.total_length - 1;
#if WITH_ENDPOINTS
        } else if (meta.edit == Edit.DECAPSULATE) {
            meta.last_byte = meta.after_srh - 1;
#endif
#if WITH_PSP
        } else if (meta.pop == 1) {
            meta.last_byte = meta.after_srh |+| 39;
#endif
        } else {
            meta.last_byte = hdr.ipv6.payload_length |+| 39;
        }
#if WITH_HEADEND
        meta.last_byte = meta.last_byte |+| meta.overhead;
#endif
        compare();
    }
}
