"""Stores a link's addresses, so that a change costs the same however many there are."""

from collections.abc import Collection, Iterator

from fibmirror.kernel.values import Address


class Addresses(Collection[Address]):
    """One link's addresses of one family. Unlike most tracked values, it changes in place."""

    def __init__(self) -> None:
        self._by_key: dict[tuple[bytes, int, bytes], Address] = {}

    def put(self, address: Address) -> Address | None:
        """Returns the same address as it was before, if it was there."""
        old = self._by_key.get(address.key)
        self._by_key[address.key] = address
        return old

    def pop(self, address: Address) -> Address | None:
        return self._by_key.pop(address.key, None)

    def __contains__(self, address: object) -> bool:
        return isinstance(address, Address) and self._by_key.get(address.key) == address

    def __iter__(self) -> Iterator[Address]:
        return iter(self._by_key.values())

    def __len__(self) -> int:
        return len(self._by_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Addresses) and self._by_key == other._by_key
