"""Cables BMv2 under BIRD to XDP under FRR, by OSPF, and then changes their links."""

from pathlib import Path

import checks
from mininet.link import TCLink
from mininet.net import Mininet

from fibmirror.mininet import Router
from labs import traffic

Path("bird.conf").write_text("""
router id 10.0.1.1;
protocol device { }
protocol kernel { ipv4 { export all; }; }
protocol ospf {
    area 0 { interface "r1-eth1" { type ptp; hello 1; dead 40; }; interface "*" { stub; }; };
}
""")
FRR = """
    interface r2-eth1
     ip ospf network point-to-point
     ip ospf hello-interval 1
     ip ospf dead-interval 40
    router ospf
     network 10.0.0.0/16 area 0
    ip route 192.0.2.0/24 blackhole
"""

net = Mininet(controller=None, link=TCLink)
r1 = net.addHost("r1", cls=Router, target="bmv2", bird="bird.conf", logs="kept")
r2 = net.addSwitch("r2", cls=Router, frr=FRR)
h1, h2, h3 = (
    net.addHost(f"h{n}", ip=f"10.0.{n}.2/24", defaultRoute=f"via 10.0.{n}.1") for n in (1, 2, 3)
)
shaped = net.addLink(r1, h1, params1={"ip": "10.0.1.1/24"}, bw=10)
net.addLink(r2, h2, params1={"ip": "10.0.2.1/24"})
net.addLink(r1, r2, params1={"ip": "10.0.12.1/24"}, params2={"ip": "10.0.12.2/24"})
net.addLink(h3, net.addHost("spare"))
net.start()
r1.wait("10.0.2.0/24")
r2.wait("10.0.1.0/24", "192.0.2.0/24")
checks.offloaded(h1, h2, r1, r2)
checks.offloaded(h2, h1, r2, r1)
assert "Egress port is 0" in Path("kept/r1-bmv2.log").read_text()

for end in (shaped.intf1, shaped.intf2):
    end.config(bw=20)
assert "rate 20Mbit" in r1.cmd("tc class show dev wire0")
checks.offloaded(h2, h1, r2, r1)
with checks.inside(h1) as near, checks.inside(h2) as far:
    # Linux checks the checksums of these.
    traffic.transfer(near, h1.IP(), far, h2.IP(), 10_000)
    traffic.transfer(near, h1.IP(), r1.namespace, "10.0.1.1", 10_000)

net.delLinkBetween(h3, net["spare"])
late = net.addLink(r1, h3, params1={"ip": "10.0.3.1/24"})
h3.configDefault()
for end in (late.intf1, late.intf2, shaped.intf1, shaped.intf2):
    end.ifconfig("mtu", 4000)
r1.start()
checks.offloaded(h1, h3, r1, size=3000)
net.delLinkBetween(r1, r2)
r1.start()
checks.offloaded(h3, h1, r1)
assert r1.fibmirror("verify").returncode == 0
net.stop()
