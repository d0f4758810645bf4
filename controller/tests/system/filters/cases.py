"""Builds the commands that set filters up, and what a scan should then find.

A case is the commands, what is found, and the command that takes the filter away.
"""

from fibmirror.kernel.filters import Reach
from fibmirror.kernel.values import Family

V4, V6, BOTH = [Family.IPV4], [Family.IPV6], list(Family)
IN, OUT = [Reach.INGRESS], [Reach.EGRESS]
SIDES = {"ingress": IN, "egress": OUT}
A, B = 11, 12
SCAN = "import fibmirror.netlink.filters as f\nfor x in f.Filters().scan({}).items(): print(x)"
PAIR = f"link add name a index {A} numtxqueues 2 numrxqueues 2 type veth peer name b index {B}"


def on(links, families, name, reaches=(*IN, *OUT)):
    return {(x, link, family): name for x in reaches for link in links for family in families}


def reassembly(families, cause):
    return on([0], families, f"the reassembly of fragments for {cause}", [Reach.FRAGMENTS])


def chain(family, hook, body="counter;", flags=""):
    return f"nft 'table {family} t {{ {flags} chain c {{ type filter hook {hook}; {body} }}; }}'"


def nft_case(family, hook, links, families, body="counter;"):
    reaches = SIDES.get(hook.split()[0], IN + OUT)
    found = on(links, families, f"nftables chain {family} t c", reaches)
    return [chain(family, f"{hook} priority 0", body)], found, "nft flush ruleset"


def tc_case(qdisc, side, protocol, families):
    add = f"tc filter add dev a {side} protocol {protocol} u32 match u32 0 0"
    found = on([A], families, f"a tc {side} filter on a", SIDES[side])
    return [f"tc qdisc add dev a {qdisc}", add], found, f"tc filter del dev a {side}"


def ipsec_case(selector, families, reaches, more=""):
    found = on([0], families, f"IPsec policy {selector}", reaches)
    return [f"ip xfrm policy add {selector} action block {more}"], found, "ip xfrm policy flush"
