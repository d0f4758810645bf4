"""Builds the routers that `make failover` breaks, and measures one failure under traffic.

Gateway N is on exit N modulo 3. The cable that is pulled is that of exit 0.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, permutations

from bench.table import TableFamily
from bench.testbed import PATIENCE, Testbed, WrongAnswer, gateway_mac, nexthop_id
from chaos.probes import ChaosProbe, ProbeSender
from rig.router import RigRouter
from rig.waiting import until

RATE = 10_000
SLOW_RATE = 500  # for BMv2, which queues few packets
EXITS = 3
MOST_ROUTES = (127 - 16) << 16
_FIRST_NETWORK = 16 << 24
_FLOWS = 64
_V4, _V6 = TableFamily.IPV4, TableFamily.IPV6
_MEMBER, _SURVIVOR, _BACKUP, _GROUP = 0, 1, 2, 99
_FIRST_POLICY, _FIRST_GROUP = 1000, 100_000


@dataclass
class FailoverSample:
    what: str
    nexthops: int  # the pairs or groups that the routes have
    pulled: bool = False  # whether a cable was
    lost_ms: float = 0  # of traffic
    punted_ms: float = 0
    writes: int | None = None  # in all; None without a controller
    urgent_writes: int | None = None  # None too if nothing was urgent
    urgent_ms: float | None = None


class Rig:
    """With no router it is plain Linux."""

    def __init__(self, bed: Testbed, router: RigRouter | None, size: int) -> None:
        self.bed = bed
        self.router = router
        self.networks = range(_FIRST_NETWORK, _FIRST_NETWORK + (size << 8), 256)
        self.survives_alone = router is not None and bed.target == "xdp"
        self._rate = RATE if bed.target == "xdp" else SLOW_RATE
        self._numbers = {gateway_mac(number): number for number in range(bed.gateways)}
        bed.router.sysctl("ipv4/nexthop_compat_mode", 0)
        bed.add_nexthops()

    def add_routes(self, ways: Sequence[str], metric: int) -> None:
        """The prefixes take the ways in turn."""
        self.bed.load(self.routes(ways, metric))

    def routes(self, ways: Sequence[str], metric: int) -> str:
        return "".join(
            f"route replace {_V4.show(network)}/24 metric {metric} {way}\n"
            for network, way in zip(self.networks, cycle(ways))
        )

    def plug_cable(self) -> None:
        self.bed.wire.ip("link set sink0 up")
        until(lambda: "state UP" in self.bed.router.ip("link show out0"), "carrier", PATIENCE)

    def restore_gateways(self) -> None:
        """Those of exit 0, whose nexthop objects and neighbours Linux may have removed."""
        self.plug_cable()
        lines = []
        for family in TableFamily:
            for number in range(0, self.bed.gateways, EXITS):
                gateway, via = self.bed.gateway(family, number), self.bed.via(family, number)
                lines += [
                    f"neigh replace {gateway.address} lladdr {gateway.mac} dev {gateway.port}",
                    f"nexthop replace id {nexthop_id(family, number)} {via}",
                ]
        self.bed.router.ip("\n".join(lines))

    def pull_cable(self) -> None:
        self.bed.wire.ip("link set sink0 down")

    def wait_for_sync(self) -> None:
        if self.router:
            self.router.wait(PATIENCE)

    def _gateway_of(self, probe: ChaosProbe) -> int | None:
        """A packet in a tunnel has come out other than as it went in."""
        return next(iter(probe.gateways), self._numbers.get(probe.mangled[:6].hex(":")))

    def measure(
        self,
        sample: FailoverSample,
        change: Callable[[], object],
        leads_to: Collection[int],
        *,
        dead: bool = False,
    ) -> FailoverSample:
        """Afterwards every flow must reach one of the gateways that it `leads_to`."""
        self.wait_for_sync()
        router, flows = self.router, self.networks[:: len(self.networks) // _FLOWS + 1]
        before = router.status() if router else {}
        if router and dead:
            router.kill_controller()
            sample.what += ", controller dead"
        destinations = [(_V4, each + 1) for each in flows]
        with ProbeSender(self.bed, destinations, self._rate, patient=False) as traffic:
            time.sleep(0.3)
            change()
            # Nothing is asked of the controller until it has had time to act.
            time.sleep(1)
            latest = slice(-len(flows) - self._rate // 20, -self._rate // 20)
            until(
                lambda: all(self._gateway_of(each) in leads_to for each in traffic.probes[latest]),
                "the traffic to move",
                120,
            )
        lost = sum(self._gateway_of(each) is None for each in traffic.probes)
        sample.lost_ms = 1000 * lost / self._rate
        sample.punted_ms = 1000 * sum(each.punted for each in traffic.probes) / self._rate
        if router and dead:
            router.start(PATIENCE)
        elif router:
            self.wait_for_sync()
            after = router.status()
            sample.writes = after["writes"] - before["writes"]
            if after["faults"]["failovers"] > before["faults"]["failovers"]:
                sample.urgent_ms = 1000 * after["faults"]["last_failover_seconds"]
                sample.urgent_writes = after["faults"]["last_failover_writes"]
            elif change != self.restore_gateways:
                raise WrongAnswer("the controller did not see a failure")
        return sample


def _object(number: int) -> str:
    return f"nhid {nexthop_id(_V4, number)}"


def _set_group(rig: Rig, *members: int) -> None:
    rig.restore_gateways()
    group = "/".join(str(nexthop_id(_V4, number)) for number in members)
    rig.bed.router.ip(f"nexthop replace id {_GROUP} group {group}")


def group_with_backup(rig: Rig) -> str:
    """The routes that `one_group` starts from."""
    _set_group(rig, _MEMBER, _SURVIVOR)
    return rig.routes([f"nhid {_GROUP}"], 10) + rig.routes([_object(_BACKUP)], 20)


def _controllers(rig: Rig, runs: int) -> list[bool]:
    """For each run, whether the controller is dead. It is slow to restart, so that is done once."""
    return [False] * runs + [True] * rig.survives_alone


def one_group(rig: Rig, runs: int) -> Iterator[FailoverSample]:
    """Every route has the same group of two hops, and the same backup."""
    gateway = rig.bed.gateway(_V4, _MEMBER)

    def fail_neighbour() -> None:
        rig.bed.router.ip(f"neigh change {gateway.address} dev {gateway.port} nud failed")

    for dead in _controllers(rig, runs):
        sample = FailoverSample("a member's link", 1, pulled=True)
        yield rig.measure(sample, rig.pull_cable, [_SURVIVOR], dead=dead)
        _set_group(rig, _MEMBER, _SURVIVOR)
    for _ in range(runs):
        yield rig.measure(FailoverSample("its neighbour", 1), fail_neighbour, [_SURVIVOR])
        _set_group(rig, _MEMBER, _SURVIVOR)
    # The kernel deletes every primary route with its nexthop, so each run needs a new load.
    for run, dead in enumerate(_controllers(rig, min(runs, 3))):
        _set_group(rig, _MEMBER)
        if run:
            rig.add_routes([f"nhid {_GROUP}"], 10)
        sample = FailoverSample("the primary's link", 1, pulled=True)
        yield rig.measure(sample, rig.pull_cable, [_BACKUP], dead=dead)

    rig.restore_gateways()
    rig.bed.router.sysctl("ipv4/conf/all/ignore_routes_with_linkdown", 1)
    rig.add_routes([rig.bed.via(_V4, _MEMBER)], 10)
    for _ in range(min(runs, 3)):
        sample = FailoverSample("an inline primary's link", 1, pulled=True)
        yield rig.measure(sample, rig.pull_cable, [_BACKUP])
        # Linux forgets the neighbour with the carrier, and nothing here would answer for it.
        yield rig.measure(FailoverSample("its return", 1), rig.restore_gateways, [_MEMBER])


def many_gateways(rig: Rig, runs: int, *, policies: bool) -> Iterator[FailoverSample]:
    """Each gateway, or a policy through each, backs up every one on the other exits."""
    numbers = range(rig.bed.gateways)
    pairs = [pair for pair in permutations(numbers, 2) if (pair[0] - pair[1]) % EXITS]
    # A small table, or a sample of a large one, still meets every exit.
    pairs.sort(key=lambda pair: (pair[1] - pair[0]) % len(numbers))
    ways = [f"nhid {_FIRST_POLICY + n}" if policies else _object(n) for n in numbers]
    what = f"a link, under {len(numbers)} {'SRv6 policies' if policies else 'gateways'}"
    for dead in _controllers(rig, runs):
        rig.restore_gateways()
        if policies:
            rig.bed.router.ip("\n".join(_policy(number) for number in numbers))
        for rank in (0, 1):
            rig.add_routes([ways[pair[rank]] for pair in pairs], 10 + 10 * rank)
        sample = FailoverSample(what, min(len(pairs), len(rig.networks)), pulled=True)
        yield rig.measure(sample, rig.pull_cable, [n for n in numbers if n % EXITS], dead=dead)


def _policy(number: int) -> str:
    segment = f"2001:db8:{number}::"
    return (
        f"route replace {segment}/48 nhid {nexthop_id(_V6, number)}\n"
        f"nexthop replace id {_FIRST_POLICY + number} encap seg6 mode encap segs {segment}1 "
        f"dev out{number % EXITS}"
    )


def many_groups(rig: Rig, runs: int) -> Iterator[FailoverSample]:
    """Each route has a group of its own, and all have gateway 0."""
    others, count = range(1, rig.bed.gateways), len(rig.networks)
    groups = "".join(
        f"nexthop replace id {_FIRST_GROUP + n} group "
        f"{'/'.join(str(nexthop_id(_V4, each)) for each in (_MEMBER, *pair))}\n"
        for n, pair in zip(range(count), cycle(permutations(others, 2)))
    )

    def delete() -> None:
        rig.bed.router.ip(f"nexthop del id {nexthop_id(_V4, _MEMBER)}")

    for _ in range(runs):
        rig.restore_gateways()
        rig.bed.load(groups)
        rig.add_routes([f"nhid {_FIRST_GROUP + n}" for n in range(count)], 10)
        yield rig.measure(FailoverSample(f"a nexthop of {count:,} groups", count), delete, others)
