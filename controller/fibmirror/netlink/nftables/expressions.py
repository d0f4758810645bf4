"""Decodes a rule's expressions, by following what each one leaves in the registers.

An expression that is not known here becomes a statement that only Linux can carry out.
"""

import struct
from collections.abc import Callable, Iterator, Mapping

from fibmirror.kernel import intervals
from fibmirror.kernel.nftables import (
    Item,
    Lookup,
    Mask,
    Mirrored,
    NftFamily,
    Operand,
    Origin,
    ShiftRight,
    Statement,
    Test,
    ToNetworkOrder,
    number,
)
from fibmirror.netlink.framing import Attributes, attribute_list, attributes
from fibmirror.netlink.nftables import messages, xtables
from fibmirror.netlink.nftables.messages import value_in

_WORD = 4
_FIRST_SHORT_REGISTER, _VERDICT_REGISTER = 8, 0
_EQUAL, _UNEQUAL, _BELOW, _AT_MOST, _ABOVE, _AT_LEAST = range(6)
_MASK_AND_XOR, _SHIFT_RIGHT = 0, 2
_HEADERS = {1: Origin.NETWORK, 2: Origin.TRANSPORT}
_IPV6_HEADER, _TCP_OPTION, _IPV4_OPTION, _PRESENCE = 0, 1, 2, 1
# By the operation of an exthdr: the protocol whose options or chunks it reads.
_PROTOCOLS = {_TCP_OPTION: 6, 3: 132, 4: 33}
_ETHER_TYPE = 0, 12, 2
_RANDOM = 1
_COUNTER_OBJECT, _TIMEOUT_OBJECT = 1, 7
_FIB_SOURCE, _FIB_IIF, _FIB_OIF, _FIB_PRESENCE = 1, 8, 16, 32
_FIB_LINK, _FIB_TYPE = 1, 3

# By their numbers: the name and the size.
_META = {
    0: ("length", 4),
    1: ("protocol", 2),
    3: ("mark", 4),
    4: ("iif", 4),
    5: ("oif", 4),
    6: ("iifname", 16),
    7: ("oifname", 16),
    8: ("iiftype", 2),
    15: ("nfproto", 1),
    16: ("l4proto", 1),
    19: ("pkttype", 1),
    21: ("iifgroup", 4),
    22: ("oifgroup", 4),
    33: ("sdif", 4),
    34: ("sdifname", 16),
}
_CT = {0: ("state", 4), 1: ("direction", 1), 2: ("status", 4), 3: ("mark", 4), 6: ("helper", 16)}
_CT_ACCOUNTING = 14, 15, 16
# Loads with no effect, and the attribute that names the register which each of them fills.
_OTHER_LOADS = {"rt": 1, "hash": 2, "socket": 2, "osf": 1, "xfrm": 1, "tunnel": 2}
_STATEMENTS = {
    "connlimit": "ct count",
    "flow_offload": "flow add",
    "masq": "masquerade",
    "redir": "redirect",
}


