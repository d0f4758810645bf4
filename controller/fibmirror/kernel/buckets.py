"""Fills a resilient group's buckets as Linux would have, had it seen the traffic.

Linux moves a bucket to another member only while it is idle, but only a driver can tell it that one
is busy (nexthop_res_grp_activity_update). So the data plane has a table of its own. That follows
the kernel's in how many buckets each member has, by the rules of nh_res_bucket_should_migrate.
"""

from collections import Counter
from collections.abc import Collection, Set

Buckets = tuple[int, ...]  # the id of the member in each


def without_lost(own: Buckets | None, kernel: Buckets, members: Collection[int]) -> Buckets:
    """Busy or not, the buckets of a member that has left go to those that have too few."""
    if own is None or len(own) != len(kernel):
        return kernel
    return _moved(own, kernel, [bucket for bucket, owner in enumerate(own) if owner not in members])


def rebalanced(own: Buckets, kernel: Buckets, busy: Set[int], *, forced: bool) -> Buckets:
    """Takes idle buckets from the members that have too many, and if `forced` busy ones too."""
    differing = [bucket for bucket, owner in enumerate(own) if owner != kernel[bucket]]
    if busy.isdisjoint(differing):
        return kernel
    alike = (bucket for bucket, owner in enumerate(own) if owner == kernel[bucket])
    idle_first = sorted((*differing, *alike), key=busy.__contains__)
    return _moved(own, kernel, [bucket for bucket in idle_first if forced or bucket not in busy])


def _moved(own: Buckets, kernel: Buckets, movable: list[int]) -> Buckets:
    table, surplus = list(own), Counter(own)
    surplus.subtract(kernel)
    needy = [member for member, count in surplus.items() if count < 0]
    for bucket in movable:
        if surplus[table[bucket]] > 0:
            taker = next(member for member in (kernel[bucket], *needy) if surplus[member] < 0)
            surplus[table[bucket]] -= 1
            surplus[taker] += 1
            table[bucket] = taker
    return tuple(table)
