"""Reads and compiles the ruleset. It runs in a thread, and shares nothing with the loop."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product

from fibmirror.firewall.compiler import Compiled, Compiler
from fibmirror.firewall.context import Environment
from fibmirror.firewall.set_tables import Routed
from fibmirror.kernel.firewall import Flow, SetChanges
from fibmirror.kernel.nftables import Name, NftHook
from fibmirror.kernel.values import Family
from fibmirror.netlink import connections
from fibmirror.netlink.filters.source import RateLimitedRead
from fibmirror.netlink.nftables.elements import UNSURE_SECONDS
from fibmirror.netlink.nftables.events import Commit
from fibmirror.netlink.nftables.reader import RulesetReader


@dataclass(frozen=True)
class CompileOrder:
    commits: Sequence[Commit]
    around: Environment
    routed: Mapping[Family, Routed]
    poll: bool  # also looks for what sends no event


@dataclass(frozen=True)
class CompileResult:
    compiled: Compiled
    around: Environment
    set_changes: SetChanges
    only_aged: bool  # those come of nothing but timeouts
    has_chains: bool  # on the hooks that transit packets pass
    chains: frozenset[Name]  # a change to any other chain or set is not urgent
    sets: frozenset[Name]
    dumped: tuple[int | None, int | None] | None  # as in RulesetReader
    next_poll: float | None
    expiry: float  # when the first element may time out that the entries take for sure, or 0


class FirewallWorker:
    def __init__(self) -> None:
        self._reader = RulesetReader()
        self._compiler = Compiler(self._translated)
        self._compiled = Compiled()
        self._around: Environment | None = None
        self._flows = {
            x: RateLimitedRead(partial(_read_flows, *x)) for x in product(Family, (False, True))
        }

    def run(self, order: CompileOrder) -> CompileResult:
        fills = self._compiler.set_fills
        try:
            self._update(order)
        except BaseException:
            self._reader.distrust()
            raise
        reader = self._reader
        polls = reader.has_owned_tables or self._compiler.has_leftovers
        edited = any(not reader.sets.isdisjoint(each.elements) for each in order.commits)
        return CompileResult(
            self._compiled,
            order.around,
            self._compiler.take_set_changes(),
            only_aged=self._compiler.set_fills == fills and not edited,
            has_chains=any(each.hook is not NftHook.LOCAL for each in reader.ruleset.bases()),
            chains=reader.chains,
            sets=reader.sets,
            dumped=reader.dumped,
            next_poll=0 if polls else reader.next_deadline,
            expiry=reader.next_deadline + UNSURE_SECONDS if reader.next_deadline else 0,
        )

    def _update(self, order: CompileOrder) -> None:
        reader, compiler, moved = self._reader, self._compiler, order.around is not self._around
        if (
            reader.update(order.commits, links_changed=moved, poll=order.poll)
            or moved
            or reader.has_changed(self._compiled.unfolded)
            or (order.poll and compiler.leftovers_changed())
        ):
            self._compiled = compiler.compile(reader.ruleset, order.around, order.routed)
        else:
            compiler.follow(order.routed)
        self._around = order.around
        reader.clear_journals()

    def _translated(self, family: Family, nat: bool, afresh: bool) -> Iterable[Flow]:
        if afresh:
            self._flows[family, nat].forget()
        return self._flows[family, nat].get(None)


def _read_flows(family: Family, nat: bool) -> list[Flow]:
    return [*connections.bound(family), *(connections.translated(family) if nat else ())]
