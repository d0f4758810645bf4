"""Writes a table's routes to BMv2 as fast as P4Runtime allows, as the baseline for loading it.

It does none of a controller's work. Its requests are serialised before the clock starts, in the
order of their prefixes, and it first tries which size and how many at once the switch likes best.
The clock runs from loading the pipeline until the last answer.
"""

import asyncio
import pickle
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from finsy.proto import p4r

from bench.testbed import PATIENCE
from bench.workload import Workload
from fibmirror.kernel import prefix
from fibmirror.kernel.values import Family
from fibmirror.mininet.namespace import Namespace
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import UseNexthop
from fibmirror.pipeline.declaration import Changes
from fibmirror.targets.p4runtime import arbitration, batches, program
from fibmirror.targets.p4runtime.channel import Channel
from fibmirror.targets.p4runtime.endpoint import BMV2, ServerEndpoint
from fibmirror.targets.p4runtime.wire import Schema
from rig import bmv2

_TRIED_ON = 30_000

Routes = list[tuple[bytes, int]]  # prefixes and their hops


class WriterSetting(NamedTuple):
    updates: int  # in a request
    in_flight: int


_SETTINGS = [WriterSetting(*each) for each in ((250, 4), (1000, 2), (1000, 4), (5000, 2))]


def measure(workload: Workload) -> tuple[float, str]:
    """The seconds that it takes a new switch, and the setting that was quickest."""
    routes = [
        (prefix.make(network.to_bytes(family.bits // 8, "big"), length), hop)
        for family, hops in workload.routes.items()
        for (network, length), hop in sorted(hops.items())
    ]
    with Namespace() as namespace, tempfile.NamedTemporaryFile() as file:
        pickle.dump(routes, file)
        file.flush()
        with tempfile.TemporaryFile() as log:
            bmv2.start(namespace, [], log)
        # In a process of its own, since gRPC's threads stay in the namespace that they began in.
        said = namespace.run([sys.executable, "-m", __name__, file.name], timeout=PATIENCE).stdout
    seconds, updates, in_flight = said.split()
    return float(seconds), f"{int(updates):,} updates a request and {in_flight} requests in flight"


def _serialised(schema: Schema, routes: Routes) -> list[bytes]:
    changes: Changes = {(table, 1): {} for table in tables.MAIN_ROUTES.values()}
    actions = {hop: UseNexthop(hop + 1) for hop in {hop for _, hop in routes}}
    for each, hop in routes:
        changes[tables.MAIN_ROUTES[Family.of(each[:-1])], 1][each] = actions[hop]
    return list(chain.from_iterable(batches.updates(schema, *x, {}) for x in changes.items()))


async def _load(
    channel: Channel, pipeline: program.P4Program, updates: Sequence[bytes], setting: WriterSetting
) -> float:
    starts = range(0, len(updates), setting.updates)
    requests = iter([b"".join(updates[at : at + setting.updates]) for at in starts])

    async def send() -> None:
        for request in requests:
            await channel.write_batches([request])

    started = time.monotonic()
    await channel.load(pipeline)
    await asyncio.gather(*(send() for _ in range(setting.in_flight)))
    return time.monotonic() - started


async def _write(routes: Routes) -> None:
    endpoint, done = ServerEndpoint(bmv2.ADDRESS), threading.Event()
    pipeline = program.P4Program.load(program.BMV2, BMV2)
    updates = _serialised(Schema(pipeline.p4info), routes)

    def stay() -> Iterator[p4r.StreamMessageRequest]:
        done.wait()
        yield from ()

    async def load(some: Sequence[bytes], setting: WriterSetting) -> float:
        # Emptying the tables of the last trial is no part of this one.
        await channel.load(pipeline)
        return await _load(channel, pipeline, some, setting)

    with endpoint.dial() as connection:
        primacy = arbitration.claim(endpoint, connection, stay)
        channel = Channel(endpoint, primacy.election_id)
        try:
            trials = {each: await load(updates[:_TRIED_ON], each) for each in _SETTINGS}
            best = min(trials, key=trials.__getitem__)
            print(await load(updates, best), *best)
        finally:
            done.set()
            await channel.close()


if __name__ == "__main__":
    asyncio.run(_write(pickle.loads(Path(sys.argv[1]).read_bytes())))
