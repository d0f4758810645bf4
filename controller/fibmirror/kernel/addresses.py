"""The addresses of each link, kept so that a change costs the same however many there are."""

from collections.abc import Collection, Iterator

from fibmirror.kernel.values import Address


class Addresses(Collection[Address]):
    """One link's addresses of one family. Unlike most values in a Store, it changes in place."""

    def __init__(self) -> None:
        self._held: dict[tuple[bytes, int, bytes], Address] = {}

    def put(self, address: Address) -> Address | None:
        """Returns the same address as it was before, if it was there."""
        old = self._held.get(address.key)
        self._held[address.key] = address
        return old

    def pop(self, address: Address) -> Address | None:
        return self._held.pop(address.key, None)

    def __contains__(self, address: object) -> bool:
        return isinstance(address, Address) and self._held.get(address.key) == address

    def __iter__(self) -> Iterator[Address]:
        return iter(self._held.values())

    def __len__(self) -> int:
        return len(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Addresses) and self._held == other._held
