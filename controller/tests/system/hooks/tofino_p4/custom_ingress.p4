control CustomIngress(inout Headers hdr, inout Metadata meta,
                      inout ingress_intrinsic_metadata_for_deparser_t for_deparser,
                      inout ingress_intrinsic_metadata_for_tm_t for_queue) {
    apply {
        if (meta.custom.is_probe == 1) { for_queue.qid = 1; }
    }
}
