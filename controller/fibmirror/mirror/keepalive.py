"""Refreshes neighbours, buckets and stations as their traffic would in the kernel."""

import time
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

from fibmirror.kernel.buckets import Buckets
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Neighbour, Reachability
from fibmirror.mirror.buckets import Resilience
from fibmirror.mirror.poller import PollStep
from fibmirror.mirror.stations import StationRefresher
from fibmirror.netlink import asking, neighbours
from fibmirror.pipeline.declaration import Entries
from fibmirror.pipeline.tables import ADJACENCIES
from fibmirror.process.pacing import portions
from fibmirror.sync.target import Device
from fibmirror.translate.adjacencies import Adjacency
from fibmirror.translate.translator import Translator

# The kernel needs three seconds to give up on a neighbour.
_RETRY_SECONDS = 5
_PROBES_AT_ONCE, _PROBES_IN_A_STEP = 500, 50


class _NeighbourProbe(NamedTuple):
    link: int
    address: bytes
    creates: bool  # so that a failed entry which the kernel has collected is made again at once


class Keepalive:
    def __init__(self, state: KernelState, device: Device) -> None:
        self._state = state
        self._device = device
        self._resilience = Resilience(state)
        self._stations = StationRefresher(state, device)
        self._not_before: dict[_NeighbourProbe, float] = {}
        self._ids: set[int] = set()
        self._next_host = 0

    async def due(self, fib: Translator, installed: Entries) -> list[PollStep]:
        """Resolves gateways, probes the stale neighbours that packets use, and moves buckets."""
        now = time.monotonic()
        self._not_before = {each: due for each, due in self._not_before.items() if due > now}
        state = self._state
        unresolved, stale, lanes = [], {}, {}
        adjacencies = fib.graph.instances(Adjacency)
        for recipe, node in adjacencies:
            is_installed = (ADJACENCIES, node.id) in installed
            if recipe.group and is_installed:
                lanes[node.id] = recipe
            neighbour = state.neighbours.get((recipe.link, recipe.address))
            probe = _NeighbourProbe(recipe.link, recipe.address, neighbour is None)
            if probe in self._not_before or not self._can_probe(probe):
                continue
            if not (neighbour and neighbour.mac):
                unresolved.append(probe)
            elif neighbour.reachability is Reachability.STALE and is_installed:
                stale[node.id] = probe
        buckets = dict(state.buckets)
        # Asking clears a mark, which the next holder of a freed id would otherwise inherit.
        before, self._ids = self._ids, {node.id for _, node in adjacencies}
        freed, fib.hosts.released = before - self._ids | fib.hosts.released, set()
        used = await self._device.used_adjacencies({*stale, *lanes, *freed})
        self._resilience.note((lanes[number] for number in used & lanes.keys()), now)
        gateways = [*(stale[number] for number in used & stale.keys()), *unresolved]
        hosts = islice(await self._used_hosts(fib, installed), _PROBES_AT_ONCE)
        chosen = list(dict.fromkeys([*gateways, *hosts]))[:_PROBES_AT_ONCE]
        self._not_before |= dict.fromkeys(chosen, now + _RETRY_SECONDS)
        steps: list[PollStep] = [
            partial(self._probe, some) for some in portions(chosen, _PROBES_IN_A_STEP)
        ]
        if state.own_buckets or state.unweighed or lanes:
            steps.insert(0, partial(self._rebalance, buckets, now))
        return steps + await self._stations.due(fib, now)

    async def _used_hosts(self, fib: Translator, installed: Entries) -> Iterator[_NeighbourProbe]:
        """Runs no Python for a stale host that is idle. A slow device is asked in turns."""
        stale, most = fib.hosts.stale, self._device.adjacencies_in_a_poll
        asked: Collection[int] = stale
        if len(stale) > most:
            start = self._next_host if self._next_host < len(stale) else 0
            asked, self._next_host = set(islice(stale, start, start + most)), start + most
        used = await self._device.used_adjacencies(asked) if asked else ()
        probes = (_NeighbourProbe(*stale[n], False) for n in used if (ADJACENCIES, n) in installed)
        return (each for each in probes if each not in self._not_before and self._can_probe(each))

    async def _rebalance(self, noted: dict[int, Buckets], now: float) -> None:
        self._resilience.rebalance(noted, now)

    async def _probe(self, probes: list[_NeighbourProbe]) -> None:
        resolving = await asking.in_thread(
            lambda channel: [x for x in probes if neighbours.probe(channel, x.link, x.address)]
        )
        # From now on Linux steers groups round it, so they need not be punted while it is silent.
        for probe in filter(self._can_probe, resolving):
            if (key := (probe.link, probe.address)) not in self._state.neighbours:
                self._state.neighbours.put(key, Neighbour(b"", Reachability.RESOLVING))

    def _can_probe(self, probe: _NeighbourProbe) -> bool:
        state = self._state
        link = state.links.get(probe.link)
        live = link is not None and link.up and link.carrier
        return live and (probe.link, probe.address) not in state.own_addresses
