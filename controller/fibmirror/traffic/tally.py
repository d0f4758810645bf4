"""Defines counts of packets and bytes, and keeps totals of counters whose ids come and go."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from fibmirror.kernel.prefix import Prefix

K = TypeVar("K", bound=Hashable)


class Tally(NamedTuple):
    """A frame's bytes are from its destination MAC to its end, without the FCS."""

    packets: int = 0
    bytes: int = 0

    def plus(self, other: "Tally") -> "Tally":
        return Tally(self.packets + other.packets, self.bytes + other.bytes)


_NOTHING = Tally()


class Traffic(NamedTuple):
    """What the data plane has forwarded. Links are given by their indexes."""

    received: Mapping[int, Tally]
    sent: Mapping[int, Tally]
    by_neighbour: Mapping[tuple[int, bytes], Tally]  # by link and address
    by_sid: Mapping[tuple[int, Prefix], Tally]  # by table and prefix
    has_bytes: bool  # without it, only the packets of `received` and `by_sid` are counted


class Totals(Generic[K]):
    """Several ids may count for one owner. Its total never falls while it has any of them."""

    def __init__(self) -> None:
        self.by_owner: dict[K, Tally] = {}
        self._owners: dict[int, K] = {}
        self._last: dict[int, Tally] = {}
        self._released: set[int] = set()

    def note_release(self, numbers: Iterable[int]) -> None:
        """What these have counted by the next reading is not credited to a new owner."""
        self._released.update(numbers)

    def note_clearing(self) -> None:
        self._last = {}

    def add(self, owners: Mapping[int, K], counts: Mapping[int, Tally]) -> None:
        """What an id has counted with no owner, now or at the last reading, is nobody's.

        It may run in a thread while releases and clearings are noted.
        """
        released, self._released, lasts = self._released, set(), self._last
        totals = {owner: self.by_owner.get(owner, _NOTHING) for owner in owners.values()}
        for number, count in counts.items():
            if count != (last := lasts.get(number, _NOTHING)):
                if count.packets < last.packets:
                    last = _NOTHING  # the counter was cleared
                # Bytes that are read from several counters may be ahead for a moment.
                gained = Tally(count.packets - last.packets, max(count.bytes - last.bytes, 0))
                lasts[number] = last.plus(gained)
                before = self._owners.get(number)
                owner = before if number in released else owners.get(number, before)
                if owner is not None and owner in totals:
                    totals[owner] = totals[owner].plus(gained)
        self.by_owner, self._owners = totals, dict(owners)
