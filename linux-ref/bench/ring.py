"""Forwarding on one core, measured by packets that circle through the router and a reflector.

Every contender has its own way into the same router, with the same routes and the same way out, so
they can take turns with nothing changed in between.
"""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from bench import bpf, cores, frames
from bench.results import OURS, Row
from bench.table import Family
from bench.testbed import ROUTER_MAC, Testbed, WrongAnswer
from fibmirror.linux.netlink import Netlink
from fibmirror.targets.xdp import attach, libbpf
from rig.namespace import Namespace, cable
from rig.router import Router
from rig.waiting import until

KERNEL = "the kernel's stack"
BLIND = "XDP with no lookup"
# Two NAPI budgets, and half of what a veth can queue.
IN_FLIGHT = 128
WARM_UP_LAPS = 50_000
# Ends the circling even if we are stopped before we have set the real end.
MOST_LAPS = 100_000_000
# As in ring.bpf.c.
FIELDS = (
    "entry",
    "exit",
    "laps",
    "first",
    "last",
    "started",
    "ended",
    "retired",
    "wrong",
    "copied",
)
NOTE_BYTES = 8


class Entry(NamedTuple):
    port: str
    generator: str
    program: str | None = None


ENTRIES = {
    OURS: Entry("in0", "gen0"),
    KERNEL: Entry("in1", "gen1"),
    "XDP on bpf_fib_lookup": Entry("in2", "gen2", "forward_by_fib"),
    BLIND: Entry("in3", "gen3", "forward_blindly"),
}


class Ring:
    def __init__(self, bed: Testbed, forwarded: Callable[[], int], state: bpf.Globals) -> None:
        self._bed = bed
        self._by_plane = forwarded
        self._state = state

    def compare(
        self, family: Family, destinations: bpf.Destinations, packets: int, runs: int
    ) -> Row:
        size = len(frames.udp(family, 0, bytes(NOTE_BYTES)))
        title = f"{family.label} forwarding on one core, {size}-byte frames"
        row = Row(title, "Mpps", higher_is_better=True)
        copying = set()
        for _ in range(runs):
            for contender in ENTRIES:
                row.add(contender, self.time(contender, family, destinations, packets))
                # A packet may move once, as it joins the ring.
                if self._state["copied"] > IN_FLIGHT:
                    copying.add(contender)
        row.notes += [f"Unfair to {name}: this kernel copied its packets." for name in copying]
        return row

    def time(
        self, contender: str, family: Family, destinations: bpf.Destinations, packets: int
    ) -> float:
        seed = frames.udp(family, 0, bytes(NOTE_BYTES))
        return self.circulate(contender, "out0", seed, destinations, packets)

    def circulate(
        self, contender: str, port: str, seed: bytes, destinations: bpf.Destinations, packets: int
    ) -> float:
        """Millions of packets a second, once every packet has been found right.

        Copies of `seed` join the ring at the reflector behind the router's `port`.
        """
        state = self._state
        state.reset(destinations)
        state["entry"] = index_of(self._bed.wire, ENTRIES[contender].generator)
        state["exit"] = index_of(self._bed.router, "out0")
        state["last"] = MOST_LAPS
        before = self._forwarded()

        # A veth's softirq runs on the core that fed it, so the packets stay where they start.
        with cores.pinned(cores.MEASURED), frames.sender(self._bed.router, port) as seeder:
            for _ in range(IN_FLIGHT):
                seeder.send(seed)
        with cores.pinned(cores.OTHERS):
            self._run(packets)

        self._check(contender, before)
        return 1000 * packets / (state["ended"] - state["started"])

    def _run(self, packets: int) -> None:
        state = self._state
        # If we are held up and the ring passes the mark before it is set, set it further on.
        for warm_up in (WARM_UP_LAPS << doubling for doubling in range(10)):
            state["first"] = first = state["laps"] + warm_up
            if state["laps"] < first:
                break
        state["last"] = first + packets
        with suppress(TimeoutError):
            until(lambda: state["retired"] == IN_FLIGHT, "the ring", 10 + packets / 20_000)
        state["last"] = 0

    def _check(self, contender: str, before: tuple[int, int]) -> None:
        state = self._state
        laps = state["laps"]
        if lost := IN_FLIGHT - state["retired"]:
            raise WrongAnswer(f"{contender} lost {lost} of the {IN_FLIGHT} packets in the ring")
        if wrong := state["wrong"]:
            raise WrongAnswer(f"{contender} forwarded {wrong:,} of {laps:,} packets wrongly")
        if not 0 < state["started"] < state["ended"]:
            raise WrongAnswer("the run ended before it could be timed; ask for more packets")
        by_plane, by_kernel = (
            now - then for now, then in zip(self._forwarded(), before, strict=True)
        )
        if (by_plane, by_kernel) != (laps * (contender == OURS), laps * (contender == KERNEL)):
            raise WrongAnswer(
                f"of {laps:,} packets for {contender}, the data plane forwarded {by_plane:,} "
                f"and the kernel {by_kernel:,}"
            )

    def _forwarded(self) -> tuple[int, int]:
        return self._by_plane(), self._bed.router.kernel_forwarded()


@contextmanager
def prepared(bed: Testbed, router: Router) -> Iterator[Ring]:
    for port in router.status()["ports"]:
        if port["mode"] != attach.NATIVE:
            raise RuntimeError(f"{port['name']} runs XDP in {port['mode']} mode, not natively")
    with rigged(bed, router.forwarded) as (circle, _):
        router.wait()
        yield circle


@contextmanager
def rigged(bed: Testbed, forwarded: Callable[[], int]) -> Iterator[tuple[Ring, libbpf.Object]]:
    """With the reflector and the baselines in place. `forwarded` is the data plane's count."""
    with bpf.loaded("ring", FIELDS) as (programs, state):
        put_program(bed.wire, "sink0", programs.program_fd("reflect"))
        for name, entry in ENTRIES.items():
            if name != OURS:
                cable(bed.router, entry.port, bed.wire, entry.generator)
                bed.router.ip(f"link set {entry.port} address {ROUTER_MAC}")
            if entry.program:
                put_program(bed.router, entry.port, programs.program_fd(entry.program))
        try:
            yield Ring(bed, forwarded, state), programs
        finally:
            state["last"] = 0


def index_of(namespace: Namespace, link: str) -> int:
    with namespace.entered():
        return socket.if_nametoindex(link)


def put_program(namespace: Namespace, link: str, program_fd: int) -> None:
    with namespace.entered(), Netlink() as channel:
        attach.set_program(channel, socket.if_nametoindex(link), program_fd, attach.NATIVE)
