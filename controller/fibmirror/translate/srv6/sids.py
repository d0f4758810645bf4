"""Translates local SIDs for each view. They are routes, so other routes and rules can hide them."""

from dataclasses import dataclass, replace

from fibmirror.kernel import prefix
from fibmirror.kernel.prefix import Prefix
from fibmirror.kernel.srv6 import LocalSid
from fibmirror.kernel.values import LOCAL_TABLE, LOOPBACK, MAIN_TABLE, Family
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Shadow, Stop
from fibmirror.pipeline.declaration import Pool
from fibmirror.pipeline.features import Feature
from fibmirror.translate import hops, resolve
from fibmirror.translate.graph import Build, Recipe
from fibmirror.translate.srv6 import behaviours
from fibmirror.translate.srv6.behaviours import Actions
from fibmirror.translate.srv6.view import View, view_id


@dataclass(frozen=True)
class SidId(Recipe):
    """Exists while some view offloads the SID."""

    pool = Pool.SID
    table: int
    route: Prefix


@dataclass(frozen=True)
class Sids(Recipe):
    """All the SIDs of a view. Its interfaces refer to this."""

    view: View

    def build(self, build: Build) -> None:
        if not self.view.takes_sids or Feature.ENDPOINTS not in build.config.features:
            return
        for table in _tables(self.view):
            if self.view in (build.read(build.derived.served_views, (Family.IPV6, table)) or ()):
                for destination in build.read(build.derived.sids, table) or ():
                    build.refer(Sid(self.view, destination))


@dataclass(frozen=True)
class Sid(Recipe):
    """A prefix at which some table has a SID, and the shadows inside it."""

    view: View
    destination: Prefix

    def build(self, build: Build) -> None:
        ruled = {match.destination for match, _ in self.view.ipv6.outcomes}
        pending = [self.destination, *(p for p in ruled if prefix.covers(self.destination, p))]
        found: dict[Prefix, Actions] = {}
        while pending:
            region = pending.pop()
            if region not in found:
                found[region], bare = self._actions(build, region)
                pending += bare
        shapes = {shape for actions in found.values() for shape in actions}
        if not shapes:
            return
        for table in (LOCAL_TABLE, *_tables(self.view)):
            key = Family.IPV6, table
            build.topics.add(build.derived.nearby.watch(key, self.destination))
            for inner in build.derived.nearby.inside(key, self.destination):
                found.setdefault(inner, {})
        if not (view := view_id(build, self.view)):
            return
        for region, actions in found.items():
            for shape in shapes:
                action = actions.get(shape, Shadow())
                build.put(tables.LOCAL_SIDS, tables.sid_scope(view, shape), region, action)

    def _actions(self, build: Build, region: Prefix) -> tuple[Actions, list[Prefix]]:
        """With them, the address in the region that has no NEXT-CSID argument and so differs."""
        found = resolve.resolve(build, self.view.ipv6, region)
        selected = found and hops.select(build, Family.IPV6, found.path.active(build))
        if not (found and selected) or isinstance(selected, Stop) or len(selected.listed) != 1:
            return {}, []
        hop = selected.listed[0]
        sid = hop.encapsulation
        if not isinstance(sid, LocalSid) or hop.link == LOOPBACK:
            return {}, []
        if sid.vrf_table and _is_orphan(build, found):
            build.warnings.add(
                f"SID {prefix.show(found.route)} is punted, because Linux ties it to a VRF device "
                "that was deleted; give it again with `ip route replace` or `ip nexthop replace`"
            )
            return {}, []
        shift, bare = False, []
        if sid.csid:
            # Under a shorter route the addresses with no argument are too many to list.
            if not region[-1] >= sum(sid.csid) > 0:
                return {}, []
            address = prefix.host(prefix.make(region[:-1], sum(sid.csid))[:-1])
            shift = region != address
            bare = [address] if prefix.covers(region, address) else []
        actions = behaviours.actions(build, self.view, sid, hop.link, shift=shift)
        counter = build.refer(SidId(found.table, found.route)) if actions else 0
        return {shape: replace(each, sid=counter) for shape, each in actions.items()}, bare


def _is_orphan(build: Build, found: resolve.Resolution) -> bool:
    if number := found.path.active(build).nexthop:
        return any(build.read(build.state.orphaned_objects, n) for n in hops.objects(build, number))
    return bool(build.read(build.state.orphaned_routes, (found.table, found.route)))


def _tables(view: View) -> set[int]:
    plans = view.ipv6.plans
    return {each for plan in plans for each in (plan.other, MAIN_TABLE * plan.main) if each}
