"""Offers each of the kernel's nexthop objects to a user's P4, whether or not a route uses it."""

from dataclasses import dataclass

from fibmirror.kernel import prefix
from fibmirror.kernel.values import MAIN_TABLE
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import UseNexthop
from fibmirror.translate import encapsulations, hops
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.hops import ResolvedHop
from fibmirror.translate.nexthops import Path


@dataclass(frozen=True)
class NexthopObject(Recipe):
    number: int

    def build(self, build: Build) -> None:
        via = ResolvedHop(self.number, ())
        for family, table in tables.NEXTHOP_OBJECTS.items():
            path = Path(family, via)
            encapsulations.offload(build, MAIN_TABLE, path, hops.listed(build, via))
            key = prefix.host(self.number.to_bytes(table.address_bytes, "big"))
            build.put(table, 0, key, UseNexthop(build.refer(path)))
