"""Runs updates, faults and traffic from one completed sync to the next, and checks each packet."""

import time
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache

from bench.table import TableFamily
from bench.testbed import WrongAnswer
from bench.updates import Update
from chaos import faults
from chaos.arena import EXITS, FLAPPING, Arena, Feed
from chaos.faults import Fault
from chaos.probes import IN_FLIGHT, ChaosProbe, ProbeSender
from rig.waiting import until

_RATES = {"xdp": 2000, "bmv2": 500}
_DESTINATIONS = 300
_STEP_SECONDS = 0.05
_BURST = 200
_BUSY_EXITS = [f"sink{number}" for number in range(EXITS) if number != FLAPPING]


@dataclass
class EpisodeCounts:
    faults: Counter[Fault] = field(default_factory=Counter)
    updates: int = 0
    packets: int = 0
    protected: int = 0  # on unchanged routes over live links, while the switch was whole
    punted: int = 0
    lost: int = 0


class Episode:
    """Traffic flows for as long as the block lasts, which ends with a completed sync."""

    def __init__(self, arena: Arena, tally: EpisodeCounts, updates: Sequence[Update] = ()) -> None:
        self._arena = arena
        self._tally = tally
        self._updates = updates
        self._fed = 0
        self._whole_until = float("inf")  # the first packet that may have met a restarting switch
        self.flapped = False
        self._destinations = arena.destinations(_DESTINATIONS, updates)
        self._traffic = self._send(_RATES[arena.router.target])
        self.recovery = 0.0  # seconds from the end of the block to the sync

    def _send(self, rate: int) -> ProbeSender:
        return ProbeSender(self._arena.bed, self._destinations, rate, busy_exits=_BUSY_EXITS)

    def __enter__(self) -> "Episode":
        self._traffic.__enter__()
        return self

    def __exit__(self, error: object, *_: object) -> None:
        arena, began = self._arena, time.monotonic()
        try:
            if error:
                return
            arena.recover()
            self.recovery = time.monotonic() - began
            until(self._traffic.covered, "a packet to each destination", 120)
        finally:
            self._traffic.__exit__()
        self._check(self._traffic.probes)
        arena.history.synced()
        # Now there is one right state, and the data plane must forward everything by it.
        self._whole_until, self.flapped = float("inf"), False
        before = arena.punted_for_room()
        with self._send(5000) as sweep:
            until(sweep.covered, "a packet to each destination", 120)
        self._check(sweep.probes)
        punted, for_room = sum(x.punted for x in sweep.probes), arena.punted_for_room() - before
        if arena.overflows and not 0 < punted == for_room < len(sweep.probes):
            raise WrongAnswer(
                f"a full table should punt some packets and only for that reason, but of "
                f"{len(sweep.probes)} it punted {punted}, and counted {for_room} as table_full"
            )

    def play(self, script: Sequence[Fault], seconds: float) -> None:
        """Spreads the updates evenly over the time, and the faults at random."""
        chance = self._arena.chance
        moments = sorted(chance.random() for _ in script)
        with closing(Feed(self._arena)) as feed:
            for fault, start, end in zip(script, [0, *moments], moments, strict=False):
                self._pass(feed, (end - start) * seconds, end)
                self.cause(fault, feed)
            self._pass(feed, (1 - max(moments, default=0)) * seconds, 1)

    def gateways_in_use(self, family: TableFamily) -> set[int]:
        """Those that the next round of packets to every destination leaves for."""
        probes, first = self._traffic.probes, len(self._traffic.probes)
        last = first + len(self._destinations)
        until(lambda: any(each.gateways for each in probes[last:]), "a round of packets", 120)
        return {n for each in probes[first:last] if each.family is family for n in each.gateways}

    def _pass(self, feed: Feed, seconds: float, share: float) -> None:
        """Feeds the updates up to that share of them, taking at least that long."""
        goal, deadline = round(share * len(self._updates)), time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > _STEP_SECONDS:
            self._feed(feed, int((goal - self._fed) * _STEP_SECONDS / left))
            time.sleep(_STEP_SECONDS)
        self._feed(feed, goal - self._fed)

    def _feed(self, feed: Feed, count: int) -> None:
        batch = self._updates[self._fed : self._fed + max(count, 0)]
        feed.send(batch)
        self._fed += len(batch)
        self._tally.updates += len(batch)

    def cause(self, fault: Fault, feed: Feed) -> None:
        arena = self._arena
        if fault in (Fault.SIGKILL, Fault.SIGTERM):
            faults.end_controller(arena, fault)
            self._feed(feed, _BURST)
            arena.router.launch()
        elif fault is Fault.SWITCH:
            # The packets that are in the switch go with it.
            self._whole_until = min(self._whole_until, len(self._traffic.probes) - IN_FLIGHT)
            faults.end_switch(arena)
            arena.router.launch()
        elif fault is Fault.OVERRUN:
            self._overrun(feed)
        else:
            self.flapped = True
            arena.cut(pull_cable=fault is Fault.CABLE)
            self._feed(feed, _BURST)
            time.sleep(arena.chance.choice((0, 0.01, 0.1)))
            arena.mend()
        self._tally.faults[fault] += 1

    def _overrun(self, feed: Feed) -> None:
        with faults.shrunken_buffer(self._arena) as events:
            before = events.drops()

            def overran() -> bool:
                if self._fed < len(self._updates):
                    self._feed(feed, _BURST)
                else:
                    feed.send(self._updates[-_BURST:])
                return events.drops() > before

            until(overran, "an event to be lost", 120)

    def _check(self, probes: Sequence[ChaosProbe]) -> None:
        tally, allowed = self._tally, cache(self._arena.history.allowed)
        for number, probe in enumerate(probes):
            gateways, changed = allowed(probe.family, probe.address)
            if probe.mangled:
                raise WrongAnswer(f"{probe} came out as {probe.mangled.hex()}")
            if len(probe.gateways) > 1 or not gateways.issuperset(probe.gateways):
                raise WrongAnswer(
                    f"{probe} left for gateways {probe.gateways}, but since the last sync its "
                    f"route has had only {sorted(gateways)}"
                )
            cut = self.flapped and any(each % EXITS == FLAPPING for each in gateways)
            protected = not (changed or cut or number >= self._whole_until)
            # Covers move as other routes come and go.
            if protected and ((probe.punted and not self._arena.overflows) or not probe.gateways):
                outcome = "punted" if probe.punted else "lost"
                ago = time.monotonic() - probe.sent
                raise WrongAnswer(
                    f"{probe}, whose route did not change, was {outcome} {ago:.2f} s ago"
                )
            tally.packets += 1
            tally.protected += protected
            tally.punted += probe.punted
            tally.lost += not probe.gateways
