// Says where headers are cut into PHV containers. Copied or subtracted fields tie their headers
// together, and left to itself the compiler tries every way to cut them all at once.

#define CUT(gress, field, ...) @pa_container_size(gress, field, __VA_ARGS__)

CUT("ingress", "hdr.departure.tunnel", 16)
CUT("ingress", "hdr.departure.tunnel_hash", 16)
CUT("ingress", "hdr.departure.last_byte", 16)
CUT("ingress", "hdr.ethernet.destination", 32, 16)
CUT("ingress", "hdr.ethernet.source", 32, 16)
CUT("ingress", "hdr.ipv4.total_length", 16)
CUT("ingress", "hdr.ipv4.checksum", 16)
CUT("ingress", "hdr.ipv6.payload_length", 16)
CUT("ingress", "hdr.ipv6.hop_limit", 8)
CUT("ingress", "meta.flow.ipv4.source", 32)
CUT("ingress", "meta.flow.ipv4.destination", 32)
CUT("ingress", "meta.flow.ipv6.source", 32, 32, 32, 32)
CUT("ingress", "meta.flow.ipv6.destination", 32, 32, 32, 32)
CUT("egress", "hdr.ethernet.ether_type", 16)
CUT("egress", "hdr.ipv4.checksum", 16)
CUT("egress", "hdr.ipv6.hop_limit", 8)

// Two IPv4 routes share a word of SRAM only while their action data takes at most 22 bits.
#define FLAG(field) CUT("ingress", field, 8) @pa_solitary("ingress", field)
#if WITH_MAIN_ONLY
FLAG("meta.route.found")
FLAG("meta.route.is_short")
CUT("ingress", "meta.route.reason", 8)
CUT("ingress", "meta.route.nexthop", 16)
#elif !WITH_OTHER_TABLES
FLAG("Decide_Routes_from_main.found")
FLAG("Decide_Routes_from_main.is_short")
CUT("ingress", "Decide_Routes_from_main.reason", 8)
CUT("ingress", "Decide_Routes_from_main.nexthop", 16)
#endif

#if WITH_LONG_ROUTES
CUT("ingress", "meta.destination_subnet", 32, 32)
#endif

#if WITH_ENDPOINTS
CUT("ingress", "hdr.ipv6.destination", 32, 32, 32, 32)
CUT("ingress", "hdr.srh.length", 8)
CUT("ingress", "hdr.srh.segments_left", 8)
CUT("ingress", "hdr.srh.last_entry", 8)
CUT("ingress", "meta.next_segment", 32, 32, 32, 32)
CUT("ingress", "hdr.inner_ipv4.total_length", 16)
CUT("ingress", "hdr.inner_ipv4.protocol", 8)
CUT("ingress", "hdr.inner_ipv4.source", 32)
CUT("ingress", "hdr.inner_ipv4.destination", 32)
CUT("ingress", "hdr.inner_ipv6.payload_length", 16)
CUT("ingress", "hdr.inner_ipv6.hop_limit", 8)
CUT("ingress", "hdr.inner_ipv6.source", 32, 32, 32, 32)
CUT("ingress", "hdr.inner_ipv6.destination", 32, 32, 32, 32)
#endif

#if WITH_MIRRORS
// A narrower field can be widened only within one container.
CUT("ingress", "meta.copy.in_port", 16)
CUT("ingress", "meta.copy.out_port", 16)
CUT("ingress", "meta.copy.in_interface", 16)
CUT("ingress", "meta.egress_interface", 16)
CUT("ingress", "hdr.copy_head.in_port", 16)
CUT("ingress", "hdr.copy_head.out_port", 16)
CUT("ingress", "hdr.copy_head.in_interface", 16)
#endif

#if WITH_NEXT_CSID
CUT("ingress", "meta.middle_64", 32, 32)
CUT("ingress", "meta.last_64", 32, 32)
#endif

#if WITH_HEADEND
CUT("egress", "hdr.departure.tunnel_hash", 16)
CUT("egress", "hdr.departure.last_byte", 16)
CUT("egress", "hdr.ipv6.payload_length", 16)
CUT("egress", "hdr.pushed.ipv6.payload_length", 16)
CUT("egress", "hdr.pushed.ipv6.hop_limit", 8)
CUT("egress", "hdr.pushed.ipv6.source", 32, 32, 32, 32)
CUT("egress", "hdr.pushed.ipv6.destination", 32, 32, 32, 32)
#endif
