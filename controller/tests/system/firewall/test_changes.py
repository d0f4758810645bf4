"""Changes the ruleset under a running data plane, and reads what the operator is shown."""

import json
import shutil
import signal
import socket
import subprocess
import threading

import pytest

from fibmirror.targets.p4runtime import program
from rig import bmv2
from rig.triangle import triangle
from rig.waiting import until
from system.firewall import walls
from system.firewall.walls import fate, forward_chain, nft

V6 = "fc00:2::2"
PASSED, DROPPED = (True, "forwarded"), (False, "filtered")
BANNED = "set banned { type ipv4_addr; flags interval, timeout; elements = { %s } }"


def many(count):
    return ", ".join(f"11.{n >> 8}.{n & 255}.0/25" for n in range(count))


def writes(net):
    return net.router.status()["writes"]


def test_an_element_costs_a_few_writes_and_a_rule_does_not_write_its_set_again(net):
    nft(net, forward_chain("ip saddr @banned drop", before=BANNED % many(3000)))
    assert fate(net) == PASSED
    for change, then in (("add", DROPPED), ("delete", PASSED)):
        before = writes(net)
        nft(net, f"{change} element inet t banned {{ 10.0.1.2 }}")
        # The interfaces punt meanwhile if a busy machine holds the change up.
        assert writes(net) - before <= 1 + 2 * 6
        assert fate(net) == then
    for script in (
        "add rule inet t c udp dport 7 drop",
        forward_chain("udp dport 7 drop", "ip saddr @banned drop", before=BANNED % many(3000)),
    ):
        before = writes(net)
        nft(net, script)
        assert writes(net) - before < 100
        assert fate(net, 7) == DROPPED
    assert net.router.api.verify()["clean"]


@pytest.mark.long("bmv2")
def test_an_element_that_times_out_is_never_obeyed_for_too_long(net):
    allowed = BANNED % "10.0.1.2 timeout 5s"
    nft(net, forward_chain("ip saddr @banned accept", policy="drop", before=allowed))
    seen = [fate(net)]
    while seen[-1] != DROPPED:
        expired = "10.0.1.2" not in net.namespace.run("nft list set inet t banned").stdout
        seen.append(fate(net))
        assert not (expired and seen[-1][0])
    assert seen[0] == PASSED
    assert {each[1] for each in seen} <= {"forwarded", "firewall", "filtered", "syncing"}


@pytest.mark.long("bmv2")
def test_the_guard_closes_when_an_element_times_out_with_no_controller(net):
    allowed = BANNED % "10.0.2.2, 10.0.1.2 timeout 6s"
    nft(net, forward_chain("ip saddr @banned accept", policy="drop", before=allowed))
    net.router.stop_controller()
    until(lambda: not net.ping("10.0.2.2", 1), "the timeout, well before --stale-after", 20)
    net.router.start()
    assert fate(net) == DROPPED


@pytest.mark.long("bmv2")
def test_a_set_that_packets_change_punts_only_what_could_match(net):
    seen = "set seen { type ipv4_addr; flags dynamic; }"
    rules = "udp dport 7 add @seen { ip saddr }", "udp dport 8 ip saddr @seen drop"
    nft(net, forward_chain(*rules, before=seen))
    assert [fate(net, port) for port in (8, 7, 8, 9)] == [
        *((True, "firewall"), (True, "firewall"), (False, "firewall"), PASSED),
    ]


def test_no_packet_meets_a_mixture_of_two_rulesets(net):
    """Each ruleset drops the datagrams, but one's set under the other's rule would not."""
    rulesets = [
        forward_chain("ip saddr @banned drop", before=BANNED % "10.0.1.2"),
        forward_chain("ip saddr != @banned drop", before=BANNED % "10.0.9.9"),
        forward_chain("oifname e2 drop"),
        forward_chain("oifname e3 accept", "iifname e3 accept", policy="drop"),
    ]
    nft(net, rulesets[0])
    with net.hosts[2].entered():
        receiver = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    with net.hosts[1].entered():
        sender = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    done = threading.Event()

    def send():
        for _ in range(100_000):
            if done.wait(0.0005):
                return
            sender.sendto(b"x", ("10.0.2.2", 9))

    with receiver, sender:
        receiver.bind(("10.0.2.2", 9))
        before = net.router.forwarded()
        sending = threading.Thread(target=send)
        sending.start()
        try:
            for turn in range(40):
                nft(net, rulesets[turn * 7 % 11 % 4], wait=turn % 3 > 0)
        finally:
            done.set()
            sending.join()
        assert net.router.forwarded() == before
        assert net.router.api.counters()["dropped"]["filtered"] > 100


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--stale-after=0",)], ids=["guard", "no_guard"])
def test_a_drop_does_not_wait_for_a_long_compilation(flags):
    rules = [f"ip daddr 12.{n >> 8}.{n & 255}.1 tcp dport {n + 1} accept" for n in range(8000)]
    with triangle("xdp", flags) as net:
        nft(net, forward_chain(*rules, "udp dport 9 drop"), wait=False)
        until(lambda: not fate(net)[0], "the drop")
        # Linux dropped it, since the entries were not ready.
        assert net.router.api.counters()["dropped"] == {}
        net.router.wait(300)
        assert (fate(net), fate(net, 10)) == (DROPPED, PASSED)


