"""What counts as a filter of transit traffic, against the real kernel in a namespace of its own."""

import os
import select
import shutil
import socket
import struct
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.filters import Reach
from fibmirror.kernel.values import Family
from fibmirror.netlink import links
from fibmirror.netlink.filters import Filters
from fibmirror.netlink.framing import Netlink
from rig.namespace import Namespace
from rig.programs import attach_netfilter, attach_tcx
from rig.waiting import until

V4, V6, BOTH = [Family.IPV4], [Family.IPV6], list(Family)
IN, OUT = [Reach.INGRESS], [Reach.EGRESS]
SIDES = {"ingress": IN, "egress": OUT}
A, B = 11, 12
SCAN = "import fibmirror.linux.filters as f\nfor each in f.Filters().scan({}).items(): print(each)"
TBF = "tbf rate 1mbit burst 10k limit 10k"
PAIR = f"link add name a index {A} numtxqueues 2 numrxqueues 2 type veth peer name b index {B}"


class Box:
    """A namespace with the links a and b, and a Filters that has already seen it clean."""

    def __init__(self, namespace, filters):
        self.namespace, self.filters = namespace, filters
        self.links = {}
        self.ip(PAIR)
        assert self.scan() == {}

    def ip(self, script):
        self.namespace.ip(script)
        with self.namespace.entered(), Netlink() as channel:
            self.links = {x.index: x for x in map(links.decode_link, links.dump(channel))}

    def run(self, *commands):
        for command in commands:
            if not shutil.which(command.split()[0]):
                pytest.skip(f"{command.split()[0]} is not installed")
            self.namespace.run(command)

    def scan(self):
        with self.namespace.entered():
            return names(self.filters.scan(self.links))

    def prefixes(self, reach, family):
        with self.namespace.entered():
            found = self.filters.scan(self.links).get((reach, 0, family), ())
        return {prefix.show(x) for each in found for x in each.prefixes}

    def first_scan(self):
        with self.namespace.entered(), closing(Filters()) as fresh:
            return names(fresh.scan(self.links))

    def announced(self):
        return bool(select.select(self.filters.filenos(), [], [], 0)[0]) and self.filters.changed()


@pytest.fixture
def box():
    with Namespace() as namespace, closing(Filters()) as filters:
        yield Box(namespace, filters)


def names(found):
    return {key: " and ".join(each.name for each in held) for key, held in found.items()}


def on(links, families, name, reaches=(*IN, *OUT)):
    return {(x, link, family): name for x in reaches for link in links for family in families}


def reassembly(families, cause):
    return on([0], families, f"the reassembly of fragments for {cause}", [Reach.FRAGMENTS])


def tracking_case(family, families, body):
    found = reassembly(families, f"nftables table {family} t")
    return [f"nft 'table {family} t {{ {body} }}'"], found, "nft flush ruleset"


def qdisc_case(kind, *commands):
    found = on([A], BOTH, f"{kind} qdisc on a", OUT)
    return [f"tc {command}" for command in commands], found, "tc qdisc del dev a root"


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


def ipsec_default_case(direction):
    found = on([0], BOTH, f"the default IPsec policy {direction} block")
    command = f"ip xfrm policy setdefault {direction}"
    return [f"{command} block"], found, f"{command} accept"


