"""Keeps a set's elements true, by a dump, by its events and by the clock.

An element that times out sends no event. It is *unsure* from a little before its time, so that
Linux judges its packets, and is removed a little after.
"""

import heapq
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from fibmirror.kernel.nftables import Element, NftSet, number
from fibmirror.netlink.framing import attribute_list, attributes
from fibmirror.netlink.nftables import messages
from fibmirror.netlink.nftables.messages import value_in
from fibmirror.process import pacing

# The elements are aged once a second.
UNSURE_SECONDS = 2
_LIST = 3
_KEY, _DATA, _FLAGS, _EXPIRATION, _EXPRESSION, _KEY_END, _EXPRESSIONS = 1, 2, 3, 5, 7, 10, 11
_INTERVAL_END, _CATCH_ALL = 1, 2


class Listed(NamedTuple):
    """An element as the kernel lists it. An interval of one field is a start and an end."""

    element: Element
    flags: int
    has_own_end: bool
    seconds_left: float | None


def listed(body: bytes) -> Iterator[Listed]:
    for _, nested in attribute_list(attributes(body, messages.HEADER_SIZE).get(_LIST, b"")):
        found = attributes(nested)
        first = value_in(found.get(_KEY, b""))
        if len(found) == 1 and first:
            yield Listed(Element(first, first), 0, False, None)
            continue
        last = value_in(found[_KEY_END]) if _KEY_END in found else first
        data = found.get(_DATA, b"")
        verdict = messages.verdict_in(data) if data else None
        element = Element(first, last, verdict, value_in(data), has_statement(found, _EXPRESSION))
        left = messages.number(found, _EXPIRATION) / 1000 if _EXPIRATION in found else None
        yield Listed(element, messages.number(found, _FLAGS), _KEY_END in found, left)


def has_statement(found: dict[int, bytes], single: int, several: int = _EXPRESSIONS) -> bool:
    """Whether an element, or a set, has any statement but a counter."""
    nested = [each for _, each in attribute_list(found[several])] if several in found else []
    nested += [found[single]] if single in found else []
    return any(messages.name(attributes(each).get(1, b"")) != "counter" for each in nested)


class Ambiguous(Exception):
    """The events do not say what the set now holds, so it must be dumped."""


class ElementKeeper:
    def __init__(self, kept: NftSet, bodies: Iterable[bytes], began: float, ended: float) -> None:
        """From a dump that was taken between those two times."""
        self.set = kept
        self._timers: list[tuple[float, float, bytes]] = []  # when it is unsure, and when gone
        self._deadlines: dict[bytes, float] = {}
        kept.elements, kept.catch_all = {}, None
        for each in self._paired([each for body in bodies for each in listed(body)], whole=True):
            if each.flags & _CATCH_ALL:
                unsure = each.element.unsure or each.seconds_left is not None
                kept.catch_all = each.element._replace(unsure=unsure)
            else:
                kept.elements[self._time(each, began, ended)] = each.element

    @property
    def next_deadline(self) -> float | None:
        return self._timers[0][0] if self._timers else None

    def apply(self, events: Iterable[tuple[int, bytes]], began: float, ended: float) -> None:
        """For one generation's events, which the kernel sent between those two times."""
        added: list[Listed] = []
        for kind, body in events:
            for each in listed(body):
                if each.flags & _CATCH_ALL or len(each.element.first) != self.set.key_size:
                    raise Ambiguous
                if kind == messages.NEW_ELEMENT:
                    added.append(each)
                    continue
                self._add(added, began, ended)
                added = []
                self._remove(each)
        self._add(added, began, ended)

    def _add(self, added: list[Listed], began: float, ended: float) -> None:
        for each in self._paired(added, whole=False):
            self.set.put(self._time(each, began, ended), each.element)

    def _remove(self, each: Listed) -> None:
        """nft always removes an interval's end together with its start."""
        if not each.flags & _INTERVAL_END:
            self._deadlines.pop(key := _key(each), None)
            self.set.put(key, None)

    def age(self, now: float) -> None:
        assert self.set.elements is not None
        while self._timers and self._timers[0][0] <= now:
            due, gone, key = heapq.heappop(self._timers)
            if self._deadlines.get(key) != gone:
                continue
            if due < gone:
                self.set.put(key, self.set.elements[key]._replace(unsure=True))
                heapq.heappush(self._timers, (gone, gone, key))
            else:
                del self._deadlines[key]
                self.set.put(key, None)

    def _time(self, each: Listed, began: float, ended: float) -> bytes:
        """Notes when the element times out, and returns its key."""
        key = _key(each)
        if each.seconds_left is not None:
            self._deadlines[key] = gone = ended + each.seconds_left + UNSURE_SECONDS / 2
            heapq.heappush(self._timers, (began + each.seconds_left - UNSURE_SECONDS, gone, key))
        elif self._deadlines:
            self._deadlines.pop(key, None)
        return key

    def _paired(self, found: list[Listed], *, whole: bool) -> Iterator[Listed]:
        """Gives each start of an interval the next end. In a dump the last one may have none."""
        if not self.set.has_intervals or any(each.has_own_end for each in found):
            yield from found
            return
        # An end comes before a start at the same place.
        found = pacing.in_order(found, lambda x: (x.element.first, not x.flags & _INTERVAL_END))
        size = self.set.key_size
        for place, each in enumerate(found, 1):
            if each.flags & _CATCH_ALL:
                yield each
            elif not each.flags & _INTERVAL_END:
                after = found[place] if place < len(found) else None
                if not (whole or (after and after.flags & _INTERVAL_END)):
                    raise Ambiguous
                end = number(after.element.first) if after else 1 << 8 * size
                element = each.element._replace(last=(end - 1).to_bytes(size, "big"))
                yield Listed(element, 0, False, each.seconds_left)


def _key(each: Listed) -> bytes:
    return each.element.first + each.element.last if each.has_own_end else each.element.first
