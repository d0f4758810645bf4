"""Gives `mn --custom` a topology with a router."""

from mininet.topo import Topo

from fibmirror.mininet import Router


class RoutedTopo(Topo):
    def build(self, target):
        self.addNode("r1", cls=Router, target=target, ip="10.0.1.1/24")
        for n in (1, 2):
            self.addHost(f"h{n}", ip=f"10.0.{n}.2/24", defaultRoute=f"via 10.0.{n}.1")
        self.addLink("r1", "h1")
        self.addLink("r1", "h2", params1={"ip": "10.0.2.1/24"})


topos = {"routed": RoutedTopo}
