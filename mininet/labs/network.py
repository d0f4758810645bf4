"""Starts a plan in Mininet, with a controller in every router but the plain ones.

Nothing is made or changed in the machine's own namespace: every node has a namespace, and each
veth pair is made in the patch panel's, with its other end straight in a node.
"""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path

from mininet.node import Switch

from labs import settings
from labs.patch_panel import PatchedMininet
from labs.plan import LINUX, Cable, Plan
from labs.settings import LabSettings
from rig import bmv2
from rig.namespace import Namespace
from rig.router import FIBMIRROR, Router


class Network:
    """`routers` are those under fibmirror, and `targets` says what each of the plan's runs on."""

    def __init__(self, plan: Plan, chosen: LabSettings) -> None:
        self.plan = plan
        self.settings = chosen
        self.targets = {name: plan.always.get(name, chosen.target) for name in plan.routers}
        self.nodes: dict[str, Namespace] = {}
        self.routers: dict[str, Router] = {}
        self.notes: list[str] = []
        self.undo = ExitStack()
        self._mtus: dict[str, dict[int, int]] = {name: {} for name in (*plan.hosts, *plan.routers)}

    def __enter__(self) -> "Network":
        # The nodes' shells inherit these. One API address for all would make the routers collide.
        os.environ["PATH"] = f"{FIBMIRROR.parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.pop("FIBMIRROR_API", None)
        with self.undo:
            self.mininet = PatchedMininet(self.undo.enter_context(Namespace()))
            self._add_nodes()
            for cable in self.plan.cables:
                self._add_cable(cable)
            for name in self.plan.routers:
                self._launch_router(name)
            self._configure()
            self.undo = self.undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self.undo.close()

    def wait(self) -> None:
        """Returns once every data plane holds what its kernel holds."""
        for router in self.routers.values():
            router.wait()

    def pull_cable(self, near: str, far: str) -> None:
        self.mininet.configLinkStatus(near, far, "down")

    def plug_cable(self, near: str, far: str) -> None:
        self.mininet.configLinkStatus(near, far, "up")

    def log_file(self, name: str) -> Path:
        """An empty file, which outlives the lab if logs are kept."""
        if self.settings.log:
            folder = settings.output("logs")
        else:
            folder = Path(self.undo.enter_context(tempfile.TemporaryDirectory()))
        path = folder / f"{name}.log"
        path.write_bytes(b"")
        return path

    def _add_nodes(self) -> None:
        for name in (*self.plan.hosts, *self.plan.routers):
            if name in self.plan.hosts:
                node = self.mininet.addHost(name, ip=None)
            else:
                # As switches, the routers stay out of `pingall`.
                node = self.mininet.addSwitch(name, cls=Switch, inNamespace=True, dpid="1")
                # Mininet sets this only outside a namespace, yet its prompt always reads it.
                node.controlIntf = None
            self.undo.callback(node.terminate)
            self.nodes[name] = self.undo.enter_context(Namespace(node.pid))

    def _add_cable(self, cable: Cable) -> None:
        links, ends = {}, []
        for name, number in cable.ends:
            first = 0 if name in self.plan.hosts else 1
            number = number or max(self._mtus[name], default=first - 1) + 1
            self._mtus[name][number] = cable.mtu
            links[name] = self._link(name, number)
            ends.append(f"{name}-{'eth' if name in self.plan.hosts else 'swp'}{number}")
        patch = self.mininet.add_cable(links, cable.mtu)
        for name, link in links.items():
            self.nodes[name].act_as_wire(link)
        if cable.netem and not patch.shape(cable.netem):
            self.notes.append(f"This kernel has no netem, so {' to '.join(ends)} is not slowed.")
        if self.settings.pcap:
            patch.capture(settings.output("pcaps") / f"{'_'.join(ends)}.pcap")

    def _link(self, name: str, number: int) -> str:
        """The link that holds the cable."""
        if name in self.plan.hosts:
            return f"eth{number}"
        return f"{name}-eth{number}" if self.targets[name] == "bmv2" else f"swp{number}"

    def _launch_router(self, name: str) -> None:
        namespace, target, used = self.nodes[name], self.targets[name], self._mtus[name]
        namespace.enable_forwarding()
        # A lab has few addresses, so flows must be told apart by their ports.
        for family in ("ipv4", "ipv6"):
            namespace.sysctl(f"{family}/fib_multipath_hash_policy", 1)
        if target == LINUX:
            return
        # BMv2's ports are numbered in order, so those that the plan skips must exist too.
        numbers = range(1, max(used) + 1) if target == "bmv2" else sorted(used)
        ports = {f"swp{number}": self._link(name, number) for number in numbers}
        for spare in (self._link(name, number) for number in numbers if number not in used):
            self.mininet.add_spare(name, spare)
            namespace.ip(f"link set {spare} up")
        flags, log = self.settings.flags(target), self.log_file(f"{name}-fibmirror")
        router = Router(namespace, target, ports, flags, log=log)
        if target == "bmv2" and self.settings.log:
            with self.log_file(f"{name}-bmv2").open("ab") as trace:
                router.switch = bmv2.start(namespace, list(ports.values()), trace, trace=True)
        self.undo.callback(router.close)
        if len(os.sched_getaffinity(0)) > 1:
            router.launch()
        else:
            # Side by side on one CPU, as in an emulated guest, all would be late.
            print(f"Starting {name} on {target}")
            router.start()
        self.routers[name] = router

    def _configure(self) -> None:
        for router in self.routers.values():
            router.start()
        for name, script in self.plan.hosts.items():
            self.nodes[name].ip(script)
        for name, script in self.plan.routers.items():
            # With BMv2 the ports are the controller's new links, and not the cables' own.
            mtus = (f"link set swp{port} mtu {mtu}" for port, mtu in self._mtus[name].items())
            self.nodes[name].ip("\n".join((*mtus, script)))
        # Mininet caches each host's address for `pingall` and `h1 ping h2`.
        for host in self.mininet.hosts:
            host.defaultIntf().updateIP()
        self.wait()
