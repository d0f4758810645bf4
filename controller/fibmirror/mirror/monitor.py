"""Has the data plane copy frames, and hands the copies to sFlow, `top` and a capture.

It runs on the mirror's loop in short steps, and sleeps while nobody watches.
"""

import asyncio
import time
from collections.abc import Sequence

from fibmirror.config import address
from fibmirror.config.options import DEFAULT_SAMPLE_RATE, Options
from fibmirror.errors import BadSettings, FibmirrorError, TargetError
from fibmirror.mirror.supervisor import Job
from fibmirror.mirror.totals import TrafficTotals
from fibmirror.mirror.writer import FibWriter
from fibmirror.netlink import ethtool
from fibmirror.traffic.capture import UNREAD_SECONDS, Capture, CaptureRequest
from fibmirror.traffic.copies import CapturePlan, Copy, Purpose, Tap
from fibmirror.traffic.exporter import Exporter
from fibmirror.traffic.sampling import Sample, Sampling, SamplingStatus, Window
from fibmirror.traffic.tally import Tally
from fibmirror.translate.placement import InterfaceId

_POLL_SECONDS, _REVIEW_SECONDS = 0.01, 0.25
# A busy ring gets about a quarter of the loop's time.
_REST_FACTOR = 3
_ABANDONED_SECONDS = 3
_SETTLING_SECONDS = 0.2  # for the copies that are on their way from a switch
_COUNTERS_SECONDS = 10
_SAMPLES_AT_ONCE = 32


def check_sampling(tap: Tap, options: Options) -> None:
    if (options.sflow or options.sample_rate) and (cause := tap.obstacle()):
        raise BadSettings(f"cannot sample for --sflow or --sample-rate: {cause}")


