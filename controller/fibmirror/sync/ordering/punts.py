"""Tells whether an entry punts, and makes one that does, for any table."""

from functools import cache

from fibmirror.pipeline.actions import Action, Group, Order, Search, Stop
from fibmirror.pipeline.declaration import PuntBy, Table
from fibmirror.pipeline.reasons import Reason


def punts(table: Table, action: Action | None) -> bool:
    """Whether all packets that meet this entry, or its absence, go to Linux."""
    if action is None:
        return table.miss_punts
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
    match table.punt_by:
        case PuntBy.REMOVAL:
            return None
        case PuntBy.EMPTY_SEARCH:
            action: Action = Search(0, 0, Order.OTHER_FIRST, reason)
        case PuntBy.STOP:
            action = Stop(reason)
    return Group.of({action: 1}) if table.selector else action