# The commands that set a filter up, what is then found, and the command that takes it away.
ANNOUNCED = {
    "nft prerouting": nft_case("ip", "prerouting", [0], V4),
    "nft forward": nft_case("inet", "forward", [0], BOTH),
    "nft postrouting": nft_case("ip6", "postrouting", [0], V6),
    "nft drop policy": nft_case("inet", "forward", [0], BOTH, "policy drop;"),
    "nft inet ingress": nft_case("inet", "ingress device a", [A], BOTH),
    "nft netdev egress": nft_case("netdev", "egress device b", [B], BOTH),
    "nft two devices": nft_case("netdev", "ingress devices = { a, b }", [A, B], BOTH),
    "iptables-nft": (
        ["iptables-nft -A FORWARD -j DROP"],
        on([0], V4, "nftables chain ip filter FORWARD"),
        "iptables-nft -D FORWARD 1",
    ),
    "ip6tables-nft policy": (
        ["ip6tables-nft -P FORWARD DROP"],
        on([0], V6, "nftables chain ip6 filter FORWARD"),
        "ip6tables-nft -P FORWARD ACCEPT",
    ),
    "ipsec fwd": ipsec_case(
        "src 192.0.2.0/24 dst 198.51.100.0/25 dir fwd", V4, [Reach.DESTINATIONS]
    ),
    "ipsec out": ipsec_case("src 2001:db8:1::/48 dst ::/0 dir out", V6, [Reach.SOURCES]),
    "ipsec for all": ipsec_case("src ::/0 dst ::/0 dir fwd", V6, IN + OUT),
    "ipsec for errors": ipsec_case("src ::/0 dst 2001:db8::/32 dir out", V6, IN + OUT, "flag icmp"),
    "ct on input": tracking_case(
        "inet", BOTH, "chain c { type filter hook input priority 0; ct state new drop; };"
    ),
    "ct unused": tracking_case("ip6", V6, "flags dormant; chain c { ct mark set 1; };"),
    "ct in a set": tracking_case("ip", V4, "set s { type ipv4_addr; ct count over 2; };"),
    "ct helper": tracking_case("ip", V4, 'ct helper h { type "ftp" protocol tcp; };'),
    "nat on output": tracking_case(
        "ip", V4, "chain c { type nat hook output priority 0; dnat to 192.0.2.1; };"
    ),
    "iptables-nft state": (
        ["iptables-nft -A INPUT -m conntrack --ctstate NEW"],
        reassembly(V4, "nftables table ip filter"),
        "iptables-nft -F",
    ),
    "tbf": qdisc_case("the tbf", f"qdisc add dev a root {TBF}"),
    "htb": qdisc_case("the htb", "qdisc add dev a root htb"),
    "tbf under mq": qdisc_case(
        "the tbf", "qdisc add dev a root handle 1: mq", f"qdisc add dev a parent 1:2 {TBF}"
    ),
    "fifo with no room": qdisc_case("the pfifo", "qdisc add dev a root pfifo limit 0"),
    "ipsec default fwd": ipsec_default_case("fwd"),
    "ipsec default out": ipsec_default_case("out"),
    "tc ingress qdisc": tc_case("ingress", "ingress", "ip", V4),
    "tc clsact ingress": tc_case("clsact", "ingress", "all", BOTH),
    "tc clsact egress": tc_case("clsact", "egress", "ipv6", V6),
    "tc tagged frames": tc_case("clsact", "ingress", "802.1q", BOTH),
    "tc qdisc deleted": (*tc_case("clsact", "egress", "ip", V4)[:2], "tc qdisc del dev a clsact"),
    "tc shared block": (
        [
            "tc qdisc add dev a ingress_block 7 clsact",
            "tc qdisc add dev b ingress_block 7 clsact",
            "tc filter add block 7 protocol ip u32 match u32 0 0",
        ],
        on([A], V4, "a tc ingress filter on a", IN) | on([B], V4, "a tc ingress filter on b", IN),
        "tc filter del block 7",
    ),
}

HARMLESS = {
    "nft input": [chain("inet", "input priority 0", "policy drop; counter;")],
    "nft output": [chain("ip", "output priority 0", "policy drop; counter;")],
    "nft empty chain": [chain("inet", "forward priority 0", "")],
    "nft empty device chain": [chain("netdev", "ingress device a priority 0", "")],
    "nft dormant table": [chain("inet", "forward priority 0", "drop;", "flags dormant;")],
    "nft chain with no hook": ["nft 'table inet t { chain c { drop; }; }'"],
    "nft bridge": [chain("bridge", "forward priority 0")],
    "nft rules in a neighbouring chain": [
        chain("inet", "forward priority 0", ""),
        "nft 'table inet t { chain d { type filter hook input priority 0; drop; }; }'",
        "nft 'table ip t { chain c { drop; }; }'",
    ],
    "legacy input": ["iptables-legacy -A INPUT -j DROP", "ip6tables-legacy -P INPUT DROP"],
    "legacy empty tables": ["iptables-legacy -t nat -S", "ip6tables-legacy -t mangle -S"],
    "legacy unused chain": ["iptables-legacy -N spare", "iptables-legacy -A spare -j DROP"],
    "ipsec in": ["ip xfrm policy add dst 192.0.2.0/24 dir in action block"],
    "ipsec default in": ["ip xfrm policy setdefault in block"],
    "ipsec for an xfrm link": ["ip xfrm policy add dst 192.0.2.0/24 dir out if_id 7"],
    "nft table named nat": ["nft 'table ip nat { chain masq { notrack; }; }'"],
    "fifo": ["tc qdisc add dev a root pfifo", "tc qdisc add dev b root bfifo"],
    "mq": ["tc qdisc add dev a root mq"],
    "tc empty qdisc": ["tc qdisc add dev a clsact"],
    "tc arp": tc_case("clsact", "ingress", "arp", [])[0],
}


