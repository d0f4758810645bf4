"""Joins a router's link to its far end: by a veth, taps, emulated NICs or a bond of those."""

from contextlib import ExitStack

from differential.plan import JUMBO, LINKS, Uplink, far_end, members
from differential.shell import Shell
from differential.tap import TapCable
from guest import nics


class Cabling:
    def __init__(self, router: Shell, wire: Shell, stack: ExitStack) -> None:
        self._router, self._wire, self._stack = router, wire, stack
        # The router's NICs. Each has a carrier soon after it is up, whatever the far end does.
        self.nics: list[str] = []

    def lay(self, cable: Uplink, link: str, near: str, mtu: int) -> None:
        """`near` is the name for the router's end. Both ends are left up."""
        far = far_end(link)
        if cable.bonded:
            self._bond(cable.kind, near, far)
        elif cable.is_nic:
            self._nics(cable.kind, near, far)
        elif cable.kind == "tap":
            taps = TapCable(self._router.namespace, near, self._wire.namespace, far)
            self._stack.callback(taps.close)
        else:
            self._veth(link, near, far)
        if cable.is_nic:
            self._wire.must(f"ip link set {far} promisc on")
        self._wire.must(f"ip link set {far} mtu {cable.far_mtu(mtu)} up")
        self._router.must(f"ip link set {near} mtu {mtu} up")
        if cable.kind == "veth":
            self._wire.namespace.act_as_wire(far)
            self._router.namespace.act_as_wire(near)

    def _veth(self, link: str, near: str, far: str) -> None:
        # The kernel announces a lost carrier at once only if the ends' indexes differ.
        self._wire.must(
            f"ip link add {far} index {1000 + LINKS.index(link)} type veth"
            f" peer name {near} netns {self._router.namespace.path}"
        )

    def _nics(self, model: str, near: str, far: str) -> None:
        places = ((self._router.namespace, near), (self._wire.namespace, far))
        self._stack.enter_context(nics.borrowed(model, places))
        self.nics.append(near)

    def _bond(self, model: str, near: str, far: str) -> None:
        """The far end floods, as a switch may, so the backup member gets a copy of every frame."""
        self._router.must(f"ip link add {near} type bond mode active-backup")
        self._wire.must(f"ip link add {far} mtu {JUMBO} type bond mode broadcast")
        for member, partner in zip(members(near), members(far), strict=True):
            self._nics(model, member, partner)
            self._router.must(f"ip link set {member} master {near}")
            self._wire.must(f"ip link set {partner} master {far}")
