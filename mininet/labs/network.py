"""A plan brought to life in Mininet, with a controller in every router.

Nothing is made or changed in the machine's own namespace: every node has a namespace, and each
veth pair is made in the patch panel's, with its other end straight in a node.
"""

import os
from contextlib import ExitStack

from mininet.node import Switch

from labs.patch_panel import PatchedMininet
from labs.plan import Plan
from rig.namespace import Namespace
from rig.router import FIBMIRROR, Router


class Network:
    def __init__(self, plan: Plan, target: str) -> None:
        self.plan = plan
        self.target = target
        self.nodes: dict[str, Namespace] = {}
        self.routers: dict[str, Router] = {}
        self._ports: dict[str, dict[str, str]] = {name: {} for name in plan.routers}
        self._undo = ExitStack()

    def __enter__(self) -> "Network":
        # The nodes' shells inherit these. One API address for all would make the routers collide.
        os.environ["PATH"] = f"{FIBMIRROR.parent}{os.pathsep}{os.environ['PATH']}"
        os.environ.pop("FIBMIRROR_API", None)
        with self._undo:
            self.mininet = PatchedMininet(self._undo.enter_context(Namespace()))
            self._add_nodes()
            for near, far in self.plan.cables:
                self._add_cable(near, far)
            self._start_routers()
            self._configure()
            self._undo = self._undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def wait(self) -> None:
        """Returns once every data plane holds what its kernel holds."""
        for router in self.routers.values():
            router.wait()

    def pull_cable(self, near: str, far: str) -> None:
        self.mininet.configLinkStatus(near, far, "down")

    def _add_nodes(self) -> None:
        for name in (*self.plan.hosts, *self.plan.routers):
            if name in self.plan.hosts:
                node = self.mininet.addHost(name, ip=None)
            else:
                # As switches, the routers stay out of `pingall`.
                node = self.mininet.addSwitch(name, cls=Switch, inNamespace=True, dpid="1")
                # Mininet sets this only outside a namespace, yet its prompt always reads it.
                node.controlIntf = None
            self._undo.callback(node.terminate)
            self.nodes[name] = self._undo.enter_context(Namespace(node.pid))

    def _add_cable(self, near: str, far: str) -> None:
        links = {name: self._next_link(name) for name in (near, far)}
        self.mininet.add_cable(links)
        for name, link in links.items():
            self.nodes[name].act_as_wire(link)

    def _next_link(self, name: str) -> str:
        number = self.mininet[name].newPort()
        if name in self.plan.hosts:
            return f"eth{number}"
        port = f"swp{number}"
        self._ports[name][port] = port if self.target == "xdp" else f"{name}-eth{number}"
        return self._ports[name][port]

    def _start_routers(self) -> None:
        for name, ports in self._ports.items():
            namespace = self.nodes[name]
            namespace.enable_forwarding()
            # A lab has few addresses, so flows must be told apart by their ports.
            for family in ("ipv4", "ipv6"):
                namespace.sysctl(f"{family}/fib_multipath_hash_policy", 1)
            self.routers[name] = self._undo.enter_context(Router(namespace, self.target, ports))

    def _configure(self) -> None:
        for name, script in {**self.plan.hosts, **self.plan.routers}.items():
            self.nodes[name].ip(script)
        # Mininet caches each host's address for `pingall` and `h1 ping h2`.
        for host in self.mininet.hosts:
            host.defaultIntf().updateIP()
        self.wait()
