"""Translates a prefix's routes into a route entry. A recipe's value here is the entry's action."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.routeset import RouteSet
from fibmirror.kernel.values import LOCAL_TABLE, MAIN_TABLE, Family, Route
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Action, Stop, UseNexthop, UseSubtree
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import Feature
from fibmirror.pipeline.reasons import Reason
from fibmirror.translate import encapsulations, hops, picking, screens
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.nexthops import Path
from fibmirror.translate.sources import INHERITED_TOPIC, OWN_TOPIC


def _choose(
    build: Build,
    family: Family,
    table: int,
    routes: Sequence[Route],
    is_short: bool,
    alias: int = 0,
) -> Action | None:
    found = picking.pick(build, family, routes, is_short)
    if not isinstance(found, Path):
        return found
    if alias:
        found = replace(found, alias=alias)
    listed = [hops.listed(build, via) for via in (found.primary, found.backup) if via]
    if any(hop.encapsulation for each in listed for hop in each):
        encapsulations.offload(build, table, found, chain(*listed))
        if standby := found.standby(build):
            encapsulations.offload(build, table, standby, listed[1])
    for each in listed if family is Family.IPV4 else ():
        screens.screen_leaks(build, table, each)
    return UseNexthop(build.refer(found), is_short)


def _is_absent(build: Build, table: int) -> bool:
    return table != MAIN_TABLE and Feature.OTHER_TABLES not in build.config.features


@dataclass(frozen=True)
class Choice(Recipe):
    """Shared by all the prefixes of a table that have the same routes."""

    family: Family
    table: int
    routes: RouteSet
    is_short: bool
    # Only `succession` sets these: the alias of its path, and what tells it from an equal Choice.
    alias: int = field(default=0, kw_only=True)
    twin: int = field(default=0, kw_only=True)

    @property
    def is_inherited(self) -> bool:
        """Whether a translation from nothing would give its prefixes another."""
        return bool(self.alias or self.twin)

    def build(self, build: Build) -> Action | None:
        if _is_absent(build, self.table):
            return None
        action = _choose(
            build, self.family, self.table, self.routes.routes, self.is_short, self.alias
        )
        # After a dead pick fib6_backtrack sees plain routes that source routes otherwise hide.
        if not action and self.family is Family.IPV6:
            sourced = build.read(build.derived.has_sources, self.table)
            return Stop(Reason.LINK_DOWN) if sourced else None
        return action


@dataclass(frozen=True)
class OwnRoute(Choice):
    """A prefix that leads to this host, or that is never forwarded whatever its routes say."""

    destination: Prefix

    def build(self, build: Build) -> Action | None:
        screens.screen_own_route(build, self.family, self.table, self.destination)
        if self.table == LOCAL_TABLE or screens.is_screened(self.destination):
            return None
        return super().build(build)


@dataclass(frozen=True)
class Subtree(Recipe):
    """The source routes of an IPv6 prefix, with those that Linux would back off to."""

    pool = Pool.SUBTREE
    table: int
    destination: Prefix

    def build(self, build: Build) -> Action | None:
        if _is_absent(build, self.table):
            return None
        if Feature.SOURCE_ROUTES not in build.config.features:
            return Stop(Reason.UNSUPPORTED_ROUTE)
        index = build.read(build.derived.rule_indexes, Family.IPV6)
        threshold = index.thresholds.get(self.table, -1) if index else -1
        sources = tables.MAIN_SOURCES if self.table == MAIN_TABLE else tables.OTHER_SOURCES
        taken: set[Prefix] = set()
        for destination in prefix.enclosing(self.destination):
            if not (found := self._by_source(build, destination)):
                continue
            is_short, lengths = destination[-1] <= threshold, {each[-1] for each in taken}
            unhidden = [source for source in found if not _is_inside(source, taken, lengths)]
            for source in unhidden:
                if routes := found[source]:
                    action = _choose(build, Family.IPV6, self.table, routes, is_short)
                else:
                    action = Stop(Reason.UNSUPPORTED_ROUTE)
                    build.warnings.add(
                        f"{prefix.show(destination)} in table {self.table} has too many source "
                        "routes to repeat in each prefix inside it that has its own, so packets "
                        "that would fall back from those to these are punted"
                    )
                build.put(sources, build.id, source, action or Stop(Reason.LINK_DOWN))
            taken.update(unhidden)
            if picking.ANY_SOURCE in taken:
                break
        return UseSubtree(build.id)

    def _by_source(self, build: Build, destination: Prefix) -> Mapping[Prefix, Sequence[Route]]:
        """A source that has no routes here stands for many, and is punted."""
        place, is_own = (self.table, destination), destination == self.destination
        build.topics.add((OWN_TOPIC if is_own else INHERITED_TOPIC, place))
        if not is_own and (summary := build.derived.sources.summaries.get(place)):
            plain = {picking.ANY_SOURCE: summary.plain} if summary.plain else {}
            return plain | dict.fromkeys(summary.covers, ())
        routes = build.state.routes.get((Family.IPV6, self.table), destination)
        return picking.by_source(routes, destination) if routes else {}


def _is_inside(inner: Prefix, outers: set[Prefix], lengths: set[int]) -> bool:
    return any(prefix.make(inner[:-1], n) in outers for n in lengths if n <= inner[-1])