@pytest.mark.long("bmv2")
def test_the_guard_closes_for_an_element_only_if_transit_meets_its_set(net):
    own = "set own { type ipv4_addr; }\n"
    own += "chain i { type filter hook input priority 0; ip saddr @own drop; }"
    nft(net, forward_chain("ip saddr @banned drop", before=f"{BANNED % '11.0.0.1'}\n{own}"))
    net.router.controller.send_signal(signal.SIGSTOP)
    try:
        for name, arrives in (("own", True), ("banned", False)):
            before = net.namespace.kernel_forwarded()
            nft(net, f"add element inet t {name} {{ 10.0.1.2 }}", wait=False)
            until(lambda arrives=arrives: net.ping("10.0.2.2", 10) == arrives, name)
            assert not arrives or net.namespace.kernel_forwarded() == before
    finally:
        net.router.controller.send_signal(signal.SIGCONT)


def test_a_restart_adopts_the_firewall_and_writes_nothing(net):
    rules = "ip saddr @banned counter drop", "oifname e3 drop", "udp dport 7 counter drop"
    reverse = "chain p { type filter hook prerouting priority 0; fib saddr . iif oif 0 drop; }"
    nft(net, forward_chain(*rules, before=f"{BANNED % many(300)}\n{reverse}"))
    assert fate(net, 7) == DROPPED
    net.router.stop_controller()
    net.router.start()
    assert writes(net) == 0
    until(lambda: walls.rules(net), "the rules")
    assert (fate(net, 7), fate(net)) == (DROPPED, PASSED)
    assert [each["hits"] for each in walls.rules(net) if each["chain"] == "c"] == [0, 0, 1]
    assert net.router.api.verify()["clean"]


def test_a_link_that_changes_its_group_meets_the_rules_for_the_new_one(xdp_net):
    net = xdp_net
    nft(net, forward_chain("oifgroup 4 drop"))
    assert fate(net) == PASSED
    net.namespace.ip("link set e2 group 4")
    net.router.wait()
    assert fate(net) == DROPPED


