"""Dumps the tables, chains, rules and sets of one generation, without the sets' elements."""

import errno
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from fibmirror.kernel.nftables import Chain, Name, NftFamily, NftHook, NftRule, NftSet, Ruleset
from fibmirror.kernel.values import Family
from fibmirror.netlink.framing import Attributes, Netlink, attributes
from fibmirror.netlink.nftables import elements, messages
from fibmirror.netlink.nftables.expressions import RuleDecoder
from fibmirror.netlink.nftables.messages import number

_ATTEMPTS = 5
_ACCEPT = 1
_RULE_HANDLE, _RULE_EXPRESSIONS = 3, 4
_SET_NAME, _SET_FLAGS, _SET_KEY_SIZE, _SET_HANDLE = 2, 3, 5, 16
_SET_EXPRESSION, _SET_EXPRESSIONS = 17, 18
_ANONYMOUS, _INTERVAL = 1, 4
_HOOKS = {0: NftHook.PREROUTING, 2: NftHook.FORWARD, 4: NftHook.POSTROUTING, 5: NftHook.INGRESS}
_NETDEV_HOOKS = {0: NftHook.INGRESS, 1: NftHook.EGRESS}
_FAMILIES = set(NftFamily)

TableName = tuple[NftFamily, str]


class TableFacts(NamedTuple):
    handle: int
    flags: int


Tables = dict[TableName, TableFacts]


def generation(channel: Netlink) -> int | None:
    """None if the kernel has no nftables."""
    try:
        (reply,) = channel.request(messages.GET_GENERATION, messages.header())
    except OSError as error:
        if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
            return None
        raise
    return number(attributes(reply, messages.HEADER_SIZE), messages.GENERATION_ID)


def tables(channel: Netlink) -> Tables:
    return _tables(channel.dump(messages.GET_TABLE, messages.header()))


def identities(channel: Netlink) -> dict[Name, tuple[int, int]]:
    """Of the sets that there are now."""
    known, listed = tables(channel), _each(channel.dump(messages.GET_SET, messages.header()))
    found = (_set(table, each, known[table]) for table, each in listed if table in known)
    return {each.name: each.identity for each in found}


def ruleset(channel: Netlink) -> tuple[Ruleset, Tables]:
    """Nothing is decoded until all is read, so that a commit seldom gets in between."""
    kinds = messages.GET_TABLE, messages.GET_CHAIN, messages.GET_SET, messages.GET_RULE
    for _ in range(_ATTEMPTS):
        if (before := generation(channel)) is None:
            return Ruleset(), {}
        dumps = [channel.dump(kind, messages.header()) for kind in (*kinds, messages.GET_OBJECT)]
        if generation(channel) == before:
            found = _tables(dumps[0])
            return _decode(found, *dumps[1:]), found
    raise InterruptedError(errno.EINTR, "they keep changing")


def _each(bodies: list[bytes]) -> Iterator[tuple[TableName, Attributes]]:
    """The table's own name is taken out, since it looks like that of an expression."""
    for body in bodies:
        if body[0] in _FAMILIES:
            found = attributes(body, messages.HEADER_SIZE)
            yield (NftFamily(body[0]), messages.name(found.pop(messages.OWNING_TABLE))), found


def _tables(bodies: list[bytes]) -> Tables:
    return {
        table: TableFacts(number(found, messages.TABLE_HANDLE), number(found, messages.TABLE_FLAGS))
        for table, found in _each(bodies)
    }


def _decode(
    known: Tables, chains: list[bytes], sets: list[bytes], rules: list[bytes], objects: list[bytes]
) -> Ruleset:
    made = Ruleset()
    key_sizes: defaultdict[TableName, dict[str, int]] = defaultdict(dict)
    updated: defaultdict[TableName, set[str]] = defaultdict(set)
    tracking: set[TableName] = set()
    for table, found in _each(chains):
        chain = _chain(table, found, known[table])
        made.chains[chain.name] = chain
    for table, found in _each(sets):
        each = _set(table, found, known[table])
        made.sets[each.name], key_sizes[table][each.name.name] = each, each.key_size
        if any(map(messages.TRACKING.search, found.values())):
            tracking.add(table)
    for table, found in _each(rules):
        expressions = found.get(_RULE_EXPRESSIONS, b"")
        decoder = RuleDecoder(table[0], key_sizes[table], updated[table])
        tracks = bool(messages.TRACKING.search(expressions))
        rule = NftRule(number(found, _RULE_HANDLE), decoder.decode(expressions), tracks)
        made.chains[Name(*table, messages.name(found[messages.RULE_CHAIN]))].rules.append(rule)
        if tracks:
            tracking.add(table)
    for table, names in updated.items():
        for name in names:
            made.sets[Name(*table, name)].dynamic = True
    for table, found in _each(objects):
        if number(found, messages.OBJECT_TYPE) in messages.TRACKING_OBJECTS:
            tracking.add(table)
    # nf_ct_netns_get tracks both families for a bridge table, and refuses a netdev table.
    for family, name in sorted(tracking, reverse=True):
        for each_family in Family if family is NftFamily.BRIDGE else family.sees:
            if family is not NftFamily.NETDEV:
                made.tracked[each_family] = f"nftables table {family.name.lower()} {name}"
    return made


def _chain(table: TableName, found: Attributes, facts: TableFacts) -> Chain:
    name = Name(*table, messages.name(found[messages.CHAIN_NAME]))
    chain = Chain(name, facts.handle, dormant=bool(facts.flags & messages.DORMANT))
    if messages.CHAIN_HOOK in found:
        hook = attributes(found[messages.CHAIN_HOOK])
        hooks = _NETDEV_HOOKS if name.family is NftFamily.NETDEV else _HOOKS
        on = hooks.get(number(hook, messages.HOOK_NUMBER)) if name.family.sees else None
        chain.hook = on or NftHook.LOCAL
        chain.priority = int.from_bytes(hook[messages.HOOK_PRIORITY], "big", signed=True)
        chain.drops = number(found, messages.CHAIN_POLICY) != _ACCEPT
        chain.is_nat = messages.name(found.get(messages.CHAIN_TYPE, b"")) == "nat"
        chain.devices, chain.device_prefixes = messages.devices(hook)
    return chain


def _set(table: TableName, found: Attributes, facts: TableFacts) -> NftSet:
    flags = number(found, _SET_FLAGS)
    has_statement = elements.has_statement(found, _SET_EXPRESSION, _SET_EXPRESSIONS)
    return NftSet(
        Name(*table, messages.name(found[_SET_NAME])),
        identity=(facts.handle, number(found, _SET_HANDLE)),
        key_size=number(found, _SET_KEY_SIZE),
        anonymous=bool(flags & _ANONYMOUS),
        has_intervals=bool(flags & _INTERVAL),
        dynamic=has_statement,
        counts=_SET_EXPRESSION in found or _SET_EXPRESSIONS in found,
    )
