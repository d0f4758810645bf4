"""The XDP program and its maps.

Each controller loads a program of its own, fills it, and only then attaches it. So a program that
an earlier controller left keeps forwarding until the moment that it is replaced.
"""

import asyncio
import errno
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import cast

from fibmirror.errors import FibmirrorError
from fibmirror.linux.netlink import U32
from fibmirror.options import Options
from fibmirror.pipeline import reasons, tables
from fibmirror.pipeline.actions import Action
from fibmirror.pipeline.features import EVERY_FEATURE
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Changes, Entries, Key, Layer, Pool, Section, Table
from fibmirror.prefix import Prefix
from fibmirror.targets.base import Difference, Health, Traffic
from fibmirror.targets.xdp import encoding, libbpf, native, readback
from fibmirror.targets.xdp.native import lib
from fibmirror.targets.xdp.records import Records
from fibmirror.targets.xdp.trie import WORD, Tries

PROGRAMS = "fibmirror", "fibmirror_flat"

# Together these leave room in the records for those that wait for a grace period.
_CAPACITIES = {
    tables.INTERFACES: 1 << 15,
    tables.ADJACENCIES: Pool.ADJACENCY.size - 1,
    **dict.fromkeys(tables.RULES.values(), 1 << 13),
}
_ZERO = U32.pack(0)


class XdpDevice:
    name = "xdp"
    max_group_weight = 1 << 8 * tables.HASH_BYTES
    checks_reverse_path = True
    features = EVERY_FEATURE

    def __init__(
        self,
        trie_bytes: int,
        path: Path | None = None,
        *,
        ports: Sequence[str] = (),
        stale_after: float = 0,
        punt_rate: int | None = None,
    ) -> None:
        self._trie_bytes = trie_bytes
        self._path = path or native.OBJECT
        self._resources = ExitStack()
        self._held_records: dict[tuple[int, Prefix], list[int]] = {}
        # Ids that went out of use since the last grace period, so that a packet may still hold one.
        self._vacated: set[tuple[Pool | None, int]] = set()
        self._used_at_last_retry = 0
        self.program_fd = -1

    @classmethod
    def from_options(cls, options: Options) -> "XdpDevice":
        return cls(
            options.trie_mib << 20,
            options.xdp_object,
            ports=options.ports,
            stale_after=options.stale_after,
            punt_rate=options.punt_rate,
        )

    async def reach(self) -> None:
        if not self._path.is_file():
            raise FibmirrorError(f"the XDP program {self._path} does not exist; run `make setup`")

    async def connect(self, on_loss: Callable[[str], None]) -> None:
        keep = self._resources.enter_context
        self._object = keep(closing(self._load()))
        self._words = keep(self._object.map_memory("trie", self._trie_bytes))
        self._record_memory = keep(
            self._object.map_memory("records", lib.RECORDS * encoding.RECORD)
        )
        self._use = keep(self._object.map_memory("adjacency_use", lib.ADJACENCY_IDS))
        self._tries = keep(
            closing(Tries(self._words, lib.DIRECTORY_WORDS, readback.FULL, self._grace))
        )
        self._records = Records(self._record_memory, self._grace)

    def _load(self) -> libbpf.Object:
        for name, other in (PROGRAMS, reversed(PROGRAMS)):
            with ExitStack() as undo:
                try:
                    loaded = undo.enter_context(closing(libbpf.Object(self._path)))
                    loaded.resize("trie", self._trie_bytes // WORD)
                    loaded.leave_out(other)
                    loaded.load()
                except OSError as error:
                    failure = error
                    continue
                undo.pop_all()
            self.program_fd = loaded.program_fd(name)
            return loaded
        remedy = {
            errno.EPERM: "run as root, or with CAP_BPF and CAP_PERFMON",
            errno.ENOMEM: "lower --trie-mib",
        }.get(failure.errno or 0, "set FIBMIRROR_LIBBPF_LOG=1 to see why")
        raise FibmirrorError(f"cannot load {self._path.name}: {failure.strerror}; {remedy}")

    async def read(self) -> Entries:
        return {}

    async def traffic(self) -> Traffic:
        return Traffic()

    async def close(self) -> None:
        self._resources.close()

    def capacity(self, table: Table) -> int | None:
        return _CAPACITIES.get(table)

    def _grace(self) -> None:
        token = U32.pack(self._object.map_fd("grace_token"))
        libbpf.update(self._object.map_fd("grace"), _ZERO, token)
        self._vacated.clear()

    async def write(self, changes: Changes, installed: Entries) -> None:
        for section, entries in changes.items():
            table, scope = section
            before = installed.get(section, {})
            if table.scope and not before and (table.scope, scope) in self._vacated:
                self._grace()
            if table.address_bytes:
                values = encoding.values(list(entries.values()))
                self._tries.update(encoding.root(section), cast(list[Prefix], entries), values)
            else:
                self._write_expanded(section, entries, before)
            if len(entries) == len(before) and not any(entries.values()):
                self._vacated.add((table.scope, scope))

    def _write_expanded(
        self, section: Section, entries: dict[Key, Action | None], before: dict[Key, Action]
    ) -> None:
        """For the tables whose entries are not simply prefixes."""
        if section[0] is tables.INTERFACES:
            before = {key: before[key] for key in entries if key in before}
        after = {key: action for key, action in (before | entries).items() if action}
        root = encoding.root(section)
        values = dict.fromkeys(encoding.contents(section, before), 0)
        replaced = [self._held_records.pop((root, each), []) for each in values]
        for each, content in encoding.contents(section, after).items():
            if isinstance(content, tuple):
                indexes = self._held_records[root, each] = self._records.store(content)
                content = indexes[0]
            values[each] = content
        self._tries.update(root, values, values.values())
        for indexes in replaced:
            self._records.retire(indexes)

    async def differences(self, expected: Entries) -> list[Difference]:
        copies = self._words[:], self._record_memory[:]
        starved = set(self._tries.starved)
        return await asyncio.to_thread(readback.differences, *copies, expected, starved)

    async def counters(self) -> dict[Reason, int]:
        raw = libbpf.read_per_cpu(self._object.map_fd("verdicts"), _ZERO, 8 * reasons.COUNT)
        per_cpu = [memoryview(each).cast("Q") for each in raw]
        return {reason: sum(counts[reason] for counts in per_cpu) for reason in Reason}

    async def used_adjacencies(self, among: Collection[int]) -> set[int]:
        used = {number for number in among if number < len(self._use) and self._use[number]}
        for number in used:
            self._use[number] = 0
        return used

    def tidy(self) -> None:
        """Moves in what was left out, once there is more room than at the last try."""
        tries = self._tries
        if tries.starved and tries.used_bytes < self._used_at_last_retry:
            tries.retry_starved()
        self._used_at_last_retry = tries.used_bytes if tries.starved else self._trie_bytes

    def routes_left_out(self) -> int:
        routes = (r for r in self._tries.starved if encoding.section_at(r)[0].layer is Layer.ROUTE)
        return sum(map(self._tries.left_out, routes))

    def health(self) -> Health:
        memory = {"trie_bytes": self._tries.used_bytes, "trie_capacity": self._trie_bytes}
        if not self._tries.starved:
            return Health(memory=memory)
        warning = (
            f"the trie's {self._trie_bytes >> 20} MiB are full, and what does not fit is punted; "
            "raise --trie-mib"
        )
        return Health([warning], memory)
