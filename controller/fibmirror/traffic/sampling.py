"""Chooses the sampling rate, and keeps the latest samples for `top` and for full tables."""

import time
from collections import deque
from itertools import islice
from typing import NamedTuple

from fibmirror.traffic.copies import Copy

WINDOW_SECONDS = 5
_MOST_KEPT, _MOST_NEW = 20_000, 2000
# With no rate given, `top` starts at this one and then seeks about this many samples a second.
_FIRST_RATE, _SAMPLES_FOR_TOP = 16, 2000
_LINGER_SECONDS = 5
_RAREST = 1 << 20


class Sample(NamedTuple):
    seen: float  # by the monotonic clock
    link: int  # the index of the way in
    copy: Copy


class Window(NamedTuple):
    seconds: float
    samples: list[Sample]


class SamplingStatus(NamedTuple):
    rate: int  # 0 while no samples are taken
    taken: int
    missed: int


class Sampling:
    """Each sample says how many frames it stands for, so a change of rate biases no estimate."""

    def __init__(self, given_rate: int | None, most_in_a_second: int) -> None:
        self._given = given_rate
        self._most = most_in_a_second if given_rate else min(most_in_a_second, _SAMPLES_FOR_TOP)
        self.rate = given_rate or 0
        self._taken = self._unread = self._missed = self._due_at_review = 0
        self._recent: deque[Sample] = deque(maxlen=_MOST_KEPT)
        self._began = self._reviewed = self._asked = time.monotonic()

    def status(self) -> SamplingStatus:
        return SamplingStatus(self.rate, self._taken, self._missed)

    def add(self, sample: Sample) -> None:
        self._taken += 1
        if self.rate:
            self._recent.append(sample)
            self._unread += 1

    def new_samples(self) -> list[Copy]:
        """Those since it was last asked. Also has samples taken for a while, as `window` does."""
        self._ask()
        unread = [
            each.copy for each in islice(reversed(self._recent), min(self._unread, _MOST_NEW))
        ]
        self._unread = 0
        return unread

    def _ask(self) -> float:
        self._asked = now = time.monotonic()
        if not self.rate:
            self.rate, self._began, self._reviewed = _FIRST_RATE, now, now
        return now

    def window(self) -> Window:
        """Also has samples taken for a while, if they are not always."""
        self._forget(now := self._ask())
        is_full = len(self._recent) == _MOST_KEPT
        start = self._recent[0].seen if is_full else max(self._began, now - WINDOW_SECONDS)
        return Window(now - start, list(self._recent))

    def _forget(self, now: float) -> None:
        while self._recent and self._recent[0].seen < now - WINDOW_SECONDS:
            self._recent.popleft()

    def review(self, missed: int) -> None:
        """Samples more rarely than was asked for as long as there would be too many."""
        now, self._missed = time.monotonic(), missed
        due = self._taken + missed
        per_second = (due - self._due_at_review) / max(now - self._reviewed, 0.1)
        self._due_at_review, self._reviewed = due, now
        self._forget(now)
        if not self._given and (not self.rate or now > self._asked + _LINGER_SECONDS):
            self.rate = 0
            self._recent.clear()
        elif per_second > self._most:
            self.rate = min(self.rate << int(per_second / self._most).bit_length(), _RAREST)
        elif 3 * per_second < self._most:
            step = 4 if 12 * per_second < self._most else 2
            self.rate = max(self.rate // step, self._given or 1)
