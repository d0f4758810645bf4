"""Probes a BGP fabric with one slow link, and plots each hop's queue in queues.svg.

Run it with sudo, after `pip install matplotlib`.
"""

import json
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path

from matplotlib import pyplot
from fibmirror.mininet import Router
from mininet.link import TCLink
from mininet.net import Mininet

HERE = Path(__file__).parent
ASNS = {"leaf1": 65001, "leaf2": 65002, "spine1": 65000, "spine2": 65000}
FRR = """
router bgp {asn}
 bgp router-id 10.255.0.{n}
 no bgp ebgp-requires-policy
 neighbor {name}-eth0 interface remote-as external
 neighbor {name}-eth1 interface remote-as external
 address-family ipv4 unicast
  redistribute connected
"""

net = Mininet(controller=None)
for n, (name, asn) in enumerate(ASNS.items(), 1):
    net.addHost(name, cls=Router, p4=HERE, frr=FRR.format(name=name, asn=asn, n=n))
for ends in (("leaf1", "spine1"), ("leaf1", "spine2"), ("leaf2", "spine1")):
    net.addLink(*ends)
net.addLink("leaf2", "spine2", cls=TCLink, bw=1)
for n in (1, 2):
    host = net.addHost(f"h{n}", ip=f"10.0.{n}.2/24", defaultRoute=f"via 10.0.{n}.1")
    net.addLink(host, f"leaf{n}", params2={"ip": f"10.0.{n}.1/24"})

net.start()
net["leaf1"].cmd("sysctl net.ipv4.fib_multipath_hash_policy=1")
while net["leaf1"].cmd("ip route show 10.0.2.0/24").count("via") < 2:
    time.sleep(0.2)
net["h1"].cmd("ping -c 1 -w 30 10.0.2.2")  # resolves the hosts
for name in ASNS:
    net[name].wait("10.0.1.0/24", "10.0.2.0/24")
ports = {port.updateMAC(): port.name for name in ASNS for port in net[name].intfList()}

probes = [sys.executable, HERE / "probes.py"]
listener = net["h2"].popen(probes, text=True)
listener.stdout.readline()
sender = net["h1"].popen([*probes, "10.0.2.2"])
received = [json.loads(line) for line in listener.stdout]
sender.wait()
net.stop()

paths, queues = Counter[str](), defaultdict(list)
for number, hops in received:
    paths[" ".join(ports[mac] for mac, _, _ in hops)] += 1
    for mac, depth, _ in hops:
        queues[ports[mac]].append((number, depth))
for path, count in sorted(paths.items()):
    print(f"{count} probes left by {path}")
for port, samples in sorted(queues.items()):
    print(f"The queue of {port} reached {max(depth for _, depth in samples)} packets")
    pyplot.plot(*zip(*samples, strict=True), ".", label=port)
pyplot.gca().set(xlabel="probe", ylabel="packets in the queue")
pyplot.legend()
pyplot.savefig("queues.svg")