@pytest.mark.parametrize(("commands", "found", "undo"), ANNOUNCED.values(), ids=ANNOUNCED)
def test_filter_is_announced_found_and_forgotten(box, commands, found, undo):
    for command in commands:
        box.scan()
        box.run(command)
    assert box.announced()
    assert box.scan() == found
    assert not box.filters.changed()
    assert box.scan() == box.first_scan() == found
    box.run(undo)
    assert box.announced()
    assert box.scan() == {}


@pytest.mark.parametrize("commands", HARMLESS.values(), ids=HARMLESS)
def test_what_transit_packets_never_meet_is_not_a_filter(box, commands):
    box.run(*commands)
    assert box.scan() == box.first_scan() == {}


@pytest.mark.parametrize(("tool", "families"), [("iptables", V4), ("ip6tables", V6)])
@pytest.mark.parametrize(
    ("table", "name"), [("raw", "PREROUTING"), ("filter", "FORWARD"), ("mangle", "POSTROUTING")]
)
def test_legacy_rules_and_policies_are_polled(box, tool, families, table, name):
    found = on([0], families, f"{tool}-legacy chain {table} {name}")
    box.run(f"{tool}-legacy -t {table} -A OUTPUT -j ACCEPT")
    for change, expected in [
        (f"-A {name} -j ACCEPT", found),
        (f"-F {name}", {}),
        (f"-P {name} DROP", found),
        (f"-P {name} ACCEPT", {}),
    ]:
        box.run(f"{tool}-legacy -t {table} {change}")
        assert box.scan() == expected, change


def test_scanning_creates_no_legacy_table(box):
    with box.namespace.entered():
        listings = list(Path("/proc/thread-self/net").glob("ip*_tables_names"))
        assert not any(listing.read_text() for listing in listings)


def test_table_is_found_when_it_wakes(box):
    box.run(*HARMLESS["nft dormant table"])
    assert box.scan() == {}
    box.run("nft add table inet t")
    assert box.scan() == on([0], BOTH, "nftables chain inet t c")


