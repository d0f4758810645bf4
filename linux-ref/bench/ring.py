"""Measures forwarding with packets that circle through the router and a reflector.

Every contender has its own way into the same router, with the same routes and the same way out, so
they can take turns with nothing changed in between.
"""

import socket
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench import bpf, cores, frames, slices
from bench.names import BLIND, BY_FIB, KERNEL
from bench.results import OURS, Row
from bench.table import TableFamily
from bench.testbed import ROUTER_MAC, Testbed, WrongAnswer
from fibmirror.mininet.namespace import Namespace
from fibmirror.netlink.framing import U32, Netlink
from fibmirror.targets.xdp import attach, libbpf
from rig.cables import cable
from rig.router import RigRouter
from rig.waiting import until

# Two NAPI budgets, and half of what a veth can queue.
IN_FLIGHT = 128
WARM_UP_LAPS = 250_000
# Ends the circling even if we are stopped before we have set the real end.
MOST_LAPS = 100_000_000
# As in ring.bpf.c.
FIELDS = (
    *("entry", "exit", *["apart"] * 6, "joined", "laps", "first", "last", "stop"),
    *("started", "ended", "retired", "wrong", "copied", "owed", "handed_at", "taken"),
)
NOTE_BYTES = 8
_DELAYS = np.dtype([("sent", "u8"), ("laps", "u4", 1 << 16)])
_STANDSTILL_SECONDS = 5
_MOST_TRIES = 10
# Together they fit in one NAPI budget, so that the router takes a flood as fast as it is made.
_CARRIERS, _COPIES = 8, 7
_WAY = struct.Struct("=Ii")


class Entry(NamedTuple):
    port: str
    generator: str
    program: str | None = None


ENTRIES = {
    OURS: Entry("in0", "gen0"),
    KERNEL: Entry("in1", "gen1"),
    BY_FIB: Entry("in2", "gen2", "forward_by_fib"),
    BLIND: Entry("in3", "gen3", "forward_blindly"),
}


class Circuit(NamedTuple):
    """Copies of `seed` join at the reflector behind the router's `port`, and go to `generator`."""

    contender: str
    seed: bytes
    port: str = "out0"
    generator: str = ""  # by default the contender's own
    in_flight: int = IN_FLIGHT


class FloodRates(NamedTuple):
    """Mpps by the router's own time, and by that of the core that it shares with the generator."""

    taken: float
    made_and_taken: float
    sent: int


