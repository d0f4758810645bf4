import asyncio
import dataclasses
from collections import Counter

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import (
    LOCAL_TABLE,
    MAIN_TABLE,
    Family,
    FamilySettings,
    Hop,
    Link,
    LinkSettings,
    Neighbour,
    Route,
    Rule,
)
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Forward
from fibmirror.pipeline.declaration import InterfaceKey
from fibmirror.pipeline.trace import Trace
from fibmirror.sync.compression.compressor import Compressor
from fibmirror.sync.synchronizer import Synchronizer
from fibmirror.translate.config import Config
from fibmirror.translate.translator import Translator


def packed(text):
    return prefix.parse(text)[:-1]


class Recorder:
    """A device that takes any write that fits, and keeps the batches."""

    routes_in_order = 0

    def __init__(self):
        self.batches = []
        self.capacities = {}
        self.after_write = lambda: None

    def capacity(self, table):
        return self.capacities.get(table)

    async def write(self, changes, installed):
        self.after_write()
        self.batches.append(changes)

    queue = write


class Model:
    """Kernel state, translated and synced. Link N is port N, with neighbours at .2 and ::2."""

    def __init__(self, compresses=False):
        self.compresses = compresses
        self.state = KernelState()
        self.config = Config(checks_reverse_path=True)
        self.fib = Translator(self.state, self.config)
        self.device = Recorder()
        self.sync = Synchronizer(self.device, compress=compresses)
        for family in Family:
            self.state.settings.put(family, FamilySettings())
            self.set_rules(family)
        for n in range(1, 5):
            self.state.set_link(Link(n, f"e{n}", bytes([2, 0, 0, 0, 0, n])))
            self.state.ports.put(n, Port(n))
            for family in Family:
                self.state.set_link_settings(n, family, LinkSettings())
                neighbour = Neighbour(bytes([2, 0, 0, 0, 1, n]))
                self.state.neighbours.put((n, self.hop(n, family).gateway), neighbour)

    @staticmethod
    def hop(n, family=Family.IPV4, weight=1):
        gateway = f"10.0.{n}.2" if family is Family.IPV4 else f"fc00:{n}::2"
        return Hop(n, packed(gateway), weight=weight)

    def set_rules(self, family, *rules):
        built_in = Rule(0, table=LOCAL_TABLE), Rule(32766, table=MAIN_TABLE)
        self.state.rules.put(family, tuple(sorted((*built_in, *rules), key=lambda r: r.priority)))

    def change_link(self, n, **changes):
        self.state.set_link(dataclasses.replace(self.state.links[n], **changes))

    def add(self, text, *links, table=MAIN_TABLE, source=None, **fields):
        destination = prefix.parse(text)
        family = Family.of(destination[:-1])
        hops = tuple(self.hop(n, family) for n in links)
        route = Route(hops=hops, source=prefix.parse(source) if source else b"", **fields)
        self.state.routes.add((family, table), destination, route)
        return (family, table), destination, route

    def step(self, limit=1 << 30):
        """One round. Returns how many entries it wrote."""
        before = self.sync.writes
        changes = self.fib.update(limit)
        afresh = self.fib.take_renumbered()
        asyncio.run(self.sync.apply(changes, behind=self.fib.behind, afresh=afresh))
        return self.sync.writes - before

    def check_against_a_fresh_translation(self):
        state = KernelState()
        for mine, theirs in zip(state.dumped_stores(), self.state.dumped_stores(), strict=True):
            mine.become(theirs)
        for mine, theirs in zip(state.learned_stores(), self.state.learned_stores(), strict=True):
            mine.become(theirs)
        state.ports.become(self.state.ports)
        for key, table in self.state.routes.tables.items():
            assert state.routes.insert_all(key, list(table), list(table.values()))
        fresh = Translator(state, self.config, self.fib.graph.ids.clone())
        fresh.inherit(self.fib.inheritance())
        fresh.update()
        wanted = Compressor().update_all(fresh.entries()) if self.compresses else fresh.entries()
        assert self.sync.installed == {s: e for s, e in wanted.items() if e}
        assert self.fib.graph.nodes.keys() == fresh.graph.nodes.keys()
        assert self.fib.graph.warnings == fresh.graph.warnings

    def without(self, features):
        """Must come before the first step."""
        self.config = dataclasses.replace(self.config, features=self.config.features & ~features)
        self.fib = Translator(self.state, self.config)

    def fate(self, destination, source="", link=4):
        """The share of each egress port or reason, by the entries that are installed."""
        to = packed(destination)
        mac = int.from_bytes(self.state.links[link].mac, "big")
        key = InterfaceKey(0, tables.ETHER_TYPES[Family.of(to)], mac)
        admitted = self.sync.installed.get((tables.INTERFACES, link), {}).get(key)
        if admitted is None:
            return {"not_routed": 1}
        trace = Trace(self.sync.installed, to, packed(source) if source else b"")
        trace.follow(admitted)
        shares = Counter()
        for each in trace.branches:
            out = each.outcome
            shares[out.port if isinstance(out, Forward) else out.reason.label] += each.share
        return dict(shares)


@pytest.fixture
def model():
    return Model()


@pytest.fixture(params=[False, True], ids=["plain", "compressed"])
def either_model(request):
    """A module runs its tests with and without compression by making this its `model`."""
    return Model(compresses=request.param)
