"""Tracks which buckets of resilient groups are busy, and moves the idle ones as Linux would."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from fibmirror.kernel import buckets
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Nexthop
from fibmirror.translate.adjacencies import LANES, Adjacency


class Resilience:
    def __init__(self, state: KernelState) -> None:
        self._state = state
        # For each group, when a packet last went to a neighbour from a lane of its buckets.
        self._used: defaultdict[int, dict[tuple[int, bytes, int], float]] = defaultdict(dict)
        self._unbalanced_since: dict[int, float] = {}

    def note(self, used: Iterable[Adjacency], now: float) -> None:
        for each in used:
            if each.group:
                self._used[each.group][each.link, each.address, each.lane] = now

    def rebalance(self, noted: dict[int, buckets.Buckets], now: float) -> None:
        """`noted` has the kernel's tables as they were before the last reading of the traffic."""
        state = self._state
        for number in self._used.keys() - state.own_buckets.keys():
            del self._used[number]
        since, self._unbalanced_since = self._unbalanced_since, {}
        for number, kernel in noted.items():
            group = state.nexthops.get(number)
            if group is None or state.buckets.get(number) != kernel:
                continue
            own = buckets.without_lost(state.own_buckets.get(number), kernel, dict(group.members))
            began = since.get(number, now)
            forced = 0 < group.unbalanced_timer <= now - began
            busy = self._busy(number, group, own, now) if own != kernel else set()
            own = buckets.rebalanced(own, kernel, busy, forced=forced)
            if Counter(own) != Counter(kernel):
                self._unbalanced_since[number] = began
            state.own_buckets.put(number, own if group.idle_timer else None)
            state.unweighed.discard(number)
        state.unweighed &= state.buckets.keys()
        for number in state.own_buckets.keys() - state.nexthops.keys():
            state.own_buckets.put(number, None)

    def _busy(self, number: int, group: Nexthop, own: buckets.Buckets, now: float) -> set[int]:
        used = {key: at for key, at in self._used[number].items() if now - at < group.idle_timer}
        self._used[number] = used
        objects = self._state.nexthops
        hops = {n: objects[n].hop for n, _ in group.members if n in objects}
        return {
            bucket
            for bucket, member in enumerate(own)
            if (hop := hops.get(member)) and (hop.link, hop.gateway, bucket % LANES) in used
        }
