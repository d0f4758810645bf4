"""Checks which nftables and iptables-nft rules count as filters of transit traffic."""

import socket
import subprocess

from fibmirror.kernel.filters import Reach
from fibmirror.kernel.values import Family
from fibmirror.netlink.framing import Netlink
from rig.waiting import until
from system.filters.cases import BOTH, IN, V4, V6, A, B, chain, nft_case, on, reassembly


def tracking_case(family, families, body):
    found = reassembly(families, f"nftables table {family} t")
    return [f"nft 'table {family} t {{ {body} }}'"], found, "nft flush ruleset"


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
    "nft table named nat": ["nft 'table ip nat { chain masq { notrack; }; }'"],
}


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


def test_nat_punts_the_addresses_of_translated_connections_only(box):
    box.ip("link set dev a up\nlink set dev b up\naddress add 10.0.0.1/24 dev a")
    rules = "ct state new counter; ip daddr 10.0.0.2 dnat to 10.0.0.3;"
    box.run(f"nft 'table ip t {{ chain c {{ type nat hook output priority 0; {rules} }}; }}'")
    with box.namespace.entered(), socket.socket(type=socket.SOCK_DGRAM) as client:
        for server in ("10.0.0.2", "10.0.0.4"):
            client.sendto(b"", (server, 9))
    assert box.prefixes(Reach.DESTINATIONS, *V4) == {"10.0.0.1/32", "10.0.0.2/32", "10.0.0.3/32"}
