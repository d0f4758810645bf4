"""Opens the Mininet prompt on a running lab."""

import sys
from collections.abc import Callable
from typing import Any

from mininet.cli import CLI
from mininet.log import lg, output, setLogLevel

from fibmirror.mininet.lab.network import Network


class _Prompt(CLI):  # type: ignore[misc]
    def __init__(self, network: Network, after_each: Callable[[], None]) -> None:
        self._after_each = after_each
        super().__init__(network.mininet)

    def postcmd(self, stop: bool, _line: str) -> bool:
        self._after_each()
        return stop

    def waitForNode(self, node: Any) -> None:
        """Mininet passes input on to the running command, which would eat a script's next lines."""
        if self.isatty():
            super().waitForNode(node)
        while node.waiting:
            output(node.monitor())


def run(network: Network, after_each: Callable[[], None] = lambda: None) -> None:
    """Returns at the end of the input."""
    setLogLevel("output")
    for handler in lg.handlers:
        handler.setStream(sys.stdout)
    _Prompt(network, after_each)
