"""Checks that every state that a PTF case sets up, SRv6 included, is adopted without a write."""

import asyncio
import importlib
import random
from pathlib import Path

import pytest

from fibmirror.kernel.ports import Port
from fibmirror.kernel.state import KernelState
from fibmirror.pipeline.declaration import Pool
from fibmirror.sync import adoption
from fibmirror.translate.config import Config
from fibmirror.translate.ids import Ids
from fibmirror.translate.translator import Translator

HERE = Path(__file__).parent


def translate(state, ids):
    state.mark_all_changed()
    fib = Translator(state, Config(checks_reverse_path=True), ids)
    fib.update()
    return fib


def entries(fib):
    return {section: each for section, each in fib.entries().items() if each}


def shuffled_ids():
    ids = Ids.inherit({}, {pool: {2000} for pool in Pool})
    for free in ids._free.values():
        random.Random(0).shuffle(free)
    return ids


@pytest.mark.parametrize("module", sorted(path.stem for path in HERE.glob("cases/*.py")))
def test_the_last_state_of_each_case_is_adopted_as_it_is(module):
    from harness import case, kernel, names

    cases = vars(importlib.import_module(f"cases.{module}")).values()
    cases = [x for x in cases if isinstance(x, type) and case.Case in x.__mro__[1:]]
    assert cases
    # The case of a thousand tenants only repeats a smaller one.
    for each in (x for x in cases if not x.__name__.startswith("Thousand")):
        state = KernelState()
        state.become(kernel.baseline())
        state.ports.become({names.index(f"eth{n}"): Port(n) for n in names.PORTS})
        for step in (step for step in each.steps if isinstance(step, kernel.KernelEdit)):
            for family in each.families:
                step.apply(state, family)
        installed = entries(translate(state, shuffled_ids()))
        adopted = asyncio.run(adoption.retranslate(translate(state, Ids()), installed))
        wanted = entries(adopted)
        differing = [
            at for at in wanted.keys() | installed.keys() if wanted.get(at) != installed.get(at)
        ]
        assert not differing[:5], each.__name__