class RuleDecoder:
    """For one rule. `key_sizes` has those of its table's sets, and `updated` gains names."""

    def __init__(self, family: NftFamily, key_sizes: Mapping[str, int], updated: set[str]) -> None:
        self._family = family
        self._ipv6 = family is NftFamily.IP6
        self._key_sizes = key_sizes
        self._updated = updated
        self._registers: dict[int, Operand] = {}  # by the word at which each begins

    def decode(self, expressions: bytes) -> tuple[Item, ...]:
        items: list[Item] = []
        for _, expression in attribute_list(expressions):
            found = attributes(expression)
            kind = messages.name(found.get(1, b""))
            try:
                items += self._expression(kind, attributes(found.get(2, b"")))
            except (struct.error, LookupError, ValueError):
                items.append(Statement(kind))
        return tuple(items)

    def _expression(self, kind: str, found: Attributes) -> list[Item]:
        if decode := _DECODERS.get(kind):
            return list(decode(self, found) or ())
        if kind in _OTHER_LOADS:
            self._store(found, _OTHER_LOADS[kind], _unknown(kind))
            return []
        if kind == "numgen" and messages.number(found, 3) == _RANDOM:
            self._store(found, 1, _unknown("a random number"))
            return []
        return [Statement(_STATEMENTS.get(kind, kind), binds_flow=kind == "flow_offload")]

    def _store(self, found: Attributes, kind: int, operand: Operand) -> None:
        first = _word(found, kind)
        end = first + _words(operand)
        for word, held in list(self._registers.items()):
            if word < end and first < word + _words(held):
                del self._registers[word]
        self._registers[first] = operand

    def _read(self, word: int, size: int) -> Operand:
        held = self._registers.get(word)
        if held and held.origin is Origin.MAP:
            return held._replace(size=size)
        if held is None or size > _WORD * _words(held):
            return _unknown(str(held.key) if held else "a register", size)
        return held._replace(size=size)

    def _payload(self, found: Attributes) -> list[Item] | None:
        if 1 not in found:
            return [Statement("payload set")]
        base, offset, size = (messages.number(found, kind) for kind in (2, 3, 4))
        header = _HEADERS.get(base)
        other = _unknown("an inner header" if base else "the link layer", size)
        if (base, offset, size) == _ETHER_TYPE:
            other = Operand.of(Origin.META, "ether type", size)
        self._store(found, 1, Operand.of(header, offset, size) if header else other)
        return None

    def _meta(self, found: Attributes) -> list[Item] | None:
        key = messages.number(found, 2)
        name, size = _META.get(key, (f"key {key}", _WORD))
        if 1 not in found:
            return [Statement(f"meta {name} set")]
        if name == "nfproto" and self._family is NftFamily.NETDEV:
            self._store(found, 1, Operand.of(Origin.CONSTANT, bytes([self._family]), size))
        else:
            self._store(found, 1, Operand.of(Origin.META, name, size))
        return None

    def _ct(self, found: Attributes) -> list[Item] | None:
        key = messages.number(found, 2)
        name, size = _CT.get(key, (f"key {key}", _WORD))
        if 1 not in found:
            return [Statement(f"ct {name} set")]
        if key in _CT_ACCOUNTING:
            return [Statement("ct bytes", needs_whole_flow=True)]
        self._store(found, 1, Operand.of(Origin.CT, name, size))
        return None

    def _fib(self, found: Attributes) -> None:
        result, flags = messages.number(found, 2), messages.number(found, 3)
        address = "saddr" if flags & _FIB_SOURCE else "daddr"
        if result == _FIB_TYPE and not flags & _FIB_PRESENCE:
            name = f"{address} type"
        elif result == _FIB_LINK and address == "saddr" and not flags & _FIB_OIF:
            name = "saddr" + " . iif" * bool(flags & _FIB_IIF) + " oif"
            name += " exists" * bool(flags & _FIB_PRESENCE)
        else:
            self._store(found, 1, _unknown("this fib lookup", _WORD if result == _FIB_LINK else 16))
            return
        self._store(found, 1, Operand.of(Origin.FIB, name, _WORD))

    def _exthdr(self, found: Attributes) -> list[Item] | None:
        kind, size, flags, operation = (messages.number(found, each) for each in (2, 4, 5, 6))
        if 1 not in found:
            tcp = intervals.of([_PROTOCOLS[_TCP_OPTION]])
            return [Test(Operand.of(Origin.META, "l4proto", 1), tcp), Statement("tcp option set")]
        if operation == _IPV6_HEADER:
            present = Operand.of(Origin.EXTENSION, kind, 1)
        elif operation == _IPV4_OPTION:
            present = Operand.of(Origin.META, "ip option", 1)
        else:
            present = Operand.of(Origin.OPTION, _PROTOCOLS[operation], 1)
        if flags & _PRESENCE:
            self._store(found, 1, present)
            return None
        self._store(found, 1, _unknown("an option" if operation else "an extension header", size))
        return [Test(present, intervals.of([1]))]

    def _immediate(self, found: Attributes) -> list[Item] | None:
        if verdict := messages.verdict_in(found[2]):
            return [verdict]
        value = value_in(found[2])
        self._store(found, 1, Operand.of(Origin.CONSTANT, value, len(value)))
        return None

    def _bitwise(self, found: Attributes) -> None:
        size, operation = messages.number(found, 3), messages.number(found, 6)
        operand = self._read(_word(found, 1), size)
        if operation == _MASK_AND_XOR:
            operand = operand.then(Mask(value_in(found[4]), value_in(found[5])))
        elif operation == _SHIFT_RIGHT and size <= _WORD:
            operand = operand.then(ShiftRight(*struct.unpack("=I", value_in(found[7]))))
        else:
            operand = _unknown("a computed value", size)
        self._store(found, 2, operand)

    def _byteorder(self, found: Attributes) -> None:
        size, unit = messages.number(found, 4), messages.number(found, 5)
        operand = self._read(_word(found, 1), size)
        swapped = operand.then(ToNetworkOrder(size))
        self._store(found, 2, swapped if size == unit else _unknown("a computed value", size))

    def _cmp(self, found: Attributes) -> list[Item]:
        data = value_in(found[3])
        value, end = number(data), 1 << 8 * len(data)
        values = {
            _EQUAL: intervals.of([value]),
            _UNEQUAL: intervals.complement(intervals.of([value]), end),
            _BELOW: intervals.between(0, value - 1),
            _AT_MOST: intervals.between(0, value),
            _ABOVE: intervals.between(value + 1, end - 1),
            _AT_LEAST: intervals.between(value, end - 1),
        }[messages.number(found, 2)]
        return [Test(self._read(_word(found, 1), len(data)), values)]

    def _range(self, found: Attributes) -> list[Item]:
        first, last = value_in(found[3]), value_in(found[4])
        values = intervals.between(number(first), number(last))
        if messages.number(found, 2) == _UNEQUAL:
            values = intervals.complement(values, 1 << 8 * len(first))
        return [Test(self._read(_word(found, 1), len(first)), values)]

    def _lookup(self, found: Attributes) -> list[Item]:
        name = messages.name(found[1])
        operands = tuple(self._key(_word(found, 2), self._key_sizes[name]))
        gives_verdict = 3 in found and messages.number(found, 3) == _VERDICT_REGISTER
        if 3 in found and not gives_verdict:
            self._store(found, 3, Operand.of(Origin.MAP, name, _WORD))
        return [Lookup(operands, name, bool(messages.number(found, 5) & 1), gives_verdict)]

    def _key(self, word: int, size: int) -> Iterator[Operand]:
        while size > 0:
            held = self._registers.get(word) or _unknown("a register")
            yield held._replace(size=min(held.size, size))
            word, size = word + _words(held), size - _WORD * _words(held)

    def _dynset(self, found: Attributes) -> list[Item]:
        self._updated.add(name := messages.name(found[1]))
        return [Statement(f"an update of @{name}")]

    def _objref(self, found: Attributes) -> list[Item]:
        kind = messages.number(found, 1)
        if kind == _COUNTER_OBJECT:
            return [Mirrored.COUNTER]
        if kind:
            whole, binds = kind == _TIMEOUT_OBJECT, kind in messages.TRACKING_OBJECTS
            return [Statement("a named object", needs_whole_flow=whole, binds_flow=binds)]
        # One that a map chooses may be of any kind.
        name = messages.name(found[4])
        chosen = Lookup(tuple(self._key(_word(found, 3), self._key_sizes[name])), name)
        return [chosen, Statement("a named object", needs_whole_flow=True, binds_flow=True)]

    def _nat(self, found: Attributes) -> list[Item]:
        name = "dnat" if messages.number(found, 1) else "snat"
        if not messages.number(found, 3):
            return [Statement(name, changes_only_ports=True)]
        size = 16 if messages.number(found, 2) == 10 else 4
        first = self._read(_word(found, 3), size)
        last = self._read(_word(found, 4), size) if messages.number(found, 4) else first
        return [Statement(name, addresses=(first, last))]

    def _match(self, found: Attributes) -> list[Item]:
        name, revision = messages.name(found[1]), messages.number(found, 2)
        return xtables.match(name, revision, found.get(3, b""), self._ipv6)

    def _target(self, found: Attributes) -> list[Item]:
        name, revision = messages.name(found[1]), messages.number(found, 2)
        return [xtables.target(name, revision, found.get(3, b""), self._ipv6)]


