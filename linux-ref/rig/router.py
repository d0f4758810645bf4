"""Runs fibmirror in a namespace, and drives it from outside as an operator does."""

import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from fibmirror.api.client import Client
from fibmirror.errors import FibmirrorError
from fibmirror.process import resident
from rig import bmv2
from rig.namespace import Namespace, stop
from rig.waiting import until

FIBMIRROR = Path(sys.executable).with_name("fibmirror")


class Router:
    """Runs a controller, and for BMv2 its switch, in a namespace that the caller owns.

    `ports` maps the name that routes will use to the link that holds the cable. For XDP the two
    are the same. For BMv2 the controller creates the first, and the switch takes the second.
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
        self.flags = list(flags)
        self.program: list[str | Path] = [FIBMIRROR]
        self.fails_on_internal_errors = True
        self.switch: subprocess.Popen[bytes] | None = None
        self.controller: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes] = log.open("ab+") if log else tempfile.TemporaryFile("ab+")  # noqa: SIM115
        with namespace.entered():
            self.api = Client()

    def __enter__(self) -> "Router":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def target_flags(self) -> list[str]:
        """The flags that `run` and `detach` share."""
        if self.target == "xdp":
            return ["--target=xdp", *(f"--port={name}" for name in self.ports)]
        numbered = enumerate(self.ports.items(), 1)
        ports = [f"--port={name}={number}@{link}" for number, (name, link) in numbered]
        return ["--target=bmv2", f"--grpc={bmv2.ADDRESS}", *ports]

    def start(self, timeout: float = 300) -> None:
        """Starts whatever is not running, and returns once the kernel is mirrored."""
        self.launch()
        until(self._answers, "the controller to answer", 600)
        self.wait(timeout)

    def launch(self) -> None:
        """Starts whatever is not running, and does not wait for the controller."""
        if self.target == "bmv2" and (self.switch is None or self.switch.poll() is not None):
            self.switch = bmv2.start(self.namespace, list(self.ports.values()), self._log)
        if self.controller is None or self.controller.poll() is not None:
            command = [*self.program, "run", *self.target_flags(), *self.flags]
            self.controller = self.namespace.start(command, self._log)

    def _answers(self) -> bool:
        if self.controller and self.controller.poll() is not None:
            raise RuntimeError(f"the controller exited:\n{self.log()}")
        try:
            return bool(self.status())
        # An emulated controller can take longer to start than a client waits for an answer.
        except FibmirrorError:
            return False

    def stop_controller(self) -> None:
        if self.controller:
            stop(self.controller)

    def kill_controller(self) -> None:
        if self.controller:
            self.controller.kill()
            self.controller.wait()

    def residents(self, role: str) -> list[int]:
        """The ids of the processes that outlive the controller."""
        with self.namespace.entered():
            return resident.pids(role)

    def stop_residents(self) -> None:
        with self.namespace.entered():
            for role in (resident.GUARD, resident.PUNT):
                resident.dismiss(role)

    def close(self) -> None:
        if self._log.closed:
            return
        self.stop_controller()
        self.stop_residents()
        if self.switch:
            stop(self.switch)
        errors = {line.partition("ERROR ")[2] for line in self.log().splitlines()}
        self._log.close()
        # The controller recovers from these, so nothing else would show them.
        if self.fails_on_internal_errors and (
            found := [x for x in errors if x.startswith("internal error")]
        ):
            raise RuntimeError("\n".join(found))

    def log(self) -> str:
        self._log.seek(0)
        return self._log.read().decode(errors="replace")

    def wait(self, timeout: float = 300) -> None:
        self.api.wait(timeout)

    def status(self) -> dict[str, Any]:
        return self.api.status()

    def forwarded(self) -> int:
        """How many packets the data plane has forwarded."""
        return int(self.api.counters()["forwarded"])

    def cli(self, *words: str) -> subprocess.CompletedProcess[str]:
        return self.namespace.run([FIBMIRROR, *words], check=False)
