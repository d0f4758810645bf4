"""Builds a router with a table, and records what each of its routes has been.

Of its three exits the last is the one that flaps. It carries one member of a group that a sixteenth
of the table uses, and the primary of some routes that have a backup. A default route has a gateway
to itself, so that a route which goes missing shows as a wrong gateway, and Linux cannot hide it.
"""

import random
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack

from bench.table import Prefix, TableFamily, parse_prefix
from bench.testbed import GATEWAYS, PATIENCE, Testbed, WrongAnswer, nexthop_id
from bench.updates import Update
from bench.workload import HOPS, RESERVED, Workload
from chaos.history import ABSENT, RouteHistory
from chaos.probes import Destination
from fibmirror.pipeline.tables import MAIN_ROUTES
from rig.waiting import until

EXITS = 3
FLAPPING = EXITS - 1
PORT, SINK = f"out{FLAPPING}", f"sink{FLAPPING}"
DEFAULT, *STEADY = (n for n in range(GATEWAYS) if n % EXITS != FLAPPING)
MEMBER, PRIMARY, BACKUP = FLAPPING, FLAPPING + EXITS, STEADY[1]
GROUP = GATEWAYS  # in place of a gateway's number
BACKED_UP = [
    parse_prefix(text) for n in range(20) for text in (f"198.19.{n}.0/24", f"2001:2:0:1{n:02}::/64")
]

# `ip` keeps some kilobytes for each line of a batch.
_LINES_IN_A_BATCH = 50_000
_OF_HOP = [*STEADY[: HOPS - 1], GROUP]
_GATEWAYS_OF = {n: frozenset({n}) for n in range(GATEWAYS)} | {
    GROUP: frozenset({STEADY[0], MEMBER})
}


def show(family: TableFamily, prefix: Prefix) -> str:
    return f"{family.show(prefix.network)}/{prefix.length}"


