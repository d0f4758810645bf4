"""Proves by counters who forwarded a step's packets.

Linux forwards whatever a data plane punts, so a packet that arrives proves nothing. A step holds
only if each data plane counted what it should, and no kernel behind one forwarded at all. A plain
Linux router's count is its kernel's.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape

from labs.network import Network

Expected = int | range
# Linux answers these with an ICMP error, and forwards nothing.
_REFUSALS = ("unreachable", "prohibit")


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
        self.type(node, f"ip {command}")

    def type(self, node: str, command: str) -> None:
        """Types a command as an operator would, and waits until the data planes follow."""
        self._console.print(f"    [cyan]{node}# {escape(command)}[/]")
        self.network.nodes[node].run(command)
        self.network.wait()

    def show(self, node: str, command: str) -> str:
        self._console.print(f"    [cyan]{node}# {escape(command)}[/]")
        answer = self.network.nodes[node].run(command).stdout
        for line in answer.splitlines():
            self.say(f"  {line.rstrip()}")
        return answer

    @contextmanager
    def forwarded(self, what: str, /, **expected: Expected) -> Iterator[dict[str, int]]:
        """Checks each router's count of the block's traffic. One that is not named must see none.

        The yielded dictionary holds the counts once the block has ended.
        """
        counts: dict[str, int] = {}
        planes_before, kernels_before = self._read()
        yield counts
        planes, kernels = self._read()
        counts.update(_growth(planes_before, planes))
        by_kernel = _growth(kernels_before, kernels)

        plain = {name: by_kernel.pop(name) for name in kernels if name not in planes}
        line = f"{what:<38} data plane: {_show(counts)}  kernels: {sum(by_kernel.values())}"
        self.say(f"{line}  plain Linux: {_show(plain)}" if plain else line)
        for name, count in by_kernel.items():
            if count:
                raise Disproved(f"the kernel of {name} forwarded {count} packets")
        for name, count in counts.items():
            _check(f"the data plane of {name}", count, expected.get(name, 0))
        for name, count in plain.items():
            _check(name, count, expected.get(name, 0))
        counts.update(plain)

    def all_offloaded(self) -> None:
        """Checks that no route leads to a punt, but those that refuse packets."""
        for name, router in self.network.routers.items():
            routes = router.status()["routes"]
            punted = {
                why: n for why, n in routes["punted_by_reason"].items() if why not in _REFUSALS
            }
            self.say(f"{name} on {router.target}: {routes['offloaded']} routes offloaded")
            if punted:
                raise Disproved(f"{name} punts routes: {punted}")

    def _read(self) -> tuple[dict[str, int], dict[str, int]]:
        network = self.network
        return (
            {name: router.processes.forwarded() for name, router in network.routers.items()},
            {name: network.nodes[name].kernel_forwarded() for name in network.plan.routers},
        )


def _show(counts: Mapping[str, int]) -> str:
    return "  ".join(f"{name} {count:<4}" for name, count in counts.items())


def _growth(before: Mapping[str, int], after: Mapping[str, int]) -> dict[str, int]:
    return {name: after[name] - before[name] for name in after}


def _check(who: str, count: int, expected: Expected) -> None:
    if isinstance(expected, range):
        matches, wanted = count in expected, f"{expected[0]} to {expected[-1]}"
    else:
        matches, wanted = count == expected, str(expected)
    if not matches:
        raise Disproved(f"{who} forwarded {count} packets, not {wanted}")
