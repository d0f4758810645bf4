"""Refuses to delete a netdev if the traffic of another port would lose its route with it.

Linux deletes a whole IPv4 route when the link of any of its inline hops goes (fib_sync_down_dev).
An IPv6 route and a nexthop group lose only that hop.
"""

from collections.abc import Iterable

from fibmirror.errors import FibmirrorError
from fibmirror.kernel import prefix
from fibmirror.kernel.state import KernelState
from fibmirror.kernel.table import RouteSelector
from fibmirror.kernel.values import Family


def check(state: KernelState, going: Iterable[str]) -> None:
    ports = {link.index: link.name for link in filter(None, map(state.link_named, going))}
    # The links above a port go with it.
    while above := {
        link.index: ports[link.lower]
        for link in state.links.values()
        if link.lower in ports and link.index not in ports
    }:
        ports |= above
    for (family, number), table in state.routes.tables.items():
        for routes in table.route_sets(RouteSelector(ports)) if family is Family.IPV4 else ():
            for used in ({hop.link for hop in route.hops} for route in routes.routes):
                shared = used & ports.keys() and used - ports.keys()
                if shared and (destination := next(iter(table.prefixes_with(routes)), None)):
                    raise FibmirrorError(
                        f"deleting port {ports[min(used & ports.keys())]} would make Linux delete "
                        f"route {prefix.show(destination)} in table {number}, which has hops on "
                        "other links too; first take the port's hops out of such routes"
                    )
