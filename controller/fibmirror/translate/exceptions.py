"""Punts the destinations for which Linux has cached a redirect or a path MTU."""

from dataclasses import dataclass

from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import screens
from fibmirror.translate.graph import Build, Recipe


@dataclass(frozen=True)
class ExceptionPunts(Recipe):
    """Referred to by the family's nexthops, since each exception belongs to a hop."""

    family: Family

    def build(self, build: Build) -> None:
        for each in build.read(build.state.exceptions, self.family) or ():
            if not screens.is_screened(each):
                stop = Stop(Reason.UNSUPPORTED_ROUTE)
                build.put(tables.DESTINATION_SCREEN[self.family], 0, each, stop)
                build.warnings.add(
                    f"{self.family.label} destinations with a cached redirect or path MTU are "
                    f"punted; `ip -{self.family.label[-1]} route show cache` lists them"
                )


def covers(build: Build, address: bytes) -> bool:
    """For the lookups that are made ahead of time, which pass no screen."""
    cached = build.read(build.state.exceptions, Family.of(address))
    return bool(cached and not cached.isdisjoint(prefix.enclosing(prefix.host(address))))