def test_a_table_that_goes_with_its_owner_is_forgotten(xdp_net):
    net = xdp_net
    script = "add table ip own { flags owner; }\n"
    script += "add chain ip own c { type filter hook forward priority 0; policy drop; }\n"
    with net.namespace.entered():
        owner = subprocess.Popen(["nft", "-i"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
    with owner:
        owner.stdin.write(script.encode())
        owner.stdin.flush()
        until(lambda: fate(net) == DROPPED, "the owner's policy")
    net.router.wait()
    assert fate(net) == PASSED


@pytest.mark.long("bmv2")
@pytest.mark.parametrize("table", ["ipv4_firewall", "ipv4_source_sets"])
def test_what_does_not_fit_is_punted_with_a_warning_and_never_let_pass(each_target, table):
    rules = [f"udp dport {port} drop" for port in range(100, 160, 2)]
    banned = BANNED % f"{many(100)}, 10.0.1.2"
    with triangle(each_target, [f"--capacity={table}=20"]) as net:
        nft(net, forward_chain(*rules, "udp dport 9 ip saddr @banned drop", before=banned))
        assert fate(net) in ((False, "table_full"), DROPPED)
        assert any("left out is punted" in each for each in net.router.status()["warnings"])
        if table == "ipv4_firewall":
            assert [fate(net, port) for port in (100, 158, 159)] == [
                *(DROPPED, (False, "table_full"), (True, "table_full")),
            ]
        assert net.router.api.verify()["clean"]


@pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
def test_a_switch_that_refuses_a_row_before_its_stated_size_has_the_rest_punted(tmp_path):
    (config,) = shutil.copytree(program.BMV2, tmp_path / "small").glob("*.json")
    compiled = json.loads(config.read_text())
    (rows,) = (x for x in compiled["pipelines"][0]["tables"] if x["name"].endswith("ipv4_firewall"))
    rows["max_size"] = 20
    config.write_text(json.dumps(compiled))
    with triangle("bmv2", [f"--pipeline={config.parent}"]) as net:
        nft(net, forward_chain(*(f"udp dport {port} drop" for port in range(100, 160, 2))))
        assert not fate(net, 100)[0]
        net.router.wait()  # for the compilation that knows the limit
        assert [fate(net, port) for port in (100, 158)] == [DROPPED, (False, "table_full")]
        assert any("was full at 20" in each for each in net.router.status()["warnings"])


def test_rows_without_a_slice_are_punted_and_lookup_knows_until_there_is_room():
    def said(port):
        asked = {"protocol": "udp", "destination_port": port}
        (hop,) = net.router.api.lookup(V6, "fc00:1::2", "e1", **asked)["data_plane"]["hops"]
        return hop["reason"]

    with triangle("xdp", ["--trie-mib=6"]) as net:
        rules = (f"ip6 daddr 1:2:3:4:5:6:7:{n} tcp dport {n} drop" for n in range(5000))
        nft(net, forward_chain("udp dport 8 drop", *rules, "udp dport 9 drop"))
        assert [fate(net, port, V6) for port in (8, 9)] == [DROPPED, (False, "table_full")]
        assert [said(8), said(9)] == ["filtered", "table_full"]
        reasons = [each["reason"] for each in net.router.api.every("firewall")]
        assert (reasons[0], reasons[-1]) == (None, "table_full")
        assert any("raise --trie-mib" in each for each in net.router.status()["warnings"])
        nft(net, forward_chain("udp dport 9 drop"))
        assert (fate(net, 9, V6), said(9)) == (DROPPED, "filtered")
        assert [each["offloaded"] for each in net.router.api.every("firewall")] == [True]
        assert not net.router.status()["warnings"]


def test_the_list_gives_each_rule_with_its_standing_and_hits(net):
    others = (
        "chain i { type filter hook input priority 0; tcp dport 23 drop; }\nchain spare { drop; }"
    )
    rules = "udp dport 7 counter", "udp dport 7 drop", "udp dport 8 limit rate 9/second accept"
    rules += ("udp length 99 drop", "udp dport 9 accept")
    nft(net, forward_chain(*rules, policy="drop", before=others))
    assert [fate(net, port)[1] for port in (7, 7, 8)] == ["filtered", "filtered", "firewall"]
    nft(net, "add rule inet t c udp dport 6 drop")
    listed = json.loads(net.router.cli("firewall", "list", "--json").stdout)["items"]
    assert [(x["chain"], x["reason"], x["hits"]) for x in listed] == [
        *(("i", "local", None), ("spare", "unused", None), ("c", None, 2), ("c", None, 2)),
        *(
            ("c", "firewall", 1),
            ("c", "firewall", 0),
            ("c", None, 0),
            ("c", None, 0),
            ("c", None, 0),
        ),
    ]
    assert listed[-1]["handle"] is None
    shown = net.router.cli("firewall", "list", "--reason", "firewall").stdout.splitlines()
    assert shown[1].endswith("no: firewall  only Linux can carry out limit")
    assert "cannot test byte 4 of the transport header" in shown[2]
    assert "nft's own counters miss offloaded packets" in net.router.cli("status").stdout

    asked = "lookup", "10.0.2.2", "--from=10.0.1.2", "--iif=e1", "--proto=udp", "--dport=7"
    assert f"dropped by inet t c handle {listed[3]['handle']}" in net.router.cli(*asked).stdout


def test_names_stay_text_in_the_list(xdp_net):
    table = "*filter\n:FORWARD ACCEPT\n:a\x1b[31m\u00e9 -\n-A FORWARD -j a\x1b[31m\u00e9\n"
    xdp_net.namespace.run(
        "iptables-nft-restore", stdin=table + "-A a\x1b[31m\u00e9 -j DROP\nCOMMIT\n"
    )
    xdp_net.router.wait()
    assert fate(xdp_net) == DROPPED
    shown = xdp_net.router.cli("firewall", "list").stdout
    assert "[31m\u00e9" in shown and "\x1b" not in shown


def test_bypass_netfilter_offloads_regardless_and_lists_nothing():
    with triangle("xdp", ["--bypass-netfilter"]) as net:
        nft(net, forward_chain(policy="drop"))
        assert fate(net) == PASSED
        assert net.router.status()["bypassed"] == ["nftables chain inet t c"]
        assert "--bypass-netfilter" in net.router.cli("firewall", "list").stderr
