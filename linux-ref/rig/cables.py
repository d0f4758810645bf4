"""Cables the namespaces of a test or a benchmark together."""

from fibmirror.mininet.namespace import Namespace


def cable(near: Namespace, near_link: str, far: Namespace, far_link: str) -> None:
    """Joins two namespaces by a veth pair, with both ends up."""
    near.ip(f"link add {near_link} type veth peer name {far_link} netns {far.path}")
    for namespace, link in ((near, near_link), (far, far_link)):
        namespace.act_as_wire(link)
        namespace.ip(f"link set {link} up")
