"""Finds the field of a packet that a load from its network or transport header reads."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from fibmirror.firewall.cubes import NO, OPAQUE, UNUSUAL, YES, Field, TestedCube
from fibmirror.firewall.domains import Direct, Domain, ListedValues, Unknown, Within
from fibmirror.kernel import intervals
from fibmirror.kernel.nftables import Mask, Operand, Origin, Test, number
from fibmirror.kernel.values import Family

TCP, UDP, ICMP, ICMPV6 = 6, 17, 1, 58
_FRAGMENT_HEADER = 44
# Those that ipv6_find_hdr looks past, and "no next header".
EXTENSIONS = intervals.of((0, 43, _FRAGMENT_HEADER, 51, 59, 60))
_NO_EXTENSION = intervals.complement(EXTENSIONS, 256)
_IS_TCP = intervals.of([TCP])
_IS_OPAQUE = [TestedCube({Field.OPAQUE: YES}, OPAQUE)]


class _Part(NamedTuple):
    offset: int
    size: int
    field: Field | None
    # The field's value when these bytes hold a number, or None if no forwarded packet has that.
    value: Callable[[int], int | None] | None = None


_PARTS = {
    Family.IPV4: (
        _Part(0, 1, None, lambda byte: 0 if byte == 0x45 else None),
        _Part(1, 1, Field.TOS),
        _Part(2, 2, Field.LENGTH),
        _Part(6, 2, Field.FRAGMENT, lambda word: word >> 13 << 1 | bool(word & 0x1FFF)),
        _Part(8, 1, Field.TTL),
        _Part(9, 1, Field.PROTOCOL),
        _Part(12, 4, Field.SOURCE),
        _Part(16, 4, Field.DESTINATION),
    ),
    Family.IPV6: (
        _Part(0, 2, Field.TOS, lambda word: word >> 4 & 0xFF if word >> 12 == 6 else None),
        _Part(4, 2, Field.LENGTH),
        _Part(6, 1, Field.PROTOCOL),
        _Part(7, 1, Field.TTL),
        _Part(8, 16, Field.SOURCE),
        _Part(24, 16, Field.DESTINATION),
    ),
}
_TRANSPORT_PARTS = (
    _Part(0, 2, Field.SOURCE_PORTS),
    _Part(2, 2, Field.DESTINATION_PORTS),
    _Part(13, 1, Field.TCP_FLAGS),
)


def _parts(operand: Operand, family: Family) -> Iterator[tuple[_Part, int, int]]:
    """Those that it reads, each with where the read starts and ends in the header."""
    assert isinstance(operand.key, int)
    for part in _PARTS[family] if operand.origin is Origin.NETWORK else _TRANSPORT_PARTS:
        start = max(part.offset, operand.key)
        end = min(part.offset + part.size, operand.key + operand.loaded)
        if start < end:
            yield part, start, end


def split(test: Test, family: Family) -> list[Test]:
    """nft compares neighbouring fields, such as both ports, in one test. This has one for each."""
    operand, values = test
    is_point = len(values) == 2 and values[1] - values[0] == 1
    in_header = operand.origin in (Origin.NETWORK, Origin.TRANSPORT)
    if not (in_header and is_point) or operand.steps or operand.size != operand.loaded:
        return [test]
    spans = [(start, end) for _, start, end in _parts(operand, family)]
    if sum(end - start for start, end in spans) < operand.size:
        return [test]
    wanted, first = values[0].to_bytes(operand.size, "big"), spans[0][0]
    return [
        Test(
            Operand.of(operand.origin, start, end - start),
            intervals.of([number(wanted[start - first : end - first])]),
        )
        for start, end in spans
    ]


@lru_cache(maxsize=1024)
def domain(operand: Operand, family: Family, forwarded: bool) -> Domain:
    header = operand.origin.name.lower()
    unknown = Unknown(f"byte {operand.key!r} of the {header} header")
    spans = list(_parts(operand, family))
    if len(spans) != 1 or spans[0][2] - spans[0][1] != operand.loaded:
        return unknown
    part, start, _ = spans[0]
    less = int(forwarded and part.field is Field.TTL)
    found = None if less else _direct(operand, part, start)
    if found is None and part.size > 2:
        return unknown
    inner = found or _listed(operand, part, start, less, unknown.doubt)
    if operand.origin is Origin.NETWORK:
        return inner
    if part.field is not Field.TCP_FLAGS:
        return Within(inner, {Field.OPAQUE: NO}, _IS_OPAQUE)
    other = TestedCube(
        {Field.OPAQUE: NO, Field.PROTOCOL: intervals.complement(_IS_TCP, 256)}, UNUSUAL
    )
    return Within(inner, {Field.OPAQUE: NO, Field.PROTOCOL: _IS_TCP}, [*_IS_OPAQUE, other])


def _direct(operand: Operand, part: _Part, start: int) -> Direct | None:
    if part.value or not part.field or start != part.offset or operand.size > operand.loaded:
        return None
    bits, masked = 8 * operand.size, 0
    if operand.steps:
        step, *more = operand.steps
        if more or not isinstance(step, Mask) or any(step.xor) or len(step.mask) != operand.size:
            return None
        masked = bits - number(step.mask).bit_count()
        if number(step.mask) != (1 << bits) - (1 << masked):
            return None
    return Direct(part.field, 8 * part.size, bits, masked)


def _listed(operand: Operand, part: _Part, start: int, less: int, doubt: str) -> ListedValues:
    read = slice(start - part.offset, start - part.offset + operand.loaded)
    values = ((raw, part.value(raw) if part.value else raw) for raw in range(1 << 8 * part.size))
    results = (
        (value, operand.result(max(raw - less, 0).to_bytes(part.size, "big")[read]))
        for raw, value in values
        if value is not None
    )
    return ListedValues(part.field, results, doubt)


def transport_protocol(operand: Operand, family: Family) -> Domain:
    results = ((each, operand.result(bytes([each]))) for each in range(256))
    found = ListedValues(Field.PROTOCOL, results, "")
    if family is Family.IPV4:
        return found
    hidden = TestedCube({Field.PROTOCOL: EXTENSIONS, Field.OPAQUE: YES}, OPAQUE)
    return Within(found, {Field.PROTOCOL: _NO_EXTENSION}, [hidden])


def option(operand: Operand, family: Family) -> Domain:
    """Only a packet of that protocol can have it."""
    hiding = EXTENSIONS if family is Family.IPV6 else ()
    absent = operand.result(b"\0")
    may = (each == operand.key or intervals.contains(hiding, each) for each in range(256))
    results = ((each, None if unsure else absent) for each, unsure in enumerate(may))
    return ListedValues(Field.PROTOCOL, results, "an option")


def extension(operand: Operand, family: Family) -> Domain:
    """Whether an IPv6 header is present. Only the first one is seen."""
    assert isinstance(operand.key, int)
    if family is Family.IPV4:
        return Unknown("an extension header")
    absent, present = (operand.result(bytes([each])) for each in (0, 1))
    results: list[tuple[int, int | None]] = [(each, absent) for each in range(256)]
    for each in (*intervals.numbers(EXTENSIONS), operand.key):
        results[each] = each, present if each == operand.key == _FRAGMENT_HEADER else None
    cut_short = TestedCube({Field.PROTOCOL: EXTENSIONS, Field.LENGTH: (0, 8)}, UNUSUAL)
    return Within(ListedValues(Field.PROTOCOL, results, UNUSUAL), {}, [cut_short])
