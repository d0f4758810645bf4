"""Checks that XDP goes round a pulled cable with no controller, just where Linux does.

Gateway N is on exit N modulo 3, and the cable of exit 0 is pulled.
"""

import select
from collections import Counter
from contextlib import ExitStack

import pytest

from bench import frames
from bench.table import TableFamily
from bench.testbed import ROUTER_MAC, Testbed, gateway_mac
from chaos.probes import ProbeSender
from rig import bmv2
from rig.router import RigRouter
from rig.waiting import until

V4, V6 = TableFamily.IPV4, TableFamily.IPV6
FLOWS = 600
BURST = 20  # a tap holds fewer than 50 frames that have a page each
LAST = "203.0.113.1"
VIA4 = [f"via 198.18.{n + 1}.{10 + n} dev out{n}" for n in range(3)]
VIA6 = [f"via 2001:2:0:{n + 1}::{10 + n} dev out{n}" for n in range(3)]
SETUP = f"""
route add {LAST} nhid 401
nexthop add id 1 group 400,4/401/402,3
nexthop add id 2 group 400/403,7
nexthop add id 3 group 400/401/402 type resilient buckets 96
nexthop add id 4 group 400,255/401
nexthop add id 5 group 401/402
nexthop add id 6 blackhole
"""
# By prefix: its routes, and each gateway's share of the flows afterwards. IPv6 has
# ignore_routes_with_linkdown, and IPv4 has not.
CASES = {
    "10.1.0.0/16": (["nhid 400", "nhid 402"], {2: 1}),
    "10.2.0.0/16": (["nhid 1", "nhid 404"], {1: 0.25, 2: 0.75}),
    "10.3.0.0/16": (["nhid 2", "nhid 5"], {1: 0.5, 2: 0.5}),
    "10.4.0.0/16": (["nhid 3"], {1: 0.5, 2: 0.5}),
    "10.5.0.0/16": (["nhid 4", "nhid 402"], {1: 1}),
    "10.6.0.0/16": (["nhid 401", "nhid 400"], {1: 1}),
    "10.7.0.0/16": (["nhid 400", "nhid 6"], {}),
    "10.8.0.0/16": ([VIA4[0], VIA4[2]], {}),
    # The guard punts the dead hop's half, and Linux spreads that over both hops again.
    "10.9.0.0/16": ([f"nexthop {VIA4[0]} nexthop {VIA4[1]}"], {1: 0.75}),
    "2001:db8:1::/48": ([VIA6[0], VIA6[2]], {2: 1}),
    "2001:db8:2::/48": ([f"nexthop {VIA6[0]} nexthop {VIA6[1]}"], {1: 1}),
    "2001:db8:3::/48": (["nhid 600", "nhid 601"], {1: 1}),
}


def add_routes(bed, cases):
    bed.router.ip(
        "\n".join(
            f"route add {prefix} metric {10 + rank} {way}"
            for prefix, (ways, _) in cases.items()
            for rank, way in enumerate(ways)
        )
    )


def send(bed, prefix, sinks=(1, 2)):
    """The frames that came out for some flows to a prefix, and how many Linux forwarded."""
    family = V6 if ":" in prefix else V4
    first = family.parse(prefix.partition("/")[0])
    before, out = bed.router.kernel_forwarded(), []
    with ExitStack() as stack:
        sender = stack.enter_context(frames.sender(bed.wire, "gen0"))
        taps = [stack.enter_context(frames.tap(bed.wire, f"sink{n}")) for n in sinks]
        for start in range(first, first + FLOWS, BURST):
            for address in range(start, start + BURST):
                sender.send(frames.udp(family, address, b"detour"))
            sender.send(frames.udp(V4, V4.parse(LAST), b"the end"))
            ended = False
            while ready := select.select(taps, [], [], 0 if ended else 20)[0]:
                frame = ready[0].recv(2048)
                ended |= b"the end" in frame
                out += [frame] * (b"detour" in frame)
            assert ended
    return out, bed.router.kernel_forwarded() - before


def shares(out):
    gateways = {gateway_mac(n): n for n in range(6)}
    counts = Counter(gateways[frame[:6].hex(":")] for frame in out)
    return {gateway: count / FLOWS for gateway, count in counts.items()}


def pull_cable(bed):
    bed.wire.ip("link set sink0 down")
    until(lambda: "state UP" not in bed.router.ip("link show out0"), "Linux to notice")


@pytest.fixture(scope="module")
def pulled():
    with Testbed("xdp", exits=3) as bed:
        bed.add_nexthops()
        bed.router.sysctl("ipv6/conf/all/ignore_routes_with_linkdown", 1)
        bed.router.ip(SETUP)
        add_routes(bed, CASES)
        router = bed.start_controller(["--stale-after=600"])
        router.kill_controller()
        router.start()
        assert (router.status()["writes"], router.cli("verify").returncode) == (0, 0)
        router.kill_controller()
        pull_cable(bed)
        yield bed