class Ring:
    def __init__(
        self,
        bed: Testbed,
        forwarded: Callable[[], int],
        programs: libbpf.Object,
        states: list[bpf.Globals],
    ) -> None:
        self._bed = bed
        self._by_plane = forwarded
        self._programs = programs
        self._states = states
        self._copied = False

    def reflect(self, link: str, program: str) -> None:
        put_program(self._bed.wire, link, self._programs.program_fd(program))

    def compare(
        self, row: Row, contenders: Mapping[str, Callable[[int], float]], runs: int, packets: int
    ) -> None:
        """Adds rounds to a row. Each contender is given a number of packets, and gives its Mpps."""

        def noted(name: str, count: int) -> float:
            self._copied = False
            rate = contenders[name](count)
            self._note_copies(row, name)
            return rate

        slices.add_rates(row, {name: partial(noted, name) for name in contenders}, runs, packets)

    def delays(self, packets: int) -> NDArray[np.uint32]:
        """The nanoseconds of each lap of the latest run behind `reflect_timed`."""
        with self._programs.map_memory(".data.delays", _DELAYS.itemsize) as memory:
            laps: NDArray[np.uint32] = np.frombuffer(memory[:], _DELAYS)["laps"][0]
        return laps[:packets]

    def _note_copies(self, row: Row, name: str) -> None:
        unfair = f"Unfair to {name}: this kernel copied its packets."
        if self._copied and unfair not in row.notes:
            row.notes.append(unfair)

    def time(
        self, contender: str, family: TableFamily, destinations: bpf.Destinations, packets: int
    ) -> float:
        return self.circulate(Circuit(contender, seed_of(family)), destinations, packets)

    def circulate(self, circuit: Circuit, destinations: bpf.Destinations, packets: int) -> float:
        """Millions of packets a second on one core, once every packet has been found right."""
        return self._measure(circuit, {max(cores.MEASURED): self._states[0]}, destinations, packets)

    def circulate_on(
        self, chosen: Sequence[int], circuit: Circuit, destinations: bpf.Destinations, packets: int
    ) -> float:
        """The same with a ring on each of `cores.PAIR` that is chosen, behind `reflect_by_core`."""
        # All seeds join by the even core's queue, so that must be the last to get busy.
        odd_first = sorted(chosen, key=lambda core: -(core % 2))
        rings = {core: self._states[core % 2] for core in odd_first}
        return self._measure(circuit, rings, destinations, packets)

    def flood(
        self, contender: str, frame: bytes, sources: bpf.Destinations, packets: int
    ) -> FloodRates:
        wire, state, laps = self._bed.wire, self._states[0], packets // _COPIES
        entry = index_of(wire, "void0" if contender == BLIND else ENTRIES[contender].generator)
        ways = [(entry, self._programs.program_fd("flood_source"))] * _COPIES
        for key, way in enumerate([*ways, (index_of(wire, "loop0"), 0)]):
            with wire.entered():
                libbpf.update(self._programs.map_fd("copies"), U32.pack(key), _WAY.pack(*way))
        state.reset(sources)
        state["stop"] = MOST_LAPS // _COPIES + laps
        try:
            with cores.pinned({max(cores.MEASURED)}), frames.sender(wire, "loop0") as seeder:
                for _ in range(_CARRIERS):
                    seeder.send(frame)
            with cores.pinned(cores.OTHERS):
                _time([state], laps)
        finally:
            state["stop"] = 0
        _await(lambda: state["retired"] == _CARRIERS, [state])
        return FloodRates(
            taken=1000 * _COPIES * laps / state["taken"],
            made_and_taken=1000 * _COPIES * laps / (state["ended"] - state["started"]),
            sent=_COPIES * (state["laps"] - state["retired"]),
        )

    def _measure(
        self,
        circuit: Circuit,
        rings: dict[int, bpf.Globals],
        destinations: bpf.Destinations,
        packets: int,
    ) -> float:
        """Repeats a run during which the router sent a frame of its own, such as an MLD report.

        A frame from another core can take a veth's softirq there, and the ring with it. The rate
        is then not that of one core, and two reflectors lose each other's counts.
        """
        states = list(rings.values())
        in_flight = circuit.in_flight * len(states)
        for _ in range(_MOST_TRIES):
            sent, before = self._own_frames(), self._forwarded()
            self._run(circuit, rings, destinations, packets)
            # A wrong packet counts even in a run that does not.
            if self._own_frames() == sent or _total(states, "wrong"):
                break
        else:
            raise WrongAnswer(f"the router's own multicast disturbed {_MOST_TRIES} runs in a row")

        self._check(circuit.contender, states, in_flight, before)
        # A packet may move as it joins the ring, and once more to make room for a tunnel.
        self._copied = _total(states, "copied") > 2 * in_flight
        return sum(1000 * packets / (state["ended"] - state["started"]) for state in states)

    def _run(
        self,
        circuit: Circuit,
        rings: dict[int, bpf.Globals],
        destinations: bpf.Destinations,
        packets: int,
    ) -> None:
        states = list(rings.values())
        generator = circuit.generator or ENTRIES[circuit.contender].generator
        position = states[0].position
        for number, state in enumerate(states):
            # Out of step, so that one core does not fetch the routes for another.
            state.reset(destinations, position + number * len(destinations) // len(states))
            state["entry"] = index_of(self._bed.wire, generator)
            state["stop"] = MOST_LAPS + packets
        self._states[0]["exit"] = index_of(self._bed.router, "out0")
        try:
            for core, state in rings.items():
                self._seed(circuit, core, state)
            with cores.pinned(cores.OTHERS):
                _time(states, packets)
        finally:
            for state in states:
                state["stop"] = 0
        _await(lambda: _total(states, "retired") == circuit.in_flight * len(states), states)

    def _seed(self, circuit: Circuit, core: int, state: bpf.Globals) -> None:
        # A veth's softirq runs on the core that fed it, so the packets stay where they start.
        with cores.pinned({core}), frames.sender(self._bed.router, circuit.port) as seeder:
            # So that a switch that listens on the same link does not take the seeds for its own.
            frames.bypass_qdisc(seeder)
            for _ in range(circuit.in_flight):
                seeder.send(circuit.seed)
        with cores.pinned(cores.OTHERS):
            until(lambda: state["joined"] == circuit.in_flight, "the packets to join the ring")

    def _check(
        self, contender: str, states: list[bpf.Globals], in_flight: int, before: tuple[int, int]
    ) -> None:
        laps = _total(states, "laps")
        if lost := in_flight - _total(states, "retired"):
            raise WrongAnswer(f"{contender} lost {lost} of the {in_flight} packets in the ring")
        if wrong := _total(states, "wrong"):
            raise WrongAnswer(f"{contender} forwarded {wrong:,} of {laps:,} packets wrongly")
        if not all(0 < state["started"] < state["ended"] for state in states):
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

    def _own_frames(self) -> int:
        """With permanent neighbours, IPv6 multicast is all that the router sends unasked."""
        return self._bed.router.ipv6_counter("Ip6OutMcastPkts")


def _time(states: list[bpf.Globals], packets: int) -> None:
    """Every ring circles from before the first is timed until the last has been."""
    for state in states:
        # If we are held up and the ring passes the marks before they are set, set them further on.
        for doubling in range(20):
            first = state["laps"] + (min(WARM_UP_LAPS, packets) << doubling)
            state["first"], state["last"] = first, first + packets
            if state["laps"] < first:
                break
    _await(lambda: all(state["laps"] > state["last"] for state in states), states)


def _await(condition: Callable[[], bool], states: list[bpf.Globals]) -> None:
    """Returns when it holds, or when the packets have stopped coming round. `stop` bounds that."""
    laps = -1
    while not condition() and laps != (laps := _total(states, "laps")):
        with suppress(TimeoutError):
            until(condition, "the ring", _STANDSTILL_SECONDS)


def _total(states: list[bpf.Globals], field: str) -> int:
    return sum(state[field] for state in states)


def seed_of(family: TableFamily, size: int = 0) -> bytes:
    """A frame that can join the ring, of `size` bytes with its FCS if that is enough."""
    return frames.udp(family, 0, frames.filled(family, bytes(NOTE_BYTES), size))


@contextmanager
def prepared(bed: Testbed, router: RigRouter) -> Iterator[Ring]:
    for port in router.status()["ports"]:
        if port["mode"] != attach.NATIVE:
            raise RuntimeError(f"{port['name']} runs XDP in {port['mode']} mode, not natively")
    with rigged(bed, router.forwarded) as circle:
        router.wait()
        yield circle


@contextmanager
def rigged(bed: Testbed, forwarded: Callable[[], int]) -> Iterator[Ring]:
    """With the reflector and the baselines in place. `forwarded` is the data plane's count."""
    with bpf.loaded("ring", FIELDS, structs=2) as (programs, states):
        put_program(bed.wire, "sink0", programs.program_fd("reflect"))
        with bed.router.entered():
            for number in range(bed.exits):
                way_out = U32.pack(socket.if_nametoindex(f"out{number}"))
                libbpf.update(programs.map_fd("exits"), way_out, way_out)
        for name, entry in ENTRIES.items():
            if name != OURS:
                bed.cable(entry.port, entry.generator)
                bed.router.ip(f"link set {entry.port} address {ROUTER_MAC}")
            if entry.program:
                put_program(bed.router, entry.port, programs.program_fd(entry.program))
        for pair, program in (("loop", "flood"), ("void", "drop_blindly")):
            cable(bed.wire, f"{pair}0", bed.wire, f"{pair}1")
            put_program(bed.wire, f"{pair}1", programs.program_fd(program))
        yield Ring(bed, forwarded, programs, states)


def index_of(namespace: Namespace, link: str) -> int:
    with namespace.entered():
        return socket.if_nametoindex(link)


def put_program(namespace: Namespace, link: str, program_fd: int) -> None:
    with namespace.entered(), Netlink() as channel:
        attach.set_program(channel, socket.if_nametoindex(link), program_fd, attach.NATIVE)
