// The place for tables of your own, such as an ACL. The controller leaves them alone. For the other
// hooks, see docs/own-p4.md.
//
// This runs for every packet from a port, before the verdict. meta.interface is where it came in,
// and meta.flow is what is routed, which after decapsulation is the inner packet. meta.screened
// outranks the routes: set it to Reason.BLACKHOLE to drop the packet, or to a punt's reason to hand
// it to Linux. If it is not FORWARDED already, the packet is on its way to Linux.

control Custom(in Headers hdr, inout Metadata meta) {
    apply {}
}
