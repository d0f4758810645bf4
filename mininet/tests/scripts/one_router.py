"""Takes one router in a Topo through static ARP, a link's failure and a restart."""

import sys
from concurrent.futures import ThreadPoolExecutor

import checks
from mininet.net import Mininet
from mininet.topo import Topo

from fibmirror.errors import FibmirrorError
from fibmirror.mininet import Router


class TwoHosts(Topo):
    def build(self):
        self.addHost("r1", cls=Router, target=sys.argv[1], flags="--capacity nexthops=77")
        for n in (1, 2):
            self.addHost(f"h{n}", ip=f"10.0.{n}.2/24", defaultRoute=f"via 10.0.{n}.1")
            self.addLink("r1", f"h{n}", params1={"ip": f"10.0.{n}.1/24"})


net = Mininet(TwoHosts(), controller=None, autoSetMacs=True, autoStaticArp=True)
net.start()
r1, h1, h2 = net.get("r1", "h1", "h2")
assert r1.IP() == "10.0.1.1"
assert f"{r1.MAC()} PERMANENT" in h1.cmd("ip neighbour show 10.0.1.1")
assert "of 77" in r1.cmd("fibmirror status")
assert net.pingAll(timeout=20) == 0
checks.offloaded(h1, h2, r1)

net.configLinkStatus("r1", "h2", "down")
r1.wait()
assert [port["up"] for port in r1.status()["ports"]] == [True, False]
assert net.ping([h1, r1], timeout=20) == 0
net.configLinkStatus("r1", "h2", "up")
r1.setIP("10.0.3.1/24", intf="r1-eth1")
h2.setIP("10.0.3.2/24")
h2.setDefaultRoute("via 10.0.3.1")
checks.offloaded(h2, h1, r1)

first, before = r1.processes.controller, r1.namespace.kernel_forwarded()
r1.stop_controller()
assert r1.fibmirror("status").returncode == 1
try:
    r1.wait("198.18.0.0/16")
except FibmirrorError as error:
    assert str(error).startswith("r1: the controller exited with status 0")
else:
    raise AssertionError("it waited with no controller")
checks.carry(h2, h1, 1)
assert r1.namespace.kernel_forwarded() == before
# The new controller must outlive the thread that started it.
with ThreadPoolExecutor(1) as pool:
    pool.submit(r1.restart_controller).result()
checks.offloaded(h2, h1, r1)
assert r1.processes.controller is not first
assert r1.fibmirror("verify").returncode == 0
net.stop()
