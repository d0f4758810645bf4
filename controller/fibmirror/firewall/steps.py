"""Turns a chain's rules into steps, each of which has one cube and one effect."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from fibmirror.firewall import cubes, headers, lookups, operands
from fibmirror.firewall.context import Context, Environment
from fibmirror.firewall.cubes import (
    ALWAYS,
    MINOR_DOUBTS,
    OPAQUE,
    UNASKED,
    YES,
    AddressGroup,
    Cube,
    Field,
    Match,
    TestedCube,
)
from fibmirror.firewall.domains import Domain
from fibmirror.kernel.intervals import Intervals
from fibmirror.kernel.nftables import (
    AnyOf,
    Code,
    Lookup,
    Mirrored,
    Name,
    NftRule,
    Operand,
    Origin,
    RuleId,
    Ruleset,
    Statement,
    Test,
    Verdict,
)

# A rule that would have more cubes than this keeps those of its earlier tests, in doubt.
_MOST_CUBES = 8192
_CONTINUE = Verdict(Code.CONTINUE)  # with the same rule


class Effect(Enum):
    COUNT = auto()
    ACCEPT = auto()
    DROP = auto()
    JUMP = auto()
    GOTO = auto()
    RETURN = auto()
    NOTRACK = auto()
    PUNT = auto()
    ASK = auto()
    FINISH = auto()  # it meets no more hooks


_EFFECTS = {code: Effect[code.name] for code in Code if code.name in Effect.__members__}


@dataclass(slots=True)
class RuleStep:
    cube: Cube
    effect: Effect
    rule: RuleId | None = None
    doubt: str = ""  # why the cube has packets that the rule may not match
    callee: Name | None = None
    counts: bool = False
    stateful: bool = False  # what it does depends on conntrack, in a way that no field shows
    statement: Statement | None = None


class StepResolver:
    """For one compilation. It remembers why rules punt, and which sets' elements it has used."""

    def __init__(self, ruleset: Ruleset, around: Environment) -> None:
        self.ruleset = ruleset
        self.around = around
        self.causes: dict[RuleId, str] = {}
        self.unfolded: set[Name] = set()
        self._chains: dict[tuple[Name, Context], list[RuleStep]] = {}
        self._domains: dict[tuple[Operand, Context], Domain] = {}
        self._lookups: dict[tuple[Name, Lookup, Context], lookups.Results] = {}
        self._addresses: dict[Intervals | Name, AddressGroup] = {}

    def steps(self, chain: Name, at: Context) -> list[RuleStep]:
        if (chain, at) not in self._chains:
            rules = self.ruleset.chains[chain].rules
            self._chains[chain, at] = [x for rule in rules for x in self._rule(chain, rule, at)]
        return self._chains[chain, at]

    def intern(self, values: Intervals) -> AddressGroup:
        return self._addresses.setdefault(values, AddressGroup(fixed=values))

    def _rule(self, chain: Name, rule: NftRule, at: Context) -> Iterator[RuleStep]:
        name, match, counts = self.ruleset.chains[chain].rule_id(rule.handle), ALWAYS, False
        reads_flow = any(_reads_flow(item) for item in rule.items)

        def emit(match: Match, effect: Effect, callee: str = "") -> Iterator[RuleStep]:
            for cube, doubt in sorted(match, key=lambda choice: not choice.doubt):
                if doubt and doubt not in MINOR_DOUBTS and not at.any_packet:
                    self.causes.setdefault(name, f"the data plane cannot test {doubt}")
                to = chain.sibling(callee) if callee else None
                yield RuleStep(cube, effect, name, doubt, to, counts, reads_flow)

        def verdict(match: Match, given: Verdict) -> Iterator[RuleStep]:
            if given.code is Code.CONTINUE:
                # A verdict map that cannot be read may lead to any chain.
                for step in emit([each for each in match if each.doubt], Effect.PUNT):
                    step.stateful = step.doubt not in (OPAQUE, UNASKED)
                    yield step
            elif given.chain and chain.sibling(given.chain) not in self.ruleset.chains:
                yield from emit(match, Effect.PUNT)
            else:
                yield from emit(match, _EFFECTS.get(given.code, Effect.PUNT), given.chain)

        for item in rule.items:
            if counts and isinstance(item, Test | AnyOf | Lookup):
                yield from emit(match, Effect.COUNT)
                counts = False
            if isinstance(item, Lookup) and item.gives_verdict:
                results = self._lookup(chain, item, at)
                for given, found in results.items():
                    yield from verdict(_narrow(match, found), given) if given else ()
                match = _narrow(match, results.get(_CONTINUE, []))
            elif isinstance(item, Verdict) and item != _CONTINUE:
                yield from verdict(match, item)
                return
            elif isinstance(item, Statement):
                self.causes.setdefault(name, f"only Linux can carry out {item.name}")
                for step in emit(match, Effect.PUNT):
                    step.statement, step.stateful = item, rule.tracks
                    yield step
                if not at.any_packet:
                    return
                match = [TestedCube(each.cube, each.doubt or item.name) for each in match]
            elif item is Mirrored.NOTRACK:
                yield from emit(match, Effect.NOTRACK)
            elif item is Mirrored.HOTDROP and not at.any_packet:
                unread = (cubes.both(each.cube, {Field.OPAQUE: YES}) for each in match)
                yield from emit([TestedCube(x, OPAQUE) for x in unread if x], Effect.PUNT)
            elif item is Mirrored.COUNTER:
                counts = True
            elif isinstance(item, Test | AnyOf | Lookup):
                match = _narrow(match, self._match(chain, item, at))
            if not match:
                return
        if counts:
            yield from emit(match, Effect.COUNT)

    def _match(self, chain: Name, item: Test | AnyOf | Lookup, at: Context) -> Match:
        if isinstance(item, Lookup):
            found = self._lookup(chain, item, at)
            if item.inverted and self.ruleset.sets[chain.sibling(item.name)].catch_all:
                return [TestedCube({}, "!= with a catch-all, on which kernels differ")]
            return [x for got, some in found.items() if bool(got) != item.inverted for x in some]
        choices = item.choices if isinstance(item, AnyOf) else ((item,),)
        whole: Match = []
        for tests in choices:
            match = ALWAYS
            for operand, values in (x for test in tests for x in headers.split(test, at.family)):
                match = cubes.product(match, self._domain(operand, at).where(values))
            whole += match
        return whole

    def _domain(self, operand: Operand, at: Context) -> Domain:
        if (found := self._domains.get((operand, at))) is None:
            found = self._domains[operand, at] = operands.domain(operand, at, self.around)
        return found

    def _lookup(self, chain: Name, lookup: Lookup, at: Context) -> lookups.Results:
        name = chain.sibling(lookup.name)
        found = self.ruleset.sets[name]
        if found.elements is None:
            doubtful = [TestedCube({}, f"@{name.name}, which packets change")]
            return {_CONTINUE: doubtful, None: doubtful}
        domains = [self._domain(each, at) for each in lookup.operands]
        if lookups.is_plain(lookup, found, domains):
            addresses = self._addresses.setdefault(name, AddressGroup(named=found))
            return lookups.in_plain(addresses, domains[0])
        if (name, lookup, at) not in self._lookups:
            self.unfolded.add(name)
            results = lookups.in_elements(lookup, found, domains, self.intern)
            self._lookups[name, lookup, at] = results
        return self._lookups[name, lookup, at]


def _narrow(match: Match, by: Match) -> Match:
    if len(match) * len(by) > _MOST_CUBES and len(match) > 1:
        return [TestedCube(each.cube, "so many combinations") for each in match]
    return cubes.product(match, by)


def _reads_flow(item: object) -> bool:
    if isinstance(item, Lookup):
        return any(x.origin is Origin.CT and x.key != "state" for x in item.operands)
    return (
        isinstance(item, Test) and item.operand.origin is Origin.CT and item.operand.key != "state"
    )
