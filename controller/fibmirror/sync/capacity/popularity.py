"""Scores prefixes by their recent share of the traffic, and says which of them to keep.

A score is a count of samples that decays. The clock is the samples themselves, so nothing changes
while there is no traffic, and the sampling rate does not matter. The clock's unit is the *window*,
in which a score falls by a factor of e. It grows with the room, since a larger table has to tell
rarer prefixes apart.
"""

from collections.abc import Container, Iterator, Mapping
from heapq import nlargest
from itertools import islice
from math import exp, log, sqrt
from typing import NamedTuple

from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.prefix_map import PrefixMap

_WINDOW_FOR_AN_ENTRY, _LEAST_WINDOW = 26, 15_000
# This bounds the memory, for the kept prefixes and for each generation of the others.
_MOST_PREFIXES = 340_000
_MOST_CANDIDATES = 2000
# A prefix has fallen silent once it has missed this many samples, and this much of a window.
_MISSED, _LEAST_SILENCE = 8, 0.1
_COLD, _HINT, _INHERITED = 1 / 64, 1 / 8, 2
# The victims of a step are the coldest of this many kept prefixes for each that may move.
_VISITS, _LEAST_VISITS = 10, 64
# In windows: how long a *rare* prefix goes without a sample, and how often those are counted.
_RARE, _PERIOD = 0.04, 0.01
_UPHEAVAL_AGE = 3

# The logarithm of the score plus the age, which does not change as it decays, and the last sample.
# They are the real and imaginary parts, since tuples would have the collector scan every shard.
_Record = complex


class Swap(NamedTuple):
    leaving: list[Prefix]
    coming: list[Prefix]  # the busiest first


def _to_displace(score: float) -> float:
    """The lead damps swaps by chance. It is less at low scores, where samples are slow to come."""
    return max(1.1 * score + 0.7, 1.5 * score - 1.5)


class Popularity:
    def __init__(self) -> None:
        self.kept: PrefixMap[_Record] = PrefixMap()
        self._unvisited: Iterator[Prefix] = iter(())
        self._room = 0
        self._clock = self._age = self._swapped_at = 0.0
        self._sees_hits = True
        # The others are in two generations, so that the oldest can be forgotten without a search.
        self._young: PrefixMap[_Record] = PrefixMap()
        self._old: PrefixMap[_Record] = PrefixMap()
        self._candidates: set[Prefix] = set()
        self._rare_hits, self._usual_rare_hits, self._counted_at = 0, 0.0, 0.0

    def resize(self, room: int) -> int:
        """Returns how many of the kept prefixes are too many."""
        self._room = min(room, _MOST_PREFIXES)
        return max(len(self.kept) - self._room, 0)

    def count(self, samples: Mapping[Prefix, int], *, sees_hits: bool) -> None:
        """Without `sees_hits` they are punts, which a prefix draws only while it is left out."""
        self._sees_hits = sees_hits
        span = sum(samples.values()) / max(_WINDOW_FOR_AN_ENTRY * self._room, _LEAST_WINDOW)
        self._clock = now = self._clock + span
        self._age = age = self._age + span
        if len(self._candidates) > _MOST_CANDIDATES:
            self._candidates.clear()
        kept, young, old = self.kept, self._young, self._old
        for key, number in samples.items():
            if record := kept.get(key):
                self._rare_hits += now - record.imag > _RARE
                kept[key] = _Record(log(exp(record.real - age) + number) + age, now)
                continue
            record = young.get(key) or old.get(key)
            score = exp(record.real - age) + number if record else number
            if not sees_hits:
                # The score will get nothing more once it is kept, so it is set from the pace.
                pace = 1 / (now - record.imag + span) if record else 0
                score = max(score, max(pace, (number - 1) / span) / 4)
            young[key] = _Record(log(score) + age, now)
            self._candidates.add(key)
        if len(young) >= min(max(4 * self._room, 4096), _MOST_PREFIXES):
            self._old, self._young = young, PrefixMap()
        if sees_hits and now - self._counted_at >= _PERIOD:
            self._notice_upheaval()

    @property
    def has_room(self) -> bool:
        return len(self.kept) < self._room

    def hint(self, key: Prefix) -> None:
        """For a punt beside the samples. It can take a free place, and no prefix's."""
        if key not in self.kept and len(self._candidates) < _MOST_CANDIDATES:
            self._candidates.add(key)

    def keep(self, key: Prefix, *, inherited: bool = False) -> None:
        unknown = _Record(log(_INHERITED if inherited else _HINT) + self._age, self._clock)
        self.kept[key] = self._young.pop(key, self._old.get(key, unknown))

    def drop(self, key: Prefix) -> None:
        self._young[key] = _Record(self.kept.pop(key).real, self._clock)

    def swap(self, most: int) -> Swap:
        """Up to `most` each way, among the prefixes that were seen since it was last asked."""
        if not self._candidates and self._clock == self._swapped_at:
            return Swap([], [])
        self._swapped_at = self._clock
        scored = ((self._score_of_candidate(key), key) for key in self._candidates)
        best, self._candidates = nlargest(most, scored), set()
        free = self._room - len(self.kept)
        victims = self._visit(max(_VISITS * most, _LEAST_VISITS) if len(best) > free else most)
        swap = Swap([], [key for _, key in best[:free]])
        for (score, key), (low, victim) in zip(best[free:], victims, strict=False):
            if score <= _to_displace(low):
                break
            swap.coming.append(key)
            swap.leaving.append(victim)
        swap.leaving.extend(key for low, key in victims[len(swap.leaving) : most] if low < _COLD)
        return swap

    def coldest(self, number: int, among: Container[Prefix]) -> list[Prefix]:
        """That many which are colder than most, or as many as there are."""
        visits = _VISITS * (number + _VISITS)
        while True:
            found = [key for _, key in self._visit(visits) if key in among]
            if len(found) >= number or visits >= len(self.kept):
                return found[:number]
            visits *= 4

    def _score_of_candidate(self, key: Prefix) -> float:
        record = self._young.get(key) or self._old.get(key)
        return exp(record.real - self._age) if record else _HINT

    def _visit(self, number: int) -> list[tuple[float, Prefix]]:
        """The next few kept prefixes in turn, with their scores, the coldest first."""
        keys, found = set(islice(self._unvisited, number)), []
        if len(keys) < number or number >= len(self.kept):
            self._unvisited = iter(self.kept)
            rest = number if number >= len(self.kept) else number - len(keys)
            keys.update(islice(self._unvisited, rest))
        for key in keys:
            if (record := self.kept.get(key)) is None:
                continue
            level, seen = record.real, record.imag
            score, idle = exp(level - self._age), self._clock - seen
            if idle > _LEAST_SILENCE and score * idle > _MISSED and self._sees_hits:
                score = 0.25 / idle
            found.append((score, key))
        return sorted(found)

    def _notice_upheaval(self) -> None:
        """Ages all scores at once if the rare prefixes that are kept have lost half their samples.

        It would take minutes to learn that of any one of them, and takes seconds for all together.
        """
        hits = self._rare_hits * _PERIOD / (self._clock - self._counted_at)
        usual, self._rare_hits, self._counted_at = self._usual_rare_hits, 0, self._clock
        if hits < usual / 2 and usual - hits > 5 * sqrt(usual):
            self._age += _UPHEAVAL_AGE
            self._usual_rare_hits = 0
        else:
            self._usual_rare_hits += (hits - usual) / 8
