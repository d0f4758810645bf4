"""What sends a packet to Linux, in each table."""

from functools import cache

from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Group, Order, Search, Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Table

# In any other table a packet that misses may go on: to a shorter prefix, or to another table.
_A_MISS_PUNTS = frozenset(
    {
        tables.INTERFACES,
        tables.ADJACENCIES,
        tables.POLICIES,
        tables.REVERSE_PATHS,
        tables.REVERSE_HOPS,
        *tables.NEIGHBOURS.values(),
    }
)
_TAKE_NO_STOP = frozenset(
    {
        tables.TUNNELS,
        tables.SEGMENT_LISTS,
        tables.REVERSE_PATHS,
        tables.REVERSE_HOPS,
        *tables.NEIGHBOURS.values(),
    }
)


def punts(table: Table, action: Action | None) -> bool:
    """Whether all packets that meet this entry, or its absence, go to Linux."""
    if action is None:
        return table in _A_MISS_PUNTS
    if isinstance(action, Stop):
        return not action.reason.drops
    if isinstance(action, Group):
        return all(punts(table, member) for member, _ in action.members)
    if type(action) is Search:
        return not (action.main_table or action.other_table or action.fallback.drops)
    return False


@cache
def punt(table: Table, reason: Reason) -> Action | None:
    """What to put in an entry's place so that its packets go to Linux."""
    if table in _TAKE_NO_STOP:
        return None
    if table in (tables.NEXTHOPS, tables.POLICIES):
        return Group.of({Stop(reason): 1})
    if table in tables.RULES.values():
        return Search(0, 0, Order.OTHER_FIRST, reason)
    return Stop(reason)
