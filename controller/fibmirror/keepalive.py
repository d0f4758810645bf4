"""Keeping neighbours resolved and fresh although their traffic never passes the kernel."""

import time
from functools import partial

from fibmirror.chores import Chore
from fibmirror.fib.adjacencies import Adjacency
from fibmirror.fib.fib import Fib
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Reachability
from fibmirror.linux import neighbours
from fibmirror.linux.netlink import Netlink
from fibmirror.pipeline.tables import ADJACENCIES, Entries
from fibmirror.targets.base import Device

# The kernel needs three seconds to give up on a neighbour.
_RETRY_SECONDS = 5
_PROBES_AT_ONCE = 500


class Keepalive:
    def __init__(self, state: KernelState, device: Device, channel: Netlink) -> None:
        self._state = state
        self._device = device
        self._channel = channel
        self._not_before: dict[Adjacency, float] = {}

    async def due(self, fib: Fib, installed: Entries) -> list[Chore]:
        """Resolving the gateways of routes, and probing the stale neighbours that packets use."""
        now = time.monotonic()
        self._not_before = {each: due for each, due in self._not_before.items() if due > now}
        state = self._state
        unresolved, stale = [], {}
        for recipe, node in fib.graph.instances(Adjacency):
            if recipe in self._not_before or not self._can_probe(recipe):
                continue
            neighbour = state.neighbours.get((recipe.link, recipe.address))
            if neighbour is None or neighbour.reachability is Reachability.FAILED:
                unresolved.append(recipe)
            elif (
                neighbour.reachability is Reachability.STALE and (ADJACENCIES, node.id) in installed
            ):
                stale[node.id] = recipe
        used = [stale[number] for number in await self._device.used_adjacencies(stale)]
        chosen = (used + unresolved)[:_PROBES_AT_ONCE]
        self._not_before |= dict.fromkeys(chosen, now + _RETRY_SECONDS)
        return [partial(neighbours.probe, self._channel, x.link, x.address) for x in chosen]

    def _can_probe(self, adjacency: Adjacency) -> bool:
        state = self._state
        link = state.links.get(adjacency.link)
        live = link is not None and link.up and link.carrier
        return live and (adjacency.link, adjacency.address) not in state.own_addresses
