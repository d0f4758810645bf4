"""Describes the kernel's hops for the API."""

from typing import cast

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Hop
from fibmirror.mirror.snapshot import KernelView
from fibmirror.report import answers


def link_name(state: KernelView, index: int) -> str:
    link = state.links.get(index)
    return link.name if link else str(index)


def describe_hop(state: KernelView, hop: Hop) -> answers.Hop:
    shown: answers.Hop = {"dev": link_name(state, hop.link), "weight": hop.weight}
    if hop.gateway:
        shown["via"] = prefix.show_address(hop.gateway)
    if hop.encapsulation:
        shown.update(cast(answers.Hop, hop.encapsulation.describe()))  # Hop extends those fields
    return shown