class Arena:
    def __init__(
        self,
        target: str,
        workload: Workload,
        seed: int,
        flags: Sequence[str],
        capacity: int | None = None,
    ) -> None:
        """`capacity` is for tables of routes that are to overflow."""
        self.overflows = capacity is not None
        if self.overflows:
            limits = (f"--capacity={table.name}={capacity}" for table in MAIN_ROUTES.values())
            flags = [*flags, *limits, "--punt-rate=0"]
        self.history = RouteHistory()
        self.chance = random.Random(seed)
        self._prefixes = [(f, prefix) for f, hops in workload.routes.items() for prefix in hops]
        with ExitStack() as stack:
            self.bed = stack.enter_context(Testbed(target, EXITS))
            self.namespace = self.bed.router
            # As under FRR. Otherwise each change of a group announces all its routes again.
            self.namespace.sysctl("ipv4/nexthop_compat_mode", 0)
            self.router = self.bed.start_controller(flags)
            self.bed.add_nexthops()
            self._load(workload)
            self._undo = stack.pop_all()

    def __enter__(self) -> "Arena":
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _load(self, workload: Workload) -> None:
        lines = self._flapping_side()
        for family, hops in workload.routes.items():
            lines += (self.route(family, prefix, _OF_HOP[hop]) for prefix, hop in hops.items())
        lines += (self.route(family, Prefix(0, 0), DEFAULT) for family in TableFamily)
        for family, prefix in BACKED_UP:
            self.history.set(family, prefix, _GATEWAYS_OF[PRIMARY])
            backup = nexthop_id(family, BACKUP)
            lines.append(f"route add {show(family, prefix)} nhid {backup} metric 20")
        self.bed.load("\n".join(lines) + "\n")
        self.router.wait(PATIENCE)
        self.history.synced()

    def route(self, family: TableFamily, prefix: Prefix, gateway: int) -> str:
        """Records a route, and returns the command that sets it."""
        self.history.set(family, prefix, _GATEWAYS_OF[gateway])
        return f"route replace {show(family, prefix)} nhid {nexthop_id(family, gateway)}"

    def command(self, update: Update) -> str:
        """An announcement always draws a new nexthop, so nearly every one changes something."""
        announces, family, prefix = update
        if announces:
            return self.route(family, prefix, self.chance.choice(_OF_HOP))
        if prefix not in self.history.now[family]:
            return ""
        self.history.set(family, prefix, ABSENT)
        return f"route del {show(family, prefix)}"

    def expect_failover(self) -> None:
        for family, prefix in BACKED_UP:
            self.history.note(family, prefix, _GATEWAYS_OF[BACKUP])

    def cut(self, *, pull_cable: bool) -> None:
        self.expect_failover()
        if pull_cable:
            self.bed.wire.ip(f"link set {SINK} down")
            # Asking makes the kernel act on the carrier now, and not within a second.
            self.namespace.ip(f"link show {self.router.ports[PORT]}")
        else:
            self.namespace.ip(f"link set {PORT} down")

    def mend(self) -> bool:
        """Brings the link back with all that it carried. False if it has no carrier yet."""
        self.bed.wire.ip(f"link set {SINK} up")
        self.namespace.ip(f"link set {PORT} up\nlink show {PORT}")
        lines = [f"address replace 2001:2:0:{EXITS}::1/64 dev {PORT}", *self._flapping_side()]
        done = self.namespace.run("ip -batch -", stdin="\n".join(lines) + "\n", check=False)
        return not done.returncode

    def _flapping_side(self) -> list[str]:
        lines = []
        for family in TableFamily:
            for number in (MEMBER, PRIMARY):
                gateway, via = self.bed.gateway(family, number), self.bed.via(family, number)
                lines += [
                    f"neigh replace {gateway.address} lladdr {gateway.mac} dev {PORT}",
                    f"nexthop replace id {nexthop_id(family, number)} {via}",
                ]
            members = "/".join(str(nexthop_id(family, n)) for n in sorted(_GATEWAYS_OF[GROUP]))
            lines.append(f"nexthop replace id {nexthop_id(family, GROUP)} group {members}")
        return lines + [
            f"route replace {show(family, prefix)} nhid {nexthop_id(family, PRIMARY)} metric 10"
            for family, prefix in BACKED_UP
        ]

    def recover(self) -> None:
        """Starts whatever is down, and returns once a sync is complete."""
        self.bed.wire.ip(f"link set {SINK} up")
        self.router.start(PATIENCE)
        until(self.mend, f"{PORT} to have carrier", 60)
        self.router.wait(PATIENCE)

    def punted_for_room(self) -> int:
        """The packets so far that the data plane punted because a table was full."""
        return int(self.router.status()["packets"]["punted"].get("table_full", 0))

    def verify(self) -> None:
        if not (verdict := self.router.api.verify())["clean"]:
            raise WrongAnswer(f"verify found drift: {verdict['differences'][:5]}")

    def destinations(self, count: int, updates: Sequence[Update] = ()) -> list[Destination]:
        """Addresses in `count` routes of the table, in as many of the updates, and with backups."""
        prefixes = [*self.chance.choices(self._prefixes, k=count), *BACKED_UP[: count // 10]]
        prefixes += (each[1:] for each in self.chance.choices(updates, k=count if updates else 0))
        found = [
            (family, network | self.chance.getrandbits(family.bits - length))
            for family, (network, length) in prefixes
            if (family, (network, length)) in BACKED_UP
            or not _holds_reserved(family, network, length)
        ]
        self.chance.shuffle(found)
        return found


class Feed:
    """Updates on their way into the kernel, which holds them all once this is closed."""

    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._ip: subprocess.Popen[str] | None = None
        self._lines = 0

    def send(self, updates: Sequence[Update]) -> None:
        if self._lines > _LINES_IN_A_BATCH:
            self.close()
        if self._ip is None:
            with self._arena.namespace.entered():
                self._ip = subprocess.Popen(["ip", "-batch", "-"], stdin=subprocess.PIPE, text=True)
        assert self._ip.stdin
        self._ip.stdin.write("".join(f"{self._arena.command(each)}\n" for each in updates))
        self._ip.stdin.flush()
        self._lines += len(updates)

    def close(self) -> None:
        ip, self._ip, self._lines = self._ip, None, 0
        if ip:
            ip.communicate()
            if ip.returncode:
                raise RuntimeError("the kernel refused an update")


def _holds_reserved(family: TableFamily, network: int, length: int) -> bool:
    spare = family.bits - length
    return any(f is family and x.network >> spare == network >> spare for f, x in RESERVED)