_DECODERS: dict[str, Callable[[RuleDecoder, Attributes], list[Item] | None]] = {
    "payload": RuleDecoder._payload,
    "meta": RuleDecoder._meta,
    "ct": RuleDecoder._ct,
    "fib": RuleDecoder._fib,
    "exthdr": RuleDecoder._exthdr,
    "immediate": RuleDecoder._immediate,
    "bitwise": RuleDecoder._bitwise,
    "byteorder": RuleDecoder._byteorder,
    "cmp": RuleDecoder._cmp,
    "range": RuleDecoder._range,
    "lookup": RuleDecoder._lookup,
    "dynset": RuleDecoder._dynset,
    "objref": RuleDecoder._objref,
    "nat": RuleDecoder._nat,
    "match": RuleDecoder._match,
    "target": RuleDecoder._target,
    "counter": lambda *_: [Mirrored.COUNTER],
    "notrack": lambda *_: [Mirrored.NOTRACK],
}


def _unknown(what: str, size: int = _WORD) -> Operand:
    return Operand.of(Origin.UNKNOWN, what, size)


def _word(found: Attributes, kind: int) -> int:
    """The four long registers are other names for the sixteen short ones."""
    register = int.from_bytes(found[kind], "big")
    is_short = register >= _FIRST_SHORT_REGISTER
    return register - _FIRST_SHORT_REGISTER if is_short else _WORD * (register - 1)


def _words(operand: Operand) -> int:
    return max(1, -(-operand.size // _WORD))
