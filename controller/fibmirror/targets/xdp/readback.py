"""Comparing a copy of the maps with the entries that they should hold.

A trie does not give its prefixes back, so both sides are reduced to ranges of addresses.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import compress

from fibmirror import prefix
from fibmirror.pipeline import tables
from fibmirror.pipeline.actions import Stop
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import Entries, Layer
from fibmirror.prefix import Prefix
from fibmirror.targets.base import Difference
from fibmirror.targets.xdp import encoding, records, trie
from fibmirror.targets.xdp.encoding import Content
from fibmirror.targets.xdp.native import lib

FULL = encoding.value(Stop(Reason.TABLE_FULL))
_END = 1 << 128
_RECORD_TABLES = {
    tables.INTERFACES,
    tables.ADJACENCIES,
    tables.REVERSE_PATHS,
    *tables.RULES.values(),
}

Ranges = list[tuple[int, Content]]


def differences(
    words: bytes, record_memory: bytes, expected: Entries, starved: Collection[int]
) -> list[Difference]:
    """In a starved table, a range that is punted for lack of room is as it should be."""
    wanted: defaultdict[int, dict[Prefix, Content]] = defaultdict(dict)
    for section, entries in expected.items():
        wanted[encoding.root(section)].update(encoding.contents(section, entries))
    directory = memoryview(words).cast("Q")[: lib.DIRECTORY_WORDS]
    found = []
    for root in sorted(wanted.keys() | compress(range(len(directory)), directory)):
        section = table, _ = encoding.section_at(root)
        held: Ranges = list(trie.read_ranges(words, root))
        if table in _RECORD_TABLES:
            held = [(start, _resolve(record_memory, value)) for start, value in held]
        size = table.address_bytes or (4 if table.layer is Layer.INTERFACE else tables.HASH_BYTES)
        for start, end, should, does in _mismatches(ranges(wanted[root]), held):
            if not (does == FULL and root in starved):
                spare = 128 - 8 * size
                first = next(prefix.spanning(start >> spare, (end - 1 >> spare) + 1, size))
                found.append(Difference(section, first, _show(should), _show(does)))
    return found


def ranges(contents: dict[Prefix, Content]) -> Ranges:
    """What longest-prefix matching makes of the prefixes, with equal neighbours merged."""
    found: Ranges = [(0, 0)]
    around: list[tuple[int, Content]] = [(_END, 0)]

    def begin(start: int, content: Content) -> None:
        if found[-1][0] == start:
            found.pop()
        if not found or found[-1][1] != content:
            found.append((start, content))

    def leave_those_before(position: int) -> None:
        while around[-1][0] <= position:
            end, _ = around.pop()
            begin(end, around[-1][1])

    for each in sorted(contents):
        start = int.from_bytes(each[:-1], "big") << 136 - 8 * len(each)
        leave_those_before(start)
        around.append((start + (1 << 128 - each[-1]), contents[each]))
        begin(start, contents[each])
    leave_those_before(_END - 1)
    return found


def _resolve(record_memory: bytes, value: Content) -> Content:
    assert isinstance(value, int)
    return records.read(record_memory, value, tables.MAX_RULES_IN_SET + 1) or value


def _mismatches(one: Ranges, other: Ranges) -> Iterator[tuple[int, int, Content, Content]]:
    if one == other:
        return
    left, right = dict(one), dict(other)
    starts = sorted(left.keys() | right.keys())
    should, does = left[0], right[0]
    for start, end in zip(starts, [*starts[1:], _END], strict=True):
        should, does = left.get(start, should), right.get(start, does)
        if should != does:
            yield start, end, should, does


def _show(content: Content) -> str:
    if isinstance(content, int):
        return f"value {content:#x}" if content else "nothing"
    return "record " + " ".join(record.rstrip(b"\0").hex() for record in content)
