"""Decides when to poll for the changes to routes that send no netlink event.

Anyone's packets can trigger a poll, so polls are limited to a small share of the time.
"""

import time

from fibmirror.netlink import exceptions, lifetimes, siblings
from fibmirror.netlink.asking import Requests, ask
from fibmirror.netlink.framing import Netlink
from fibmirror.netlink.icmp import Hint, IcmpListener
from fibmirror.netlink.reader import Reader

_LEAST_PAUSE, _PAUSE_FOR_WORK = 0.01, 20
_SIBLINGS_AT_ONCE = 100
_MAX_HINTS = 256


class Unannounced:
    def __init__(self, reader: Reader) -> None:
        self.listener = IcmpListener()
        self.exceptions = exceptions.ExceptionCache(reader.state)
        self.not_before = 0.0
        self._reader = reader
        self._advertised: set[int] = set()
        self._recent: set[Hint] = set()
        self._is_retrying = False
        self._missed_some = False

    def read_hints(self) -> None:
        hints, flooded = self.listener.read()
        self._missed_some |= flooded
        for hint in hints:
            self._take(hint)
            if len(self._recent) < _MAX_HINTS:
                self._recent.add(hint)

    def _take(self, hint: Hint) -> None:
        if hint.destination:
            self._missed_some |= not self.exceptions.add_candidate(hint)
        else:
            self._advertised.add(hint.link)
            self._reader.stale_lifetimes = True

    @property
    def has_work(self) -> bool:
        reader = self._reader
        return bool(reader.stale_lifetimes or reader.stale_siblings or self.exceptions.candidates)

    @property
    def is_due(self) -> bool:
        return self.has_work and time.monotonic() >= self.not_before

    def poll(self, *, thorough: bool) -> Requests[None]:
        # A raw socket gets its copy before the kernel acts, so the first query may be too early.
        while self._recent:
            self._take(self._recent.pop())
        self._reader.stale_lifetimes |= bool(self._reader.mutable_protocols)
        if thorough:
            if self._missed_some or not self.listener.sockets:
                self._missed_some = False
                for hint in (yield from ask(lambda _: exceptions.dump())):
                    self._take(hint)
            self.read_hints()
            self.exceptions.recheck_oldest()
            self.not_before = 0

    def fetch(self, channel: Netlink) -> Requests[None]:
        """`channel` is for route lookups, which need no lock."""
        reader = self._reader
        # An advertisement also sets the link's own MTU and hop limit.
        reader.stale_links |= self._advertised
        self._advertised.clear()
        spent = (yield from lifetimes.refresh(reader)) if reader.stale_lifetimes else 0
        # An answer that events overtook is asked for again at once, since `wait` may depend on it.
        self._is_retrying = reader.stale_lifetimes and not self._is_retrying
        began = time.thread_time()
        for _ in range(min(len(reader.stale_siblings), _SIBLINGS_AT_ONCE)):
            siblings.learn(channel, reader, *reader.stale_siblings.pop())
        self.exceptions.check(channel)
        spent += time.thread_time() - began
        if not self._is_retrying:
            self.not_before = time.monotonic() + max(_LEAST_PAUSE, _PAUSE_FOR_WORK * spent)
