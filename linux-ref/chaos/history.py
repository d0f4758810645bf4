"""Records the states that each route has had since the last completed sync.

It knows the routes from the commands that were given, and shares nothing with the controller.
"""

from bench.table import Prefix, TableFamily

Gateways = frozenset[int]  # those that a route may send a packet to
ABSENT: Gateways = frozenset()


class RouteHistory:
    def __init__(self) -> None:
        self.now: dict[TableFamily, dict[Prefix, Gateways]] = {family: {} for family in TableFamily}
        self.earlier: dict[TableFamily, dict[Prefix, set[Gateways]]] = {
            family: {} for family in TableFamily
        }

    def set(self, family: TableFamily, prefix: Prefix, gateways: Gateways) -> None:
        routes = self.now[family]
        self.note(family, prefix, routes.get(prefix, ABSENT))
        if gateways:
            routes[prefix] = gateways
        else:
            del routes[prefix]

    def note(self, family: TableFamily, prefix: Prefix, gateways: Gateways) -> None:
        """Records a state that a route had for a while."""
        self.earlier[family].setdefault(prefix, set()).add(gateways)

    def synced(self) -> None:
        for states in self.earlier.values():
            states.clear()

    def allowed(self, family: TableFamily, address: int) -> tuple[Gateways, bool]:
        """The gateways that a packet may leave for, and whether its route was ever changed.

        A shorter prefix counts only if each longer one was absent at some time.
        """
        found, changed = ABSENT, False
        for length in range(family.bits, -1, -1):
            spare = family.bits - length
            prefix = Prefix(address >> spare << spare, length)
            states = {self.now[family].get(prefix, ABSENT), *self.earlier[family].get(prefix, ())}
            found, changed = found.union(*states), changed or len(states) > 1
            if ABSENT not in states:
                break
        return found, changed
