"""Runs the distribution's own FRR or BIRD in a Mininet node.

Each node gets an /etc and a /run folder of its own for its daemon, in the mount namespace of its
shell. So `vtysh` and `birdc` work there with no flags, and the machine's files are never read.
"""

import os
import re
import signal
import subprocess
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import IO

from fibmirror.config import documents
from fibmirror.errors import FibmirrorError
from fibmirror.mininet import installation
from fibmirror.mininet.namespace import Namespace
from fibmirror.mininet.processes import open_log, read_log
from fibmirror.mininet.waiting import until

Configuration = str | os.PathLike[str]

_FRR = "/usr/lib/frr"
_PROGRAMS = {"frr": (f"{_FRR}/zebra", "frr"), "bird": ("bird", "bird2")}
# The lines that call for each of FRR's daemons. vtysh passes over those of one that is not running.
_FRR_DAEMONS = {
    "staticd": r"ip(v6)? route",
    "bfdd": r"(.* )?bfd",
    "bgpd": r"router bgp",
    "ospfd": r"(router|ip) ospf",
    "ospf6d": r"(router|ipv6) ospf6",
    "isisd": r"router isis",
    "fabricd": r"router openfabric",
    "ripd": r"router rip",
    "ripngd": r"router ripng",
    "babeld": r"router babel",
    "eigrpd": r"router eigrp",
    "pbrd": r"pbr-map",
    "vrrpd": r"vrrp",
    "pimd": r"ip (pim|igmp)",
    "ldpd": r"mpls ldp",
}


def read(daemon: str, given: Configuration) -> str:
    """A string of several lines is the configuration itself, and anything else names its file."""
    installation.require(*_PROGRAMS[daemon])
    if isinstance(given, str) and "\n" in given:
        return textwrap.dedent(given) + "\n"
    return documents.read_text(Path(given)) + "\n"


class RoutingDaemon:
    """`daemon` is "frr" or "bird", and `shell` is the id of the node's shell."""

    def __init__(self, daemon: str, namespace: Namespace, shell: int, log: Path | None) -> None:
        self._daemon = daemon
        self._namespace = namespace
        self._shell = shell
        self._log: IO[bytes] = open_log(log)
        self._child: subprocess.Popen[bytes] | None = None

    def start(self, config: str) -> None:
        for folder in (f"/etc/{self._daemon}", f"/run/{self._daemon}"):
            self._run(f"mkdir -p {folder}; mount -t tmpfs private {folder}")
        self._run(f"cat > /etc/{self._daemon}/{self._daemon}.conf", config)
        if self._daemon == "frr":
            self._start_frr(config)
        else:
            # BIRD opens its socket before it reads its configuration.
            self._configure("bird", "-p")
            self._start("bird -f & started /run/bird/bird.ctl", "/run/bird/bird.ctl")

    def _start_frr(self, config: str) -> None:
        self._run(": > /etc/frr/vtysh.conf; chown -R frr:frr /etc/frr /run/frr")
        # From FRR 9 on, mgmtd holds part of the configuration.
        names = [name for name in ("mgmtd", "zebra") if Path(_FRR, name).exists()]
        names += [x for x, line in _FRR_DAEMONS.items() if re.search(rf"(?m)^\s*{line}\b", config)]
        # One at a time, since bgpd waits ten seconds to try again if zebra is not yet there.
        script = "mount -t tmpfs private /var/tmp" + "".join(
            f"; {_FRR}/{name} --vty_port 0 --log stdout --log-level info & "
            f"started /run/frr/{name}.vty"
            for name in names
        )
        self._start(script, f"/run/frr/{names[-1]}.vty")
        self._configure("vtysh", "--boot")

    def _configure(self, *command: str) -> None:
        done = self._namespace.run(self._inside(*command), check=False)
        if done.returncode:
            raise FibmirrorError(f"{self._daemon} refused its configuration: {done.stderr.strip()}")

    def _start(self, script: str, socket: str) -> None:
        started = "started() { until [ -S $1 ]; do kill -0 $! 2>&- || exit; sleep 0.1; done; }"
        # A process that gives up root dies with its PID namespace, but no longer with its parent.
        apart = "unshare", "--mount", "--pid", "--kill-child"
        command = self._inside(*apart, "sh", "-c", f"trap exit TERM; {started}; {script}; wait")
        child = self._child = self._namespace.start(command, self._log)

        def listening() -> bool:
            if child.poll() is not None:
                raise FibmirrorError(f"{self._daemon} exited: {read_log(self._log).strip()}")
            return Path(f"/proc/{self._shell}/root{socket}").exists()

        until(listening, f"{self._daemon} to start", 120)

    def stop(self) -> None:
        """The shell's end is that of its PID namespace, which `unshare` waits for."""
        if self._child and self._child.poll() is None:
            os.killpg(self._child.pid, signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(10)
            self._child.kill()
            self._child.wait()
        self._log.close()

    def _run(self, script: str, stdin: str = "") -> None:
        self._namespace.run(self._inside("sh", "-ec", script), stdin=stdin)

    def _inside(self, *command: str) -> list[str]:
        return ["nsenter", f"--target={self._shell}", "--mount", *command]
