"""Provides a dictionary that reports which of its keys changed."""

from collections.abc import Hashable, Mapping
from typing import TypeVar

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

    def touch(self, key: K) -> None:
        """Reports a value that was changed in place."""
        self.version += 1
        self._changed.add((self.name, key))

    def become(self, other: Mapping[K, V]) -> None:
        for key in self.keys() | other.keys():
            self.put(key, other.get(key))
