"""Gives Mininet cables that lose their carrier when they are pulled.

Mininet's own `link a b down` sets both interfaces down. Linux then forgets their routes, and a
plan has no daemon to restore them. So each cable here is two veth pairs, bridged in a namespace
apart. Pulling it there leaves both ends up, and without carrier.
"""

from pathlib import Path
from typing import Any

from mininet.link import Link
from mininet.log import error
from mininet.net import Mininet

from fibmirror.mininet.namespace import Namespace
from fibmirror.mininet.waiting import until


class PatchCable(Link):  # type: ignore[misc]
    def __init__(self, *nodes: Any, panel: Namespace, number: int, mtu: int, **rest: Any) -> None:
        self._panel = panel
        self._mtu = mtu
        self._bridge = f"cable{number}"
        self._plugs = f"cable{number}a", f"cable{number}b"
        super().__init__(*nodes, **rest)

    def __str__(self) -> str:
        # Mininet's own leaves the nodes out, as its usual link names hold them.
        return " <-> ".join(f"{end.node} {end}" for end in (self.intf1, self.intf2))

    def makeIntfPair(
        self, link1: str, link2: str, _mac1: str, _mac2: str, node1: Any, node2: Any, **_: Any
    ) -> None:
        # Without ageing or snooping, a bridge repeats every frame.
        script = [f"link add {self._bridge} up type bridge ageing_time 0 mcast_snooping 0"]
        for plug, link, node in zip(self._plugs, (link1, link2), (node1, node2), strict=True):
            script.append(
                f"link add {plug} mtu {self._mtu} master {self._bridge} "
                f"type veth peer name {link} mtu {self._mtu} netns {node.pid}"
            )
        self._panel.ip("\n".join(script))
        for plug in self._plugs:
            self._panel.act_as_wire(plug)
        self.set("up")

    def set(self, state: str) -> None:
        self._panel.ip("\n".join(f"link set {plug} {state}" for plug in self._plugs))

    def shape(self, netem: str) -> bool:
        """Slows both directions. False if the kernel has no netem."""
        script = "".join(f"qdisc add dev {plug} root netem {netem}\n" for plug in self._plugs)
        return self._panel.run("tc -batch -", stdin=script, check=False).returncode == 0

    def capture(self, path: Path) -> None:
        """Writes both directions to a pcap file for as long as the lab runs."""
        # XDP needs GRO on, but merged segments are not what was on the wire. Linux 5.17 and older
        # have no such setting.
        for plug in self._plugs:
            self._panel.run(f"ip link set {plug} gro_max_size 1", check=False)
        path.unlink(missing_ok=True)
        # Had it given up root, tcpdump would no longer die with us.
        command = ["tcpdump", "-Z", "root", "--immediate-mode", "-U", "-s", str(self._mtu + 22)]
        with Path("/dev/null").open("wb") as quiet:
            tcpdump = self._panel.start([*command, "-i", self._bridge, "-w", path], quiet)
        until(lambda: path.exists() or tcpdump.poll() is not None, f"tcpdump to open {path}")
        if not path.exists():
            raise RuntimeError(f"tcpdump could not write {path}")


class PatchedMininet(Mininet):  # type: ignore[misc]
    def __init__(self, panel: Namespace) -> None:
        # Mininet's one-time set-up raises a dozen sysctls of the whole machine, and never restores
        # them. It is called on the base class, so overriding it would not stop it.
        Mininet.inited = True
        super().__init__(controller=None, build=False)
        self._panel = panel
        panel.sysctl("ipv6/conf/default/disable_ipv6", 1)

    def add_cable(self, *ends: tuple[str, int, str], mtu: int) -> PatchCable:
        """Joins two nodes, each given with the number of its port and the name of its link."""
        (near, near_port, near_link), (far, far_port, far_link) = ends
        own = {"cls": PatchCable, "panel": self._panel, "number": len(self.links), "mtu": mtu}
        cable: PatchCable = self.addLink(
            near, far, near_port, far_port, intfName1=near_link, intfName2=far_link, **own
        )
        return cable

    def configLinkStatus(self, near: str, far: str, state: str) -> None:
        """What `link NEAR FAR up|down` does at the prompt."""
        cables = self.linksBetween(self[near], self[far]) if near in self and far in self else []
        if not cables:
            error(f"there is no cable between {near} and {far}; `links` lists them\n")
        for cable in cables:
            cable.set(state)
