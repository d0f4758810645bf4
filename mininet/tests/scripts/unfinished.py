"""Starts a router under FRR, says so, and fails at its next line of input."""

import sys

from mininet.net import Mininet

from fibmirror.mininet import Router

net = Mininet(controller=None)
r1 = net.addHost("r1", cls=Router, target=sys.argv[1], frr="router bgp 65001\n")
net.addLink(r1, net.addHost("h1"))
net.start()
print("started> ", end="", flush=True)
raise RuntimeError(input())
