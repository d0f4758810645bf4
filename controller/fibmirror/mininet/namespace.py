"""Makes network namespaces with no name and no link to the machine's own.

A namespace lives as long as a process or a descriptor holds it, so a crash leaves nothing.
"""

import os
import shlex
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import IO

from fibmirror.mininet.waiting import until
from fibmirror.netlink import netns

Command = str | Sequence[str | Path]


class Namespace:
    """A fresh namespace, or with `pid` the one that a running process (a Mininet node) is in."""

    def __init__(self, pid: int | None = None) -> None:
        self._children: list[subprocess.Popen[bytes]] = []
        self._holder = None if pid else _hold_new_namespace()
        self._fd = os.open(f"/proc/{self._holder.pid if self._holder else pid}/ns/net", os.O_RDONLY)
        self.path = Path(f"/proc/{os.getpid()}/fd/{self._fd}")
        self.ip("link set lo up")
        # A new namespace inherits the machine's IPv4 settings, which differ by distribution.
        self.sysctl("ipv4/ip_forward", 0)
        for scope in ("all", "default"):
            self.sysctl(f"ipv4/conf/{scope}/rp_filter", 0)
            self.sysctl(f"ipv6/conf/{scope}/accept_dad", 0)

    def __enter__(self) -> "Namespace":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for child in reversed(self._children):
            stop(child)
        os.close(self._fd)
        if self._holder:
            self._holder.kill()
            self._holder.communicate()

    def entered(self) -> AbstractContextManager[None]:
        """Sockets opened and processes started in the block belong to this namespace."""
        return netns.entered(self.path)

    def run(
        self, command: Command, *, stdin: str = "", check: bool = True, timeout: float = 300
    ) -> subprocess.CompletedProcess[str]:
        words = _words(command)
        with self.entered():
            done = subprocess.run(
                words, input=stdin, capture_output=True, text=True, timeout=timeout
            )
        if check and done.returncode:
            said = f"{done.stderr}{done.stdout}".strip() or _ending(done.returncode)
            raise RuntimeError(f"{shlex.join(words)}: {said}")
        return done

    def ip(self, script: str) -> str:
        """Runs `ip` commands, one a line and without the word `ip`. Stops at the first error."""
        return self.run("ip -batch -", stdin=script + "\n").stdout

    def start(self, command: Command, log: IO[bytes]) -> subprocess.Popen[bytes]:
        """Starts a process that ends with the namespace, or with us if we are killed."""
        words = ["setpriv", "--pdeathsig", "KILL", *_words(command)]

        def spawn() -> subprocess.Popen[bytes]:
            with self.entered():
                return subprocess.Popen(
                    words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
                )

        child = _from_lasting_thread(spawn)
        self._children.append(child)
        return child

    def sysctl(self, name: str, value: object) -> None:
        """Sets a value under /proc/sys/net, such as `ipv4/ip_forward`."""
        with self.entered():
            Path("/proc/sys/net", name).write_text(str(value))

    def enable_forwarding(self) -> None:
        self.sysctl("ipv4/ip_forward", 1)
        self.sysctl("ipv6/conf/all/forwarding", 1)

    def kernel_forwarded(self) -> int:
        """How many packets this namespace's own stack has forwarded, IPv4 and IPv6 together."""
        with self.entered():
            names, values = Path("/proc/thread-self/net/snmp").read_text().splitlines()[:2]
        ipv4 = values.split()[names.split().index("ForwDatagrams")]
        return int(ipv4) + self.ipv6_counter("Ip6OutForwDatagrams")

    def ipv6_counter(self, name: str) -> int:
        with self.entered():
            words = Path("/proc/thread-self/net/snmp6").read_text().split()
        return int(words[words.index(name) + 1])

    def answers(self, address: str) -> bool:
        return self.run(["ping", "-n", "-c1", "-W1", address], check=False).returncode == 0

    def await_answer(self, address: str) -> None:
        """Pings until a reply comes, by when the neighbours along the way are resolved."""
        until(lambda: self.answers(address), f"{address} to answer", 120)

    def act_as_wire(self, link: str) -> None:
        self.run(wire_offloads(link))


def wire_offloads(link: str, *, gro: bool = True) -> list[str]:
    """The command that makes a veth end send finished frames, and with GRO take XDP's redirects."""
    off = ["tx", "off", "tso", "off", "gso", "off", "txvlan", "off"]
    return ["ethtool", "-K", link, *off, "gro", "on" if gro else "off"]


def stop(child: subprocess.Popen[bytes]) -> None:
    child.terminate()
    try:
        child.wait(20)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def _from_lasting_thread(spawn: Callable[[], subprocess.Popen[bytes]]) -> subprocess.Popen[bytes]:
    """The parent-death signal comes when the thread that started a process ends."""
    if threading.current_thread() is threading.main_thread():
        return spawn()
    started: Future[subprocess.Popen[bytes]] = Future()

    def parent() -> None:
        try:
            started.set_result(spawn())
        except Exception as error:
            started.set_exception(error)
        else:
            with suppress(ChildProcessError):
                os.waitid(os.P_PID, started.result().pid, os.WEXITED | os.WNOWAIT)

    threading.Thread(target=parent, daemon=True).start()
    return started.result()


def _hold_new_namespace() -> subprocess.Popen[bytes]:
    """A process that sits in a new namespace until its input closes, as it does when we exit."""
    command = ["unshare", "--net", "sh", "-c", "echo; read _"]
    holder = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True
    )
    if not (holder.stdout and holder.stdout.readline()):
        holder.communicate()
        raise PermissionError("cannot make a network namespace; run as root")
    return holder


def _ending(status: int) -> str:
    if status == -signal.SIGKILL:
        return "killed, perhaps for lack of memory"
    return f"ended by signal {-status}" if status < 0 else f"exited with status {status}"


def _words(command: Command) -> list[str]:
    return shlex.split(command) if isinstance(command, str) else [str(word) for word in command]