def test_owned_table_is_forgotten_when_its_process_ends(box):
    table = "table inet t { flags owner; chain c { type filter hook forward priority 0; drop; }; }"
    with box.namespace.entered():
        owner = subprocess.Popen(["nft", "-i"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    with owner:
        owner.stdin.write(table.encode() + b"\n")
        owner.stdin.flush()
        until(box.scan, "the table")
    until(lambda: not box.scan(), "the table to go")


def test_device_chain_is_where_the_kernel_says_after_a_rename(box):
    box.run(chain("netdev", "ingress device a priority 0"))
    assert set(box.scan()) == {(*IN, A, family) for family in Family}
    box.ip("link set dev a name c\nlink set dev b name a")
    hooked = B if '"a"' in box.namespace.run("nft list ruleset").stdout else A
    assert set(box.scan()) == {(*IN, hooked, family) for family in Family}


def test_new_link_does_not_inherit_the_filters_of_its_index(box):
    commands, found, _ = ANNOUNCED["tc clsact ingress"]
    box.run(*commands)
    assert box.scan() == found
    box.ip(f"link del dev a\n{PAIR}")
    assert box.scan() == {}


def test_expired_ipsec_policy_is_forgotten(box):
    box.run("ip xfrm policy add dst 192.0.2.0/24 dir fwd limit time-hard 2")
    assert box.scan()
    until(lambda: not box.scan(), "the policy to expire")


def test_ipsec_policy_of_one_socket_is_not_a_filter(box):
    ip_xfrm_policy, out = 17, 1
    bypass = struct.pack("=40xH118xB7x", socket.AF_INET, out)
    with box.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as daemon:
        daemon.setsockopt(socket.IPPROTO_IP, ip_xfrm_policy, bypass)
        assert "socket out" in box.namespace.run("ip xfrm policy").stdout
        assert box.first_scan() == {}


def test_filter_is_found_although_its_event_was_lost(box):
    noise = (
        "filter add dev b ingress protocol arp prio 1 u32 match u32 0 0\nfilter del dev b ingress\n"
    )
    box.run("tc qdisc add dev b clsact", "tc qdisc add dev a clsact")
    box.scan()
    for fileno in box.filters.filenos():
        with socket.socket(fileno=os.dup(fileno)) as events:
            events.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    box.namespace.run("tc -batch -", stdin=noise * 10)
    commands, found, _ = ANNOUNCED["tc clsact egress"]
    box.run(commands[1])
    assert box.scan() == found


def test_firewall_never_seems_open_while_it_is_replaced(box, monkeypatch):
    box.run(chain("inet", "forward priority 0"))
    dump, get_rule = Netlink.dump, 0xA07
    other = "table inet u { chain c { type filter hook forward priority 0; drop; }; }"
    replacements = [f"nft 'flush ruleset; {other}'"]

    def replace_before_the_rules_are_read(channel, kind, body):
        if kind == get_rule and replacements:
            box.run(replacements.pop())
        return dump(channel, kind, body)

    monkeypatch.setattr(Netlink, "dump", replace_before_the_rules_are_read)
    assert box.scan() == on([0], BOTH, "nftables chain inet u c")


def test_nothing_is_dumped_again_until_something_relevant_changes(box, monkeypatch):
    for name in ("nft two devices", "ipsec fwd", "tc clsact egress"):
        box.run(*ANNOUNCED[name][0])
    box.run("nft 'add set netdev t banned { type ipv4_addr; }'")
    found = box.scan()
    monkeypatch.setattr(Netlink, "dump", lambda *_: pytest.fail("dumped again"))
    box.run("nft 'add element netdev t banned { 192.0.2.1 }'")
    box.run("ip link set dev a mtu 1400")
    assert not box.filters.changed()
    assert box.scan() == found


def test_what_cannot_be_read_counts_as_a_filter_everywhere(box):
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", sys.executable, "-c", SCAN]
    unread = "any nftables rules (which cannot be read: Operation not permitted)"
    lines = box.namespace.run(powerless).stdout.splitlines()
    assert all(any(str(key) in x and unread in x for x in lines) for key in on([0], BOTH, ""))


def test_reading_recovers_after_a_failure(box, monkeypatch):
    def fail(*_):
        raise TimeoutError("timed out")

    box.run(*HARMLESS["tc empty qdisc"])
    with monkeypatch.context() as patch:
        patch.setattr(Netlink, "dump", fail)
        assert box.scan() == on(
            [0], BOTH, "any tc filters and qdiscs (which cannot be read: timed out)"
        )
    assert box.scan() == {}


@pytest.mark.parametrize(("side", "hook"), [("ingress", 46), ("egress", 47)])
def test_tcx_programs_are_polled(box, side, hook):
    with attach_tcx(box.namespace, B, hook):
        assert box.scan() == on([B], BOTH, f"a tcx {side} program on b", SIDES[side])
    until(lambda: not box.scan(), "the program to go")


def test_one_scan_finds_the_tcx_programs_of_every_link(box):
    box.scan()
    with attach_tcx(box.namespace, A, 46), attach_tcx(box.namespace, B, 47):
        assert {index for _, index, _ in box.scan()} == {A, B}


@pytest.mark.parametrize(("tool", "families"), [("iptables", V4), ("ip6tables", V6)])
def test_legacy_rule_that_tracks_turns_on_reassembly(box, tool, families):
    box.run(f"{tool}-legacy -A INPUT -m state --state NEW")
    assert box.scan() == reassembly(families, f"{tool}-legacy table filter")


def test_ipsec_policies_are_narrowed_to_their_addresses(box):
    selectors = "dst 192.0.2.9/24", "src 10.0.0.0/8 dst 198.51.100.1", "src 203.0.113.0/25"
    box.run(*(f"ip xfrm policy add {each} dir fwd action block" for each in selectors))
    assert box.prefixes(Reach.DESTINATIONS, *V4) == {"192.0.2.0/24", "198.51.100.1/32"}
    assert box.prefixes(Reach.SOURCES, *V4) == {"203.0.113.0/25"}


def test_bpf_on_a_netfilter_hook_counts_only_in_its_own_namespace(box):
    with Namespace() as other, attach_netfilter(other, Family.IPV4, 2):
        assert box.scan() == {}
        with attach_netfilter(box.namespace, Family.IPV6, 2):
            assert box.scan().keys() == on([0], V6, "").keys()
    until(lambda: not box.scan(), "the program to go")


@pytest.mark.parametrize(("flags", "families"), [(0, []), (1, V4)])
def test_bpf_on_the_input_hook_matters_only_if_it_asks_for_reassembly(box, flags, families):
    with attach_netfilter(box.namespace, Family.IPV4, 1, flags):
        assert box.scan().keys() == reassembly(families, "").keys()


def test_without_the_right_to_list_bpf_links_they_are_found_or_that_is_said(box):
    with attach_netfilter(box.namespace, Family.IPV4, 2):
        said = box.namespace.run(
            ["setpriv", "--bounding-set=-sys_admin", sys.executable, "-c", SCAN]
        )
    assert ("forward hook" in said.stdout) != ("CAP_SYS_ADMIN" in said.stdout)


def foreign(kind):
    return on([A], BOTH, f"the {kind} that another namespace has on a", IN)


@pytest.fixture
def elsewhere():
    """A namespace with no name and no id, which only its process keeps alive."""
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-c", "echo; read line"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.readline()
        yield process.pid


@pytest.mark.parametrize("moved", [False, True])
@pytest.mark.parametrize(
    "kind",
    [
        "macvlan mode passthru",
        "macvlan mode source",
        pytest.param("ipvlan", marks=[pytest.mark.guest("ipvs"), pytest.mark.long]),
    ],
)
def test_upper_link_in_another_namespace_is_found(box, elsewhere, kind, moved):
    if moved:
        box.run(f"ip link add link a name up0 type {kind}")
        assert box.scan() == {}
        box.run(f"ip link set up0 netns {elsewhere}")
    else:
        box.run(f"ip link add link a name up0 netns {elsewhere} type {kind}")
    assert box.announced()
    assert box.scan() == box.first_scan() == foreign(kind.split()[0])
    box.run(f"nsenter -n -t {elsewhere} ip link del up0")
    assert box.scan() == {}


def test_macvlan_in_another_namespace_counts_once_its_mode_is_source(box, elsewhere):
    box.run(f"ip link add link a name up0 netns {elsewhere} type macvlan mode bridge")
    assert box.scan() == {}
    box.run(f"nsenter -n -t {elsewhere} ip link set up0 type macvlan mode source")
    assert box.scan() == foreign("macvlan")


def test_upper_link_of_another_namespaces_parent_is_not_ours(box, elsewhere):
    with Namespace() as other:
        other.ip(f"{PAIR}\nlink add link a name up0 netns {elsewhere} type macvlan mode passthru")
        assert box.first_scan() == {}


@pytest.mark.long
@pytest.mark.guest("fq_codel", "fq", "cake", "netem", "prio", "sfq")
def test_only_qdiscs_that_just_queue_are_passed_over(box):
    for qdisc in ("fq_codel", "fq", "sfq", "cake", "pfifo_fast"):
        box.run(f"tc qdisc replace dev a root {qdisc}")
        assert box.scan() == {}, qdisc
    for qdisc in ("fq maxrate 1mbit", "cake bandwidth 1mbit", "netem", "cake wash", "prio"):
        box.run(f"tc qdisc replace dev a root {qdisc}")
        assert box.scan() == on([A], BOTH, f"the {qdisc.split()[0]} qdisc on a", OUT)
    box.run("tc qdisc replace dev a root handle 5: fq_codel")
    assert box.scan() == {}
    box.run("tc filter add dev a parent 5: protocol arp u32 match u32 0 0")
    assert box.scan() == on([A], BOTH, "a filter of the fq_codel qdisc on a", OUT)


@pytest.mark.long
@pytest.mark.guest("ipvs")
def test_ipvs_is_narrowed_to_its_masqueraded_servers(box):
    box.ip("link set dev a up\naddress add 10.0.0.1/24 dev a\naddress add fc00::1/64 dev a nodad")
    box.run(
        "ipvsadm -A -u 10.0.0.1:9 -s rr -p 60",
        "ipvsadm -a -u 10.0.0.1:9 -r 10.0.0.2 -m",
        "ipvsadm -a -u 10.0.0.1:9 -r 10.0.0.3 -g",
    )
    assert box.scan() == on([0], V4, "IPVS", [Reach.FRAGMENTS, Reach.ICMP, Reach.SOURCES])
    assert box.prefixes(Reach.SOURCES, *V4) == {"10.0.0.2/32"}
    box.run("ipvsadm -A -t [fc00::1]:80 -s rr", "ipvsadm -a -t [fc00::1]:80 -r [fc00::2]:81 -m")
    assert box.prefixes(Reach.SOURCES, *V6) == {"fc00::2/128"}
    box.run("ipvsadm -C")
    assert box.scan() == on([0], V6, "IPVS", [Reach.FRAGMENTS])


@pytest.mark.long
@pytest.mark.guest("ipvs")
def test_ila_is_narrowed_to_its_locators(box):
    box.run(
        "modprobe ila", "ip ila add loc_match 2001:db8:1:2 loc 2001:db8:3:4 csum-mode no-action"
    )
    assert box.prefixes(Reach.DESTINATIONS, *V6) == {"2001:db8:1:2::/64"}
