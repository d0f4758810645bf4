// Runs the stages. A target runs Decide, Verdict and Tally, then Punt, or Depart, Tunnels and
// Rewrite. It first defines its profile, Hashes, and the macros that stand for its externs.
//
// Tofino 1 places no other table among those of an `if`. So the stages run unconditionally, side by
// side where they can, and the verdict sorts out what they found.

#include "parser.p4"
#include "interfaces.p4"
#include "sanity.p4"
#if WITH_ENDPOINTS
#include "local_sids.p4"
#endif
#if WITH_RULES
#include "rules.p4"
#endif
#include "routes.p4"
#if WITH_CUSTOM_STEER
#include "steering.p4"
#endif
#if WITH_HEADEND
#include "policies.p4"
#endif
#include "nexthops.p4"
#include "adjacencies.p4"
#if WITH_ONE_ARMED
#include "redirects.p4"
#endif
#include "size.p4"
#include "inspection.p4"
#include "screen.p4"
#if WITH_PROXY_NDP
#include "proxies.p4"
#endif
#if WITH_FIREWALL
#include "firewall.p4"
#endif
#if WITH_TRAFFIC
#include "copies.p4"
#endif
#include "custom.p4"
#include "verdict.p4"
#include "departure.p4"
#include "tunnels.p4"
#include "rewrite.p4"
#if WITH_CUSTOM_INGRESS
#include "custom_ingress.p4"
#endif
#if WITH_CUSTOM_EGRESS
#include "custom_egress.p4"
#endif

control Decide(in Headers hdr, inout Metadata meta) {
    bit<1> martian = 0;

    apply {
        Interfaces.apply(hdr, meta);
        HeaderSanity.apply(hdr.ipv4, hdr.ipv6, meta.outer, meta.header_fault);
#if WITH_ENDPOINTS
        OuterSource.apply(meta.flow.ipv6.source, martian);
        LocalSids.apply(hdr, meta);
        SrhLength.apply(hdr, meta);
        InnerSanity.apply(hdr, martian, meta);
#endif
#if WITH_RULES
        Rules.apply(meta);
#endif
        Routes.apply(meta);
        Hashes.apply(meta);
#if WITH_CUSTOM_STEER
        Steering.apply(hdr, meta);
#endif
#if WITH_HEADEND
        Policies.apply(meta);
#endif
        Nexthops.apply(meta);
        Adjacencies.apply(meta);
#if WITH_ONE_ARMED
        Redirects.apply(meta);
#endif
        Size.apply(hdr, meta);
        Screen.apply(hdr, meta);
#if WITH_PROXY_NDP
        Proxies.apply(hdr, meta);
#endif
#if WITH_FIREWALL
        Firewall.apply(hdr, meta);
#endif
#if WITH_TRAFFIC
        ChooseCopies.apply(meta);
        CLONE_ARRIVAL(meta)
#endif
        Custom.apply(hdr, meta);
    }
}
