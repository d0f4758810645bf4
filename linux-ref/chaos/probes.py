"""Sends steady traffic through the testbed, and records what became of each packet."""

import random
import select
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from bench import frames
from bench.table import TableFamily
from bench.testbed import ROUTER_MAC, Testbed

Destination = tuple[TableFamily, int]

IN_FLIGHT = 24
BEHIND_ONE_EXIT = 60

_MARK = b"chaos!"
_NUMBER_BYTES = 8
_SO_RCVBUFFORCE = 33
_BUFFER = 16 << 20
_GIVE_UP_SECONDS = 5
_MOST_PROBES = 20_000_000


@dataclass(slots=True)
class ChaosProbe:
    family: TableFamily
    address: int
    sent: float
    gateways: list[int] = field(default_factory=list)  # one for each copy that came out
    punted: bool = False
    mangled: bytes = b""  # a frame that came out other than as it should

    def __str__(self) -> str:
        return f"a packet to {self.family.show(self.address)}"


class SendWindow:
    """Limits the packets in flight, so that none of BMv2's queues overflows.

    BMv2 drops silently beyond about 32 frames on a port's way in, and 64 on its way out. Each way
    out has a thread, which can stall for seconds during a large read while the others go on.
    """

    def __init__(self, busy_exits: Iterable[str]) -> None:
        """A busy exit is one that stays up and takes a good share of the packets."""
        self._through = 0  # how many packets have come out, or been overtaken
        self._through_exit = dict.fromkeys(busy_exits, 0)

    def came_out(self, number: int, link: str) -> None:
        self._through = max(self._through, number + 1)
        if link in self._through_exit:
            self._through_exit[link] = max(self._through_exit[link], number + 1)

    def write_off(self, count: int) -> None:
        """Waits no longer for the first `count` packets."""
        self._through = max(self._through, count)
        for link in self._through_exit:
            self.came_out(count - 1, link)

    def is_open(self, sent: int) -> bool:
        slowest = min(self._through_exit.values(), default=sent)
        return sent - self._through < IN_FLIGHT and sent - slowest < BEHIND_ONE_EXIT


class ProbeSender:
    """Sends from a thread for as long as the block lasts.

    If `patient`, it holds back while packets are missing. Otherwise it keeps its rate.
    """

    def __init__(
        self,
        bed: Testbed,
        destinations: Sequence[Destination],
        rate: int,
        *,
        patient: bool = True,
        busy_exits: Sequence[str] = (),
    ) -> None:
        self.probes: list[ChaosProbe] = []
        self._bed = bed
        self._destinations = destinations
        self._rate = rate
        self._patient = patient
        self._mark = _MARK + random.randbytes(4)
        self._window = SendWindow(busy_exits)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._gateways = {
            (gateway.sink, bytes.fromhex(gateway.mac.replace(":", ""))): number
            for number in range(bed.gateways)
            for gateway in (bed.gateway(TableFamily.IPV4, number),)
        }

    def __enter__(self) -> "ProbeSender":
        bed = self._bed
        with ExitStack() as stack:
            self._sender = stack.enter_context(frames.sender(bed.wire, "gen0"))
            # Linux sees on its own port only what the data plane hands to it.
            links = [(bed.router, "in0"), *((bed.wire, f"sink{n}") for n in range(bed.exits))]
            self._taps = {stack.enter_context(frames.tap(*link)): link[1] for link in links}
            for tap in self._taps:
                tap.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, _BUFFER)
                tap.setblocking(False)
            self._sockets = stack.pop_all()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        self._sockets.close()

    def covered(self) -> bool:
        """Whether every destination has been sent to."""
        return len(self.probes) >= len(self._destinations)

    def _run(self) -> None:
        due = time.monotonic()
        while not self._stop.is_set() and len(self.probes) < _MOST_PROBES:
            now = time.monotonic()
            due = max(due, now - 0.01)
            while due <= now:
                due += 1 / self._rate
                if self._may_send(now):
                    self._send(now)
            self._receive(max(due - now, 0.002))
        # Once the last packets are out, those before them have had their chance.
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and not any(p.gateways for p in self.probes[-1:]):
            self._receive(0.05)
        quiet = 0.02 if all(each.gateways for each in self.probes[-1000:]) else 0.2
        while self._receive(quiet) and time.monotonic() < deadline:
            pass

    def _may_send(self, now: float) -> bool:
        if self.probes and now - self.probes[-1].sent > _GIVE_UP_SECONDS:
            self._window.write_off(len(self.probes))
        return not self._patient or self._window.is_open(len(self.probes))

    def _payload(self, number: int) -> bytes:
        return self._mark + number.to_bytes(_NUMBER_BYTES, "big")

    def _send(self, now: float) -> None:
        number = len(self.probes)
        destination = self._destinations[number % len(self._destinations)]
        self.probes.append(ChaosProbe(*destination, now))
        # A veth refuses a frame while the program on its peer is being replaced.
        with suppress(OSError):
            self._sender.send(frames.udp(*destination, self._payload(number)))

    def _receive(self, timeout: float) -> bool:
        ready, _, _ = select.select(list(self._taps), [], [], timeout)
        for tap in ready:
            # Ends with nothing to read, or with the one report that the link went down.
            with suppress(OSError):
                while True:
                    self._take(self._taps[tap], tap.recv(2048))
        return bool(ready)

    def _take(self, link: str, frame: bytes) -> None:
        if frame[-_NUMBER_BYTES - len(self._mark) : -_NUMBER_BYTES] != self._mark:
            return
        number = int.from_bytes(frame[-_NUMBER_BYTES:], "big")
        probe = self.probes[number]
        if link == "in0":
            probe.punted = True
            # While a switch is refilled, nothing comes out of any exit.
            self._window.write_off(number + 1)
            return
        self._window.came_out(number, link)
        right = frames.udp(
            *(probe.family, probe.address, self._payload(number)),
            to_mac=frame[:6].hex(),
            from_mac=ROUTER_MAC,
            ttl=frames.TTL - 1,
        )
        if frame == right and (link, frame[:6]) in self._gateways:
            probe.gateways.append(self._gateways[link, frame[:6]])
        else:
            probe.mangled = frame
