"""Takes over a device that is forwarding, so that only what differs is written."""

import asyncio
from dataclasses import replace

from fibmirror.kernel.buckets import Buckets
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Routed
from fibmirror.pipeline.declaration import Entries, Pool
from fibmirror.process.pacing import in_turns
from fibmirror.sync.adoption import buckets
from fibmirror.sync.adoption.hosts import UndraftedHosts
from fibmirror.sync.adoption.matching import Matching
from fibmirror.sync.compression.compressor import Compressor
from fibmirror.translate.config import Config
from fibmirror.translate.ids import Ids
from fibmirror.translate.translator import Translator

_ROUTES_AT_ONCE = 2500


async def retranslate(
    draft: Translator, installed: Entries, *, compress: bool = False
) -> Translator:
    """Translates the state of `draft` again, in the ids under which the device holds the same.

    The draft must not be behind, and is of no use afterwards.
    """
    ids, kept = await asyncio.to_thread(_recover, draft, installed, compress)
    if kept:
        for group, table in kept.items():
            draft.state.own_buckets.put(group, table)
        draft.update(draft=True)
        ids, _ = await asyncio.to_thread(_recover, draft, installed, compress)
    draft.state.mark_all_changed()
    fib = Translator(draft.state, _with_seed(draft.graph.config, installed), ids)
    await in_turns(fib.update_in_steps(_ROUTES_AT_ONCE))
    while fib.behind:
        await asyncio.sleep(0)
        await in_turns(fib.update_in_steps(_ROUTES_AT_ONCE))
    return fib


def _recover(
    draft: Translator, installed: Entries, compress: bool
) -> tuple[Ids, dict[int, Buckets]]:
    hosts = UndraftedHosts(draft.graph.ids, installed)
    # Ids are paired by the keys that both sides have. Which keys compression picks needs no id.
    wanted = Compressor().update_all(draft.entries()) if compress else draft.entries()
    matching = Matching(wanted, hosts.rest)
    found = matching.solve()
    promised = {
        pool: {
            recipe: found[pool][number]
            for recipe, number in draft.graph.ids.given(pool).items()
            if number in found[pool]
        }
        for pool in Pool
    }
    promised[Pool.ADJACENCY] = hosts.promises(found) | promised[Pool.ADJACENCY]
    in_use = matching.installed.ids
    in_use[Pool.ADJACENCY] |= hosts.numbers
    in_use[Pool.INTERFACE] |= hosts.interfaces
    kept = buckets.recover(draft, installed, found[Pool.NEXTHOP])
    return Ids.inherit(promised, in_use), kept


def _with_seed(config: Config, installed: Entries) -> Config:
    """Another hash seed would move flows between the hops of unchanged routes."""
    interfaces = (
        entries for (table, _), entries in installed.items() if table is tables.INTERFACES
    )
    seeds = (x.hash_seed for each in interfaces for x in each.values() if isinstance(x, Routed))
    return replace(config, hash_seed=next(seeds, config.hash_seed))
