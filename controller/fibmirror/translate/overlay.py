"""Shows the translation the links that have failed before the kernel knows of it.

A switch reports a port's failure first, and the kernel's events follow only once it has been told.
Meanwhile the translation reads links and nexthop objects as the kernel is about to leave them. The
`KernelState` underneath is never changed, so routes can still come and go by the kernel's rules.
"""

from collections.abc import Hashable, Set
from dataclasses import replace
from typing import TypeVar, cast

from fibmirror.kernel.state import KernelState
from fibmirror.kernel.store import Topic, TrackedDict
from fibmirror.process import pacing
from fibmirror.process.pacing import Steps

_AT_ONCE = 500

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class FailureOverlay:
    def __init__(self, state: KernelState) -> None:
        self.changed: set[Topic] = set()  # what reads differently since the last translation
        self._state = state
        self._version = 0
        self._failed_ports: Set[str] = frozenset()
        self._made_for: object = None  # the ports, and the versions of the links and the objects
        self._values: dict[Topic, object] = {}  # None hides the kernel's value

    @property
    def version(self) -> int:
        """Grows whenever a link, a nexthop or a neighbour reads differently."""
        state = self._state
        return self._version + sum(
            x.version for x in (state.links, state.nexthops, state.neighbours)
        )

    def get(self, store: TrackedDict[K, V], key: K) -> V | None:
        if self._values and (store.name, key) in self._values:
            return cast(V | None, self._values[store.name, key])
        return store.get(key)

    def set_failed_ports(self, names: Set[str]) -> Steps[None]:
        """They and the links on them have no carrier, until a later call leaves them out."""
        self._failed_ports = frozenset(names)
        return self.refresh()

    def refresh(self) -> Steps[None]:
        """Must follow a change to the state, before the overlay is read again."""
        made_for = self._failed_ports, self._state.links.version, self._state.nexthops.version
        if made_for == self._made_for or not (self._failed_ports or self._values):
            self._made_for = made_for
            return
        old, new = self._values, (yield from self._consequences())
        changed = old.keys() ^ new.keys()

        def compare(topic: Topic) -> None:
            # A value that is equal must stay the same object, for those who compare identities.
            if old[topic] == new[topic]:
                new[topic] = old[topic]
            else:
                changed.add(topic)

        yield from pacing.for_each(old.keys() & new.keys(), compare, _AT_ONCE)
        self.changed |= changed
        self._values, self._made_for = new, made_for
        self._version += bool(changed)

    def _consequences(self) -> Steps[dict[Topic, object]]:
        links, nexthops = self._state.links, self._state.nexthops
        ports = {link.index for link in links.values() if link.name in self._failed_ports}
        on_ports = ports | {link.index for link in links.values() if link.lower in ports}
        failed = {
            link.index: replace(link, carrier=False)
            for link in links.values()
            if link.carrier and not on_ports.isdisjoint((link.index, link.lower))
        }
        values: dict[Topic, object] = {(links.name, index): x for index, x in failed.items()}
        if failed:
            left = yield from self._state.nexthops_without(self._state.nexthops_on(failed))
            values.update(((nexthops.name, number), each) for number, each in left.items())
        return values
