"""Builds a router with 16 gateways in each family, cabled to a namespace that plays its peers.

    wire:   gen0 ---- in0   router   out0 ---- sink0   :wire
                                     out1 ---- sink1       (with two exits)

Neither namespace has a link to the machine's own, so real prefixes lead nowhere else.
"""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from bench.table import Prefix, TableFamily
from bench.workload import HOPS
from fibmirror.mininet.namespace import Namespace
from rig.cables import cable
from rig.router import RigRouter

# Every port has this address. The BPF programs know it too, and how gateways' addresses are made.
ROUTER_MAC = "02:00:00:00:00:01"
SENDER_MAC = "02:00:00:00:00:02"
SOURCES = {TableFamily.IPV4: "198.18.0.2", TableFamily.IPV6: "2001:2::2"}
# The gateways beyond HOPS carry no routes, and are there to move nexthops to.
GATEWAYS = HOPS + 8
PATIENCE = 1800
_BYTES_IN_A_BATCH = 1 << 20
# Gateways from this number on do not fit in their port's /24, and are in a wider subnet.
_FEW = 200
_WIDE_SUBNET = TableFamily.IPV4.parse("198.18.128.0")


class WrongAnswer(Exception):
    """A lookup or a packet came out wrong, so whatever was measured means nothing."""


@dataclass(frozen=True)
class NexthopSink:
    address: str
    mac: str
    port: str
    sink: str


class Testbed:
    """The router starts as plain Linux. With BMv2 it has no ports until a controller makes them."""

    __test__ = False

    def __init__(
        self, target: str = "xdp", exits: int = 1, hops: int = HOPS, queues: int = 1
    ) -> None:
        self.gateways = max(hops, GATEWAYS)
        self._queues = queues
        self.target = target
        self.exits = exits
        self._undo = ExitStack()
        self.wire = self._undo.enter_context(Namespace())
        self.router = self._undo.enter_context(Namespace())
        self._ports: dict[str, str] = {}

    def __enter__(self) -> "Testbed":
        with self._undo:
            self.wire.sysctl("ipv6/conf/default/disable_ipv6", 1)
            self.router.enable_forwarding()
            # Forwarded packets have no socket, so anyone tuning a router turns this search off.
            self.router.sysctl("ipv4/ip_early_demux", 0)
            # A new link's MLD reports are then over at once, and not spread across a second.
            self.router.sysctl("ipv6/conf/default/mldv2_unsolicited_report_interval", 1)
            self._add_port("in0", "gen0")
            for number in range(self.exits):
                self._add_port(f"out{number}", f"sink{number}")
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _add_port(self, port: str, far_end: str) -> None:
        self._ports[port] = port if self.target == "xdp" else f"{port}-cable"
        self.cable(self._ports[port], far_end)

    def cable(self, link: str, far_end: str) -> None:
        cable(self.router, link, self.wire, far_end)
        # Now, because this drops the carrier, and with it any nexthops. Redirects choose a queue by
        # core. With one queue to send on, the kernel's stack needs no hash and keeps its batches.
        if self._queues > 1:
            self.router.run(f"ethtool -L {link} rx {self._queues}")
            self.wire.run(f"ethtool -L {far_end} rx {self._queues}")

    def start_controller(self, flags: Iterable[str] = ()) -> RigRouter:
        """Returns once the kernel is mirrored."""
        return self._undo.enter_context(
            RigRouter(self.router, self.target, self._ports, list(flags))
        )

    @contextmanager
    def controller(self, flags: Iterable[str] = ()) -> Iterator[RigRouter]:
        """One that the caller starts."""
        with closing(RigRouter(self.router, self.target, self._ports, list(flags))) as router:
            yield router

    def gateway(self, family: TableFamily, number: int) -> NexthopSink:
        way_out = number % self.exits
        wide = family is TableFamily.IPV4 and number >= _FEW
        return NexthopSink(
            address=_wide(way_out, number) if wide else _address(family, 1 + way_out, 10 + number),
            mac=gateway_mac(number),
            port=f"out{way_out}",
            sink=f"sink{way_out}",
        )

    def via(self, family: TableFamily, number: int) -> str:
        gateway = self.gateway(family, number)
        return f"via {gateway.address} dev {gateway.port}"

    def add_nexthops(self) -> None:
        """Addresses the ports, and makes a resolved nexthop object for each gateway."""
        lines = []
        for subnet, port in enumerate(self._ports):
            lines += [
                f"link set {port} address {ROUTER_MAC}",
                f"address add {_address(TableFamily.IPV4, subnet, 1)}/24 dev {port}",
                f"address add {_address(TableFamily.IPV6, subnet, 1)}/64 dev {port}",
            ]
        if self.gateways > _FEW:
            lines += [f"address add {_wide(n, 1)}/20 dev out{n}" for n in range(self.exits)]
        for family in TableFamily:
            for number in range(self.gateways):
                gateway = self.gateway(family, number)
                lines += [
                    f"neigh replace {gateway.address} lladdr {gateway.mac} dev {gateway.port}",
                    f"nexthop add id {nexthop_id(family, number)} {self.via(family, number)}",
                ]
        self.router.ip("\n".join(lines))

    def load(self, batch: str) -> None:
        """In parts, because `ip` keeps some kilobytes for each line, which also slows it."""
        start = 0
        while start < len(batch):
            end = batch.find("\n", start + _BYTES_IN_A_BATCH) + 1 or len(batch)
            # From a file, so that `ip` never waits for us to fill a pipe.
            with tempfile.NamedTemporaryFile("w") as script:
                script.write(batch[start:end])
                script.flush()
                self.router.run(["ip", "-batch", script.name], timeout=PATIENCE)
            start = end

    def empty(self) -> None:
        """Frees the routes now. A closed namespace would free them during the next measurement."""
        self.router.sysctl("ipv4/nexthop_compat_mode", 0)
        self.router.run("ip nexthop flush", timeout=PATIENCE)


def require_offloaded(router: RigRouter, size: int) -> None:
    routes = router.status()["routes"]
    if routes["offloaded"] < size:
        raise WrongAnswer(
            f"only {routes['offloaded']:,} of {size:,} routes are offloaded; "
            f"punted: {routes['punted_by_reason']}"
        )


def nexthop_id(family: TableFamily, number: int) -> int:
    return (4 if family is TableFamily.IPV4 else 6) * (100 if number < _FEW else 10_000) + number


def gateway_mac(number: int) -> str:
    return (0x0200_0000_0100 + number).to_bytes(6, "big").hex(":")


def batch_of(routes: Mapping[TableFamily, Mapping[Prefix, int]]) -> str:
    """The `ip -batch` script that adds the routes."""
    return "".join(
        f"route add {family.show(network)}/{length} nhid {nexthop_id(family, hop)}\n"
        for family, hops in routes.items()
        for (network, length), hop in hops.items()
    )


def _wide(way_out: int, host: int) -> str:
    return TableFamily.IPV4.show(_WIDE_SUBNET + (way_out << 12) + host)


def _address(family: TableFamily, subnet: int, host: int) -> str:
    return f"198.18.{subnet}.{host}" if family is TableFamily.IPV4 else f"2001:2:0:{subnet}::{host}"
