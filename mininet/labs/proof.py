"""Proving by counters who forwarded.

Linux forwards whatever a data plane punts, so a packet that arrives proves nothing. A step holds
only if each data plane counted what it should, and no router's kernel forwarded at all.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape

from labs.network import Network

Expected = int | range


class Disproved(Exception):
    """The lab did not do what a step claims."""


class Proof:
    """What a step works with: it changes the lab, counts its traffic, and shows both."""

    def __init__(self, network: Network, console: Console) -> None:
        self.network = network
        self._console = console

    def say(self, text: str) -> None:
        self._console.print(f"    {escape(text)}")

    def ip(self, node: str, command: str) -> None:
        """Types a command as an operator would, and waits until the data planes follow."""
        self._console.print(f"    [cyan]{node}# ip {escape(command)}[/]")
        self.network.nodes[node].run(f"ip {command}")
        self.network.wait()

    @contextmanager
    def forwarded(self, what: str, **expected: Expected) -> Iterator[dict[str, int]]:
        """Checks each router's count of the block's traffic. One that is not named must see none.

        The yielded dictionary holds the counts once the block has ended.
        """
        counts: dict[str, int] = {}
        planes_before, kernels_before = self._read()
        yield counts
        planes, kernels = self._read()
        counts.update(_growth(planes_before, planes))
        by_kernel = _growth(kernels_before, kernels)

        shown = "  ".join(f"{name} {count:<4}" for name, count in counts.items())
        self.say(f"{what:<38} data plane: {shown}  kernels: {sum(by_kernel.values())}")
        for name, count in by_kernel.items():
            if count:
                raise Disproved(f"the kernel of {name} forwarded {count} packets")
        for name, count in counts.items():
            _check(name, count, expected.get(name, 0))

    def _read(self) -> tuple[dict[str, int], dict[str, int]]:
        routers = self.network.routers.items()
        return (
            {name: router.forwarded() for name, router in routers},
            {name: router.namespace.kernel_forwarded() for name, router in routers},
        )


def _growth(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    return {name: after[name] - before[name] for name in after}


def _check(router: str, count: int, expected: Expected) -> None:
    if isinstance(expected, range):
        held, wanted = count in expected, f"{expected[0]} to {expected[-1]}"
    else:
        held, wanted = count == expected, str(expected)
    if not held:
        raise Disproved(f"the data plane of {router} forwarded {count} packets, not {wanted}")
