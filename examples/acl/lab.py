"""Changes the ACL of a running router over P4Runtime. Run it with sudo."""

import asyncio
from pathlib import Path

import finsy
from fibmirror.mininet import Router
from mininet.net import Mininet

net = Mininet(controller=None)
router = net.addHost("r1", cls=Router, p4=Path(__file__).parent)
for n in (1, 2):
    host = net.addHost(f"h{n}", ip=f"10.0.{n}.2/24", defaultRoute=f"via 10.0.{n}.1")
    net.addLink(host, router, params2={"ip": f"10.0.{n}.1/24"})


def ping(when: str) -> None:
    print(f"{when}:", net["h1"].cmd("ping -q -c 3 -i 0.2 -W 2 10.0.2.2 | grep received").strip())


async def main() -> None:
    deny = finsy.P4TableEntry(
        "acl", match=finsy.Match(source="10.0.1.2"), action=finsy.Action("deny"), priority=1
    )
    options = finsy.SwitchOptions(device_id=0)
    async with finsy.Switch("r1", f"unix:{router.p4runtime_socket}", options) as switch:
        ping("With an empty ACL")
        await switch.insert([deny])
        ping("With h1 denied")
        await switch.delete([deny])
        ping("With the entry deleted")


net.start()
net.pingAll()  # resolves the neighbours
router.wait()
asyncio.run(main())
print(router.fibmirror("status").stdout)
net.stop()
