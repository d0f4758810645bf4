"""Measures --compress: the entries that are left, the writes for updates, and the time to load."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, cast

from sortedcontainers import SortedDict

from bench import fulltable, names
from bench.loading import resident_bytes
from bench.plan import BenchPlan
from bench.results import OURS, Row
from bench.table import Prefix, PrefixTable, TableFamily
from bench.testbed import PATIENCE, Testbed, WrongAnswer, batch_of, require_offloaded
from bench.updates import Update, generate
from bench.workload import HOPS, Ranges, Workload
from fibmirror.errors import FibmirrorError
from fibmirror.kernel.values import Family
from fibmirror.pipeline.actions import Action, UseNexthop
from fibmirror.pipeline.declaration import Changes, Key
from fibmirror.pipeline.tables import MAIN_ROUTES
from fibmirror.sync.compression.compressor import Compressor

Routes = Mapping[Prefix, int]
_PROBES = 200


class CompressionInputs(NamedTuple):
    with_nexthops: PrefixTable | None = None  # which lends them to the measured table
    day: Sequence[Update] = ()  # without it, one is generated


def check(inputs: CompressionInputs) -> None:
    table = inputs.with_nexthops
    if table and any(len(table.nexthops.get(f, ())) < len(x) for f, x in table.prefixes.items()):
        raise FibmirrorError(f"--nexthops-from needs a nexthop after each prefix of {table.name}")


class CompressedTable:
    """One family's routes, and the entries that a device would hold for them."""

    def __init__(self, family: TableFamily, routes: Routes) -> None:
        self._family = family
        self._section = MAIN_ROUTES[Family[family.name]], 1
        self._actions: dict[int, Action] = {}
        self._compressor = Compressor()
        self.routes: SortedDict[Prefix, int] = SortedDict(routes.items())
        self.entries: dict[Key, Action] = {}
        self._write({self._key(prefix): self._action(hop) for prefix, hop in routes.items()})

    def _key(self, prefix: Prefix) -> bytes:
        return self._family.pack(prefix.network) + bytes((prefix.length,))

    def _action(self, hop: int) -> Action:
        return self._actions.get(hop) or self._actions.setdefault(hop, UseNexthop(hop + 1))

    def _write(self, routes: dict[Key, Action | None]) -> int:
        out: Changes = {}
        for _ in self._compressor.update({self._section: routes}, out):
            pass
        writes = 0
        for key, action in out[self._section].items():
            writes += self.entries.pop(key, None) is not action
            if action:
                self.entries[key] = action
        return writes

    def update(self, prefix: Prefix, hop: int | None) -> tuple[int, bool]:
        """The writes that it takes, and whether it gives any address another hop."""
        old = self.routes.get(prefix)
        if old == hop:
            return 0, False
        if hop is None:
            del self.routes[prefix]
        else:
            self.routes[prefix] = hop
        writes = self._write({self._key(prefix): None if hop is None else self._action(hop)})
        if old is None or hop is None:
            around = longest(self._family, self.routes, prefix, prefix.length - 1)
            if around is not None and around in (old, hop):
                return writes, False
        return writes, self._has_own_addresses(prefix)

    def _has_own_addresses(self, prefix: Prefix) -> bool:
        bits, reached = self._family.bits, prefix.network
        for network, length in self.routes.irange(prefix, inclusive=(False, True)):
            if network > reached:
                break
            reached = max(reached, network + (1 << bits - length))
            if reached >= prefix.network + (1 << bits - prefix.length):
                return False
        return True

    def require_equal_forwarding(self) -> None:
        entries = {
            Prefix(int.from_bytes(key[:-1], "big"), key[-1]): action.nexthop - 1
            for key, action in cast(dict[bytes, UseNexthop], self.entries).items()
        }
        plain, compressed = (Ranges(self._family, each) for each in (self.routes, entries))
        for address in (*plain.starts, *compressed.starts):
            if plain.hop(address) != compressed.hop(address):
                raise WrongAnswer(f"compression gives {self._family.show(address)} another hop")


def longest(family: TableFamily, routes: Routes, prefix: Prefix, length: int) -> int | None:
    """The hop of the longest route around the prefix that has at most that length."""
    for spare in range(family.bits - length, family.bits + 1):
        around = Prefix(prefix.network >> spare << spare, family.bits - spare)
        if (hop := routes.get(around)) is not None:
            return hop
    return None


def rows(
    workload: Workload, inputs: CompressionInputs, plan: BenchPlan, flags: Sequence[str]
) -> Iterator[Row]:
    yield from _loading(workload, plan, flags)
    yield from counts(workload, inputs, plan.seed)


