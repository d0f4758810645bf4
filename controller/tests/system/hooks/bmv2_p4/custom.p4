control Custom(in Headers hdr, inout Metadata meta) {
    apply {
        if (hdr.link.label.isValid() && hdr.link.label.ether_type == 0) {
            meta.screened = REASON_TAKEN;
        }
    }
}
