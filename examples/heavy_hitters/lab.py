"""Has two hosts ping a third, and prints whom the switch reports. Run it with sudo."""

import asyncio
from ipaddress import IPv4Address
from pathlib import Path

import finsy
from fibmirror.mininet import Router
from mininet.net import Mininet

net = Mininet(controller=None)
router = net.addHost("r1", cls=Router, p4=Path(__file__).parent)
for n in (1, 2, 3):
    host = net.addHost(f"h{n}", ip=f"10.0.{n}.2/24", defaultRoute=f"via 10.0.{n}.1")
    net.addLink(host, router, params2={"ip": f"10.0.{n}.1/24"})


async def report(switch: finsy.Switch) -> None:
    async for digest in switch.read_digests("HeavyHitter"):
        for item in digest:
            print("Heavy hitter:", IPv4Address(item["source"]))
        await switch.write([digest.ack()])


async def main() -> None:
    options = finsy.SwitchOptions(device_id=0)
    async with finsy.Switch("r1", f"unix:{router.p4runtime_socket}", options) as switch:
        await switch.insert([finsy.P4DigestEntry("HeavyHitter", max_list_size=1)])
        switch.create_task(report(switch))
        # h3's replies count too, so it is reported beside h1.
        for name, count in (("h2", 20), ("h1", 150)):
            print(f"{name} sends {count} packets to h3.")
            await asyncio.to_thread(net[name].cmd, f"ping -q -c {count} -i 0.01 10.0.3.2")


net.start()
net.pingAll()  # resolves the neighbours
router.wait()
asyncio.run(main())
net.stop()
