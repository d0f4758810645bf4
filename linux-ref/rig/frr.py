"""Runs the zebra and bgpd of an FRR that reads replies over FPM, in a test's namespace.

`FRR_PROGRAMS` names a folder with its zebra, mgmtd, bgpd and vtysh, if it is not the system's own.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from fibmirror.mininet.namespace import Namespace, stop
from rig.waiting import until

_FOLDER = Path(os.environ.get("FRR_PROGRAMS", "/usr/lib/frr"))
_FLAGS = {"mgmtd": "", "zebra": "-M dplane_fpm_nl --asic-offload=notify_on_offload", "bgpd": ""}
# Nothing of the machine's own FRR is read or written.
_PRIVATE = "/etc/frr /run /var/lib /var/tmp"


def obstacle() -> str:
    """Why a test of FPM cannot run. Empty if it can."""
    advice = "set FRR_PROGRAMS to the folder of one that does"
    if not (_FOLDER / "zebra").exists():
        return f"there is no FRR in {_FOLDER}"
    said = subprocess.run([_FOLDER / "zebra", "--version"], capture_output=True, text=True).stdout
    found = re.search(r"version (\d+)\.(\d+)", said)
    version = (int(found[1]), int(found[2])) if found else (0, 0)
    if version < (8, 5) or version == (10, 3):
        return "FRR {}.{} takes no replies over FPM; {}".format(*version, advice)
    return ""


class Zebra:
    def __init__(self, namespace: Namespace, sockets: Path) -> None:
        self._namespace, self._sockets = namespace, sockets

    def vtysh(self, *commands: str) -> str:
        program = shutil.which("vtysh", path=f"{_FOLDER}:{os.environ['PATH']}") or "vtysh"
        places = ["--vty_socket", str(self._sockets), "--config_dir", str(self._sockets)]
        words = [word for command in commands for word in ("-c", command)]
        return self._namespace.run([program, *places, *words]).stdout


def _stop(child: subprocess.Popen[bytes]) -> None:
    """`unshare` ignores the signal, and waits for the shell."""
    with suppress(ProcessLookupError):
        os.killpg(child.pid, signal.SIGTERM)
    stop(child)


@contextmanager
def running(namespace: Namespace, config: str) -> Iterator[Zebra]:
    with ExitStack() as stack:
        sockets = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="frr-")))
        shutil.chown(sockets, "frr", "frr")
        (sockets / "vtysh.conf").touch()
        names = [name for name in _FLAGS if (_FOLDER / name).exists()]
        script = f"for each in {_PRIVATE}; do mount -t tmpfs private $each; done"
        script += "; install -d -o frr -g frr /run/frr /var/lib/frr"
        for name in names:
            script += f"; {_FOLDER}/{name} {_FLAGS[name]} --vty_port 0 --vty_socket {sockets} "
            script += f"--log stdout & until [ -S {sockets}/{name}.vty ]; do "
            script += "kill -0 $! || exit; sleep 0.1; done"
        script = f"trap exit TERM; {script}; wait"
        # A process that gives up root dies with its PID namespace, but no longer with its parent.
        apart = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", script]
        log = stack.enter_context((sockets / "log").open("wb"))
        stack.callback(_stop, child := namespace.start(apart, log))
        until(lambda: (sockets / "bgpd.vty").exists() or child.poll() is not None, "FRR", 60)
        if child.poll() is not None:
            raise RuntimeError(f"FRR exited: {(sockets / 'log').read_text()}")
        zebra = Zebra(namespace, sockets)
        zebra.vtysh("configure", *filter(None, map(str.strip, config.splitlines())))
        yield zebra
