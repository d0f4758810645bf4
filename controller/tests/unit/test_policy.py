"""Compiled rules against a plain walk of the same steps, as fib_rules_lookup does it."""

import itertools
import random

import pytest

from fibmirror.kernel import prefix
from fibmirror.kernel.values import MAIN_TABLE, Family
from fibmirror.pipeline.actions import Order
from fibmirror.pipeline.reasons import Reason
from fibmirror.pipeline.tables import MAX_RULES_IN_SET
from fibmirror.translate.policy import CompiledRule, Jump, TableLookup, compile_steps
from fibmirror.translate.rules import everything

ANY = everything(Family.IPV4)
TABLES = MAIN_TABLE, 10, 20
SOURCES = [prefix.parse(text) for text in ("10.0.0.0/8", "10.1.0.0/16", "11.0.0.0/8")]
HOSTS = [prefix.parse(text) for text in ("10.1.0.1", "10.2.0.1", "11.0.0.1", "12.0.0.1")]


def matches(key, packet):
    source, port = packet
    first, last = key.destination_ports
    return prefix.covers(key.source, source) and first <= port <= last


def walk(steps, packet, results):
    position = 0
    while position < len(steps):
        step = steps[position]
        position += 1
        if step.match and not matches(step.match, packet):
            continue
        if isinstance(step.effect, Jump):
            position = step.effect.position
        elif isinstance(step.effect, Reason):
            return step.effect
        elif results[step.effect.table] == "long" or (
            results[step.effect.table] == "short" and not step.effect.skip_short
        ):
            return step.effect.table
    return Reason.NO_ROUTE


def run_plan(plan, results):
    main = MAIN_TABLE if plan.main else 0
    turns = [(main, Order.MAIN_SKIP in plan.order), (plan.other, Order.OTHER_SKIP in plan.order)]
    if Order.MAIN_FIRST not in plan.order:
        turns.reverse()
    turns += [(main, Order.MAIN_LAST not in plan.order)]
    turns += [(plan.other, Order.OTHER_LAST not in plan.order)]
    for table, skip in turns:
        if results.get(table) == "long" or (results.get(table) == "short" and not skip):
            return table
    return plan.fallback


def random_steps(rng, tables):
    count = rng.randint(1, 7)
    steps = []
    for position in range(count):
        match = ANY._replace(
            source=rng.choice([*SOURCES, ANY.source]),
            destination_ports=rng.choice([(1, 100), (50, 200), ANY.destination_ports]),
        )
        lookups = [TableLookup(rng.choice(tables), rng.random() < 0.4)] * 4
        effect = rng.choice([*lookups, Jump(rng.randint(position + 1, count)), Reason.BLACKHOLE])
        steps.append(CompiledRule(match if rng.random() < 0.6 else None, effect))
    return tuple(steps)


@pytest.mark.parametrize(("tables", "most_punted"), [(TABLES[:2], 0.002), (TABLES, 0.06)])
def test_a_packet_ends_where_the_walk_does_or_is_punted(tables, most_punted):
    rng = random.Random(1)
    punted = total = 0
    for _ in range(400):
        steps = random_steps(rng, tables)
        outcomes, default = compile_steps(steps, ANY)
        for packet in itertools.product(HOSTS, (0, 1, 75, 200)):
            plan = next((plan for key, plan in outcomes if matches(key, packet)), default)
            for found in itertools.product(("miss", "short", "long"), repeat=len(tables)):
                results = dict(zip(tables, found, strict=True))
                end = run_plan(plan, results)
                total += 1
                punted += end is Reason.LONG_CHAIN
                assert end in (Reason.LONG_CHAIN, walk(steps, packet, results)), steps
    assert punted / total <= most_punted


def test_the_default_rules_need_no_entries():
    outcomes, default = compile_steps((CompiledRule(None, TableLookup(MAIN_TABLE)),), ANY)
    assert (outcomes, default.main, default.fallback) == ((), True, Reason.NO_ROUTE)


def test_rules_past_the_limit_punt():
    sources = (prefix.host(n.to_bytes(4, "big")) for n in range(MAX_RULES_IN_SET + 1))
    steps = tuple(CompiledRule(ANY._replace(source=each), Reason.BLACKHOLE) for each in sources)
    assert compile_steps(steps[:-1], ANY)[1].fallback is Reason.NO_ROUTE
    outcomes, default = compile_steps(steps, ANY)
    assert (len(outcomes), default.fallback) == (MAX_RULES_IN_SET, Reason.TABLE_FULL)
