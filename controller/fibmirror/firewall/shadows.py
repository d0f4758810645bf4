"""Removes entries that no packet reaches, as far as that can be seen from one field at a time."""

from collections.abc import Iterable, Iterator

from fibmirror.firewall import cubes
from fibmirror.firewall.cubes import Cube, Member
from fibmirror.firewall.walk import Ending
from fibmirror.kernel import intervals
from fibmirror.kernel.firewall import Fate
from fibmirror.kernel.values import Family

# What is left of a field is no longer narrowed once it has so many edges.
_MOST_EDGES = 128


def reached(
    entries: Iterable[Ending], guard: Cube, family: Family, *, survey: bool = False
) -> Iterator[tuple[Ending, Cube]]:
    """Each entry that is left, with its cube less what earlier entries took by a single field."""
    left, seen = dict(guard), set()
    for entry in entries:
        narrowed = cubes.both(entry.cube, left)
        if narrowed is None or (key := frozenset(narrowed.items())) in seen:
            continue
        yield entry, narrowed
        if survey and (not entry.sure or entry.outcome.fate is Fate.PUNT):
            continue
        seen.add(key)
        tested = [field for field, values in narrowed.items() if left.get(field) != values]
        if not tested:
            return
        if len(tested) == 1 and len(left.get(field := tested[0], ())) < _MOST_EDGES:
            bits = 1 if isinstance(field, Member) else field.bits(family)
            left[field] = intervals.difference(left.get(field, (0, 1 << bits)), narrowed[field])
