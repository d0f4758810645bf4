"""Runs a router's controller and switch in a namespace, and drives them from outside."""

import os
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from fibmirror.api.client import Client
from fibmirror.errors import FibmirrorError
from fibmirror.mininet import bmv2, installation
from fibmirror.mininet.namespace import Namespace, stop
from fibmirror.mininet.waiting import until
from fibmirror.process import resident


def open_log(path: Path | None) -> IO[bytes]:
    """Without a path, the file has no name, and so a crash leaves nothing."""
    return path.open("ab+") if path else tempfile.TemporaryFile("ab+")


def read_log(log: IO[bytes]) -> str:
    return os.pread(log.fileno(), os.fstat(log.fileno()).st_size, 0).decode(errors="replace")


class RouterProcesses:
    """Runs a controller, and for BMv2 its switch, in a namespace that the caller owns.

    `ports` maps the name that routes will use to the link that holds the cable. For XDP the two
    are the same. For BMv2 the controller creates the first, and the switch takes the second, as
    the port that `numbers` gives for that name, or else as port 1, 2, ... in order.
    """

    def __init__(
        self,
        namespace: Namespace,
        target: str,
        ports: Mapping[str, str],
        flags: Sequence[str] = (),
        *,
        log: Path | None = None,
    ) -> None:
        self.namespace = namespace
        self.target = target
        self.ports = dict(ports)
        self.numbers: Mapping[str, int] = {}
        self.flags = list(flags)
        self.program: list[str | Path] = [installation.command()]
        self.trace: Path | None = None  # where BMv2 tells what it does with each packet
        self.switch: subprocess.Popen[bytes] | None = None
        self.controller: subprocess.Popen[bytes] | None = None
        self._log = open_log(log)
        with namespace.entered():
            self.api = Client()

    def _numbered(self) -> dict[int, str]:
        return {self.numbers.get(name, place): name for place, name in enumerate(self.ports, 1)}

    def target_flags(self) -> list[str]:
        """The flags that `run` and `detach` share."""
        if self.target == "xdp":
            return ["--target=xdp", *(f"--port={name}" for name in self.ports)]
        ports = [f"--port={name}={n}@{self.ports[name]}" for n, name in self._numbered().items()]
        return ["--target=bmv2", f"--grpc={bmv2.ADDRESS}", *ports]

    def start(self, timeout: float = 300) -> None:
        """Starts whatever is not running, and returns once the kernel is mirrored."""
        self.launch()
        until(self._answers, "the controller to answer", 600)
        self.wait(timeout)

    def launch(self) -> None:
        """Starts whatever is not running, and does not wait for the controller."""
        if self.target == "bmv2" and (self.switch is None or self.switch.poll() is not None):
            links = {number: self.ports[name] for number, name in self._numbered().items()}
            if self.trace:
                with open_log(self.trace) as trace:
                    self.switch = bmv2.start(self.namespace, links, trace, trace=True)
            else:
                self.switch = bmv2.start(self.namespace, links, self._log)
        if self.controller is None or self.controller.poll() is not None:
            command = [*self.program, "run", *self.target_flags(), *self.flags]
            self.controller = self.namespace.start(command, self._log)

    def require_running(self) -> None:
        if self.controller and (status := self.controller.poll()) is not None:
            raise RuntimeError(f"the controller exited with status {status}:\n{self.log()}")

    def _answers(self) -> bool:
        self.require_running()
        try:
            return bool(self.status())
        # An emulated controller can take longer to start than a client waits for an answer.
        except FibmirrorError:
            return False

    def stop_controller(self) -> None:
        if self.controller:
            stop(self.controller)

    def stop_residents(self) -> None:
        with self.namespace.entered():
            for role in (resident.GUARD, resident.PROXY, resident.PUNT):
                resident.dismiss(role)

    def stop(self) -> None:
        """Ends every process. `start` may follow."""
        self.stop_controller()
        self.stop_residents()
        if self.switch:
            stop(self.switch)

    def close(self) -> None:
        if not self._log.closed:
            self.stop()
            self._log.close()

    def log(self) -> str:
        return read_log(self._log)

    def raise_internal_errors(self) -> None:
        """The controller recovers from these, so nothing else would show them."""
        errors = {line.partition("ERROR ")[2] for line in self.log().splitlines()}
        if found := [each for each in errors if each.startswith("internal error")]:
            raise RuntimeError("\n".join(found))

    def wait(self, timeout: float = 300) -> None:
        self.api.wait(timeout, self.require_running)

    def status(self) -> dict[str, Any]:
        return self.api.status()

    def forwarded(self) -> int:
        """How many packets the data plane has forwarded."""
        return int(self.api.counters()["forwarded"])
