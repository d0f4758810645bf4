from fibmirror import prefix
from fibmirror.kernel.tables import RoutingTables
from fibmirror.kernel.values import MAIN_TABLE, Family, Route
from fibmirror.linux.gaps import Gaps

MAIN = Family.IPV6, MAIN_TABLE


def table(*numbers):
    routes = RoutingTables()
    for n in numbers:
        routes.add(MAIN, prefix.parse(f"2001:db8:{n}::/48"), Route())
    return routes


def test_only_a_route_that_three_dumps_in_a_row_lack_is_deleted():
    gaps, live = Gaps(), table(1, 2, 3, 4)
    for dumped, settled, held in (
        (table(3), False, table(1, 2, 3, 4)),
        (table(2, 5), False, table(1, 2, 3, 4, 5)),
        (table(1), True, table(1, 2, 3, 5)),
    ):
        assert gaps.fill(live, dumped) == settled
        live.become(dumped)
        assert live.tables[MAIN] == held.tables[MAIN]
