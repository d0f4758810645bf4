"""The kernel's hops, as the API shows them."""

from fibmirror.kernel import prefix
from fibmirror.kernel.srv6 import Headend, LocalSid
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.values import Hop
from fibmirror.report import answers


def link_name(state: KernelState, index: int) -> str:
    link = state.links.get(index)
    return link.name if link else str(index)


def describe_hop(state: KernelState, hop: Hop) -> answers.Hop:
    shown: answers.Hop = {"dev": link_name(state, hop.link), "weight": hop.weight}
    if hop.gateway:
        shown["via"] = prefix.show_address(hop.gateway)
    tunnel = hop.encapsulation
    if isinstance(tunnel, Headend):
        shown |= {"encap": "seg6", "mode": tunnel.mode.name.lower().replace("_", ".")}
    elif isinstance(tunnel, LocalSid):
        shown |= {"encap": "seg6local", "behaviour": tunnel.behaviour.label}
        if tunnel.via:
            shown["behaviour_via"] = prefix.show_address(tunnel.via)
        if table := tunnel.table or tunnel.vrf_table:
            shown["lookup_table"] = table
        if flavours := ["psp"] * tunnel.psp + ["next-csid"] * bool(tunnel.csid):
            shown["flavour"] = ",".join(flavours)
    elif tunnel:
        shown["encap"] = "other"
    if not isinstance(tunnel, bytes) and tunnel.segments:
        shown["segments"] = list(map(prefix.show_address, tunnel.segments))
    return shown
