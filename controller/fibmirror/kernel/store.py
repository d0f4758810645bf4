"""Provides a dictionary that reports which of its keys changed."""

from collections.abc import Hashable, Mapping
from itertools import repeat
from typing import TypeVar, cast

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

Topic = tuple[str, Hashable]


class TrackedDict(dict[K, V]):
    """Write to it only through these methods, which add a topic for each real change."""

    def __init__(self, name: str, changed: set[Topic]) -> None:
        super().__init__()
        self.name = name
        self.version = 0  # counts the changes
        self._changed = changed

    def put(self, key: K, value: V | None) -> None:
        """Sets a key, or with None removes it."""
        if self.get(key) == value:
            return
        if value is None:
            del self[key]
        else:
            self[key] = value
        self.touch(key)

    def put_all(self, changes: Mapping[K, V | None]) -> None:
        """As `put`, for many changes that are all known to be real."""
        self.update(cast(Mapping[K, V], changes))
        for key in [key for key, value in changes.items() if value is None]:
            del self[key]
        self.version += len(changes)
        self._changed.update(zip(repeat(self.name), changes))

    def touch(self, key: K) -> None:
        """Reports a value that was changed in place."""
        self.version += 1
        self._changed.add((self.name, key))

    def become(self, other: Mapping[K, V]) -> None:
        for key in self.keys() | other.keys():
            self.put(key, other.get(key))
