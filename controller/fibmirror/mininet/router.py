"""Defines the Mininet node that forwards with fibmirror.

`Mininet.start()` calls nothing on a host. The last hook that a host gets is `config()`, from
`build()`, once all links exist, so the router starts there. Added as a switch, it gets `start()`.
"""

import atexit
import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from ipaddress import IPv4Network, ip_network
from pathlib import Path
from typing import Any

from mininet.log import warn
from mininet.node import Node

from fibmirror.api.client import Client
from fibmirror.config import address
from fibmirror.errors import FibmirrorError
from fibmirror.mininet import daemons, installation, keywords, links
from fibmirror.mininet.daemons import Configuration, RoutingDaemon
from fibmirror.mininet.keywords import PathName
from fibmirror.mininet.namespace import Namespace
from fibmirror.mininet.processes import RouterProcesses
from fibmirror.mininet.waiting import until

_MININETS_OWN = IPv4Network("10.0.0.0/8")
_SHAPING = "bw", "delay", "loss", "max_queue_size"


class Router(Node):  # type: ignore[misc]
    """A Linux router whose links are the ports of a data plane, under their usual names.

    target: "xdp" or "bmv2". The default is "bmv2" with `p4` or `entries`, and else "xdp".
    p4: a folder of .p4 files to lay over fibmirror's own.
    entries: a runtime JSON file for the tables that they add.
    frr, bird: a routing daemon's configuration, as text of several lines or as a file.
    flags: more flags for `fibmirror run`.
    logs: a folder in which to keep the logs, and BMv2's trace of each packet.
    p4runtime: whether a BMv2 router serves P4Runtime clients, at `p4runtime_socket`.
    """

    # Mininet's prompt reads this of every switch.
    controlIntf = None

    def __init__(
        self,
        name: str,
        *,
        target: str | None = None,
        p4: PathName | None = None,
        entries: PathName | None = None,
        frr: Configuration | None = None,
        bird: Configuration | None = None,
        flags: str | Sequence[str] = (),
        logs: PathName | None = None,
        p4runtime: bool = True,
        **params: Any,
    ) -> None:
        self.name = name
        self.target = target or ("bmv2" if p4 or entries else "xdp")
        with self._named_errors():
            keywords.check_others(params)
            keywords.check_target(self.target)
            installation.require("ethtool", "ethtool")
            command = installation.command()
            given = {"frr": frr, "bird": bird}
            self._unstarted = {x: daemons.read(x, text) for x, text in given.items() if text}
            self._flags = keywords.run_flags(self.target, p4, entries, flags)
        self._logs = Path(logs).absolute() if logs else None
        self._wires: dict[Any, str] = {}
        self._attached: dict[int, tuple[str, int]] = {}  # each running port's name and MTU
        self._undo = ExitStack()
        # `addSwitch` asks for the machine's own namespace, whose routes are not ours to mirror.
        super().__init__(name, **{**params, "inNamespace": True})
        # For a script that fails before `net.stop()`. One that is killed takes its processes along.
        atexit.register(self._undo.close)
        self.namespace = self._undo.enter_context(Namespace(self.pid))
        self.namespace.enable_forwarding()
        with self.namespace.entered():
            self.api_socket = address.namespace_file(".sock")
            socket = address.namespace_file(".p4.sock")
        self.p4runtime_socket = socket if p4runtime and self.target == "bmv2" else None
        self.cmd(f"unset FIBMIRROR_API; PATH={shlex.quote(str(command.parent))}:$PATH")
        if self.p4runtime_socket:
            self._flags.append(f"--p4runtime-listen=unix:{socket}")
            self._undo.callback(socket.unlink, missing_ok=True)
            self.cmd(f"export P4RUNTIME=unix:{socket}")
        self.processes = RouterProcesses(
            self.namespace, self.target, {}, log=self._log("fibmirror")
        )
        self._undo.callback(self.processes.close)
        self.processes.program = ["env", "--unset=FIBMIRROR_API", command]
        self.processes.api = Client(f"unix:{self.api_socket}")
        self.processes.trace = self._log("bmv2") if self.target == "bmv2" else None

    def start(self, _controllers: object = None) -> None:
        """Returns once the router forwards. Call it again after a change to its links."""
        self.launch()
        with self._named_errors():
            self.processes.start()
        while self._unstarted:
            self.start_daemon(*self._unstarted.popitem())
        self.wait()
        for intf in self.intfList():
            intf.updateIP()

    def launch(self) -> None:
        """Begins `start` without waiting for it, so that several routers can start side by side."""
        with self._named_errors():
            if not self.intfs:
                raise FibmirrorError("it has no links; add them before the network starts")
            ports = {n: (x.name, links.mtu(self.namespace, x.name)) for n, x in self.intfs.items()}
            if ports != self._attached:
                self.processes.stop()
                self._prepare_ports(ports)
                self._attached = ports
            self.processes.launch()

    def start_daemon(self, daemon: str, config: Configuration) -> None:
        """Starts "frr" or "bird", for a configuration that depends on the running network."""
        with self._named_errors():
            text = daemons.read(daemon, config)
            running = RoutingDaemon(daemon, self.namespace, self.pid, self._log(daemon))
            self._undo.callback(running.stop)
            running.start(text)

    def wait(self, *prefixes: str, timeout: float = 300) -> None:
        """Returns once Linux has a route for each prefix, and the data plane is level with it."""
        with self._named_errors():
            for prefix in prefixes:
                self._wait_for_route(prefix, timeout)
            self.processes.wait(timeout)

    def fibmirror(self, *words: str) -> subprocess.CompletedProcess[str]:
        """Runs a command such as `verify` in the node, and returns its status and output."""
        return self.namespace.run([*self.processes.program, *words], check=False)

    def status(self) -> dict[str, Any]:
        """What `fibmirror status --json` prints."""
        return self.processes.status()

    def stop_controller(self) -> None:
        """The data plane keeps forwarding. `start` brings the controller back."""
        self.processes.stop_controller()

    def restart_controller(self) -> None:
        self.stop_controller()
        self.start()

    def wire_name(self, port: int) -> str:
        """What to call the link that holds a BMv2 port's cable."""
        return f"wire{port}"

    # Mininet's own hooks.

    def addIntf(self, intf: Any, port: int | None = None, **how: Any) -> None:
        if self.target == "bmv2" and intf.link is None:
            raise FibmirrorError(f"{self.name}: BMv2 takes only links from addLink, not {intf}")
        super().addIntf(intf, port, **how)
        if self.target == "bmv2":
            self._wires[intf] = self.wire_name(self.ports[intf])
            with self._named_errors():
                links.split(self.namespace, intf, self._wires[intf])
        if self._attached:
            warn(f"*** {self.name} is running; call its start() to make {intf} a port\n")

    def delIntf(self, intf: Any) -> None:
        super().delIntf(intf)
        if wire := self._wires.pop(intf, None):
            self.pexec(["ip", "link", "delete", "dev", wire])

    def defaultIntf(self) -> Any:
        """The first that has an address, which `pingall` and static ARP use."""
        return next((each for each in self.intfList() if each.IP()), None) or super().defaultIntf()

    def config(self, mac: str | None = None, ip: str | None = None, **params: Any) -> Any:
        if self.intfs:
            self._address_first_link(mac, ip)
        results = super().config(**params)
        self.start()
        return results

    def connected(self) -> bool:
        return bool(self._attached)

    def terminate(self) -> None:
        atexit.unregister(self._undo.close)
        try:
            self._undo.close()
        finally:
            super().terminate()

    def _address_first_link(self, mac: str | None, ip: str | None) -> None:
        """`addHost` makes up an `ip` for the first link, which must not displace the user's."""
        first = self.intfList()[0]
        addressed = [each for each in self.intfList() if each.updateIP()]
        if mac:
            first.setMAC(mac)
        if ip and first not in addressed:
            made_up = "/" in ip and ip_network(ip, strict=False) == _MININETS_OWN
            if not (made_up and (addressed or self._unstarted)):
                self.setIP(ip, intf=first)

    def _prepare_ports(self, ports: dict[int, tuple[str, int]]) -> None:
        beside_bmv2 = False
        for number, intf in self.intfs.items():
            if wire := self._wires.get(intf):
                self.namespace.ip(f"link set dev {wire} mtu {ports[number][1]}")
            elif any(intf.params.get(key) for key in _SHAPING):
                warn(f"*** XDP would bypass the shaping on {intf}, so Linux forwards to it\n")
            if far := links.far_end(intf):
                far_wire = far.node._wires.get(far) if isinstance(far.node, Router) else None
                beside_bmv2 |= bool(far_wire)
                links.finish_frames(intf, wire)
                links.finish_frames(far, far_wire)
        # Native XDP cannot send to a wire, which has no GRO, and would punt all that goes there.
        mode = ["--xdp-mode=generic"] if beside_bmv2 and self.target == "xdp" else []
        self.processes.flags = [*mode, *self._flags]
        self.processes.ports = {x.name: self._wires.get(x, x.name) for x in self.intfList()}
        self.processes.numbers = {intf.name: number for number, intf in self.intfs.items()}

    def _wait_for_route(self, prefix: str, timeout: float) -> None:
        command = ["ip", "-6" if ":" in prefix else "-4", "route", "show", "exact", prefix]

        def has_route() -> bool:
            self.processes.require_running()
            return bool(self.namespace.run(command).stdout)

        until(has_route, f"a route to {prefix}", timeout)

    def _log(self, program: str) -> Path | None:
        """An empty file, if logs are kept."""
        if self._logs is None:
            return None
        self._logs.mkdir(parents=True, exist_ok=True)
        path = self._logs / f"{self.name}-{program}.log"
        path.write_bytes(b"")
        return path

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            yield
        except (FibmirrorError, RuntimeError, TimeoutError) as error:
            kind = type(error) if isinstance(error, FibmirrorError) else FibmirrorError
            raise kind(f"{self.name}: {str(error).strip()}") from None