@pytest.mark.parametrize("prefix", CASES)
def test_xdp_moves_the_flows_that_linux_moves_and_no_others(pulled, prefix):
    out, by_linux = send(pulled, prefix)
    assert shares(out) == pytest.approx(CASES[prefix][1], abs=0.1)
    if sum(CASES[prefix][1].values()) == 1:
        assert (len(out), by_linux) == (FLOWS, 0)
    family = V6 if ":" in prefix else V4
    for frame in out:
        address = int.from_bytes(frame[38:54] if family is V6 else frame[30:34], "big")
        macs = {"to_mac": frame[:6].hex(), "from_mac": ROUTER_MAC}
        assert frame == frames.udp(family, address, b"detour", ttl=frames.TTL - 1, **macs)


def test_no_detour_outlasts_the_setting_that_it_rests_on(pulled):
    pulled.router.sysctl("ipv6/conf/out0/ignore_routes_with_linkdown", 0)
    until(lambda: not send(pulled, "2001:db8:1::/48")[0], "the guard to close")


def upper(bed, *commands):
    """Makes the link `up0` over exit 0, with a gateway that is nexthop 9 and has a backup."""
    bed.router.ip("\n".join((*commands, "link set up0 up", "address add 192.0.2.1/24 dev up0")))
    until(lambda: "state UP" in bed.router.ip("link show up0"), "carrier")
    bed.router.ip(
        f"neigh add 192.0.2.2 lladdr {gateway_mac(0)} dev up0\n"
        "nexthop add id 9 via 192.0.2.2 dev up0"
    )
    add_routes(bed, {"10.1.0.0/16": (["nhid 9", "nhid 402"], {})})


BRIDGE = (
    "link add up0 type bridge",
    "link set out0 master up0",
)
STACKS = {
    "macvlan": (["link add up0 link out0 type macvlan"], True),
    "bridge": (BRIDGE, True),
    "wide bridge": ((*BRIDGE, "link set out3 master up0"), False),
    "vlan": (["link add up0 link out0 type vlan id 7"], True),
}


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.guest("vlan")] * ("vlan" in x)) for x in STACKS]
)
def test_a_link_over_the_port_is_passed_over_only_if_it_loses_its_carrier(name):
    commands, moves = STACKS[name]
    with Testbed("xdp", exits=4) as bed:
        bed.add_nexthops()
        bed.router.ip(f"route add {LAST} via 198.18.2.11\nneigh flush dev out3")
        bed.router.ip(f"neigh replace 198.18.3.12 lladdr {gateway_mac(2)} dev out2")
        upper(bed, *commands)
        if "bridge" in name:
            bed.router.run(f"bridge fdb add {gateway_mac(0)} dev out0 master static")
        router = bed.start_controller(["--stale-after=0"])
        router.wait(300)
        router.kill_controller()
        pull_cable(bed)
        if moves:
            until(lambda: "state UP" not in bed.router.ip("link show up0"), "Linux to notice")
        assert ("dev out2" in bed.router.ip("route get 10.1.0.1")) == moves
        out, by_linux = send(bed, "10.1.0.0/16")
        assert (shares(out), by_linux) == ({2: 1} if moves else {}, 0)


@pytest.mark.long
@pytest.mark.guest("bond", "vlan")
def test_a_bond_and_its_vlan_are_passed_over_once_the_last_members_cable_is_pulled():
    prefixes = "10.1.0.0/16", "10.2.0.0/16"

    def check(gateway, sink):
        for each in prefixes:
            assert f"dev {'out2' if gateway else 'bond0'}" in bed.router.ip(
                f"route get {each[:-3]}"
            )
            out, by_linux = send(bed, each, {1, sink})
            assert (each, shares(out), by_linux) == (each, {gateway: 1}, 0)

    with Testbed("xdp", exits=4) as bed:
        bed.add_nexthops()
        bed.router.ip(f"route add {LAST} nhid 401")
        bed.router.ip("link add bond0 type bond mode active-backup miimon 50")
        for member in ("out0", "out3"):
            bed.router.ip(f"link set {member} down\nlink set {member} master bond0")
        bed.router.ip("link add bond0.7 link bond0 type vlan id 7")
        links = dict(zip(("bond0", "bond0.7"), prefixes, strict=True))
        for number, (link, each) in enumerate(links.items(), 8):
            bed.router.ip(f"link set {link} up\naddress add 192.0.{number}.1/24 dev {link}")
            until(lambda: "state UP" in bed.router.ip(f"link show {link}"), "carrier")  # noqa: B023
            bed.router.ip(
                f"neigh add 192.0.{number}.2 lladdr {gateway_mac(0)} dev {link}\n"
                f"nexthop add id {number} via 192.0.{number}.2 dev {link}"
            )
            add_routes(bed, {each: ([f"nhid {number}", "nhid 402"], {})})
        ports = {name: name for name in ("in0", "out1", "out2", "bond0")}
        with RigRouter(bed.router, "xdp", ports, ["--stale-after=0"]) as router:
            router.wait(300)
            check(0, sink=0)
            router.kill_controller()
            pull_cable(bed)
            until(
                lambda: "active_slave out3" in bed.router.run("ip -d link show bond0").stdout,
                "the bond",
            )
            check(0, sink=3)
            bed.wire.ip("link set sink3 down")
            until(lambda: "state UP" not in bed.router.ip("link show bond0.7"), "Linux to notice")
            check(2, sink=2)
            router.start(300)
            check(2, sink=2)
            assert router.api.verify()["clean"]


