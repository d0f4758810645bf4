"""Writes and reads the XDP program's tables, as a Device.

A controller adopts the program that it finds attached, if that is the very one that it would load.
Otherwise it loads its own, fills it, and only then attaches it, so that the old one keeps
forwarding until the moment that it is replaced.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, MutableSequence, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import compress
from pathlib import Path

from fibmirror.config.options import Options
from fibmirror.errors import FibmirrorError
from fibmirror.kernel.prefix import Prefix
from fibmirror.netlink.framing import U32
from fibmirror.pipeline import tables
from fibmirror.pipeline.declaration import Changes, Entries, Layer, Place, Pool, Section, Table
from fibmirror.pipeline.features import EVERY_FEATURE
from fibmirror.pipeline.firewall_tables import CONNTRACK
from fibmirror.pipeline.reasons import PuntClass, Reason
from fibmirror.process.pacing import to_its_end
from fibmirror.sync.target import (
    EntryDifference,
    GatePlan,
    Health,
    PuntCounts,
    TrafficCounts,
    TrafficIds,
)
from fibmirror.targets.xdp import (
    arrays,
    encoding,
    libbpf,
    native,
    program,
    punt_counts,
    readback,
    slices,
    trie,
)
from fibmirror.targets.xdp.checkpoint import Checkpointer
from fibmirror.targets.xdp.ledger import Ledger, Unreadable
from fibmirror.targets.xdp.limits import Limits
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.targets.xdp.program import XdpProgram
from fibmirror.targets.xdp.reclaiming import Reclaimer
from fibmirror.targets.xdp.records import Records
from fibmirror.targets.xdp.store import XdpTables, batch_of
from fibmirror.targets.xdp.tallies import Tallies
from fibmirror.targets.xdp.tap import XdpTap
from fibmirror.targets.xdp.tracer import Tracer
from fibmirror.targets.xdp.trie import WORD, Tries
from fibmirror.targets.xdp.widths import RootWidths

log = logging.getLogger(__name__)

DEFAULT_PUNT_RATE = 50_000

_SMALLEST_TRIE: int = WORD * lib.DIRECTORY_WORDS + (1 << 20)
_FEW_MARKS = 2000
_SWEEP_REST_SECONDS = 0.01
_SECOND = 10**9
_BURSTS_IN_A_SECOND = 10
# Linux forwards some of these: a packet with half a UDP header or a bad SRH in transit, and a bad
# checksum inside a tunnel. It drops the rest at once and with no answer, which costs it little.
_UNPOLICED = {Reason.MALFORMED, Reason.BAD_CHECKSUM}


class XdpDevice:
    name = "xdp"
    max_group_weight = 1 << 8 * tables.HASH_BYTES
    checks_reverse_path = True
    has_lease = True
    adjacencies_in_a_poll = Pool.ADJACENCY.size
    routes_in_order = 0
    features = EVERY_FEATURE

    def __init__(
        self,
        trie_bytes: int,
        path: Path | None = None,
        *,
        ports: Sequence[str] = (),
        stale_after: float = 0,
        punt_rate: int | None = None,
        records: int = lib.RECORDS,
    ) -> None:
        self._trie_bytes = max(trie_bytes, _SMALLEST_TRIE)
        self._path = path or native.OBJECT
        self.ports = ports  # where a program to adopt may be
        self._stale_after = stale_after
        self._punt_rate = punt_rate
        self._records = records
        self._resources = ExitStack()
        self._written_while_reading: dict[int, list[Changes]] = {}
        self._sweeping: asyncio.TimerHandle | None = None
        self._loading: asyncio.Task[None] | None = None  # of the build that asks conntrack
        self._chore: Future[object] | None = None
        self._sweep_grace: Future[object] | None = None  # the chore that a sweep waits for
        self.tap = XdpTap()
        self.adopted = self._just_checked = False  # an adoption checks and repairs every trie
        self.program_fd = -1
        self.stays_open = asyncio.Lock()  # held while a thread sets the ports up
        self.on_new_program: Callable[[], None] = lambda: None

    @classmethod
    def from_options(cls, options: Options) -> "XdpDevice":
        return cls(
            options.trie_mib << 20,
            options.xdp_object,
            stale_after=options.stale_after,
            punt_rate=options.punt_rate,
        )

    async def check_reachable(self) -> None:
        if not self._path.is_file():
            raise FibmirrorError(f"the XDP program {self._path} does not exist; run `make setup`")

    async def connect(self, on_loss: Callable[[str], None]) -> None:
        await self.check_reachable()
        async with self.stays_open:
            self._close()
            self.adopted = self._just_checked = self._adopt()
            if not self.adopted:
                self._close()
                self._open(program.load(self._path, self._trie_bytes))
        await self.police(self._punt_rate)
        await self._add_conntrack()

    def _adopt(self) -> bool:
        if not (found := program.attached(self.ports, self._path, self._trie_bytes)):
            return False
        self._open(found)
        try:
            self._checkpointer.adopt()
        except Unreadable as error:
            log.warning("cannot adopt the attached program's ledger, as %s; replacing it", error)
            return False
        log.info("adopted the attached program and its tables")
        return True

    def _open(self, opened: XdpProgram) -> None:
        keep = self._resources.enter_context
        self._program = keep(closing(opened))
        self.limits = Limits(opened)
        if not self.limits.reads_carriers:
            self.limits.find_carriers()
        self.tracer = keep(closing(Tracer(opened, self._path)))
        self.program_fd = opened.fd
        self.tap.open(opened, self._resources)
        tries = keep(closing(Tries(opened.words, lib.DIRECTORY_WORDS, encoding.FULL, opened.grace)))
        widths = None
        if self._trie_bytes >= arrays.SMALLEST_WITH_SIEVES:
            tries.sift(opened.arrays["sieves"])
            widths = RootWidths(tries)
        records = Records(opened.arrays["records"], self._records, opened.grace)
        room = slices.room(self._trie_bytes)
        blocks = Records(opened.arrays["slices"], room, opened.grace, "struct slice")
        self._store = XdpTables(tries, records, blocks, opened.grace, opened.control, widths)
        # One is for the reclaimer and one for a chore. They end before the maps that they use.
        self._threads = keep(ThreadPoolExecutor(2, "xdp"))
        self._reclaimer = Reclaimer((tries, records, blocks), opened.grace, self._threads)
        self._ledger = Ledger(opened.maps["ledger"], opened.control)
        self._checkpointer = Checkpointer(self._ledger, self._store)

    async def close(self) -> None:
        async with self.stays_open:
            self._close()

    def _close(self) -> None:
        if self._loading:
            self._loading.cancel()  # it can only be waiting for `stays_open`
            self._loading = None
        if self._sweeping:
            self._sweeping.cancel()
            self._sweeping = None
        self._chore = self._sweep_grace = None
        self._resources.close()

    def gate(self) -> GatePlan:
        return GatePlan("xdp", "", self._program.maps["control"])

    async def stopped_by_guard(self) -> Changes:
        """The gate has flags of its own, and overwrites no entry."""
        return {}

    def grant_lease(self) -> None:
        """Says that the tables follow the kernel. With no guard, nothing else would open them."""
        control = self._program.control
        if not self._stale_after:
            control.stale_at, control.closed = 0, bytes(len(control.closed))
        elif not control.stale_at:
            # The first lease, in case no guard ever renews it.
            control.stale_at = time.monotonic_ns() + int(self._stale_after * _SECOND)

    def check_punt_rate(self, rate: int | None) -> None:
        """The program always has its policers."""

    async def police(self, rate: int | None) -> None:
        """Limits the exceptions of each reason to so many a second. 0 is no limit."""
        control, self._punt_rate = self._program.control, rate
        rate = DEFAULT_PUNT_RATE if rate is None else rate
        policed = {each for each in Reason if each.punt_class is PuntClass.EXCEPTION} - _UNPOLICED
        control.punt_gap = _SECOND // rate if rate else 0
        control.punt_burst = control.punt_gap * max(rate // _BURSTS_IN_A_SECOND - 1, 0)
        control.next_punt = [0] * lib.POLICERS
        control.policed = sum(1 << each for each in policed) if rate else 0

    def capacity(self, table: Table) -> int | None:
        return table.xdp_size

    async def write(self, changes: Changes, installed: Entries) -> None:
        batch = batch_of(changes)
        await self._store.get_ready(batch)
        self._checkpointer.write(batch)
        self._reclaimer.step()
        for written in self._written_while_reading.values():
            written.append({section: dict(entries) for section, entries in changes.items()})
        if any(table in encoding.WITH_SLICES for table, _ in changes):
            self._store.retry_left_out()  # the old ruleset may just have made room for the new
        if (CONNTRACK, 0) in changes and not self.is_loading:
            self._loading = asyncio.create_task(self._load_meanwhile())

    queue = write

    async def prepare(self) -> None:
        await self._store.prepare()

    @property
    def is_loading(self) -> bool:
        if self._loading and self._loading.done():
            done, self._loading = self._loading, None
            done.result()
        return self._loading is not None

    async def _load_meanwhile(self) -> None:
        """The verifier takes a second, and until then the program punts what needs conntrack."""
        async with self.stays_open:
            try:
                await self._add_conntrack()
            finally:
                self.on_new_program()

    async def _add_conntrack(self) -> None:
        if self._store.tries.is_empty(encoding.root((CONNTRACK, 0))):
            self._program.conntrack_failure = ""
        elif await to_its_end(self._program.add_conntrack, self._path):
            self.on_new_program()

    async def read(self) -> Entries:
        """Also repairs what someone else has changed, and gives the entries there as stops."""
        checked, self._just_checked = self._just_checked, False
        damaged = [] if checked else await readback.damaged_roots(self._store)
        self._store.repair(damaged)
        written: list[Changes] = []
        self._written_while_reading[id(written)] = written
        try:
            found = await readback.entries(self._store)
        finally:
            del self._written_while_reading[id(written)]
        readback.mark_repaired(found, damaged)
        for changes in written:
            readback.overlay(found, changes)
        return found

    async def differences(self, expected: Entries) -> list[EntryDifference]:
        return await readback.differences(self._store, expected)

    def _counts(self, first: int, size: int) -> list[int]:
        totals: list[int] = []
        for start in range(first, first + size, lib.COUNTS_IN_BLOCK):
            key, length = U32.pack(start // lib.COUNTS_IN_BLOCK), 8 * lib.COUNTS_IN_BLOCK
            per_cpu = libbpf.read_per_cpu(self._program.maps["counts"], key, length)
            used = [memoryview(each).cast("Q") for each in per_cpu if each != bytes(length)]
            totals += map(sum, zip(*used, strict=True)) if used else [0] * lib.COUNTS_IN_BLOCK
        return totals

    async def counters(self) -> dict[Reason, int]:
        redirected = Tallies(self._program.maps["tallies"]).packets()
        counts = self._counts(lib.REASON_COUNTS, len(Reason))
        # A frame counts as redirected a moment before it counts as lost, so the losses are read
        # last. The difference can still fall by a batch, which a counter must never do.
        control = self._program.control
        control.forwarded = max(control.forwarded, redirected - control.lost)
        counts[Reason.FORWARDED] = control.forwarded
        return {reason: counts[reason] for reason in Reason}

    async def traffic(self, among: TrafficIds | None = None) -> TrafficCounts:
        return await Tallies(self._program.maps["tallies"]).all(among)

    async def punts(
        self, ports: Collection[int], reasons: Collection[Reason], interfaces: Collection[int]
    ) -> PuntCounts:
        counts = punt_counts.read(self._program.maps["port_punts"], ports)
        received = Tallies(self._program.maps["tallies"]).received(interfaces)
        counts.forwarded = Counter({number: tally.packets for number, tally in received.items()})
        return counts

    async def hits(self, among: Collection[int] | None) -> dict[int, int]:
        size = lib.HITS_IDS if among is None else min(max(among, default=0) + 1, lib.HITS_IDS)
        return {n: count for n, count in enumerate(self._counts(lib.HITS_COUNTS, size)) if count}

    async def used_adjacencies(self, among: Collection[int]) -> set[int]:
        return _take_marks(self._program.control.used, among)

    async def heard_stations(self, among: Collection[int]) -> set[int]:
        return _take_marks(self._program.control.heard, among)

    def housekeep(self) -> None:
        self._reclaimer.step()
        self._store.retry_left_out()
        self._checkpointer.step()
        if self._sweeping is None:
            self._sweep()
        if self._chore is None:
            # The first search for tables maps in thousands of pages, which is one long step.
            self._start_chore(partial(deque, self._store.tries.roots(), 0))
        elif self._chore.done():
            self._chore.result()
            if settle := self._store.settling():
                self._start_chore(settle)

    def _start_chore(self, work: Callable[[], object]) -> None:
        if self._chore:
            self._chore.result()  # it has ended, and this raises what it did
        self._chore = self._threads.submit(work)

    def _sweep(self) -> None:
        """Does a step, unless that must wait for a grace period, which a thread then does."""
        tries, waiting, self._sweeping = self._store.tries, self._sweep_grace, None
        if waiting is None and tries.sweep_needs_grace:
            if self._chore is None or self._chore.done():
                self._start_chore(self._program.grace)
                self._sweep_grace = self._chore
            goes_on = True
        elif not (goes_on := bool(waiting and not waiting.done())):
            self._sweep_grace = None
            if waiting:
                waiting.result()
            goes_on = tries.sweep_some(after_grace=waiting is not None)
        if goes_on:
            self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_REST_SECONDS, self._sweep)

    def routes_left_out(self) -> int:
        tries = self._store.tries
        routes = (r for r in tries.starved if encoding.section_at(r)[0].layer is Layer.ROUTE)
        return sum(map(tries.left_out, routes))

    def entries_left_out(self) -> set[Place]:
        return set().union(*self._store.rows_left_out.values())

    def is_route_left_out(self, section: Section, route: Prefix) -> bool:
        root = encoding.root(section)
        full = trie.lookup(self._program.words, root, route[:-1]) == encoding.FULL
        return full and root in self._store.tries.starved

    def health(self) -> Health:
        store = self._store
        memory = {
            "trie_bytes": store.tries.used_bytes,
            "trie_capacity": self._trie_bytes,
            "ledger_bytes": self._ledger.size,
        }
        warnings = list(self._program.warnings())
        reads_carriers = self._program.is_direct and self.limits.reads_carriers
        if not reads_carriers and any(t in tables.WATCHES for t, _ in store.entries):
            warnings.append(
                "XDP cannot read a port's carrier, so a failover waits for the controller; "
                "that takes Linux 6.0 with BTF, and the direct build"
            )
        if store.tries.starved:
            warnings.append(
                f"the trie's {self._trie_bytes >> 20} MiB are full, and what does not fit is "
                "punted; raise --trie-mib"
            )
        short = {table for table, _ in store.short_of_records}
        short |= {tables.ADJACENCIES} if store.adjacencies.left_out else set()
        if short & encoding.WITH_SLICES:
            warnings.append(
                "XDP has no room for part of the firewall, and punts it; raise --trie-mib"
            )
        if short := short - encoding.WITH_SLICES:
            names = ", ".join(sorted(table.name for table in short))
            warnings.append(f"all {self._records} records are in use, so some {names} are punted")
        if not self._ledger.whole:
            warnings.append("the kernel has no room for the ledger, so a restart would refill XDP")
        return Health(warnings, memory)


def _take_marks(marks: MutableSequence[int], among: Collection[int]) -> set[int]:
    if len(among) > _FEW_MARKS:
        marked = compress(range(len(marks)), bytes(ffi.buffer(marks)))
        found = set(filter(among.__contains__, marked))
    else:
        found = {number for number in among if number < len(marks) and marks[number]}
    for number in found:
        marks[number] = 0
    return found