def counts(workload: Workload, inputs: CompressionInputs, seed: int) -> Iterator[Row]:
    """These need no router, and come out the same in every round."""
    day, chance = inputs.day or generate(workload.routes, seed), random.Random(seed)
    for family, named in inputs.with_nexthops.nexthops.items() if inputs.with_nexthops else ():
        if not named:
            continue
        assert inputs.with_nexthops
        numbers: dict[str, int] = {}
        lender = {prefix: numbers.setdefault(hop, len(numbers)) for prefix, hop in named.items()}
        source = inputs.with_nexthops.name
        yield _size(
            f"{family.label} of {source}", CompressedTable(family, lender), names.OWN_ENTRIES
        )

        def lent(prefix: Prefix, family: TableFamily = family, lender: Routes = lender) -> int:
            hop = longest(family, lender, prefix, prefix.length)
            return len(lender) if hop is None else hop

        if routes := {prefix: lent(prefix) for prefix in workload.routes.get(family, ())}:
            yield from _replay(f"the nexthops of {source}", family, routes, day, lent, names.WRITES)
    # Here nearly every announcement moves its route, which no real day does. So it has no goal.
    for family, routes in workload.routes.items():
        drawn = f"{HOPS} random nexthops"
        yield from _replay(drawn, family, routes, day, lambda _: chance.randrange(HOPS))


def _single(title: str, unit: str, value: float, key: str, *notes: str) -> Row:
    return Row(title, unit, samples={OURS: [value]}, key=key, notes=list(notes))


def _size(what: str, table: CompressedTable, key: str = "") -> Row:
    table.require_equal_forwarding()
    entries, routes = len(table.entries), len(table.routes)
    note = f"{entries:,} entries for {routes:,} routes."
    return _single(f"Entries for {what}", "% of the routes", 100 * entries / routes, key, note)


def _replay(
    hops: str,
    family: TableFamily,
    routes: Routes,
    day: Sequence[Update],
    hop_for: Callable[[Prefix], int],
    key: str = "",
) -> Iterator[Row]:
    what, table = f"{family.label} with {hops}", CompressedTable(family, routes)
    yield _size(what, table)
    updates, writes, most = Counter[bool](), Counter[bool](), 0
    for announces, _, prefix in (each for each in day if each.family is family):
        taken, changes_forwarding = table.update(prefix, hop_for(prefix) if announces else None)
        updates[changes_forwarding] += 1
        writes[changes_forwarding] += taken
        most = max(most, taken)
    if not (updates[True] and table.routes):
        return
    table.require_equal_forwarding()
    note = (
        f"{updates[True]:,} updates change forwarding, with {writes[True]:,} writes. "
        f"The other {updates[False]:,} take {writes[False]:,}."
    )
    average = writes[True] / updates[True]
    drift = len(table.entries) / len(CompressedTable(family, table.routes).entries)
    yield _single(f"{names.WRITES}, {what}", "writes", average, key, note)
    yield _single(f"{names.MOST_WRITES}, {what}", "writes", most, names.MOST_WRITES)
    yield _single(f"{names.DRIFT}, {what}", "% of compressing afresh", 100 * drift, names.DRIFT)


def _loading(workload: Workload, plan: BenchPlan, flags: Sequence[str]) -> Iterator[Row]:
    """A routing daemon adds routes in no order, which costs compression the most."""
    lines = batch_of(workload.routes).splitlines(keepends=True)
    random.Random(plan.seed).shuffle(lines)
    batch, probes = "".join(lines), fulltable.choose_probes(workload, _PROBES)
    key = names.COMPRESSED_LOADING
    following = Row(f"{names.FOLLOWING}, shuffled, with --compress", "seconds", key=key)
    cold_start = Row(f"{names.COLD_START}, with --compress", "seconds", key=key)
    resident = Row(f"{names.RESIDENT}, with --compress", "bytes a route")
    for _ in range(plan.runs):
        for contender, own in ((names.WITHOUT, flags), (OURS, [*flags, "--compress"])):
            with Testbed(hops=workload.hops) as bed:
                router = bed.start_controller(own)
                bed.add_nexthops()
                router.wait()
                took = fulltable.time_loading(bed, router, batch, workload.size, probes)
                following.add(contender, took)

                router.stop_controller()
                router.cli("detach", *router.target_flags()).check_returncode()
                started = time.monotonic()
                router.start(PATIENCE)
                cold_start.add(contender, time.monotonic() - started)
                assert router.controller
                resident.add(contender, resident_bytes(router.controller.pid) / workload.size)
                require_offloaded(router, workload.size)
                fulltable.check_forwarding(bed, router, probes)
                router.stop_controller()
                bed.empty()
    yield from (following, cold_start, resident)
