"""Chooses the translation for each kind of encapsulation.

The nexthop table punts every hop that has an encapsulation. A kind is offloaded only by entries
of its own that override that punt, so whatever its translation leaves out goes to Linux.
"""

from collections.abc import Iterable

from typing_extensions import assert_never

from fibmirror.kernel.encapsulation import EncapType
from fibmirror.kernel.values import Hop
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.nexthops import Path
from fibmirror.translate.srv6.policies import Policies


def offload(build: Build, table: int, path: Path, hops: Iterable[Hop]) -> None:
    """Adds the entries for the encapsulations of a path that a route in `table` uses."""
    for hop in hops:
        if recipe := _translation(hop.encap_type, table, path):
            build.refer(recipe)


def _translation(kind: EncapType | None, table: int, path: Path) -> Recipe | None:
    match kind:
        case None:
            return None
        case EncapType.SEG6:
            return Policies(table, path)
        case EncapType.SEG6_LOCAL:
            # A SID's entries are keyed by its prefix, which a path lacks. See srv6/sids.py.
            return None
        case _:
            assert_never(kind)