@pytest.mark.long
@pytest.mark.guest("srv6")
def test_xdp_takes_the_backup_of_a_policy_and_of_its_first_segment():
    def policy(segment, exit_number):
        return f"encap seg6 mode encap segs 2001:db8:{segment}::1 dev out{exit_number}"

    cases = {
        "2001:db8:a::/48": (["nhid 600"], None),
        "2001:db8:b::/48": (["nhid 601"], None),
        "2001:db8:c::/48": (["nhid 602"], None),
        "2001:db8:d::/48": (["nhid 600", "nhid 602"], None),
        "10.1.0.0/16": (["nhid 11", "nhid 12"], {1: 1}),
        "10.2.0.0/16": (["nhid 11", "nhid 402"], {2: 1}),
        "10.3.0.0/16": (["nhid 400", "nhid 12"], {1: 1}),
        "10.4.0.0/16": (["nhid 15"], {1: 0.5, 2: 0.5}),
        "10.5.0.0/16": ([policy("d", 1)], {2: 1}),
        "10.6.0.0/16": ([policy("a", 0), policy("b", 1)], {}),
        "10.7.0.0/16": (["nhid 14"], {}),
    }
    with Testbed("xdp", exits=3) as bed:
        bed.add_nexthops()
        objects = {11: policy("a", 0), 12: policy("b", 1), 13: policy("c", 2), 14: policy("d", 0)}
        for number, way in objects.items():
            bed.router.ip(f"nexthop add id {number} {way}")
        bed.router.ip(f"nexthop add id 15 group 11/12/13\nroute add {LAST} nhid 401")
        add_routes(bed, cases)
        router = bed.start_controller(["--stale-after=0"])
        router.wait(300)
        router.kill_controller()
        pull_cable(bed)
        for prefix, (_, wanted) in cases.items():
            if wanted is not None:
                out, by_linux = send(bed, prefix)
                assert (prefix, shares(out), by_linux) == (
                    prefix,
                    pytest.approx(wanted, abs=0.1),
                    0,
                )
                tunnels = {frame[12:14] == b"\x86\xdd" for frame in out}
                assert tunnels <= {prefix != "10.2.0.0/16"}


@pytest.mark.long
@pytest.mark.skipif(not bmv2.installed(), reason=f"{bmv2.PROGRAM} is not on PATH")
def test_bmv2_skips_a_member_on_a_watched_port_and_outlives_them_all():
    with Testbed("bmv2", exits=3) as bed:
        router = bed.start_controller(["--watch-ports", "--stale-after=0"])
        bed.add_nexthops()
        bed.router.ip("nexthop add id 1 group 400/401/402\nroute add 10.1.0.0/16 nhid 1")
        router.wait()
        router.kill_controller()
        router.start()
        # BMv2 does not tell a group's watch ports, so the group is replaced.
        assert (router.status()["writes"], router.cli("verify").returncode) == (1, 0)
        router.kill_controller()

        def reached():
            flows = [(V4, V4.parse("10.1.0.0") + n) for n in range(40)]
            with ProbeSender(bed, flows, 200, patient=False) as traffic:
                until(traffic.covered, "the probes")
            assert not any(each.punted for each in traffic.probes)
            return {next(iter(each.gateways), None) for each in traffic.probes}

        assert reached() == {0, 1, 2}
        bed.wire.ip("link set sink2 down")
        until(lambda: reached() == {0, 1}, "BMv2 to skip the port")
        bed.wire.ip("link set sink1 down")
        until(lambda: reached() == {0}, "BMv2 to skip the port")
        bed.wire.ip("link set sink0 down")
        assert reached() == {None} and router.switch.poll() is None
