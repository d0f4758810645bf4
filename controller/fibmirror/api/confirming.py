"""Keeps what one routing daemon has asked over FPM, and decides what it is to be told.

zebra writes a route to the kernel before it sends it here. So once the mirror has caught up with
the kernel, the route's fate on the device is known. Nothing that zebra sends is ever installed.
"""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from fibmirror.errors import FibmirrorError
from fibmirror.kernel.prefix_map import PrefixMap
from fibmirror.kernel.values import PROTOCOL_KERNEL, Family
from fibmirror.mirror.snapshot import Snapshot, routes_of
from fibmirror.netlink import fpm
from fibmirror.netlink.fpm import FpmRoute, FpmUpdate
from fibmirror.pipeline.reasons import Reason
from fibmirror.report.offload import OffloadState

MOST_ROUTES = 4_000_000
_FAMILIES = {each.value: each for each in Family}


class Told(IntEnum):
    CONFIRMED = 0
    DOUBTED = 1  # confirmed, and left out at the last review
    REFUSED = 2
    HOPEFUL = 3  # refused, and on the device at the last review
    RESTORED = 4  # refused and then confirmed, while the table has been full


# What a review makes of a route that is left out, and of one that is not. An answer changes at the
# second review, when any write that the first one saw has ended. A restored route stays confirmed,
# or traffic alone would have BGP announce and withdraw routes without end.
_IF_LEFT_OUT = {
    Told.CONFIRMED: Told.DOUBTED,
    Told.DOUBTED: Told.REFUSED,
    Told.HOPEFUL: Told.REFUSED,
}
_IF_HELD = {Told.DOUBTED: Told.CONFIRMED, Told.REFUSED: Told.HOPEFUL, Told.HOPEFUL: Told.RESTORED}
_REFUSALS = Told.REFUSED, Told.HOPEFUL


class Confirmations:
    """A route is a key with its protocol, and is either asked about or has been answered."""

    def __init__(self) -> None:
        self.refused = 0
        self._asked: PrefixMap[int] = PrefixMap()
        self._judging: PrefixMap[int] = PrefixMap()
        self._answered: PrefixMap[tuple[int, Told]] = PrefixMap()
        self._answers: dict[tuple[int, Told], tuple[int, Told]] = {}

    def __len__(self) -> int:
        return len(self._asked) + len(self._judging) + len(self._answered)

    @property
    def has_questions(self) -> bool:
        return bool(self._asked or self._judging)

    def note(self, updates: Iterable[FpmUpdate]) -> None:
        for route, is_added in updates:
            key = _key(route)
            self._judging.pop(key, None)
            self._forget(key)
            # No daemon waits for the routes that Linux makes for its addresses.
            if is_added and route.protocol != PROTOCOL_KERNEL:
                self._asked[key] = route.protocol
            else:
                self._asked.pop(key, None)
        if len(self) > MOST_ROUTES:
            raise FibmirrorError(f"it has sent more than {MOST_ROUTES:,} routes")

    def questions(self) -> Iterator[bytes]:
        """Those so far. They can be answered once the mirror has caught up after this call."""
        if not self._judging:
            self._judging, self._asked = self._asked, PrefixMap()
        return iter(self._judging)

    def answered(self) -> Iterator[bytes]:
        return iter(self._answered)

    def answer(self, keys: Iterable[bytes], snapshot: Snapshot) -> bytes:
        """A route that the kernel lacks gets no answer, and one that has changed again waits."""
        state, replies = OffloadState(snapshot), []
        for key in keys:
            if (protocol := self._judging.pop(key, None)) is None:
                continue
            if not _is_in_kernel(route := _route(key, protocol), snapshot):
                continue
            reason = state.route(route.table, route.destination)
            if reason is Reason.SYNCING:
                self._asked[key] = protocol
                continue
            is_held = reason is not Reason.TABLE_FULL
            self._remember(key, route, Told.CONFIRMED if is_held else Told.REFUSED)
            replies.append(fpm.reply(route, is_offloaded=is_held))
        return b"".join(replies)

    def review(
        self, keys: Iterable[bytes], snapshot: Snapshot, *, is_full: bool
    ) -> tuple[bytes, bool]:
        """The answers that have changed, and whether another review is due."""
        state, replies, is_due = OffloadState(snapshot), [], False
        for key in keys:
            if (answer := self._answered.get(key)) is None:
                continue
            route, told = _route(key, answer[0]), answer[1]
            reason = state.route(route.table, route.destination)
            if reason is Reason.SYNCING:
                is_due |= _is_in_kernel(route, snapshot)
                continue
            now = (_IF_LEFT_OUT if reason is Reason.TABLE_FULL else _IF_HELD).get(told, told)
            if now is Told.RESTORED and not is_full:
                now = Told.CONFIRMED
            if now is not told:
                self._remember(key, route, now)
                is_due |= now in (Told.DOUBTED, Told.HOPEFUL)
            if (now in _REFUSALS) != (told in _REFUSALS):
                replies.append(fpm.reply(route, is_offloaded=told in _REFUSALS))
        return b"".join(replies), is_due

    def _remember(self, key: bytes, route: FpmRoute, told: Told) -> None:
        self._forget(key)
        answer = route.protocol, told
        self._answered[key] = self._answers.setdefault(answer, answer)
        self.refused += told in _REFUSALS

    def _forget(self, key: bytes) -> None:
        if answer := self._answered.pop(key, None):
            self.refused -= answer[1] in _REFUSALS


def _is_in_kernel(route: FpmRoute, snapshot: Snapshot) -> bool:
    found = routes_of(snapshot.kernel, route.table, route.destination)
    return any((each.protocol, each.source) == (route.protocol, route.source) for each in found)


def _key(route: FpmRoute) -> bytes:
    family, table = route.table
    return bytes((family,)) + table.to_bytes(4, "big") + route.destination + route.source


def _route(key: bytes, protocol: int) -> FpmRoute:
    family = _FAMILIES[key[0]]
    middle = 6 + family.size
    return FpmRoute(
        (family, int.from_bytes(key[1:5], "big")), key[5:middle], key[middle:], protocol
    )
