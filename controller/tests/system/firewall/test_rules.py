"""Rules that the generated rulesets lack, each with the fate of one datagram to port 9."""

import socket

import pytest

from system.firewall import walls
from system.firewall.walls import fate, forward_chain, nft

PASSED, DROPPED = (True, "forwarded"), (False, "filtered")
HOOKS = {"ingress": "ingress device e1", "prerouting": "prerouting"}
FATES = [
    ("inet forward", "udp dport 9 continue drop", DROPPED),
    ("inet forward", "udp dport vmap { 9 : continue, 10 : accept } drop", DROPPED),
    ("inet forward", "udp dport vmap { 9 : continue, 10 : drop } accept; drop", PASSED),
    ("inet prerouting", 'fib saddr oifname "e*" drop', (False, "firewall")),
    ("inet prerouting", 'fib saddr oifname { "e1", "e3" } drop', (False, "firewall")),
    ("inet forward", "ip option lsrr exists drop", PASSED),
    ("inet forward", "ip option lsrr missing drop", DROPPED),
    ("inet forward", "tcp option maxseg exists drop", PASSED),
    ("inet forward", "tcp option maxseg missing drop", DROPPED),
    ("inet forward", "sctp chunk init exists drop", PASSED),
    ("inet forward", "numgen random mod 100 < 5 ip saddr 10.9.9.9 drop", PASSED),
    ("inet forward", "tcp dport 2000 ct state established accept; tcp dport 2000 drop", PASSED),
    ("inet forward", "udp dport 2000 ct state established accept; udp dport 2000 drop", PASSED),
    ("inet ingress", "ip saddr 10.0.1.2 drop", DROPPED),
    ("netdev ingress", "ether type arp drop; vlan id 7 drop", PASSED),
    ("netdev ingress", "ether type ip drop", DROPPED),
]
FTP = {
    "nft": """table ip t {
        ct helper ftp { type "ftp" protocol tcp; }
        chain helpers { type filter hook prerouting priority 0; tcp dport 21 ct helper set "ftp"; }
    }""",
    "iptables": "*raw\n-A PREROUTING -p tcp --dport 21 -j CT --helper ftp\nCOMMIT",
}
PUNTING = """table netdev punting {
    chain c { type filter hook ingress device e1 priority -9; limit rate 1000/second; }
}"""
TRACKING = "table ip own { chain c { type filter hook input priority 0; ct state invalid drop; }; }"


def only(place, rules):
    family, hook = place.split()
    head = f"type filter hook {HOOKS.get(hook, hook)} priority 0"
    return f"flush ruleset\ntable {family} t {{ chain c {{ {head}; {rules}; }}; }}"


def test_each_rule_has_the_fate_that_linux_gives(net):
    for place, rules, wanted in FATES:
        nft(net, only(place, rules))
        assert fate(net) == wanted, rules
        nft(net, PUNTING)
        assert fate(net) == (wanted[0], "firewall"), rules


@pytest.mark.long("bmv2")
def test_nat_of_one_port_leaves_the_others_offloaded(net):
    chain = "type nat hook prerouting priority -100; udp dport 53 redirect to :5353"
    nft(net, f"table ip t {{ chain c {{ {chain}; }}; }}")
    assert fate(net) == PASSED


def test_a_map_of_objects_punts_only_its_keys(xdp_net):
    named = 'counter a { }\nmap m { type ipv4_addr : counter; elements = { 10.0.1.3 : "a" }; }'
    nft(xdp_net, forward_chain("counter name ip saddr map @m", before=named))
    assert fate(xdp_net) == PASSED
    nft(xdp_net, 'add element inet t m { 10.0.1.2 : "a" }')
    assert fate(xdp_net) == (True, "firewall")


def test_status_says_that_the_counters_of_elements_miss_packets(xdp_net):
    named = "set s { type ipv4_addr; counter; elements = { 10.0.1.2 }; }"
    nft(xdp_net, forward_chain("ip saddr @s accept", before=named))
    assert any("own counters miss" in each for each in xdp_net.router.status()["warnings"])


@pytest.mark.long("iptables")
@pytest.mark.parametrize("tool", FTP)
@pytest.mark.parametrize("flushed", [False, True])
def test_a_flow_with_a_helper_stays_with_linux_even_after_its_rule(xdp_net, tool, flushed):
    net = xdp_net
    net.namespace.run("nft -f -", stdin=TRACKING + "\n")
    program = "nft -f -" if tool == "nft" else "iptables-nft-restore"
    net.namespace.run(program, stdin=FTP[tool] + "\n")
    walls.be_liberal(net)
    with net.hosts[2].entered():
        server = socket.create_server(("10.0.2.2", 21))
    with net.hosts[1].entered():
        client = socket.create_connection(("10.0.2.2", 21), timeout=20)
    with server, client, server.accept()[0] as accepted:
        if flushed:
            nft(net, "flush chain ip t helpers" if tool == "nft" else "flush table ip raw")
        with walls.counted(net) as counts:
            for line in (b"220 ready\r\n", b"227 Entering Passive Mode (10,0,2,2,19,136)\r\n"):
                accepted.sendall(line)
                assert client.recv(100) == line
        assert counts[0] == 0
        with net.namespace.entered(), open("/proc/thread-self/net/nf_conntrack_expect") as expected:
            assert "dport=5000" in expected.read()
    # With the rule gone, the flow is known only by its addresses.
    assert fate(net) == ((True, "conntrack") if flushed else PASSED)


@pytest.mark.parametrize(
    ("ip", "kind", "form", "host", "near"),
    [
        ("ip", "ipv4_addr", "11.{}.0.0/24", "10.0.2.2", "10.0.2.0/24"),
        ("ip6", "ipv6_addr", "3fff:{}::/48", "fc00:2::2", "fc00:2::/48"),
    ],
)
def test_a_set_large_enough_to_be_sifted_follows_each_element(xdp_net, ip, kind, form, host, near):
    others = ", ".join(map(form.format, range(256)))
    named = f"set s {{ type {kind}; flags interval; elements = {{ {others} }}; }}"
    nft(xdp_net, forward_chain(f"{ip} daddr @s udp dport 9 drop", before=named))
    assert fate(xdp_net, address=host) == PASSED
    for element in (host, near):
        nft(xdp_net, f"add element inet t s {{ {element} }}")
        assert fate(xdp_net, address=host) == DROPPED
        nft(xdp_net, f"delete element inet t s {{ {element} }}")
        assert fate(xdp_net, address=host) == PASSED