class TrafficMonitor:
    """Implements `interface.Monitor`."""

    def __init__(self, writer: FibWriter, totals: TrafficTotals, options: Options) -> None:
        self._writer = writer
        self._tap = writer.sync.device.tap
        rate = options.sample_rate or (DEFAULT_SAMPLE_RATE if options.sflow else None)
        collector = address.for_collector(options.sflow) if options.sflow else None
        self._totals = totals
        self._sampling = Sampling(rate, self._tap.most_samples)
        self._exporter = Exporter(address.show(collector), collector) if collector else None
        self._unsent: list[bytes] = []
        self._reported_missed = 0
        self._capture: Capture | None = None
        self._links_by_port: dict[int, int] = {}
        self._links_by_interface: dict[int, int] = {}
        self._wanted = asyncio.Event()
        self._applying = asyncio.Lock()
        self._failure = ""

    def jobs(self) -> Sequence[Job]:
        exporting = (self._exporter.keep_connected, self._export_counters) if self._exporter else ()
        return self._read_copies, self._steer, *exporting

    def warnings(self) -> list[str]:
        cause = self._tap.obstacle() or self._failure
        own = [f"no samples are taken: {cause}"] if cause and self._sampling.rate else []
        return own + (self._exporter.warnings() if self._exporter else [])

    def sampling(self) -> SamplingStatus:
        return self._sampling.status()

    def samples(self) -> Window:
        self._check_able()
        self._wanted.set()
        return self._sampling.window()

    def new_samples(self) -> list[Copy] | None:
        """None if the data plane cannot sample. It samples for as long as this is asked."""
        if self._tap.obstacle():
            return None
        self._wanted.set()
        return self._sampling.new_samples()

    async def start_capture(self, request: CaptureRequest) -> Capture:
        self._check_able()
        link = self._link_to_capture(request.dev) if request.dev else 0
        async with self._applying:
            if (running := self._capture) and running.open:
                if running.copying and running.unread_for < _ABANDONED_SECONDS:
                    raise FibmirrorError("another capture is running; stop that one first")
                running.stop("another capture took its place, since it was not being read")
                await self._finish(running)
            missed = (await self._tap.missed()).frames
            self._capture = capture = Capture(request, link, missed, self._tap.lossless_bytes)
            self._wanted.set()
            try:
                await self._apply()
            except BaseException:
                capture.stop()
                raise
        return capture

    def capture(self, name: str) -> Capture | None:
        return self._capture if self._capture and self._capture.id == name else None

    def _check_able(self) -> None:
        if cause := self._tap.obstacle():
            raise FibmirrorError(cause)
        if not self._writer.connection.in_use:
            raise TargetError("the data plane is not ready; see `fibmirror status`")

    def _link_to_capture(self, name: str) -> int:
        if (link := self._writer.fib.state.link_named(name)) is None:
            raise FibmirrorError(f"link {name} does not exist in this namespace; see `ip link`")
        self._learn_links()
        if link.index not in (*self._links_by_port.values(), *self._links_by_interface.values()):
            raise FibmirrorError(
                f"the data plane does not serve {name}; use tcpdump, or see "
                "`fibmirror interface list`"
            )
        return link.index

    def _learn_links(self) -> None:
        """XDP gives a bond's member as the way in, and the bond as the way out."""
        fib = self._writer.fib
        self._links_by_port = {
            number: index
            for index, port in fib.state.ports.items()
            for number in (port.number, *fib.state.bond_members.get(index, ()))
        }
        self._links_by_interface = {x.id: each.link for each, x in fib.graph.instances(InterfaceId)}

    def _link(self, port: int, interface: int) -> int:
        return self._links_by_interface.get(interface) or self._links_by_port.get(port, 0)

    def _plan(self) -> CapturePlan | None:
        if not ((capture := self._capture) and capture.copying):
            return None
        ports, interfaces = (
            frozenset(number for number, link in links.items() if link == capture.link)
            for links in (self._links_by_port, self._links_by_interface)
        )
        asked = capture.request
        return CapturePlan(
            asked.directions, asked.snap_length, asked.program, not capture.link, ports, interfaces
        )

    async def _apply(self) -> None:
        self._learn_links()
        await self._tap.watch(self._sampling.rate, self._plan())

    async def _finish(self, capture: Capture) -> None:
        try:
            await self._apply()
            # A switch's count of misses is exact once two readings have had no copies between them.
            await self._tap.missed()
            await asyncio.sleep(_SETTLING_SECONDS)
            # Samples go on coming, so the tap may never be empty.
            while any(copy.purpose != Purpose.SAMPLE for copy in self._take()):
                await asyncio.sleep(0)
            capture.note_missed((await self._tap.missed()).frames)
        finally:
            capture.close()

    @property
    def _is_watching(self) -> bool:
        return bool(self._sampling.rate or (self._capture and self._capture.open))

    async def _steer(self) -> None:
        """Keeps the data plane's plan current, which also renews it."""
        while True:
            async with self._applying:
                try:
                    await self._review()
                    self._failure = ""
                except TargetError as error:
                    self._failure = str(error)
                    if self._capture:
                        self._capture.stop(self._failure)
                        self._capture.close()
            if not (self._is_watching or self._failure):
                self._wanted.clear()
                await self._wanted.wait()
            else:
                self._wanted.set()
                await asyncio.sleep(_REVIEW_SECONDS)

    async def _review(self) -> None:
        if self._writer.connection.lost:
            raise TargetError("the data plane is not connected")
        self._export([], flush=True)
        capture = self._capture if self._capture and self._capture.open else None
        if capture and capture.unread_for > UNREAD_SECONDS:
            capture.stop(f"its frames were not read for {UNREAD_SECONDS} s")
        if capture and not capture.copying:
            await self._finish(capture)
        if self._is_watching:
            missed = await self._tap.missed()
            self._sampling.review(missed.samples)
            if capture:
                capture.note_missed(missed.frames)
        await self._apply()

    async def _read_copies(self) -> None:
        while await self._wanted.wait():
            began = time.thread_time()
            busy = self._take()
            spent = time.thread_time() - began
            await asyncio.sleep(_REST_FACTOR * spent if busy else _POLL_SECONDS)

    def _take(self) -> list[Copy]:
        """Hands on the next few copies, and returns them."""
        copies, now, samples = self._tap.take(), time.monotonic(), []
        for copy in copies:
            if copy.purpose == Purpose.SAMPLE:
                samples.append(Sample(now, self._link(copy.in_port, copy.in_interface), copy))
                self._sampling.add(samples[-1])
            elif self._capture:
                self._capture.add(copy, self._name(copy))
        self._export(samples, flush=False)
        return copies

    def _name(self, copy: Copy) -> str:
        leaves = copy.purpose == Purpose.OUT
        port = copy.out_port if leaves else copy.in_port
        index = self._link(port, copy.out_interface if leaves else copy.in_interface)
        link = self._writer.fib.state.links.get(index)
        return link.name if link else f"port {port}"

    def _export(self, samples: list[Sample], *, flush: bool) -> None:
        if (exporter := self._exporter) is None:
            return
        for _, link, copy in samples:
            missed = self._sampling.status().missed
            out = 0 if copy.reason else self._link(copy.out_port, copy.out_interface)
            encoded = exporter.encoder.flow_sample(copy, link, out, missed - self._reported_missed)
            self._unsent.append(encoded)
            self._reported_missed = missed
        if flush or len(self._unsent) >= _SAMPLES_AT_ONCE:
            exporter.send(self._unsent)
            self._unsent.clear()

    async def _export_counters(self) -> None:
        await self._writer.filled.wait()
        while exporter := self._exporter:
            if not (exporter.connected and (traffic := await self._totals.collect())):
                await asyncio.sleep(_REVIEW_SECONDS)
                continue
            for index, received in traffic.received.items():
                if link := self._writer.fib.state.links.get(index):
                    # The kernel answers only once it is done with other changes to links.
                    speed = await asyncio.to_thread(ethtool.speed, link.name)
                    sent = traffic.sent.get(index, Tally())
                    self._unsent.append(
                        exporter.encoder.counters_sample(link, speed, received, sent)
                    )
                self._export([], flush=False)
            await asyncio.sleep(_COUNTERS_SECONDS)
