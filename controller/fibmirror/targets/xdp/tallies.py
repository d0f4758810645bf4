"""Reads the XDP program's counts of packets and bytes, and sums them over the CPUs."""

import asyncio
from collections.abc import Collection

from fibmirror.netlink.framing import U32
from fibmirror.sync.target import TrafficCounts, TrafficIds
from fibmirror.targets.xdp import libbpf
from fibmirror.targets.xdp.native import ffi, lib
from fibmirror.traffic.tally import Tally

_BLOCK_BYTES = ffi.sizeof("union tallies")
_READ_AT_ONCE = 2048
_EMPTY = bytes(_BLOCK_BYTES)


class Tallies:
    """One reading, which fetches each block once at most."""

    def __init__(self, map_fd: int) -> None:
        self._fd = map_fd
        self._blocks: dict[int, list[memoryview]] = {}

    async def all(self, among: TrafficIds | None) -> TrafficCounts:
        sizes = lib.INTERFACE_IDS, lib.ADJACENCY_IDS, lib.SID_IDS
        interfaces, adjacencies, sids = among or TrafficIds(*map(range, sizes))
        sent: dict[int, Tally] = {}
        for start in range(0, len(adjacencies), _READ_AT_ONCE):
            some = adjacencies[start : start + _READ_AT_ONCE]
            sent |= self._of("ADJACENCIES", some, lib.ADJACENCY_IDS)
            if len(some) == _READ_AT_ONCE:
                await asyncio.sleep(0)
        return TrafficCounts(
            self.received(interfaces),
            self._of("SENT", interfaces, lib.INTERFACE_IDS),
            sent,
            self._of("SIDS", sids, lib.SID_IDS),
        )

    def received(self, interfaces: Collection[int]) -> dict[int, Tally]:
        return self._of("RECEIVED", interfaces, lib.INTERFACE_IDS)

    def packets(self) -> int:
        """All that were passed to a way out."""
        low = slice(2 * (lib.LOW_RECEIVED + 1), 2 * lib.LOW_SENT, 2)
        first = lib.HIGH_RECEIVED // lib.TALLIES_IN_BLOCK
        high = range(first, first + lib.INTERFACE_IDS // lib.TALLIES_IN_BLOCK)
        return sum(sum(words[low]) for words in self._block(0)) + sum(
            sum(words[::2]) for index in high for words in self._block(index)
        )

    def _block(self, index: int) -> list[memoryview]:
        if index not in self._blocks:
            per_cpu = libbpf.read_per_cpu(self._fd, U32.pack(index), _BLOCK_BYTES)
            self._blocks[index] = [memoryview(x).cast("Q") for x in per_cpu if x != _EMPTY]
        return self._blocks[index]

    def _of(self, kind: str, ids: Collection[int], size: int) -> dict[int, Tally]:
        low, in_low, high = (getattr(lib, f"{part}_{kind}") for part in ("LOW", "IN_LOW", "HIGH"))
        found, in_block = {}, lib.TALLIES_IN_BLOCK
        for number in (each for each in ids if 0 < each < size):
            index, place = divmod((low if number < in_low else high) + number, in_block)
            cpus = self._block(index)
            if cpus and (packets := sum(words[2 * place] for words in cpus)):
                found[number] = Tally(packets, sum(words[2 * place + 1] for words in cpus))
        return found
