"""Runs fibmirror in a namespace for a test, which may also kill it and look for its helpers."""

import subprocess

from fibmirror.mininet import installation
from fibmirror.mininet.processes import RouterProcesses
from fibmirror.process import resident

FIBMIRROR = installation.command()


class RigRouter(RouterProcesses):
    fails_on_internal_errors = True

    def __enter__(self) -> "RigRouter":
        try:
            self.start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def kill_controller(self) -> None:
        if self.controller:
            self.controller.kill()
            self.controller.wait()

    def residents(self, role: str) -> list[int]:
        """The ids of the processes that outlive the controller."""
        with self.namespace.entered():
            return resident.pids(role)

    def close(self) -> None:
        if self._log.closed:
            return
        with self._log:
            self.stop()
            if self.fails_on_internal_errors:
                self.raise_internal_errors()

    def cli(self, *words: str) -> subprocess.CompletedProcess[str]:
        return self.namespace.run([FIBMIRROR, *words], check=False)
